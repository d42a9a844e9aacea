"""What is known of each slot, and of the traffic so far."""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._backend import TRAFFIC
from recsys_kernels._triton.backward.update import PAGE, PAGE_TABLE
from recsys_kernels._triton.kinds import Mask, Pointer, Scalar, Tile

FILLED, CLOCK = tl.constexpr(0), tl.constexpr(1)
_TRAFFIC = tl.constexpr(TRAFFIC)
_USE_BITS, _MOST_USES = tl.constexpr(4), tl.constexpr(15)
# The clock wraps. At worst that makes a row look young that has been unused for this many batches.
_TICKS = tl.constexpr(1 << 27)
_NO_TABLE = tl.constexpr(1 << 30)


class Ledger(NamedTuple):
    """The host fills it with tensors. Slots fill from the first on, and are emptied all at once."""

    places: Pointer  # As in `addresses.py`.
    keys: Pointer  # [slots]
    histories: Pointer  # [slots]: the last batch that wanted its row, and how many have.
    numbers: Pointer  # `FILLED` slots, and the `CLOCK`: the number of the last forward's batch.
    page_table: Pointer
    page_shift: Scalar
    traffic: Pointer  # [tables, TRAFFIC], in rows.


@triton.jit
def next_batch(ledger: Ledger) -> Scalar:
    return (tl.load(ledger.numbers + CLOCK) + 1) % _TICKS


@triton.jit
def age_and_uses(history: Tile, batch: Scalar) -> tuple[Tile, Tile]:
    return (batch - (history >> _USE_BITS)) & (_TICKS - 1), history & _MOST_USES


@triton.jit
def history_of(batch: Scalar, uses: Tile) -> Tile:
    return (batch << _USE_BITS) + tl.minimum(uses, _MOST_USES)


@triton.jit
def tally(ledger: Ledger, key: Tile, mask: Mask, KIND: tl.constexpr) -> None:
    """Count these rows, each for its table. Neighbouring keys have few tables among them."""
    page = ledger.page_table + (key >> ledger.page_shift) * PAGE
    tables = tl.load(page + PAGE_TABLE, mask, _NO_TABLE).to(tl.int32)
    table = tl.min(tables)
    while table != _NO_TABLE:
        rows = tl.sum((tables == table).to(tl.int32)).to(tl.int64)
        tl.atomic_add(ledger.traffic + table * _TRAFFIC + KIND, rows, sem="relaxed")
        table = tl.min(tl.where(tables > table, tables, _NO_TABLE))
