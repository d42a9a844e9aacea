"""Numbers the distinct ids that a batch has missed, and decides which of them to admit.

An id's *leader* is its first occurrence. Each program takes one block's misses.
"""

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import MapTensors
from recsys_kernels._triton.dynamic import index, probe
from recsys_kernels._triton.dynamic.index import INT32_MAX, NO_ID, SPEC, any_of, below, mix
from recsys_kernels._triton.dynamic.probe import STEP, SUMMARY, Work, area
from recsys_kernels._triton.language import Mask, Pointer, Scalar, Tile, follow_previous_kernel

LANES = tl.constexpr(64)  # A warp of any card.
_SLOTS_PER_MISS = tl.constexpr(8)  # In a table's set, if there is room. There is room for two.
HASHES, _CLEARED = tl.constexpr(layout.HASHES), tl.constexpr(1024)


@triton.jit
def own_block(work: Work) -> tuple[Scalar, Scalar]:
    """Return this program's table or -1, and how many ids its block has missed."""
    summary = work.summaries + tl.program_id(0) * SUMMARY
    return tl.load(summary + probe.TABLE), tl.load(summary + probe.OWN_MISSED)


@triton.jit
def listed(
    ids: Pointer, work: Work, AREA: tl.constexpr, turn: Tile, length: Scalar
) -> tuple[Tile, Tile]:
    """Return some positions from one of the block's lists, and their ids, or -1 past its end."""
    position = tl.load(area(work, AREA, tl.program_id(0)) + turn, turn < length, 0)
    return position, tl.load(ids + position, turn < length, NO_ID).to(tl.int64)


@triton.jit
def _set_for(work: Work, table: Scalar, missed: Scalar) -> tuple[Pointer, Scalar]:
    """Return the address of a table's hash set of positions, and its size for so many misses."""
    step = work.steps + table * STEP
    first, end = tl.load(step + probe.FIRST_BLOCK), tl.load(step + probe.END_BLOCK)
    room = (end - first).to(tl.int64) * 2 * work.block_ids
    return area(work, probe.SEEN, 2 * first), tl.minimum(
        missed.to(tl.int64) * _SLOTS_PER_MISS, room
    )


@triton.jit
def _set_of(work: Work, table: Scalar) -> tuple[Pointer, Scalar]:
    return _set_for(work, table, tl.load(work.steps + table * STEP + probe.MISSED))


