"""The kernel between the walk and the fix-up: it shortens the long runs.

A hot row leaves a head in thousands of chunks, and one program would add them all while the GPU
waits. Here chunks are taken `MERGED_CHUNKS` at a time, and a run's heads among them are added into
the first.
"""

import triton
import triton.language as tl

from recsys_kernels._triton import tiles
from recsys_kernels._triton.backward.chunks import SortedKeys, first_key, key_before
from recsys_kernels._triton.kinds import Mask, Pointer, Scalar, Tile, Unrolled
from recsys_kernels._triton.launch import follow_previous_kernel
from recsys_kernels._triton.layout import round_down

_MERGED = tl.constexpr(tiles.MERGED_CHUNKS)
_WARP_ELEMENTS = tl.constexpr(tiles.WARP_ELEMENTS)
_MOST_STRETCHES = tl.constexpr(tiles.WARP_ELEMENTS // tiles.NARROWEST_TILE)
_DEPTH = tl.constexpr(4)


@triton.jit(do_not_specialize=["classes", "elements", "ids", "window"])
def merge_heads(
    keys: Pointer,
    first_keys: Pointer,
    widths: Pointer,
    classes: Scalar,
    heads: Pointer,
    elements: Scalar,
    ids: Scalar,
    window: Scalar,
    PDL: tl.constexpr,
) -> None:
    """A program takes a strip of the heads of `MERGED_CHUNKS` windows. Widths are no constants
    here, so that one variant serves every module."""
    follow_previous_kernel(PDL)
    first, strip = tl.program_id(0) * _MERGED * window, tl.program_id(1) * _WARP_ELEMENTS
    lowest = tl.load(keys + first)
    highest = tl.load(keys + tl.minimum(first + _MERGED * window, ids) - 1)
    for c in range(classes):
        batch = SortedKeys(keys, ids, tl.load(first_keys + c), tl.load(first_keys + c + 1))
        width = tl.load(widths + c)
        if (lowest < batch.high) & (highest >= batch.low) & (strip < width):
            own = heads + round_down(c * elements + strip, 4)
            _merge(batch, own, elements, window, tl.minimum(width, _WARP_ELEMENTS))


@triton.jit
def _merge(
    batch: SortedKeys, heads: Pointer, elements: Scalar, window: Scalar, width: Scalar
) -> None:
    """Each thread takes four columns, of as many stretches of chunks as fill a warp."""
    side_by_side = _WARP_ELEMENTS // width
    length, stride = window // side_by_side, elements // side_by_side
    stretch, place = tl.arange(0, _MOST_STRETCHES)[:, None], tl.arange(0, _MERGED)[None, :]
    chunk = (tl.program_id(0) * side_by_side + stretch % side_by_side) * _MERGED + place
    key = first_key(batch, chunk, length)
    is_head = (key == key_before(batch, chunk * length)) & (key >= batch.low) & (key < batch.high)
    joins_next = is_head & (place < _MERGED - 1) & (key == first_key(batch, chunk + 1, length))
    joins = tl.sum(joins_next.to(tl.int32) << place, 1)  # Bit i: head i and the next share a run.
    if tl.max(joins) > 0:
        element = tl.arange(0, _WARP_ELEMENTS // 4) * 4
        joined = tl.gather(joins, element // width, 0)[:, None]
        needed, starts = joined | (joined << 1), joined & ~(joined << 1)
        first = (tl.program_id(0) * side_by_side + element // width) * _MERGED
        head = heads + round_down(first.to(tl.int64) * stride + element % width, 4)[:, None]
        head += tl.arange(0, 4)[None, :]
        stride = round_down(stride, 4)
        total = tl.zeros(head.shape, tl.float32)
        for last in range(_MERGED - 1, 0, -_DEPTH):
            values: Unrolled = ()
            for i in tl.static_range(_DEPTH):
                values += (tl.load(head + (last - i) * stride, _bit(needed, last - i), 0.0),)
            for i in tl.static_range(_DEPTH):
                total = values[i] + tl.where(_bit(joined, last - i), total, 0.0)
                tl.store(head + (last - i) * stride, total, _bit(starts, last - i))


@triton.jit
def _bit(bits: Tile, number: Scalar) -> Mask:
    return (bits >> number) & 1 != 0
