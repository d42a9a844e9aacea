"""What is known of each slot, and of the traffic so far.

A hand goes round the keys, and evicts the rows that are due. A new row is due when the hand next
passes it, and each later batch that wants it puts that off by two rounds. So the rows that leave
together are neighbours at home, which makes them quick to write. A row gone cold leaves in time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._backend import TRAFFIC
from recsys_kernels._triton.addresses import PAGE, PAGE_TABLE
from recsys_kernels._triton.language import Mask, Pointer, Scalar, Tile

FILLED, CLOCK, HAND, NUMBERS = map(tl.constexpr, range(4))
_TRAFFIC = tl.constexpr(TRAFFIC)
# The hand is its round and its place in it. Rounds and the clock wrap, which at worst spares a row.
_PLACE_BITS, _ROUND_BITS, _TICKS = tl.constexpr(16), tl.constexpr(15), tl.constexpr(1 << 16)
_LAST_PLACE, _LAST_ROUND = tl.constexpr((1 << 16) - 1), tl.constexpr((1 << 15) - 1)
_ROUNDS_A_USE, _MOST_ROUNDS = tl.constexpr(2), tl.constexpr(8)
_NO_TABLE = tl.constexpr(1 << 30)


class Ledger(NamedTuple):
    """The host fills it with tensors. Slots fill from the first on, and are emptied all at once."""

    places: Pointer  # As in `addresses.py`.
    keys: Pointer  # [slots]
    histories: Pointer  # [slots]: the last batch that wanted its row, and the round it is due in.
    numbers: Pointer  # `FILLED` slots, the `CLOCK` of the last forward's batch, and the `HAND`.
    no_key: Scalar
    page_table: Pointer
    page_shift: Scalar
    traffic: Pointer  # [tables, TRAFFIC]


@triton.jit
def next_batch(ledger: Ledger) -> Scalar:
    return (tl.load(ledger.numbers + CLOCK) + 1) % _TICKS


@triton.jit
def age_of(history: Tile, batch: Scalar) -> Tile:
    return (batch - (history >> _ROUND_BITS)) & (_TICKS - 1)


@triton.jit
def wait_of(ledger: Ledger, key: Tile, history: Tile, hand: Scalar) -> Tile:
    """How far the hand has to go until a row is due, or 0 if it is overdue."""
    wait = (history << _PLACE_BITS) + _place(ledger, key) - hand
    return tl.maximum(wait << 1 >> 1, 0)


@triton.jit
def new_history(ledger: Ledger, key: Tile, batch: Scalar, earlier: Tile) -> Tile:
    """Of a row that this batch wants. `earlier` is None if it has just arrived."""
    hand = tl.load(ledger.numbers + HAND)
    due = (hand - _place(ledger, key) + _LAST_PLACE) >> _PLACE_BITS
    if earlier is not None:
        spare_rounds = wait_of(ledger, key, earlier, hand) >> _PLACE_BITS
        due += tl.minimum(spare_rounds + _ROUNDS_A_USE, _MOST_ROUNDS)
    return (batch << _ROUND_BITS) + (due & _LAST_ROUND)


@triton.jit
def _place(ledger: Ledger, key: Tile) -> Tile:
    return (key.to(tl.float32) * (_LAST_PLACE * 1.0 / ledger.no_key)).to(tl.int32)


@triton.jit
def tally(ledger: Ledger, key: Tile, mask: Mask, KIND: tl.constexpr) -> None:
    """Count these keys, each for its table. Neighbouring keys have few tables among them."""
    page = ledger.page_table + (key >> ledger.page_shift) * PAGE
    tables = tl.load(page + PAGE_TABLE, mask, _NO_TABLE).to(tl.int32)
    table = tl.min(tables)
    while table != _NO_TABLE:
        rows = tl.sum((tables == table).to(tl.int32)).to(tl.int64)
        tl.atomic_add(ledger.traffic + table * _TRAFFIC + KIND, rows, sem="relaxed")
        table = tl.min(tl.where(tables > table, tables, _NO_TABLE))
