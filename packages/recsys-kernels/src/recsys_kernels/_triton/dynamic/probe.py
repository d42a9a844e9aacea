"""Cuts a batch into blocks of one table's ids each, and finds the rows of the ids that have one.

Blocks are numbered by table and then by position, which is the order in which new ids get rows.
Each is looked up in several *pieces*, so that the programs in flight share a few tables' maps.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import Features, MapTensors
from recsys_kernels._options.dynamic_ids import MOST_SIGHTINGS
from recsys_kernels._triton import tiles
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
# A block's numbers. `EARLIER` counts the admitted ids of its table's blocks before it. The last is
# the first of a count for each piece.
PIECES = tl.constexpr(tiles.MOST_MAPPED_PIECES)
SUMMARY = tl.constexpr(4 + PIECES.value)
TABLE, OWN_MISSED, ADMITTED, EARLIER, PIECE_MISSED = map(tl.constexpr, range(5))
# The areas of `Work.lists`, each with a number for every id of every block, and `SEEN` with two.
# By block, `MISSES` has the positions of the ids with no row, `LEADERS` where each first occurs,
# and `PLACED` the admitted leaders. Before that, `PLACED` has each piece's misses. `RANKS` and
# `TIMES` are by a leader's position, and `VICTIMS` and `SEEN` by table.
AREAS = tl.constexpr(8)
MISSES, LEADERS, RANKS, TIMES, VICTIMS, PLACED, SEEN = map(tl.constexpr, range(AREAS.value - 1))


class Work(NamedTuple):
    """The int32 scratch memory of one call. A lookup that makes no step lacks the last two."""

    piece_ids: Scalar  # The most ids of a piece, a multiple of `TILE`,
    block_ids: Scalar  # of a block,
    all_ids: Scalar  # and of all blocks.
    starts: Pointer  # Each segment's first id, the count of ids, and then each one's first block.
    steps: Pointer  # [tables + 1, STEP]
    summaries: OptionalPointer  # [blocks, SUMMARY]
    lists: OptionalPointer


@triton.jit
def area(work: Work, AREA: tl.constexpr, block: Scalar) -> Pointer:
    """Return where a block's part of an area starts."""
    return work.lists + work.all_ids.to(tl.int64) * AREA + tl.cast(block, tl.int64) * work.block_ids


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


@triton.jit(do_not_specialize=["ids"])
def scout(
    ids: Pointer, features: Features, maps: MapTensors, work: Work, PDL: tl.constexpr
) -> None:
    """Stamp the rows of a sample of each segment's ids. The grid is `[segments, shares]`.

    Otherwise thousands of programs would each stamp the hottest rows, one after another.
    """
    follow_previous_kernel(PDL)
    table, bounds = tl.load(features.tables + tl.program_id(0)), work.starts + tl.program_id(0)
    spec, step = maps.specs + table * SPEC, work.steps + table * STEP
    if tl.load(spec + index.ROWS) >= 0:
        start, stop = tl.load(bounds), tl.load(bounds + 1)
        stride = tl.maximum((stop - start) // (tl.num_programs(1) * TILE), 1)
        position = start + (tl.program_id(1) * TILE + tl.arange(0, TILE)) * stride
        own = index.index_of(maps, spec)
        given = tl.load(ids + position, position < stop, NO_ID).to(tl.int64)
        row, usage = index.find(own, given, given != NO_ID)
        is_hit = usage.to(tl.int32) >= tl.load(step + ALIVE_FROM)
        _note_uses(own, spec, row, usage, is_hit, tl.load(step + NOW), False)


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
    """Write one piece's rows. In a step, also note the ids' use, and list those with no row."""
    follow_previous_kernel(PDL)
    pieces = work.block_ids // work.piece_ids
    block, piece = tl.program_id(0) // pieces, tl.program_id(0) % pieces
    lanes, first_blocks = tl.arange(0, TILE), work.starts + segments + 1
    at = -1
    for first in range(0, segments + 1, TILE):
        begins = tl.load(first_blocks + first + lanes, first + lanes <= segments, INT32_MAX)
        at += tl.sum((begins <= block).to(tl.int32))
    missed, table = 0, -1
    if at < segments:
        segment = tl.load(features.order + at)
        table = tl.load(features.tables + segment)
        start = tl.load(work.starts + segment)
        start += (block - tl.load(first_blocks + at)) * work.block_ids + piece * work.piece_ids
        stop = tl.minimum(start + work.piece_ids, tl.load(work.starts + segment + 1))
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
        tl.store(work.summaries + block * SUMMARY + PIECE_MISSED + piece, missed)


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
            turn = tl.program_id(0) * work.piece_ids + missed + tl.cumsum(is_miss.to(tl.int32)) - 1
            tl.store(area(work, PLACED, 0) + turn, position, is_miss)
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
