"""Frees rows for a step's new ids, and starts those rows afresh."""

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import MapTensors
from recsys_kernels._triton import addresses
from recsys_kernels._triton.addresses import TableTensors, locate, offset_of, row_dim
from recsys_kernels._triton.dynamic import index, probe
from recsys_kernels._triton.dynamic.index import NO_ID, SPEC, below, mix
from recsys_kernels._triton.dynamic.misses import LANES, earlier_ids
from recsys_kernels._triton.dynamic.probe import BLOCK, STEP, SUMMARY, Work, area
from recsys_kernels._triton.language import Mask, Pointer, Scalar, Tile, tile_columns

_GROUP, _RUN, _VICTIMS = map(tl.constexpr, (layout.GROUP, layout.RUN, layout.VICTIMS))
_STAMP_SHIFT, _USES_SHIFT = tl.constexpr(layout.STAMP_SHIFT), tl.constexpr(layout.USES_SHIFT)
_RANDOM_BITS, _EVICTED = tl.constexpr(layout.RANDOM_BITS), tl.constexpr(layout.EVICTED)
_UNIT = tl.constexpr(2.0**-layout.RANDOM_BITS)
_NO_SCORE, _COLUMNS = tl.constexpr(2**63 - 1), tl.constexpr(16)


@triton.jit(do_not_specialize=["blocks"])
def make_room(rows: Pointer, maps: MapTensors, work: Work, blocks: Scalar) -> None:
    """Evict, and clear the sketches that are due. The grid is `[shares, tables]`.

    The last table is static, so one of its programs numbers the new ids instead.
    """
    table, lanes = tl.program_id(1), tl.arange(0, _GROUP)
    spec, step = maps.specs + table * SPEC, work.steps + table * STEP
    if table == tl.num_programs(1) - 1 and tl.program_id(0) == 0:
        total = 0
        for first in range(0, blocks + 1, _GROUP):
            summary = work.summaries + (first + lanes) * SUMMARY
            admitted = tl.load(summary + probe.ADMITTED, first + lanes < blocks, 0)
            earlier = total + tl.cumsum(admitted) - admitted
            tl.store(summary + probe.EARLIER, earlier, first + lanes <= blocks)
            total += tl.sum(admitted)
    if tl.load(step + probe.CLEARS) != 0:
        sketch = maps.sightings + tl.load(spec + index.FIRST_COUNTER)
        counters = tl.load(spec + index.COUNTERS)
        for start in range(tl.program_id(0) * _GROUP, counters, tl.num_programs(0) * _GROUP):
            tl.store(sketch + start + lanes, 0, start + lanes < counters)
    new = tl.load(step + probe.NEW)
    if new > 0:
        capacity, filled = tl.load(spec + index.ROWS).to(tl.int32), tl.load(step + probe.WAS_FILLED)
        free, groups = tl.minimum(new, capacity - filled), tl.cdiv(capacity, _GROUP)
        tl.store(maps.status + table * probe.STATUS + probe.FILLED, filled + free)
        needed = tl.minimum(new - free, groups * _GROUP)
        asked = tl.minimum(groups, tl.cdiv(needed, _VICTIMS))
        victims = area(work, blocks, probe.VICTIMS) + tl.load(step + probe.FIRST_BLOCK) * BLOCK
        for turn in range(tl.program_id(0), asked, tl.num_programs(0)):
            first_group = below(mix(tl.load(step + probe.NOW).to(tl.int64)), groups).to(tl.int32)
            number = lanes * asked + turn
            freed = _evict(
                maps, table, step, (first_group + turn) % groups, groups, number < needed
            )
            tl.store(victims + number, freed, number < needed)


