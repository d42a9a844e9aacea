"""Numbers the distinct ids that a batch has missed, and then gives every occurrence its row.

An id's *leader* is its first occurrence. Each program takes one block's misses.
"""

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import MapTensors
from recsys_kernels._triton.dynamic import index, probe
from recsys_kernels._triton.dynamic.index import INT32_MAX, NO_ID, SPEC, any_of, below, mix
from recsys_kernels._triton.dynamic.probe import BLOCK, STEP, SUMMARY, Work, area, count
from recsys_kernels._triton.language import Pointer, Scalar, Tile

LANES = tl.constexpr(64)  # A warp of any card.
_HASHES, _GROUP = tl.constexpr(layout.HASHES), tl.constexpr(layout.GROUP)
_INSERTED, _TURNED_AWAY, _CROWDED_OUT = map(
    tl.constexpr, (layout.INSERTED, layout.TURNED_AWAY, layout.CROWDED_OUT)
)


@triton.jit
def _own_block(work: Work) -> tuple[Scalar, Scalar]:
    """Return this program's table, and how many ids its block has missed."""
    summary = work.summaries + tl.program_id(0) * SUMMARY
    return tl.load(summary + probe.TABLE), tl.load(summary + probe.MISSED)


@triton.jit
def _misses(ids: Pointer, work: Work, first: Scalar, missed: Scalar) -> tuple[Tile, Tile, Tile]:
    """Return some of the block's misses: their places in the lists, positions, and ids or -1."""
    turn = first + tl.arange(0, LANES)
    at = tl.program_id(0) * BLOCK + turn
    position = tl.load(area(work, tl.num_programs(0), probe.MISSES) + at, turn < missed, 0)
    return at, position, tl.load(ids + position, turn < missed, NO_ID).to(tl.int64)


@triton.jit
def _set_of(work: Work, table: Scalar) -> tuple[Pointer, Scalar]:
    """Return the address and size of a table's hash set of positions."""
    first = tl.load(work.steps + table * STEP + probe.FIRST_BLOCK).to(tl.int64)
    end = tl.load(work.steps + table * STEP + probe.END_BLOCK).to(tl.int64)
    return area(work, tl.num_programs(0), probe.SEEN) + first * 2 * BLOCK, (end - first) * 2 * BLOCK


@triton.jit(do_not_specialize=["ids"])
def collect(ids: Pointer, work: Work) -> None:
    """Enter the misses' positions in their table's set.

    A slot keeps the lowest position that is offered to it, and the other moves on unless its id is
    the same. So in any order of arrival, a search meets an id's leader first.
    """
    table, missed = _own_block(work)
    for first in range(0, missed, LANES):
        _, position, given = _misses(ids, work, first, missed)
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
    table, missed = _own_block(work)
    for first in range(0, missed, LANES):
        _, _, given = _misses(ids, work, first, missed)
        times = area(work, tl.num_programs(0), probe.TIMES) + _leaders(ids, work, table, given)
        tl.atomic_add(times, 1, given != NO_ID, sem="relaxed")


@triton.jit
def _counters(maps: MapTensors, spec: Pointer, given: Tile, number: Scalar) -> Pointer:
    own = below(mix(mix(given) + number), tl.load(spec + index.COUNTERS))
    return maps.sightings + tl.load(spec + index.FIRST_COUNTER) + own


@triton.jit(do_not_specialize=["ids"])
def admit(ids: Pointer, maps: MapTensors, work: Work) -> None:
    """Give each admitted leader a rank in its block, and each other -1 less its sightings."""
    table, missed = _own_block(work)
    blocks, spec, admitted = tl.num_programs(0), maps.specs + table * SPEC, 0
    for first in range(0, missed, LANES):
        at, position, given = _misses(ids, work, first, missed)
        leader = _leaders(ids, work, table, given)
        tl.store(area(work, blocks, probe.LEADERS) + at, leader, given != NO_ID)
        leads = leader == position
        enters, sightings = leads, tl.full([LANES], INT32_MAX, tl.int32)
        if tl.load(spec + index.ADMIT_AFTER) > 1:
            for number in tl.static_range(_HASHES):
                own = tl.load(_counters(maps, spec, given, number), leads, 0)
                sightings = tl.minimum(sightings, own)
            sightings += tl.load(area(work, blocks, probe.TIMES) + position, leads, 0)
            enters = leads & (sightings >= tl.load(spec + index.ADMIT_AFTER))
            waiting = tl.sum((leads & ~enters).to(tl.int32)).to(tl.int64)
            status = maps.status + table * probe.STATUS
            tl.atomic_add(status + probe.WAITING, waiting, waiting > 0, sem="relaxed")
        if tl.load(spec + index.EXPIRE_AFTER) > 0:
            expired, _ = index.find(maps, spec, given, enters)
            index.remove(maps, spec, given, expired, expired >= 0)
        rank = tl.program_id(0) * BLOCK + admitted + tl.cumsum(enters.to(tl.int32)) - 1
        rank = tl.where(enters, rank, -1 - sightings)
        tl.store(area(work, blocks, probe.RANKS) + position, rank, leads)
        admitted += tl.sum(enters.to(tl.int32))
    tl.store(work.summaries + tl.program_id(0) * SUMMARY + probe.ADMITTED, admitted)
    if admitted > 0:
        tl.atomic_add(work.steps + table * STEP + probe.NEW, admitted, sem="relaxed")


@triton.jit
def earlier_ids(work: Work, block: Tile) -> Tile:
    """Return how many ids the blocks before each have admitted."""
    return tl.load(work.summaries + block * SUMMARY + probe.EARLIER)


@triton.jit(do_not_specialize=["ids"])
def place(ids: Pointer, rows: Pointer, maps: MapTensors, work: Work) -> None:
    """Write the misses' rows, list the admitted leaders, and note the others in the sketch."""
    table, missed = _own_block(work)
    blocks, spec, step = tl.num_programs(0), maps.specs + table * SPEC, work.steps + table * STEP
    for first in range(0, missed, LANES):
        at, position, given = _misses(ids, work, first, missed)
        live, first_block = given != NO_ID, tl.load(step + probe.FIRST_BLOCK)
        leader = tl.load(area(work, blocks, probe.LEADERS) + at, live, -1)
        rank = tl.load(area(work, blocks, probe.RANKS) + leader, live, -1)
        enters, leads = rank >= 0, leader == position
        number = earlier_ids(work, tl.maximum(rank, 0) // BLOCK) + rank % BLOCK
        tl.store(area(work, blocks, probe.PLACED) + number, position, enters & leads)

        capacity = tl.load(spec + index.ROWS).to(tl.int32)
        row = number - earlier_ids(work, first_block) + tl.load(step + probe.WAS_FILLED)
        evicts = enters & (row >= capacity) & (row - capacity < tl.cdiv(capacity, _GROUP) * _GROUP)
        victims = area(work, blocks, probe.VICTIMS) + first_block * BLOCK
        row = tl.where(
            enters & (row < capacity), row, tl.load(victims + row - capacity, evicts, -1)
        )
        tl.store(rows + position, row, live)
        count(maps, table, _INSERTED, leads & (row >= 0))
        count(maps, table, _TURNED_AWAY, live & (row < 0))
        count(maps, table, _CROWDED_OUT, enters & (row < 0))
        if tl.load(spec + index.ADMIT_AFTER) > 1:
            for each in tl.static_range(_HASHES):
                counters = _counters(maps, spec, given, each)
                tl.atomic_max(counters, -1 - rank, leads & ~enters, sem="relaxed")
