"""Chooses the rows that a step's new ids take from other ids."""

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import MapTensors
from recsys_kernels._triton.dynamic import index, probe
from recsys_kernels._triton.dynamic.index import SPEC, below, mix
from recsys_kernels._triton.dynamic.misses import own_block
from recsys_kernels._triton.dynamic.probe import STEP, SUMMARY, Work, area
from recsys_kernels._triton.language import Mask, Pointer, Scalar, Tile, follow_previous_kernel

GROUP, _RUN, _VICTIMS = map(tl.constexpr, (layout.GROUP, layout.RUN, layout.VICTIMS))
_STAMP_SHIFT, _USES_SHIFT = tl.constexpr(layout.STAMP_SHIFT), tl.constexpr(layout.USES_SHIFT)
_NO_SCORE = tl.constexpr(2**63 - 1)


@triton.jit
def choose(rows: Pointer, maps: MapTensors, work: Work, PDL: tl.constexpr) -> None:
    """List each table's victims, with -1 where a group has too few rows that are not pinned.

    The programs of a table's blocks share its groups, and the last also numbers its new ids.
    """
    follow_previous_kernel(PDL)
    table, _ = own_block(work)
    spec, step = maps.specs + table * SPEC, work.steps + table * STEP
    new = tl.load(step + probe.NEW, table >= 0, 0)
    if new > 0:
        first_block, end = tl.load(step + probe.FIRST_BLOCK), tl.load(step + probe.END_BLOCK)
        capacity, filled = tl.load(spec + index.ROWS).to(tl.int32), tl.load(step + probe.WAS_FILLED)
        free, groups = tl.minimum(new, capacity - filled), tl.cdiv(capacity, GROUP)
        if tl.program_id(0) == end - 1:
            tl.store(maps.status + table * probe.STATUS + probe.FILLED, filled + free)
            _count_earlier(work, first_block, end)
        needed = tl.minimum(new - free, groups * GROUP)
        asked = tl.minimum(groups, tl.cdiv(needed, _VICTIMS))
        first_group = below(mix(tl.load(step + probe.NOW).to(tl.int64)), groups).to(tl.int32)
        for turn in range(tl.program_id(0) - first_block, asked, end - first_block):
            place, wanted = tl.arange(0, GROUP), tl.cdiv(needed - turn, asked)
            row = ((first_group + turn) % groups + place // _RUN * groups) * _RUN + place % _RUN
            is_chosen = _lowest(_scores(maps, spec, step, row, place), wanted)
            victims = area(work, probe.VICTIMS, first_block) + turn
            tl.store(victims + (tl.cumsum(is_chosen.to(tl.int32)) - 1) * asked, row, is_chosen)
            is_lacking = (place >= tl.sum(is_chosen.to(tl.int32))) & (place < wanted)
            tl.store(victims + place * asked, -1, is_lacking)


@triton.jit
def _count_earlier(work: Work, first_block: Scalar, end: Scalar) -> None:
    total = 0
    for first in range(first_block, end, GROUP):
        block = first + tl.arange(0, GROUP)
        summary = work.summaries + block * SUMMARY
        admitted = tl.load(summary + probe.ADMITTED, block < end, 0)
        tl.store(summary + probe.EARLIER, total + tl.cumsum(admitted) - admitted, block < end)
        total += tl.sum(admitted)


@triton.jit
def _scores(maps: MapTensors, spec: Pointer, step: Pointer, row: Tile, place: Tile) -> Tile:
    """Return the score of each row of a group, or `_NO_SCORE` if it is unused or pinned."""
    is_used = row < tl.load(step + probe.WAS_FILLED)
    usage = tl.load(index.records_of(index.index_of(maps, spec), row) + 1, is_used, 0)
    stamp = usage.to(tl.int32).to(tl.int64)
    is_alive = stamp >= tl.load(step + probe.ALIVE_FROM)
    uses = tl.where(is_alive, (usage >> 32) * tl.load(spec + index.IS_LFU), 0)
    score = uses << _USES_SHIFT | stamp << _STAMP_SHIFT | place
    return tl.where(is_used & (stamp < tl.load(step + probe.PINNED_FROM)), score, _NO_SCORE)


@triton.jit
def _lowest(scores: Tile, wanted: Scalar) -> Mask:
    """Select the `wanted` lowest scores, or all that there are. Bisection is faster than a sort."""
    low, high = tl.min(scores), tl.max(tl.where(scores == _NO_SCORE, -1, scores))
    while low < high:
        middle = low + (high - low >> 1)
        taken = tl.sum((scores <= middle).to(tl.int32))
        low = tl.where(taken > wanted, low, middle + 1)
        high = tl.where(taken < wanted, high, middle)
    return scores <= high
