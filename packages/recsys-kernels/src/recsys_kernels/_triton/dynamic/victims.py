"""Chooses the rows that a step's new ids take from other ids."""

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import MapTensors
from recsys_kernels._triton.dynamic import index, probe
from recsys_kernels._triton.dynamic.index import INT32_MAX, SPEC, below, mix
from recsys_kernels._triton.dynamic.misses import LANES, own_block
from recsys_kernels._triton.dynamic.probe import STEP, SUMMARY, Work, area
from recsys_kernels._triton.language import Pointer, Scalar, Tile, follow_previous_kernel

GROUP, _RUN, _VICTIMS = map(tl.constexpr, (layout.GROUP, layout.RUN, layout.VICTIMS))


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
            first_row, wanted = (first_group + turn) % groups * _RUN, tl.cdiv(needed - turn, asked)
            victims = area(work, probe.VICTIMS, first_block) + turn
            _choose_in_group(maps, spec, step, first_row, groups, wanted, victims, asked)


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
def _choose_in_group(
    maps: MapTensors,
    spec: Pointer,
    step: Pointer,
    first_row: Scalar,
    groups: Scalar,
    wanted: Scalar,
    victims: Pointer,
    stride: Scalar,
) -> None:
    """Write the `wanted` rows with the fewest uses, then the oldest stamp, then the first place."""
    place = tl.arange(0, GROUP)
    row = first_row + place // _RUN * (groups * _RUN) + place % _RUN
    is_used = row < tl.load(step + probe.WAS_FILLED)
    usage = tl.load(index.records_of(index.index_of(maps, spec), row) + 1, is_used, INT32_MAX)
    stamp = usage.to(tl.int32)
    score = tl.where(stamp < tl.load(step + probe.PINNED_FROM), stamp, INT32_MAX)
    if tl.load(spec + index.IS_LFU) != 0:
        uses = tl.where(score >= tl.load(step + probe.ALIVE_FROM), (usage >> 32).to(tl.int32), 0)
        most = _cutoff(tl.where(score == INT32_MAX, INT32_MAX, uses), wanted)
        score = tl.where(
            (uses > most) | (score == INT32_MAX), INT32_MAX, tl.where(uses < most, -1, score)
        )
    highest = _cutoff(score, wanted)
    # One scan counts the lower scores in its upper half, and the ties in its lower.
    kinds = tl.where(score < highest, 1 << 16, (score == highest).to(tl.int32))
    so_far, total = tl.cumsum(kinds), tl.sum(kinds)
    ties = tl.minimum(wanted - (total >> 16), total & 0xFFFF)
    turn = (so_far >> 16) + tl.minimum(so_far & 0xFFFF, ties) - 1
    tl.store(victims + turn * stride, row, (kinds > 1) | (kinds == 1) & (so_far & 0xFFFF <= ties))
    for lacking in range((total >> 16) + ties, wanted, LANES):
        turns = lacking + tl.arange(0, LANES)
        tl.store(victims + turns * stride, -1, turns < wanted)


@triton.jit
def _cutoff(scores: Tile, wanted: Scalar) -> Scalar:
    """Return the score of the last of the `wanted` lowest, or of all that are not `INT32_MAX`.
    Bisection is faster than a sort."""
    low, high = tl.min(scores), tl.max(tl.where(scores == INT32_MAX, -1, scores))
    while low < high:
        middle = low + (high - low >> 1)
        is_enough = tl.sum((scores <= middle).to(tl.int32)) >= wanted
        low, high = tl.where(is_enough, low, middle + 1), tl.where(is_enough, middle, high)
    return high
