"""A stable sort for small batches, whose radix sort would take ten launches that each do little.

The first kernel sorts short *lists*. Each later one merges several neighbouring lists: a key's
place is its place in its own list, plus what a binary search finds before it in each of the others.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.language import (
    OptionalPointer,
    Pointer,
    Scalar,
    Unrolled,
    follow_previous_kernel,
)
from recsys_kernels._triton.launch import launch

_BLOCK = tl.constexpr(128)  # It divides a list's length.
_PAST_EVERY_KEY = tl.constexpr(2**62)


def merge_sort(keys: Tensor, payload: Tensor | None, pdl: bool) -> tuple[Tensor, Tensor]:
    """Return the sorted keys, and the int32 payload or else their positions, in their order."""
    ids, length, ways = keys.numel(), tiles.FIRST_LIST, tiles.MERGED_LISTS
    lists = keys.new_empty(ids), keys.new_empty(ids, dtype=torch.int32)
    grid = tiles.ceil_div(ids, length), 1
    launch(_sort_lists, grid, (keys, payload, *lists, ids), (length, pdl), warps=8, pdl=pdl)
    while ids > length:
        merged = lists[0].new_empty(ids), lists[1].new_empty(ids)
        grid = tiles.ceil_div(ids, _BLOCK.value), 1
        launch(_merge_lists, grid, (*lists, *merged, ids, length), (ways, pdl), pdl=pdl)
        lists, length = merged, length * ways
    return lists


@triton.jit(do_not_specialize=["keys", "payload", "ids"])
def _sort_lists(
    keys: Pointer,
    payload: OptionalPointer,
    new_keys: Pointer,
    new_payload: Pointer,
    ids: Scalar,
    LENGTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    first, place = tl.program_id(0) * LENGTH, tl.arange(0, LENGTH)
    live = first + place < ids
    key = tl.load(keys + first + place, live).to(tl.int64)
    # With its place below it, each key differs from the others.
    ordered = tl.sort(tl.where(live, key * LENGTH + place, _PAST_EVERY_KEY))
    origin = first + (ordered & LENGTH - 1).to(tl.int32)
    tl.store(new_keys + first + place, ordered // LENGTH, live)
    if payload is not None:
        origin = tl.load(payload + origin, live)
    tl.store(new_payload + first + place, origin, live)


@triton.jit(do_not_specialize=["keys", "payload", "ids", "length"])
def _merge_lists(
    keys: Pointer,
    payload: Pointer,
    new_keys: Pointer,
    new_payload: Pointer,
    ids: Scalar,
    length: Scalar,
    WAYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program moves a block of one list's keys. Its searches of all lists run side by side."""
    follow_previous_kernel(PDL)
    first = tl.program_id(0) * _BLOCK
    at = first + tl.arange(0, _BLOCK)
    key, carried = tl.load(keys + at, at < ids, 0), tl.load(payload + at, at < ids)
    lowest, highest = tl.load(keys + first), tl.load(keys + tl.minimum(first + _BLOCK, ids) - 1)
    own = first // length
    first_list = own // WAYS * WAYS
    target, longest = at - (own - first_list) * length, 0

    places: Unrolled = ()
    ends: Unrolled = ()
    bounds: Unrolled = ()
    for way in tl.static_range(1, WAYS):
        other = first_list + (own + way) % WAYS
        start, end = tl.minimum(other * length, ids), tl.minimum((other + 1) * length, ids)
        is_later = (other > own).to(key.dtype)  # Then its equal keys stay behind ours.
        target -= start
        # Ids come grouped by feature, so most lists lie wholly on one side of the block.
        is_before = tl.load(keys + end - 1) <= lowest - is_later
        is_after = tl.load(keys + tl.minimum(start, end - 1)) > highest - is_later
        start = tl.where(is_before, end, start)
        end = tl.where(is_after, start, end)
        longest = tl.maximum(longest, end - start)
        places += (tl.full([_BLOCK], start, tl.int32),)
        ends += (end,)
        bounds += (key - is_later,)

    step = tl.where(longest > 0, length, 0)
    while step > 0:
        further: Unrolled = ()
        for i in tl.static_range(WAYS - 1):
            tried = tl.minimum(places[i] + step, ends[i])
            passes = tl.load(keys - 1 + tl.maximum(tried, 1)) <= bounds[i]
            further += (tl.where(passes, tried, places[i]),)
        places, step = further, step >> 1
    for i in tl.static_range(WAYS - 1):
        target += places[i]
    tl.store(new_keys + target, key, at < ids)
    tl.store(new_payload + target, carried, at < ids)
