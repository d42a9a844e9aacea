"""Which row each slot contains, and which rows to evict: CLOCK in key order.

The hand sweeps over the keys, not the slots, so rows that are evicted together are neighbours in
host memory, which makes them quick to write back. A new row is due for eviction when the hand next
passes it. Each later batch that uses the row adds two sweeps, up to eight.

How far the hand must move to free enough slots is not known beforehand. A histogram of the rows'
distances from the hand tells, with no sort.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import TRAFFIC
from recsys_kernels._triton.addresses import PAGE, PAGE_TABLE
from recsys_kernels._triton.host.interrupts import Launch, is_repeat
from recsys_kernels._triton.host.key_sets import KeySet, add_keys, size_of
from recsys_kernels._triton.language import Mask, Pointer, Scalar, Tile
from recsys_kernels._triton.tiles import ceil_div

# The entries of `Directory.counters`: the filled slots, the last forward's batch and the hand.
FILLED, LAST_BATCH, HAND, COUNTERS = map(tl.constexpr, range(4))
# The hand is the number of its sweep, above its position within the sweep. The numbers of sweeps
# and batches wrap around, which at worst spares a row.
_POSITION_BITS, _SWEEP_BITS, _BATCHES = tl.constexpr(16), tl.constexpr(15), tl.constexpr(1 << 16)
_LAST_POSITION, _LAST_SWEEP = tl.constexpr((1 << 16) - 1), tl.constexpr((1 << 15) - 1)
_SWEEPS_PER_USE, _MOST_SWEEPS = tl.constexpr(2), tl.constexpr(8)

# A row's priority for eviction falls as its distance from the hand grows. The leading bits of the
# distance as a float32 give four priorities to each doubling, from the shortest distance on.
_PRIORITIES = tl.constexpr(64)
_SHORTEST_DISTANCE, _PRIORITY_SHIFT = tl.constexpr(16), tl.constexpr(21)
_PRIORITY_BIAS = tl.constexpr((127 + 4) * 4 + _PRIORITIES.value - 1)
# A decision is `DECISION` int32s: the histogram of priorities, and then these.
MISSING, ARRIVING, LEAVING, FIRST_FREE, BATCH, _OLD_HAND, _THRESHOLD, _TIES, DECISION = (
    tl.constexpr(_PRIORITIES.value + index) for index in range(9)
)

_TRAFFIC = tl.constexpr(TRAFFIC)
_NO_TABLE = tl.constexpr(1 << 30)
_BLOCK = tl.constexpr(2048)
_MAX_PROGRAMS = 1024


class Directory(NamedTuple):
    """What is known of each slot. Slots fill from the first on, and are emptied all at once."""

    slot_map: Pointer  # [keys], as `addresses.py` describes it.
    keys: Pointer  # [slots]: the key of its row.
    histories: Pointer  # [slots]: the last batch to use its row, above the sweep it is due in.
    counters: Pointer  # [COUNTERS]
    no_key: Scalar
    page_table: Pointer
    page_shift: Scalar
    traffic: Pointer  # [tables, TRAFFIC]


def choose_evictions(
    directory: Directory, missing: KeySet, leaving: KeySet, decision: Tensor, is_prefetch: bool
) -> list[Launch]:
    """Return the launches that decide how many missing rows get a slot, and which rows leave.

    Args:
        directory: Its counters are advanced. Rows that this batch uses are never evicted.
        missing: The keys that this batch uses and that have no slot.
        leaving: Empty. It gets the keys to evict.
        decision: `[DECISION]` zeros, which are filled in.
        is_prefetch: Spare the last forward's rows too, and do not count this as a batch.
    """
    slots = len(directory.keys)
    grid = min(ceil_div(slots, _BLOCK.value), _MAX_PROGRAMS), 1
    arguments = decision, directory, missing.counts, slots, int(is_prefetch)
    return [
        Launch(_count_priorities, grid, arguments),
        Launch(_decide, (1, 1), arguments),
        Launch(_choose, grid, (decision, directory, leaving, int(is_prefetch))),
    ]


@triton.jit
def next_batch(directory: Directory) -> Scalar:
    """Return the number of the batch after the last forward's."""
    return (tl.load(directory.counters + LAST_BATCH) + 1) % _BATCHES


@triton.jit
def age_of(history: Tile, batch: Scalar) -> Tile:
    """Return how many batches before `batch` each row was last used."""
    return (batch - (history >> _SWEEP_BITS)) & (_BATCHES - 1)


@triton.jit
def new_history(directory: Directory, key: Tile, batch: Scalar, earlier: Tile) -> Tile:
    """Return the history of rows that `batch` uses. `earlier` is None if they have just arrived."""
    hand = tl.load(directory.counters + HAND)
    due = (hand - _position(directory, key) + _LAST_POSITION) >> _POSITION_BITS
    if earlier is not None:
        spare_sweeps = _distance(directory, key, earlier, hand) >> _POSITION_BITS
        due += tl.minimum(spare_sweeps + _SWEEPS_PER_USE, _MOST_SWEEPS)
    return (batch << _SWEEP_BITS) + (due & _LAST_SWEEP)


@triton.jit
def count_traffic(directory: Directory, key: Tile, mask: Mask, KIND: tl.constexpr) -> None:
    """Add these keys to column `KIND` of their tables' traffic. Neighbouring keys belong to few
    tables, so a loop over those takes far fewer atomics than one for each key."""
    page = directory.page_table + (key >> directory.page_shift) * PAGE
    tables = tl.load(page + PAGE_TABLE, mask, _NO_TABLE).to(tl.int32)
    table = tl.min(tables)
    while table != _NO_TABLE:
        rows = tl.sum((tables == table).to(tl.int32)).to(tl.int64)
        tl.atomic_add(directory.traffic + table * _TRAFFIC + KIND, rows, sem="relaxed")
        table = tl.min(tl.where(tables > table, tables, _NO_TABLE))


