"""Cuts a batch into blocks of one table's ids each, and finds the rows of the ids that have one.

Blocks are numbered by table and then by position, which is the order in which new ids get rows.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import Features, MapTensors
from recsys_kernels._options.dynamic_ids import MOST_SIGHTINGS
from recsys_kernels._triton.dynamic import index
from recsys_kernels._triton.dynamic.index import INT32_MAX, NO_ID, SPEC, Index
from recsys_kernels._triton.language import (
    Mask,
    OptionalPointer,
    Pointer,
    Scalar,
    Tile,
    follow_previous_kernel,
    larger,
)
from recsys_kernels._triton.records import first_id

TILE, _WIDE = tl.constexpr(128), tl.constexpr(64)
# A table's set has this many slots for each miss if there is room, and at least two.
SLOTS_PER_MISS = tl.constexpr(8)
MOST_USES = tl.constexpr(MOST_SIGHTINGS)
STATUS, COUNTS = tl.constexpr(3), tl.constexpr(layout.COUNTS)
CLOCK, WAITING, FILLED = map(tl.constexpr, (layout.CLOCK, layout.WAITING, layout.FILLED))
_UNKNOWN, _COUNTERS_PER_ID = tl.constexpr(layout.UNKNOWN), tl.constexpr(layout.COUNTERS_PER_ID)

# A table's numbers for one call. `MISSED` counts its ids that have no row, `NEW` the distinct ones
# that are admitted, and `CLEARS` says whether its sketch is to be cleared. `WAS_FILLED` is from
# before the call.
STEP = tl.constexpr(9)
NOW, ALIVE_FROM, PINNED_FROM, WAS_FILLED, MISSED, NEW, CLEARS, FIRST_BLOCK, END_BLOCK = map(
    tl.constexpr, range(STEP.value)
)
# A block's numbers. `EARLIER` counts the admitted ids of its table's blocks before it.
SUMMARY = tl.constexpr(4)
TABLE, OWN_MISSED, ADMITTED, EARLIER = map(tl.constexpr, range(SUMMARY.value))
# The areas of `Work.lists`, each with a number for every id of every block, and `SEEN` with two.
# By block, `MISSES` has the positions of the ids with no row, `LEADERS` where each first occurs,
# and `PLACED` the admitted leaders. `RANKS` and `TIMES` are by a leader's position, and `VICTIMS`
# and `SEEN` by table.
AREAS = tl.constexpr(8)
MISSES, LEADERS, RANKS, TIMES, VICTIMS, PLACED, SEEN = map(tl.constexpr, range(AREAS.value - 1))


class Work(NamedTuple):
    """The int32 scratch memory of one call. A lookup that makes no step lacks the last two."""

    block_ids: Scalar  # The most ids of a block, a multiple of `TILE`.
    starts: Pointer  # Each segment's first id, the count of ids, and then each one's first block.
    steps: Pointer  # [tables + 1, STEP]
    summaries: OptionalPointer  # [blocks, SUMMARY]
    lists: OptionalPointer


@triton.jit
def area(work: Work, AREA: tl.constexpr, block: Scalar) -> Pointer:
    """Return where a block's part of an area starts. There must be a program for each block."""
    return work.lists + (tl.num_programs(0) * AREA + block).to(tl.int64) * work.block_ids


@triton.jit
def set_of(work: Work, step: Pointer) -> tuple[Pointer, Scalar]:
    """Return the address of a table's hash set of positions, and the most slots that it has."""
    first, end = tl.load(step + FIRST_BLOCK), tl.load(step + END_BLOCK)
    return area(work, SEEN, 2 * first), (end - first).to(tl.int64) * 2 * work.block_ids


@triton.jit
def count(maps: MapTensors, table: Scalar, COLUMN: tl.constexpr, mask: Mask) -> None:
    """Add the number of lanes in `mask` to one of a table's counts."""
    total = tl.sum(mask.to(tl.int32)).to(tl.int64)
    tl.atomic_add(maps.counts + table * COUNTS + COLUMN, total, total > 0, sem="relaxed")