@triton.jit
def join_pieces(rows: Pointer, work: Work, PDL: tl.constexpr) -> None:
    """Make one list of the misses of a block's pieces, and add empty slots for them to the set."""
    follow_previous_kernel(PDL)
    block, piece = tl.program_id(0), tl.arange(0, probe.PIECES)[:, None]
    summary, is_piece = work.summaries + block * SUMMARY, piece * work.piece_ids < work.block_ids
    table = tl.load(summary + probe.TABLE)
    counts = tl.load(summary + probe.PIECE_MISSED + piece, is_piece, 0)
    missed = tl.sum(counts)
    tl.store(summary + probe.OWN_MISSED, missed)
    if missed > 0:
        before = tl.atomic_add(work.steps + table * STEP + probe.MISSED, missed, sem="relaxed")
        sources = area(work, probe.PLACED, block) + piece * work.piece_ids
        # Triton 3.6 gets the `cumsum` of a column wrong, where several threads share each number.
        others = tl.arange(0, probe.PIECES)[None, :]
        earlier = tl.load(summary + probe.PIECE_MISSED + others + 0 * piece, others < piece, 0)
        targets = area(work, probe.MISSES, block) + tl.sum(earlier, 1, keep_dims=True)
        for first in range(0, tl.max(counts), LANES // 4):
            turn = first + tl.arange(0, LANES // 4)[None, :]
            tl.store(targets + turn, tl.load(sources + turn, turn < counts), turn < counts)
        seen, start = _set_for(work, table, before)
        _, stop = _set_for(work, table, before + missed)
        for first_slot in range(start, stop, LANES):
            slot = first_slot + tl.arange(0, LANES)
            tl.store(seen + slot, INT32_MAX, slot < stop)


@triton.jit(do_not_specialize=["ids"])
def collect(ids: Pointer, work: Work, PDL: tl.constexpr) -> None:
    """Enter the misses' positions in their table's set.

    A slot keeps the lowest position that is offered to it, and the other moves on unless its id is
    the same. So in any order of arrival, a search meets an id's leader first.
    """
    follow_previous_kernel(PDL)
    table, missed = own_block(work)
    for first in range(0, missed, LANES):
        position, given = listed(ids, work, probe.MISSES, first + tl.arange(0, LANES), missed)
        seen, size = _set_of(work, table)
        slot, active = below(mix(given), size), given != NO_ID
        while any_of(active):
            held = tl.load(seen + slot, active, 0)
            takes = active & (position < held)
            held = tl.where(takes, tl.atomic_min(seen + slot, position, takes, sem="relaxed"), held)
            active &= held != INT32_MAX
            other = tl.load(ids + held, active, NO_ID).to(tl.int64)
            active &= other != given
            given, position = tl.where(held > position, other, given), tl.maximum(held, position)
            slot = tl.where(slot + 1 < size, slot + 1, 0)


@triton.jit
def _leaders(ids: Pointer, work: Work, table: Scalar, given: Tile) -> Tile:
    """Return the position of each id's leader, or -1 for no id."""
    seen, size = _set_of(work, table)
    slot, active = below(mix(given), size), given != NO_ID
    leader = tl.full(given.shape, -1, tl.int32)
    while any_of(active):
        leader = tl.where(active, tl.load(seen + slot, active, 0), leader)
        active &= tl.load(ids + leader, active, NO_ID).to(tl.int64) != given
        slot = tl.where(slot + 1 < size, slot + 1, 0)
    return leader


@triton.jit(do_not_specialize=["ids"])
def count_times(ids: Pointer, work: Work) -> None:
    """Count each missed id's occurrences."""
    table, missed = own_block(work)
    for first in range(0, missed, LANES):
        _, given = listed(ids, work, probe.MISSES, first + tl.arange(0, LANES), missed)
        times = area(work, probe.TIMES, 0) + _leaders(ids, work, table, given)
        tl.atomic_add(times, 1, given != NO_ID, sem="relaxed")


@triton.jit
def counters_of(maps: MapTensors, spec: Pointer, given: Tile, number: Scalar) -> Pointer:
    own = below(mix(mix(given) + number), tl.load(spec + index.COUNTERS))
    return maps.sightings + tl.load(spec + index.FIRST_COUNTER) + own


@triton.jit(do_not_specialize=["ids"])
def admit(ids: Pointer, maps: MapTensors, work: Work, PDL: tl.constexpr) -> None:
    """List and rank the block's admitted leaders. Each other's rank is -1 less its sightings."""
    follow_previous_kernel(PDL)
    table, missed = own_block(work)
    block, spec, admitted = tl.program_id(0), maps.specs + table * SPEC, 0
    for first in range(0, missed, LANES):
        turn = first + tl.arange(0, LANES)
        position, given = listed(ids, work, probe.MISSES, turn, missed)
        leader = _leaders(ids, work, table, given)
        tl.store(area(work, probe.LEADERS, block) + turn, leader, given != NO_ID)
        leads = leader == position
        enters, sightings = leads, tl.full([LANES], INT32_MAX, tl.int32)
        if tl.load(spec + index.ADMIT_AFTER) > 1:
            for number in tl.static_range(HASHES):
                own = tl.load(counters_of(maps, spec, given, number), leads, 0)
                sightings = tl.minimum(sightings, own)
            sightings += tl.load(area(work, probe.TIMES, 0) + position, leads, 0)
            enters = leads & (sightings >= tl.load(spec + index.ADMIT_AFTER))
            waiting = tl.sum((leads & ~enters).to(tl.int32)).to(tl.int64)
            status = maps.status + table * probe.STATUS
            tl.atomic_add(status + probe.WAITING, waiting, waiting > 0, sem="relaxed")
        if tl.load(spec + index.EXPIRE_AFTER) > 0:
            _forget(index.index_of(maps, spec), given, enters)
        rank = admitted + tl.cumsum(enters.to(tl.int32)) - 1
        tl.store(area(work, probe.PLACED, block) + rank, position, enters)
        rank = tl.where(enters, block * work.block_ids + rank, -1 - sightings)
        tl.store(area(work, probe.RANKS, 0) + position, rank, leads)
        admitted += tl.sum(enters.to(tl.int32))
    tl.store(work.summaries + block * SUMMARY + probe.ADMITTED, admitted)
    if admitted > 0:
        tl.atomic_add(work.steps + table * STEP + probe.NEW, admitted, sem="relaxed")


@triton.jit
def _forget(own: index.Index, ids: Tile, active: Mask) -> None:
    """Take their rows from those of `ids` that have one, which has expired."""
    rows, usage = index.find(own, ids, active)
    index.remove(own, ids, rows, usage >= 0)
    tl.store(index.records_of(own, rows), NO_ID, usage >= 0)
    tl.store(index.records_of(own, rows) + 1, 0, usage >= 0)


@triton.jit
def clear_sketches(rows: Pointer, maps: MapTensors, work: Work) -> None:
    """Clear the sketches that are due. The grid is `[shares, tables]`."""
    spec, lanes = maps.specs + tl.program_id(1) * SPEC, tl.arange(0, _CLEARED)
    if tl.load(work.steps + tl.program_id(1) * STEP + probe.CLEARS) != 0:
        sketch = maps.sightings + tl.load(spec + index.FIRST_COUNTER)
        counters = tl.load(spec + index.COUNTERS)
        for first in range(tl.program_id(0) * _CLEARED, counters, tl.num_programs(0) * _CLEARED):
            tl.store(sketch + first + lanes, 0, first + lanes < counters)
