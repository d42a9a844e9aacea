"""Gives a step's new ids their rows, and starts those rows afresh.

One kernel does both, so a call that is interrupted leaves no id with another's values.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import MapTensors
from recsys_kernels._triton import addresses
from recsys_kernels._triton.addresses import TableTensors, locate, offset_of, row_dim
from recsys_kernels._triton.dynamic import index, probe
from recsys_kernels._triton.dynamic.index import NO_ID, SPEC, mix
from recsys_kernels._triton.dynamic.misses import HASHES, LANES, counters_of, listed, own_block
from recsys_kernels._triton.dynamic.probe import STEP, SUMMARY, Work, area, count
from recsys_kernels._triton.dynamic.victims import GROUP
from recsys_kernels._triton.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    follow_previous_kernel,
    tile_columns,
)

_INSERTED, _EVICTED, _TURNED_AWAY, _CROWDED_OUT = map(
    tl.constexpr, (layout.INSERTED, layout.EVICTED, layout.TURNED_AWAY, layout.CROWDED_OUT)
)
_COLUMN_STEP, _FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, layout.COLUMN_FACTORS)
_RANDOM_BITS, _UNIT = tl.constexpr(layout.RANDOM_BITS), tl.constexpr(2.0**-layout.RANDOM_BITS)
_DRAWN_ROWS, _DRAWN_COLUMNS = tl.constexpr(8), tl.constexpr(32)


class _Supply(NamedTuple):
    """A table's rows for a step's new ids: the unused ones, and then the victims."""

    filled: Scalar
    capacity: Scalar
    victims: Pointer


@triton.jit
def _rows_for(work: Work, supply: _Supply, block: Tile, rank: Tile, enters: Mask) -> Tile:
    """Return the row of each new id, given its rank in its block, or -1."""
    row = supply.filled + tl.load(work.summaries + block * SUMMARY + probe.EARLIER, enters) + rank
    turn = row - supply.capacity
    evicts = enters & (turn >= 0) & (turn < tl.cdiv(supply.capacity, GROUP) * GROUP)
    return tl.where(enters & (turn < 0), row, tl.load(supply.victims + turn, evicts, -1))


@triton.jit(do_not_specialize=["ids"])
def place(
    ids: Pointer,
    rows: Pointer,
    maps: MapTensors,
    work: Work,
    tables: TableTensors,
    first_keys: Pointer,
    TRAITS: tl.constexpr,
    COUNTS_TIMES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the rows of one block's misses, and start those of its admitted leaders."""
    follow_previous_kernel(PDL)
    table, missed = own_block(work)
    if missed == 0:
        return
    block, spec, step = tl.program_id(0), maps.specs + table * SPEC, work.steps + table * STEP
    victims = area(work, probe.VICTIMS, tl.load(step + probe.FIRST_BLOCK))
    capacity = tl.load(spec + index.ROWS).to(tl.int32)
    supply = _Supply(tl.load(step + probe.WAS_FILLED), capacity, victims)
    admitted = tl.load(work.summaries + block * SUMMARY + probe.ADMITTED)

    for first in range(0, missed, LANES):
        turn = first + tl.arange(0, LANES)
        position, given = listed(ids, work, probe.MISSES, turn, missed)
        leader = tl.load(area(work, probe.LEADERS, block) + turn, turn < missed, -1)
        rank = tl.load(area(work, probe.RANKS, 0) + leader, turn < missed, -1)
        row = _rows_for(work, supply, rank // work.block_ids, rank % work.block_ids, rank >= 0)
        tl.store(rows + position, row, turn < missed)
        count(maps, table, _TURNED_AWAY, (turn < missed) & (row < 0))
        count(maps, table, _CROWDED_OUT, (rank >= 0) & (row < 0))
        if COUNTS_TIMES:
            waits = (leader == position) & (rank < 0)
            for each in tl.static_range(HASHES):
                tl.atomic_max(counters_of(maps, spec, given, each), -1 - rank, waits, sem="relaxed")

    for first in range(0, admitted, LANES):
        turn = first + tl.arange(0, LANES)
        position, given = listed(ids, work, probe.PLACED, turn, admitted)
        row = _rows_for(work, supply, block + turn * 0, turn, turn < admitted)
        usage = tl.load(step + probe.NOW) + tl.zeros([LANES], tl.int64)
        if COUNTS_TIMES:
            times = tl.load(area(work, probe.TIMES, 0) + position, row >= 0, 0)
            usage |= tl.minimum(times, probe.MOST_USES) * tl.load(spec + index.IS_LFU) << 32
        _hand_over(maps, table, tl.load(step + probe.ALIVE_FROM), row, given, usage)

    for first in range(0, admitted, _DRAWN_ROWS):
        turn = first + tl.arange(0, _DRAWN_ROWS)[:, None]
        _, given = listed(ids, work, probe.PLACED, turn, admitted)
        row = _rows_for(work, supply, block + turn * 0, turn, turn < admitted)
        _draw(tables, spec, given, tl.load(first_keys + table) + row, row >= 0, TRAITS)


@triton.jit
def _hand_over(
    maps: MapTensors, table: Scalar, alive_from: Scalar, rows: Tile, ids: Tile, usage: Tile
) -> None:
    """Take each row that is not -1 from its id, if it has one, and give it to one of `ids`."""
    own, live = index.index_of(maps, maps.specs + table * SPEC), rows >= 0
    records = index.records_of(own, rows)
    old, old_usage = index.load_pairs(records, live)
    had_id = live & (old != NO_ID)
    count(maps, table, _INSERTED, live)
    count(maps, table, _EVICTED, had_id & (old_usage.to(tl.int32) >= alive_from))
    index.remove(own, old, rows, had_id)
    tl.store(records, ids, live)
    tl.store(records + 1, usage, live)
    index.add(own, ids, rows, live)


@triton.jit
def _random_bits(seeds: Tile, columns: Tile) -> Tile:
    """Return what `_id_layout.random_bits` does."""
    bits = seeds.to(tl.uint32) + columns.to(tl.uint32) * _COLUMN_STEP
    bits = (bits ^ bits >> 16) * _FIRST_FACTOR ^ (seeds >> 32).to(tl.uint32)
    return (bits ^ bits >> 15) * _SECOND_FACTOR >> 32 - _RANDOM_BITS


@triton.jit
def _draw(
    tables: TableTensors, spec: Pointer, ids: Tile, key: Tile, live: Mask, TRAITS: tl.constexpr
) -> None:
    """Draw the weights of a column of rows, and zero their optimizer state."""
    dim = row_dim(tables, key, live, TRAITS) + tl.zeros(key.shape, tl.int32)
    address, row = locate(tables, key, dim, live, TRAITS, True)
    low = tl.load(spec + index.LOW).to(tl.float64, bitcast=True)
    unit = tl.load(spec + index.SPAN).to(tl.float64, bitcast=True) * _UNIT
    seeds = mix(ids ^ tl.load(spec + index.SALT))
    first_column = tl.load(spec + index.FIRST_COLUMN).to(tl.int32)
    weights = offset_of(tables.weights, tables.memories, address, addresses.WEIGHTS, TRAITS)
    if TRAITS.momentum1 == "row":
        tl.store(tables.momentum1 + row, 0.0, live)
    if TRAITS.momentum2 == "row":
        tl.store(tables.momentum2 + row, 0.0, live)
    for first in range(0, tl.max(dim), _DRAWN_COLUMNS):
        column = first + tile_columns(_DRAWN_COLUMNS)
        mask = live & (column < dim)
        # The product is exact in float64, so a fused multiply-add rounds as the CPU does.
        values = low + unit * _random_bits(seeds, first_column + column).to(tl.float64)
        tl.store(tables.weights + weights + column, values.to(tl.float32), mask)
        if TRAITS.momentum1 == "element":
            at = offset_of(tables.momentum1, tables.memories, address, addresses.MOMENTUM1, TRAITS)
            tl.store(tables.momentum1 + at + column, 0.0, mask)
        if TRAITS.momentum2 == "element":
            at = offset_of(tables.momentum2, tables.memories, address, addresses.MOMENTUM2, TRAITS)
            tl.store(tables.momentum2 + at + column, 0.0, mask)