@triton.jit(do_not_specialize=["offsets", "samples", "bags", "ids", "segments", "tables", "pinned"])
def plan(
    offsets: Pointer,
    first_bags: OptionalPointer,
    samples: Scalar,
    bags: Scalar,
    ids: Scalar,
    features: Features,
    segments: Scalar,
    maps: MapTensors,
    tables: Scalar,
    work: Work,
    pinned: Scalar,
    more_pinned: OptionalPointer,
    PDL: tl.constexpr,
) -> None:
    """Fill `work.starts` and `work.steps`. With `more_pinned` the call is a step. One program."""
    follow_previous_kernel(PDL)
    lanes, first_blocks = tl.arange(0, _WIDE), work.starts + segments + 1
    highest = 0
    for first in range(0, segments + 1, _WIDE):
        segment = first + lanes
        feature = tl.minimum(tl.maximum(segment, 1), segments) - 1
        start = tl.where(segment > 0, first_id(feature, offsets, first_bags, samples, bags, ids), 0)
        start = tl.maximum(tl.associative_scan(start, 0, larger), highest)
        tl.store(work.starts + segment, start, segment <= segments)
        highest = tl.max(start)
    tl.debug_barrier()
    total = 0
    for first in range(0, segments + 1, _WIDE):
        at = first + lanes
        bounds = work.starts + tl.load(features.order + at, at < segments, 0)
        length = tl.load(bounds + 1) - tl.load(bounds)
        blocks = tl.where(at < segments, tl.cdiv(length, work.block_ids), 0)
        tl.store(first_blocks + at, total + tl.cumsum(blocks) - blocks, at <= segments)
        total += tl.sum(blocks)
    tl.debug_barrier()
    for first in range(0, tables, _WIDE):
        table = first + lanes
        live, spec, step = table < tables, maps.specs + table * SPEC, work.steps + table * STEP
        status = maps.status + table * STATUS
        clock, lifetime = tl.load(status + CLOCK, live), tl.load(spec + index.EXPIRE_AFTER, live)
        alive_from = tl.where(lifetime > 0, tl.maximum(clock - lifetime + 1, 0), 0)
        if more_pinned is not None:
            learns = tl.load(spec + index.LEARNS, live, 0) != 0
            learns &= tl.load(spec + index.ROWS, live, -1) >= 0
            pinned_from = tl.maximum(clock + 1 - pinned - tl.load(more_pinned), 1)
            alive_from = tl.where(learns, tl.minimum(alive_from, pinned_from), alive_from)
            waiting = tl.load(status + WAITING, live, 0)
            is_full = waiting >= tl.load(spec + index.COUNTERS, live, 0) // _COUNTERS_PER_ID
            clears = learns & is_full & (waiting > 0)
            tl.store(status + CLOCK, clock + 1, learns)
            tl.store(status + WAITING, 0, clears)
            tl.store(step + NOW, clock + 1, live)
            tl.store(step + PINNED_FROM, pinned_from, live)
            tl.store(step + WAS_FILLED, tl.load(status + FILLED, live), live)
            tl.store(step + MISSED, 0, live)
            tl.store(step + NEW, 0, live)
            tl.store(step + CLEARS, clears.to(tl.int32), live)
            for end in tl.static_range(2):
                at = tl.load(features.firsts + table + end, live, 0)
                tl.store(step + FIRST_BLOCK + end, tl.load(first_blocks + at), live)
        tl.store(step + ALIVE_FROM, alive_from, live)


