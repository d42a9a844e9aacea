"""Every tile size and threshold, as a rule of the shapes. Nothing is tuned at run time."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

# One warp's load: 32 threads, four elements each. Narrow rows share it, so no thread idles.
WARP_ELEMENTS = 128
NARROWEST_TILE = 8

# Forward; `forward/pool.py` has the words.
MAX_GROUPS = 4
LONG_BAG_DEPTH = 8
SHORT_BAG_DEPTH = 2
# A program takes no further group past this many ids in a row, or the last would end late.
IDS_IN_A_ROW = 128
# Several waves of one-warp programs on a large GPU. More would be bound by their launch rate.
ENOUGH_PROGRAMS = 16_384
# About as many warps as a large GPU runs at once.
WAVE = 4096
# Up to this mean bag length the output is most of a forward's traffic.
OUTPUT_BOUND_BAG = 2

# Backward; `backward/chunks.py` has the words.
# Loads in flight per chunk: state that is as wide as the row takes the registers.
REDUCE_DEPTH = 4
REDUCE_DEPTH_WITH_WIDE_STATE = 2
WIDEST_ROW_PER_WARP = 256
LONGEST_WINDOW = 256
SHORTEST_PART = 8
# The parts of each window among a launch's last half wave.
LAST_PARTS = 4
MERGED_CHUNKS = 16
# With fewer windows, no run is long enough to repay the launch that merges heads.
WINDOWS_TO_MERGE = 2048
FIX_UP_WARPS = 4
# A run that spans more chunks than this is summed by a whole program.
LOCKSTEP_CHUNKS = 4


class Tier(NamedTuple):
    """In a batch whose mean bag is this long, tables of up to this many rows are counted."""

    bag_length: int
    rows: int


# Counting pays where a bag has at least a quarter as many ids as bins.
HISTOGRAM_TIERS = (Tier(16, 64), Tier(32, 128), Tier(64, 256))
BAGS_PER_SPLIT = 256
MAX_SPLITS = 32
MAX_COUNTED_BAGS = 4
# With no more than this, an SM holds three programs of the forward's product.
MULTIPLY_REGISTERS = 168

# Tables in host memory. Each program takes a whole SM, so that no other kernel's waits behind its
# slow loads. Eight fill the link, and many more would spread too far.
PCIE_PROGRAMS = 8
PCIE_WARPS = 16
# A prefetch of up to this much hides behind a step with half of them, and slows that step less.
SMALL_PREFETCH_BYTES = 128 << 20
STAGING_BYTES = 1 << 30


def ceil_div(a: int, b: int) -> int:
    # Triton's own `cdiv` takes microseconds on the host.
    return -(-a // b)


def width_class(dim: int) -> int:
    """The width of the tile that holds such a row. Tables of one class share their code."""
    return max(1 << (dim - 1).bit_length(), NARROWEST_TILE)


def group(width: int, align: int) -> int:
    """The rows in one load of a warp, in the forward. A thread loads four elements, or eight."""
    return 32 * max(4, align) // width


def forward_groups(bags: int, bags_per_group: int, bag_length: int) -> int:
    """Groups that one program takes: as many as leave the GPU enough programs, and short ones."""
    most = min(MAX_GROUPS, IDS_IN_A_ROW // max(bag_length, 1))
    return max(1, min(most, bags // (bags_per_group * ENOUGH_PROGRAMS)))


def most_pieces(bags: int, bag_length: int) -> int:
    """A group of up to this many holds pieces of one bag, in place of as many bags. A piece should
    fill the depth, unless the bags are too few to keep the GPU busy."""
    if bags <= 2 * WAVE and bag_length > LONG_BAG_DEPTH:
        return 4 * bag_length // LONG_BAG_DEPTH
    return bag_length // LONG_BAG_DEPTH


def forward_registers(width: int, align: int, on_host: bool) -> int | None:
    """With 64, an SM holds all the programs that it can. Very narrow tiles would spill, and so
    would the choice between a row's slot and its home."""
    return (80 if on_host else 64) if group(width, align) <= 4 else None


def counted_bags(bags: int) -> int:
    """Bags whose ids one program counts."""
    return max(1, min(MAX_COUNTED_BAGS, bags // ENOUGH_PROGRAMS))


def window(ids: int, elements: int, narrowest: int, features: int) -> int:
    """Sorted positions per program. Each leaves two tiles of partial sums, so at least half a
    tile's elements keep those under 16 bytes an id."""
    longest = LONGEST_WINDOW
    if narrowest >= WARP_ELEMENTS and features > 1:
        longest //= 2  # The programs in flight then span few features, whose gradients fit in L2.
    return max(elements // 2, 1 << _log2(min(longest, ids // ENOUGH_PROGRAMS)))


class Parts(NamedTuple):
    """A window is shared by 2 ** `shift` programs, and each of the last by 2 ** `last_shift`."""

    shift: int
    last_shift: int
    last_windows: int


def parts(windows: int, chunk: int, warps: int) -> Parts:
    """Few windows would not fill the GPU. Of many, the last would run on while it empties."""
    most = chunk // SHORTEST_PART
    everywhere = min(most, ENOUGH_PROGRAMS // windows)
    at_the_end = max(everywhere, min(most, LAST_PARTS))
    return Parts(_log2(everywhere), _log2(at_the_end), min(windows, WAVE // (2 * warps)))


def sum_depth(width: int, classes: int) -> int:
    """Loads in flight per chunk where no run ends, or 0 for no such path: the time to compile grows
    with the square of a kernel's length."""
    if width > WARP_ELEMENTS:
        return 4
    return min(8, width // 4) if classes <= 2 else 0


def walk_registers(narrowest: int, states: tuple[str, str]) -> int | None:
    """More programs on an SM hide more waiting. Narrower rows or wider states would spill, and with
    no state the compiler takes fewer by itself."""
    return (
        80 if narrowest >= WARP_ELEMENTS and "row" in states and "element" not in states else None
    )


def _log2(number: int) -> int:
    """Rounded down, and at least 0."""
    return max(number, 1).bit_length() - 1


def pcie_tile(dim: int, align: int) -> tuple[int, int]:
    """The rows and columns that a program moves at once: eight loads for each thread."""
    width = min(width_class(dim), WIDEST_ROW_PER_WARP)
    return 8 * 32 * PCIE_WARPS * min(align, 4) // max(width, 32), width


def histogram_tier(ids: int, bags: int) -> int:
    """How many of `HISTOGRAM_TIERS` a batch reaches."""
    return sum(1 for length, _ in HISTOGRAM_TIERS if bags > 0 and ids >= length * bags)


def splits(samples: int) -> int:
    """Programs that share a small table's gradient."""
    return min(MAX_SPLITS, ceil_div(samples, BAGS_PER_SPLIT))


@dataclass(frozen=True, eq=False)
class Traits:
    """What a module's kernels are compiled for, beyond its tensors' types."""

    dim: int  # Every table's width, or 0 if they differ.
    align: int  # A power of two that divides every width. Without it loads are one element wide.
    pooled: bool
    mean: bool
    momentum1: str  # A state is kept per "row" or per "element", or is "".
    momentum2: str
    limits_norm: bool
    stochastic_rounding: bool
    on_host: bool = False  # Some tables are, so a row's address is as in `addresses.py`.
    scaled: bool = False  # A sum is multiplied by `scalars[SCALE]`.
    measures: bool = False  # No element is touched, and a run's state is at one of its positions.


# Equal traits are one object, so that a launch finds its variant without comparing fields.
shared_traits = cache(Traits)
