"""Every tile size and threshold, as a rule of the shapes. Nothing is tuned at run time."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

# One warp's load: 32 threads, four elements each. Narrow rows share it, so no thread idles.
WARP_ELEMENTS = 128
NARROWEST_TILE = 8

# Forward. A group is the bags that fill one load of a warp, and a depth is the loads in flight.
MAX_GROUPS = 4
LONG_BAG_DEPTH = 8
SHORT_BAG_DEPTH = 2
# Several waves of one-warp programs on a large GPU. More would be bound by their launch rate.
ENOUGH_PROGRAMS = 16_384

# Backward; `backward/chunks.py` has the words.
# Loads in flight per chunk: state that is as wide as the row takes the registers.
REDUCE_DEPTH = 4
REDUCE_DEPTH_WITH_WIDE_STATE = 2
WIDEST_ROW_PER_WARP = 256
LONGEST_WINDOW = 256
FIX_UP_WARPS = 4
# A run that spans more chunks than this is summed by a whole program.
LOCKSTEP_CHUNKS = 4


class Tier(NamedTuple):
    """In a batch whose mean bag is this long, tables of up to this many rows are counted."""

    bag_length: int
    rows: int


# Counting pays where a bag has at least a quarter as many ids as bins.
HISTOGRAM_TIERS = (Tier(16, 64), Tier(32, 128), Tier(64, 256))
COUNTED_BAGS_PER_PROGRAM = 4
BAGS_PER_SPLIT = 256
MAX_SPLITS = 32


def ceil_div(a: int, b: int) -> int:
    # Triton's own `cdiv` takes microseconds on the host.
    return -(-a // b)


def width_class(dim: int) -> int:
    """The width of the tile that holds such a row. Tables of one class share their code."""
    return max(1 << (dim - 1).bit_length(), NARROWEST_TILE)


def forward_groups(bags: int, bags_per_group: int) -> int:
    """Groups that one program takes: as many as leave the GPU enough programs."""
    return max(1, min(MAX_GROUPS, bags // (bags_per_group * ENOUGH_PROGRAMS)))


def window(ids: int, elements: int) -> int:
    """Sorted positions per program. Each leaves two tiles of partial sums, so at least half a
    tile's elements keep those under 16 bytes an id."""
    shortest = min(elements // 2, LONGEST_WINDOW)
    return min(2 * shortest, LONGEST_WINDOW) if ids >= shortest * ENOUGH_PROGRAMS else shortest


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
    mean: bool
    momentum1: str  # A state is kept per "row" or per "element", or is "".
    momentum2: str
    limits_norm: bool
    stochastic_rounding: bool


# Equal traits are one object, so that a launch finds its variant without comparing fields.
shared_traits = cache(Traits)