@triton.jit(do_not_specialize=["ids", "segments"])
def probe(
    ids: Pointer,
    rows: Pointer,
    features: Features,
    segments: Scalar,
    maps: MapTensors,
    work: Work,
    COUNTS_UNKNOWN: tl.constexpr,
    COUNTS_TIMES: tl.constexpr,
    HIGHEST_ROW: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write one block's rows. In a step, also note the ids' use, and list those with no row."""
    follow_previous_kernel(PDL)
    block, lanes, first_blocks = tl.program_id(0), tl.arange(0, TILE), work.starts + segments + 1
    at = -1
    for first in range(0, segments + 1, TILE):
        begins = tl.load(first_blocks + first + lanes, first + lanes <= segments, INT32_MAX)
        at += tl.sum((begins <= block).to(tl.int32))
    missed, table = 0, -1
    if at < segments:
        segment = tl.load(features.order + at)
        table = tl.load(features.tables + segment)
        start = tl.load(work.starts + segment)
        start += (block - tl.load(first_blocks + at)) * work.block_ids
        stop = tl.minimum(start + work.block_ids, tl.load(work.starts + segment + 1))
        spec = maps.specs + table * SPEC
        if tl.load(spec + index.ROWS) < 0:
            for first in range(start, stop, TILE):
                given = tl.load(ids + first + lanes, first + lanes < stop).to(tl.int64)
                given = tl.minimum(tl.maximum(given, NO_ID - 1), HIGHEST_ROW)
                tl.store(rows + first + lanes, given, first + lanes < stop)
        else:
            missed = _find_rows(ids, rows, maps, work, table, start, stop, COUNTS_TIMES)
            if work.lists is None or tl.load(spec + index.LEARNS) == 0:
                if COUNTS_UNKNOWN:
                    unknown = maps.counts + table * COUNTS + _UNKNOWN
                    tl.atomic_add(unknown, missed.to(tl.int64), missed > 0, sem="relaxed")
                missed = 0
    if work.lists is not None:
        tl.store(work.summaries + block * SUMMARY + TABLE, table)
        tl.store(work.summaries + block * SUMMARY + OWN_MISSED, missed)
        if missed > 0:
            _grow_set(work, work.steps + table * STEP, missed)


@triton.jit
def _find_rows(
    ids: Pointer,
    rows: Pointer,
    maps: MapTensors,
    work: Work,
    table: Scalar,
    start: Scalar,
    stop: Scalar,
    COUNTS_TIMES: tl.constexpr,
) -> Scalar:
    """Look up the ids from `start` to `stop`, and return how many have no row."""
    spec, step, lanes = maps.specs + table * SPEC, work.steps + table * STEP, tl.arange(0, TILE)
    own, alive_from, missed = index.index_of(maps, spec), tl.load(step + ALIVE_FROM), 0
    for first in range(start, stop, TILE):
        position = first + lanes
        given = tl.load(ids + position, position < stop, NO_ID, cache_modifier=".cg").to(tl.int64)
        row, usage = index.find(own, given, given != NO_ID)
        is_hit = usage.to(tl.int32) >= alive_from
        is_miss = (given != NO_ID) & ~is_hit
        tl.store(rows + position, tl.where(is_hit, row, -1), position < stop)
        if work.lists is not None:
            _note_uses(own, spec, row, usage, is_hit, tl.load(step + NOW), COUNTS_TIMES)
            turn = missed + tl.cumsum(is_miss.to(tl.int32)) - 1
            tl.store(area(work, MISSES, tl.program_id(0)) + turn, position, is_miss)
            if COUNTS_TIMES:
                tl.store(area(work, TIMES, 0) + position, 0, is_miss)
        missed += tl.sum(is_miss.to(tl.int32))
    return missed


@triton.jit
def _note_uses(
    own: Index,
    spec: Pointer,
    row: Tile,
    usage: Tile,
    is_hit: Mask,
    now: Scalar,
    COUNTS_TIMES: tl.constexpr,
) -> None:
    stamps = (index.records_of(own, row) + 1).to(tl.pointer_type(tl.int32))
    is_hit &= tl.load(spec + index.LEARNS) != 0
    tl.store(stamps, now, is_hit & (usage.to(tl.int32) != now))
    if COUNTS_TIMES and tl.load(spec + index.IS_LFU) != 0:
        counts = is_hit & (usage >> 32 < MOST_USES)
        before = tl.atomic_add(stamps + 1, 1, counts, sem="relaxed")
        tl.atomic_min(stamps + 1, MOST_USES, counts & (before >= MOST_USES), sem="relaxed")


@triton.jit
def _grow_set(work: Work, step: Pointer, missed: Scalar) -> None:
    """Add empty slots for some more misses to a table's set."""
    seen, room = set_of(work, step)
    before = tl.atomic_add(step + MISSED, missed, sem="relaxed").to(tl.int64)
    stop = tl.minimum((before + missed) * SLOTS_PER_MISS, room)
    # With the shape of the ids' tile, Triton would give that this one's four numbers to a thread.
    for first in range(before * SLOTS_PER_MISS, stop, 2 * TILE):
        slot = first + tl.arange(0, 2 * TILE)
        tl.store(seen + slot, INT32_MAX, slot < stop)