@triton.jit
def _row_at(place: Tile, group: Scalar, groups: Scalar) -> Tile:
    return (group + place // _RUN * groups) * _RUN + place % _RUN


@triton.jit
def _evict(
    maps: MapTensors, table: Scalar, step: Pointer, group: Scalar, groups: Scalar, wanted: Mask
) -> Tile:
    """Free a group's least used rows, one for each of the first lanes that are `wanted`, and return
    them. A lane gets -1 if the group has too few that are not pinned."""
    spec, place = maps.specs + table * SPEC, tl.arange(0, _GROUP)
    row, alive_from = _row_at(place, group, groups), tl.load(step + probe.ALIVE_FROM)
    is_used = row < tl.load(step + probe.WAS_FILLED)
    usage = tl.load(index.records_of(maps, spec, row) + 1, is_used, 0)
    stamp = usage.to(tl.int32).to(tl.int64)
    uses = tl.where(stamp >= alive_from, (usage >> 32) * tl.load(spec + index.IS_LFU), 0)
    score = uses << _USES_SHIFT | stamp << _STAMP_SHIFT | place
    score = tl.sort(
        tl.where(is_used & (stamp < tl.load(step + probe.PINNED_FROM)), score, _NO_SCORE)
    )
    row, frees = (
        _row_at((score % _GROUP).to(tl.int32), group, groups),
        wanted & (score != _NO_SCORE),
    )
    old = tl.load(index.records_of(maps, spec, row), frees, NO_ID)
    was_alive = (score >> _STAMP_SHIFT & index.INT32_MAX) >= alive_from
    probe.count(maps, table, _EVICTED, (old != NO_ID) & was_alive)
    index.remove(maps, spec, old, row, old != NO_ID)
    return tl.where(frees, row, -1)


@triton.jit(do_not_specialize=["ids", "blocks"])
def start_rows(
    ids: Pointer,
    rows: Pointer,
    maps: MapTensors,
    work: Work,
    blocks: Scalar,
    tables: TableTensors,
    first_keys: Pointer,
    TRAITS: tl.constexpr,
    COUNTS_TIMES: tl.constexpr,
) -> None:
    """Give the new ids' rows their values and records. The grid is `[shares, tables]`.

    Until now those rows belong to no id, so a call that is interrupted leaves none with old values.
    """
    table = tl.program_id(1)
    spec, step = maps.specs + table * SPEC, work.steps + table * STEP
    new = tl.load(step + probe.NEW)
    for first in range(tl.program_id(0) * LANES, new, tl.num_programs(0) * LANES):
        turn = first + tl.arange(0, LANES)
        placed = area(work, blocks, probe.PLACED)
        placed += earlier_ids(work, tl.load(step + probe.FIRST_BLOCK))
        position = tl.load(placed + turn, turn < new, 0)
        row = tl.load(rows + position, turn < new, -1).to(tl.int32)
        live = row >= 0
        given = tl.load(ids + position, live, NO_ID).to(tl.int64)
        usage = tl.load(step + probe.NOW) + tl.zeros([LANES], tl.int64)
        if COUNTS_TIMES:
            times = tl.load(area(work, blocks, probe.TIMES) + position, live, 0)
            usage |= tl.minimum(times, probe.MOST_USES) * tl.load(spec + index.IS_LFU) << 32
        tl.store(index.records_of(maps, spec, row), given, live)
        tl.store(index.records_of(maps, spec, row) + 1, usage, live)
        index.add(maps, spec, given, row, live)
        _draw(tables, spec, given, tl.load(first_keys + table) + row, live, TRAITS)


@triton.jit
def _draw(
    tables: TableTensors, spec: Pointer, ids: Tile, key: Tile, live: Mask, TRAITS: tl.constexpr
) -> None:
    """Draw the weights of rows, and zero their optimizer state."""
    dim = row_dim(tables, key, live, TRAITS) + tl.zeros(key.shape, tl.int32)
    address, row = locate(tables, key, dim, live, TRAITS, True)
    low = tl.load(spec + index.LOW).to(tl.float64, bitcast=True)
    span = tl.load(spec + index.SPAN).to(tl.float64, bitcast=True)
    seeds = mix(ids ^ tl.load(spec + index.SALT)) + tl.load(spec + index.FIRST_COLUMN)
    weights = offset_of(tables.weights, tables.memories, address, addresses.WEIGHTS, TRAITS)
    if TRAITS.momentum1 == "row":
        tl.store(tables.momentum1 + row, 0.0, live)
    if TRAITS.momentum2 == "row":
        tl.store(tables.momentum2 + row, 0.0, live)
    for first in range(0, tl.max(dim), _COLUMNS):
        column = first + tile_columns(_COLUMNS)
        mask = live[:, None] & (column < dim[:, None])
        bits = index.shift_right(mix(seeds[:, None] + column), 64 - _RANDOM_BITS).to(tl.int32)
        # The product is exact in float64, so a fused multiply-add rounds as the CPU does.
        values = low + span * (bits.to(tl.float64) * _UNIT)
        tl.store(tables.weights + weights[:, None] + column, values.to(tl.float32), mask)
        if TRAITS.momentum1 == "element":
            at = offset_of(tables.momentum1, tables.memories, address, addresses.MOMENTUM1, TRAITS)
            tl.store(tables.momentum1 + at[:, None] + column, 0.0, mask)
        if TRAITS.momentum2 == "element":
            at = offset_of(tables.momentum2, tables.memories, address, addresses.MOMENTUM2, TRAITS)
            tl.store(tables.momentum2 + at[:, None] + column, 0.0, mask)
