"""Gives slots to rows and takes them back, in the ledger. Their values follow by `Moves`."""

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import MISSES, WRITTEN_BACK
from recsys_kernels._triton.host.eviction import ARRIVING, BATCH, FIRST_FREE, LEAVING, MISSING
from recsys_kernels._triton.host.key_sets import KeySet, add_keys, size_of
from recsys_kernels._triton.host.ledger import FILLED, Ledger, new_history, tally
from recsys_kernels._triton.host.transfer import Moves
from recsys_kernels._triton.language import Pointer, Scalar
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.tiles import ceil_div

_MISSES, _WRITTEN_BACK = tl.constexpr(MISSES), tl.constexpr(WRITTEN_BACK)
_BLOCK = tl.constexpr(1024)
_MAX_PROGRAMS = 1024


def assign(ledger: Ledger, decision: Tensor, moves: Moves, is_ahead: bool) -> None:
    """`moves` lists the missing and the leaving keys. The rest of it is written."""
    launch(_assign, _grid(moves.arriving), (decision, ledger, moves, int(is_ahead)))


def find_changed(ledger: Ledger, changed: KeySet) -> None:
    launch(_find_changed, _grid(ledger.keys), (ledger.numbers, ledger, changed))


def mark_unchanged(ledger: Ledger, changed: KeySet, moves: Moves) -> None:
    """`moves` lists the keys that `changed` counts, as leaving. The rest of it is written."""
    launch(_mark_unchanged, _grid(moves.leaving), (changed.counts, ledger, moves))


def vacate(ledger: Ledger) -> None:
    launch(_vacate, _grid(ledger.keys), (ledger.numbers, ledger))
    ledger.numbers[FILLED.value].zero_()


def _grid(longest: Tensor) -> tuple[int, int]:
    return min(ceil_div(len(longest), _BLOCK.value), _MAX_PROGRAMS), 1


@triton.jit(do_not_specialize=["is_ahead"])
def _assign(decision: Pointer, ledger: Ledger, moves: Moves, is_ahead: Scalar) -> None:
    arriving, leaving = tl.load(decision + ARRIVING), tl.load(decision + LEAVING)
    tl.store(moves.count, arriving, tl.program_id(0) == 0)
    # A forward reads the rows that get no slot at home, which counts as a miss too.
    misses = tl.where(is_ahead != 0, arriving, tl.load(decision + MISSING))
    for first in range(tl.program_id(0) * _BLOCK, misses, tl.num_programs(0) * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        new, arrives = tl.load(moves.arriving + at, at < misses, 0), at < arriving
        old, leaves = tl.load(moves.leaving + at, at < leaving, 0), at < leaving
        place = tl.load(ledger.places + old, leaves, 0)
        slot = tl.where(leaves, place >> 1, tl.load(decision + FIRST_FREE) + at - leaving)
        has_changed = place & 1 != 0
        tl.debug_barrier()  # Several threads may have loaded one entry.
        tl.store(ledger.places + old, -1, leaves)
        tl.store(ledger.places + new, 2 * slot, arrives)
        tl.store(ledger.keys + slot, new, arrives)
        history = new_history(ledger, new, tl.load(decision + BATCH), None)
        tl.store(ledger.histories + slot, history, arrives)
        tl.store(moves.slots + at, slot, arrives)
        tl.store(moves.leaving + at, tl.where(has_changed, old, -1), arrives)
        tally(ledger, new, at < misses, _MISSES)
        tally(ledger, old, has_changed, _WRITTEN_BACK)


@triton.jit
def _find_changed(numbers: Pointer, ledger: Ledger, changed: KeySet) -> None:
    filled = tl.load(numbers + FILLED)
    for first in range(tl.program_id(0) * _BLOCK, filled, tl.num_programs(0) * _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        key = tl.load(ledger.keys + slot, slot < filled, 0)
        add_keys(changed, key, tl.load(ledger.places + key, slot < filled, 0) & 1 != 0)


@triton.jit
def _mark_unchanged(changed: Pointer, ledger: Ledger, moves: Moves) -> None:
    count = size_of(changed)
    tl.store(moves.count, count, tl.program_id(0) == 0)
    for first in range(tl.program_id(0) * _BLOCK, count, tl.num_programs(0) * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        key = tl.load(moves.leaving + at, at < count, 0)
        slot = tl.load(ledger.places + key, at < count, 0) >> 1
        tl.store(ledger.places + key, 2 * slot, at < count)
        tl.store(moves.slots + at, slot, at < count)
        tally(ledger, key, at < count, _WRITTEN_BACK)


@triton.jit
def _vacate(numbers: Pointer, ledger: Ledger) -> None:
    filled = tl.load(numbers + FILLED)
    for first in range(tl.program_id(0) * _BLOCK, filled, tl.num_programs(0) * _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        tl.store(ledger.places + tl.load(ledger.keys + slot, slot < filled, 0), -1, slot < filled)
