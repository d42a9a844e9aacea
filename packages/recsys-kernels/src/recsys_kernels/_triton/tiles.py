"""Every tile size and threshold, as a function of the shapes. Nothing is tuned at run time."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

# One warp's load: 32 threads, four elements each. Narrow rows share it, so no thread idles.
WARP_ELEMENTS = 128
NARROWEST_TILE = 8

# The forward. `forward.py` defines group, piece and depth.
LONG_BAG_DEPTH = 8
SHORT_BAG_DEPTH = 2
# A program takes no more groups than add up to this many ids a bag, or the last would end late.
MAX_SERIAL_IDS = 128
# Several waves of one-warp programs on a large GPU. More would be bound by their launch rate.
ENOUGH_PROGRAMS = 16_384
# About as many warps as a large GPU runs at once.
WAVE = 4096
# Up to this mean bag length the output is most of a forward's traffic.
OUTPUT_BOUND_BAG = 2

# The backward. `backward/chunks.py` defines run, chunk, window, part and head.
# Loads in flight per chunk. Optimizer state that is as wide as the row leaves registers for fewer.
REDUCE_DEPTH = 4
REDUCE_DEPTH_WITH_WIDE_STATE = 2
WIDEST_ROW_PER_WARP = 256
LONGEST_WINDOW = 256
SHORTEST_PART = 8
# Each window of a launch's last half wave is split into this many parts.
LAST_PARTS = 4
MERGED_CHUNKS = 16
# With fewer windows, no run is long enough to repay the launch that merges heads.
WINDOWS_TO_MERGE = 2048
FIX_UP_WARPS = 4
# A run that spans more chunks than this is summed by all warps of a program.
LOCKSTEP_CHUNKS = 4

# The sort. `backward/merge_sort.py` defines list. Both of the first two are powers of two.
FIRST_LIST, MERGED_LISTS = 512, 4
# With more ids, or with keys that take it only two passes, the library's radix sort is faster.
MOST_MERGED_IDS, FEWEST_MERGED_BITS = 1 << 17, 17


class Tier(NamedTuple):
    """In a batch whose mean bag is this long, tables of up to this many rows are counted."""

    bag_length: int
    rows: int


# Counting pays where a bag has at least a quarter as many ids as bins.
HISTOGRAM_TIERS = (Tier(16, 64), Tier(32, 128), Tier(64, 256))
# Beside gathered features it adds four launches, which the elements that it looks up must repay.
FEWEST_COUNTED_ELEMENTS = 1 << 25
BAGS_PER_SPLIT = 256
MAX_SPLITS = 32
MAX_COUNTED_BAGS = 4
# With no more than this, three programs of the forward's matrix product fit on an SM.
MULTIPLY_REGISTERS = 168

# Dynamic tables. `dynamic/probe.py` defines block and piece.
LONGEST_MAPPED_PIECE, MOST_MAPPED_PIECES = 1024, 8
IDS_PER_SAMPLE, MOST_SCOUTS = 64, 16

# Tables in host memory. Each program takes an SM to itself, so that no other kernel's programs wait
# behind its slow loads. Eight saturate PCIe, and many more would spread over too many addresses.
PCIE_PROGRAMS = 8
PCIE_WARPS = 16
# Up to this size, a prefetch with half the programs still hides behind a step, and slows it less.
SMALL_PREFETCH_BYTES = 128 << 20
# The largest staging buffer for a module's uncached rows.
STAGING_BYTES = 1 << 30


def ceil_div(a: int, b: int) -> int:
    """Return a ÷ b, rounded up. Triton's own `cdiv` takes microseconds on the host."""
    return -(-a // b)


def width_class(dim: int) -> int:
    """Return the width of the tile for such a row. Tables of one width class share their code."""
    return max(1 << (dim - 1).bit_length(), NARROWEST_TILE)


def rows_per_load(width: int, align: int) -> int:
    """Return how many rows one load of a warp covers in the forward. A thread loads four elements,
    or eight if `align` allows."""
    return 32 * max(4, align) // width


def most_groups(align: int) -> int:
    """Return how many groups' sums fit in a thread's registers."""
    return 16 // max(4, align)


def forward_groups(bags: int, bags_per_group: int, bag_length: int, align: int) -> int:
    """Return the most groups a program can take while programs stay many and short."""
    most = min(most_groups(align), MAX_SERIAL_IDS // max(bag_length, 1))
    return max(1, min(most, bags // (bags_per_group * ENOUGH_PROGRAMS)))


def long_bag_depth(group: int) -> int:
    """Return the depth for long bags. In a large group each thread also holds that many ids."""
    return LONG_BAG_DEPTH if group <= 8 else LONG_BAG_DEPTH // 2


def most_pieces(bags: int, bag_length: int) -> int:
    """Return how many pieces of a bag to plan the grid for, a power of two. A piece should fill the
    depth, unless the bags are too few to keep the GPU busy."""
    if bags <= 2 * WAVE and bag_length > LONG_BAG_DEPTH:
        bag_length *= 4
    return 1 << log2(bag_length // LONG_BAG_DEPTH)


def forward_registers(width: int, align: int, on_host: bool) -> int | None:
    """Return the forward's register limit, or None. With 64, an SM runs as many programs as it can.
    Very narrow tiles would spill, and so would the choice between a row's slot and its table."""
    return (80 if on_host else 64) if rows_per_load(width, align) <= 4 else None


def counted_bags(bags: int) -> int:
    """Return how many bags one program counts the ids of."""
    return max(1, min(MAX_COUNTED_BAGS, bags // ENOUGH_PROGRAMS))


def window(ids: int, elements: int, narrowest: int, features: int) -> int:
    """Return how many sorted ids a window has. Each window leaves two tiles of partial sums, and a
    length of at least half a tile's `elements` keeps those under 16 bytes an id."""
    longest = LONGEST_WINDOW
    if narrowest >= WARP_ELEMENTS and features > 1:
        longest //= 2  # The programs in flight then span few features, whose gradients fit in L2.
    return max(elements // 2, 1 << log2(min(longest, ids // ENOUGH_PROGRAMS)))


class WindowParts(NamedTuple):
    """2 ** `shift` programs share a window, and 2 ** `last_shift` each of the `last_windows`."""

    shift: int
    last_shift: int
    last_windows: int


def window_parts(windows: int, chunk: int, warps: int) -> WindowParts:
    """Return how to split windows among programs. A few windows would not fill the GPU, and of
    many, the last ones would run on while it drains."""
    most = chunk // SHORTEST_PART
    everywhere = min(most, ENOUGH_PROGRAMS // windows)
    at_the_end = max(everywhere, min(most, LAST_PARTS))
    return WindowParts(log2(everywhere), log2(at_the_end), min(windows, WAVE // (2 * warps)))


def sum_depth(width: int, classes: int, gradient_bits: int) -> int:
    """Return the loads in flight per chunk on the fast path for ids that end no run, or 0 to leave
    that path out: the time to compile grows with the square of a kernel's length."""
    if width > WARP_ELEMENTS:
        return 128 // gradient_bits
    return min(8, width // 4) if classes <= 2 else 0


def walk_registers(narrowest: int, states: tuple[str, str]) -> int | None:
    """Return the walk's register limit, or None. More programs on an SM hide more latency. Narrower
    rows or wider states would spill, and with no state the compiler uses fewer by itself."""
    return (
        80 if narrowest >= WARP_ELEMENTS and "row" in states and "element" not in states else None
    )


def sorts_beside_copy(ids: int, row_bytes: int) -> bool:
    """Return whether a forward without pooling sorts its keys while it copies the rows. The copy
    must outlast the sort, and the sort must repay the host for a second stream."""
    return row_bytes >= 256 and ids * row_bytes >= 1 << 28 and ids > MOST_MERGED_IDS


def log2(number: int) -> int:
    """Return the logarithm rounded down, and at least 0."""
    return max(number, 1).bit_length() - 1


def mapped_pieces(ids: int, tile: int) -> tuple[int, int]:
    """Return a piece's raw ids, and a block's pieces. The kernels that take a block each do little
    but wait for one load after another, and so should be one wave."""
    piece = min((ids // (MOST_MAPPED_PIECES * WAVE * tile) + 1) * tile, LONGEST_MAPPED_PIECE)
    return piece, min(ids // (WAVE * piece) + 1, MOST_MAPPED_PIECES)


def scouts(ids: int, segments: int, tile: int) -> int:
    """Return how many programs sample each segment's raw ids, or 0 where that would not pay."""
    return min(ids // (segments * tile * IDS_PER_SAMPLE), MOST_SCOUTS)


def pcie_tile(dim: int, align: int) -> tuple[int, int]:
    """Return the rows and columns that a program moves at once: eight loads for each thread."""
    width = min(width_class(dim), WIDEST_ROW_PER_WARP)
    return 8 * 32 * PCIE_WARPS * min(align, 4) // max(width, 32), width


def histogram_tier(ids: int, bags: int) -> int:
    """Return how many of `HISTOGRAM_TIERS` a batch reaches."""
    return sum(1 for length, _ in HISTOGRAM_TIERS if bags > 0 and ids >= length * bags)


def splits(samples: int) -> int:
    """Return how many programs share the sum of a small table's gradient."""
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
    on_host: bool = False  # Some tables are in host memory.
    scaled: bool = False  # A sum is multiplied by `scalars[SCALE]`.
    # For a gradient's norm: touch no weight, and keep a run's state at one of its sorted positions.
    norm_only: bool = False


# Returns one object for equal traits, so that a launch finds its variant by identity.
shared_traits = cache(Traits)
