"""Which rows give up their slots: those that the hand reaches first.

How far it must go is not known beforehand. A histogram of the slots' waits tells, with no sort.
"""

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton.host.key_sets import KeySet, add_keys, size_of
from recsys_kernels._triton.host.ledger import (
    CLOCK,
    FILLED,
    HAND,
    Ledger,
    age_of,
    next_batch,
    wait_of,
)
from recsys_kernels._triton.language import Pointer, Scalar, Tile
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.tiles import ceil_div

_RANKS = tl.constexpr(64)
# A decision is the histogram, and then these.
MISSING, ARRIVING, LEAVING, FIRST_FREE, BATCH, _OLD_HAND, _THRESHOLD, _TIES, DECISION = (
    tl.constexpr(_RANKS.value + at) for at in range(9)
)
# The bits of a float32 give four ranks to each doubling of the wait, from the shortest on.
_SHORTEST_WAIT, _RANK_SHIFT = tl.constexpr(16), tl.constexpr(21)
_HIGHEST = tl.constexpr((127 + 4) * 4 + _RANKS.value - 1)
_BLOCK = tl.constexpr(2048)
_MAX_PROGRAMS = 1024


def decide(
    ledger: Ledger, missing: KeySet, leaving: KeySet, decision: Tensor, is_ahead: bool
) -> None:
    """Work out how many missing rows get a slot, and add those that must leave to `leaving`.

    The batch's own rows stay. So do the last forward's if `is_ahead`, and otherwise the clock
    advances. `decision` is `[DECISION]`, and zero.
    """
    slots = len(ledger.keys)
    grid = min(ceil_div(slots, _BLOCK.value), _MAX_PROGRAMS), 1
    arguments = decision, ledger, missing.counts, slots, int(is_ahead)
    launch(_count_ranks, grid, arguments)
    launch(_decide, (1, 1), arguments)
    launch(_choose, grid, (decision, ledger, leaving, int(is_ahead)))


@triton.jit
def _rank(
    ledger: Ledger, slot: Tile, filled: Scalar, batch: Scalar, hand: Scalar, is_ahead: Scalar
) -> Tile:
    """The highest leaves first, and 0 never."""
    history = tl.load(ledger.histories + slot, slot < filled, 0)
    wait = wait_of(ledger, tl.load(ledger.keys + slot, slot < filled, 0), history, hand)
    bits = tl.maximum(wait, _SHORTEST_WAIT).to(tl.float32).to(tl.int32, bitcast=True)
    rank = tl.maximum(-(bits >> _RANK_SHIFT) + _HIGHEST, 1)
    return tl.where((slot < filled) & (age_of(history, batch) > is_ahead), rank, 0)


@triton.jit(do_not_specialize=["slots", "is_ahead"])
def _count_ranks(
    decision: Pointer, ledger: Ledger, missing: Pointer, slots: Scalar, is_ahead: Scalar
) -> None:
    filled = tl.load(ledger.numbers + FILLED)
    if size_of(missing) <= slots - filled:
        return
    counts = tl.zeros([_RANKS], tl.int32)
    batch, hand = next_batch(ledger), tl.load(ledger.numbers + HAND)
    for first in range(tl.program_id(0) * _BLOCK, filled, tl.num_programs(0) * _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        counts += tl.histogram(_rank(ledger, slot, filled, batch, hand, is_ahead), _RANKS)
    tl.atomic_add(decision + tl.arange(0, _RANKS), counts, counts > 0, sem="relaxed")


@triton.jit(do_not_specialize=["slots", "is_ahead"])
def _decide(
    decision: Pointer, ledger: Ledger, missing: Pointer, slots: Scalar, is_ahead: Scalar
) -> None:
    ranks = tl.arange(0, _RANKS)
    counts = tl.load(decision + ranks, ranks > 0, 0)
    filled, batch, wanted = tl.load(ledger.numbers + FILLED), next_batch(ledger), size_of(missing)
    fresh = tl.minimum(wanted, slots - filled)
    leaving = tl.minimum(wanted - fresh, tl.sum(counts))
    higher = tl.sum(counts) - tl.cumsum(counts, 0)
    threshold = tl.max(tl.where(higher + counts >= leaving, ranks, 0))
    shortest = ((-threshold + _HIGHEST) << _RANK_SHIFT).to(tl.float32, bitcast=True).to(tl.int32)
    hand = tl.load(ledger.numbers + HAND)
    tl.debug_barrier()  # Every warp has read the numbers.
    tl.store(decision + MISSING, wanted)
    tl.store(decision + ARRIVING, fresh + leaving)
    tl.store(decision + LEAVING, leaving)
    tl.store(decision + FIRST_FREE, filled)
    tl.store(decision + BATCH, batch)
    tl.store(decision + _OLD_HAND, hand)
    tl.store(decision + _THRESHOLD, threshold)
    tl.store(decision + _TIES, leaving - tl.sum(tl.where(ranks == threshold, higher, 0)))
    tl.store(ledger.numbers + FILLED, filled + fresh)
    tl.store(ledger.numbers + HAND, hand + shortest, threshold < _RANKS - 1)
    if is_ahead == 0:
        tl.store(ledger.numbers + CLOCK, batch)


@triton.jit(do_not_specialize=["is_ahead"])
def _choose(decision: Pointer, ledger: Ledger, leaving: KeySet, is_ahead: Scalar) -> None:
    """All rows above the threshold leave, and of those at it the first to be found."""
    if tl.load(decision + LEAVING) == 0:
        return
    filled, batch = tl.load(decision + FIRST_FREE), tl.load(decision + BATCH)
    hand, threshold = tl.load(decision + _OLD_HAND), tl.load(decision + _THRESHOLD)
    for first in range(tl.program_id(0) * _BLOCK, filled, tl.num_programs(0) * _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        rank = _rank(ledger, slot, filled, batch, hand, is_ahead)
        ties = (rank == threshold).to(tl.int32)
        left = tl.atomic_add(decision + _TIES, -tl.sum(ties), sem="relaxed")
        leaves = (rank > threshold) | ((ties != 0) & (tl.cumsum(ties, 0) <= left))
        add_keys(leaving, tl.load(ledger.keys + slot, leaves, 0), leaves)