@triton.jit
def _position(directory: Directory, key: Tile) -> Tile:
    """Return where in a sweep the hand passes each key."""
    return (key.to(tl.float32) * (_LAST_POSITION * 1.0 / directory.no_key)).to(tl.int32)


@triton.jit
def _distance(directory: Directory, key: Tile, history: Tile, hand: Scalar) -> Tile:
    """Return how far the hand must move until each row is due, or 0 if it is overdue."""
    distance = (history << _POSITION_BITS) + _position(directory, key) - hand
    return tl.maximum(distance << 1 >> 1, 0)


@triton.jit
def _priority(
    directory: Directory,
    slot: Tile,
    filled: Scalar,
    batch: Scalar,
    hand: Scalar,
    is_prefetch: Scalar,
) -> Tile:
    """Return each slot's priority for eviction. The highest leaves first, and 0 never does."""
    history = tl.load(directory.histories + slot, slot < filled, 0)
    distance = _distance(directory, tl.load(directory.keys + slot, slot < filled, 0), history, hand)
    bits = tl.maximum(distance, _SHORTEST_DISTANCE).to(tl.float32).to(tl.int32, bitcast=True)
    priority = tl.maximum(-(bits >> _PRIORITY_SHIFT) + _PRIORITY_BIAS, 1)
    return tl.where((slot < filled) & (age_of(history, batch) > is_prefetch), priority, 0)


@triton.jit(do_not_specialize=["slots", "is_prefetch", "ticket"])
def _count_priorities(
    decision: Pointer,
    directory: Directory,
    missing: Pointer,
    slots: Scalar,
    is_prefetch: Scalar,
    progress: Pointer,
    ticket: Scalar,
) -> None:
    """Write the histogram of priorities, unless the free slots are enough."""
    if is_repeat(progress, ticket):
        return
    filled = tl.load(directory.counters + FILLED)
    if size_of(missing) <= slots - filled:
        return
    counts = tl.zeros([_PRIORITIES], tl.int32)
    batch, hand = next_batch(directory), tl.load(directory.counters + HAND)
    for first in range(tl.program_id(0) * _BLOCK, filled, tl.num_programs(0) * _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        priority = _priority(directory, slot, filled, batch, hand, is_prefetch)
        counts += tl.histogram(priority, _PRIORITIES)
    tl.atomic_add(decision + tl.arange(0, _PRIORITIES), counts, counts > 0, sem="relaxed")


@triton.jit(do_not_specialize=["slots", "is_prefetch", "ticket"])
def _decide(
    decision: Pointer,
    directory: Directory,
    missing: Pointer,
    slots: Scalar,
    is_prefetch: Scalar,
    progress: Pointer,
    ticket: Scalar,
) -> None:
    """In one program, find the lowest priority that must leave, and move the hand that far."""
    if is_repeat(progress, ticket):
        return
    priorities = tl.arange(0, _PRIORITIES)
    counts = tl.load(decision + priorities, priorities > 0, 0)
    filled, batch = tl.load(directory.counters + FILLED), next_batch(directory)
    wanted = size_of(missing)
    fresh = tl.minimum(wanted, slots - filled)
    leaving = tl.minimum(wanted - fresh, tl.sum(counts))
    higher = tl.sum(counts) - tl.cumsum(counts, 0)
    threshold = tl.max(tl.where(higher + counts >= leaving, priorities, 0))
    bits = (-threshold + _PRIORITY_BIAS) << _PRIORITY_SHIFT
    shortest = bits.to(tl.float32, bitcast=True).to(tl.int32)
    hand = tl.load(directory.counters + HAND)
    tl.debug_barrier()  # Every warp has read the counters before one of them stores.
    tl.store(decision + MISSING, wanted)
    tl.store(decision + ARRIVING, fresh + leaving)
    tl.store(decision + LEAVING, leaving)
    tl.store(decision + FIRST_FREE, filled)
    tl.store(decision + BATCH, batch)
    tl.store(decision + _OLD_HAND, hand)
    tl.store(decision + _THRESHOLD, threshold)
    tl.store(decision + _TIES, leaving - tl.sum(tl.where(priorities == threshold, higher, 0)))
    tl.store(directory.counters + FILLED, filled + fresh)
    tl.store(directory.counters + HAND, hand + shortest, threshold < _PRIORITIES - 1)
    if is_prefetch == 0:
        tl.store(directory.counters + LAST_BATCH, batch)


@triton.jit(do_not_specialize=["is_prefetch", "ticket"])
def _choose(
    decision: Pointer,
    directory: Directory,
    leaving: KeySet,
    is_prefetch: Scalar,
    progress: Pointer,
    ticket: Scalar,
) -> None:
    """Add to `leaving` all rows above the threshold, and the first to be found of those at it."""
    if is_repeat(progress, ticket):
        return
    if tl.load(decision + LEAVING) == 0:
        return
    filled, batch = tl.load(decision + FIRST_FREE), tl.load(decision + BATCH)
    hand, threshold = tl.load(decision + _OLD_HAND), tl.load(decision + _THRESHOLD)
    for first in range(tl.program_id(0) * _BLOCK, filled, tl.num_programs(0) * _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        priority = _priority(directory, slot, filled, batch, hand, is_prefetch)
        ties = (priority == threshold).to(tl.int32)
        left = tl.atomic_add(decision + _TIES, -tl.sum(ties), sem="relaxed")
        leaves = (priority > threshold) | ((ties != 0) & (tl.cumsum(ties, 0) <= left))
        add_keys(leaving, tl.load(directory.keys + slot, leaves, 0), leaves)
