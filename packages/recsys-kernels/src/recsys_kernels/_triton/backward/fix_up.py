"""The kernels after the walk, which finish the runs that cross chunks. See `chunks.py`.

`fix_up` adds each such run's tail and heads, and updates its row. But a hot row leaves a head in
thousands of chunks, and one program would add them all while the GPU waits. So in a large batch
`merge_heads` runs first. It takes chunks `MERGED_CHUNKS` at a time, and adds a run's heads among
them into the first.
"""

import triton
import triton.language as tl

from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TableTensors
from recsys_kernels._triton.backward.chunks import (
    Partials,
    SortedKeys,
    chunks_per_window,
    first_key,
    key_before,
)
from recsys_kernels._triton.backward.update import load_rows, update_rows
from recsys_kernels._triton.language import (
    Mask,
    Pointer,
    Scalar,
    Tile,
    Unrolled,
    follow_previous_kernel,
    outlast_previous_kernel,
    round_down,
    tile_columns,
)

_MERGED = tl.constexpr(tiles.MERGED_CHUNKS)
_WARP_ELEMENTS = tl.constexpr(tiles.WARP_ELEMENTS)
_MOST_SEGMENTS = tl.constexpr(tiles.WARP_ELEMENTS // tiles.NARROWEST_TILE)
_DEPTH = tl.constexpr(4)
_LOCKSTEP = tl.constexpr(tiles.LOCKSTEP_CHUNKS)
_NO_CHUNK = tl.constexpr(2**31 - 1)


@triton.jit(do_not_specialize=["classes", "first_head", "elements", "ids", "window"])
def merge_heads(
    keys: Pointer,
    first_keys: Pointer,
    widths: Pointer,
    classes: Scalar,
    heads: Pointer,
    first_head: Scalar,
    elements: Scalar,
    ids: Scalar,
    window: Scalar,
    PDL: tl.constexpr,
) -> None:
    """Each program merges one strip of the heads of `MERGED_CHUNKS` windows. Widths are not
    constants here, so that one variant serves every module."""
    follow_previous_kernel(PDL)
    first, strip = tl.program_id(0) * _MERGED * window, tl.program_id(1) * _WARP_ELEMENTS
    lowest = tl.load(keys + first)
    highest = tl.load(keys + tl.minimum(first + _MERGED * window, ids) - 1)
    for c in range(classes):
        batch = SortedKeys(keys, ids, tl.load(first_keys + c), tl.load(first_keys + c + 1))
        width = tl.load(widths + c)
        if (lowest < batch.high) & (highest >= batch.low) & (strip < width):
            strip_heads = heads + round_down(first_head + c * elements + strip, 4)
            _merge(batch, strip_heads, elements, window, tl.minimum(width, _WARP_ELEMENTS))


@triton.jit
def _merge(
    batch: SortedKeys, heads: Pointer, elements: Scalar, window: Scalar, width: Scalar
) -> None:
    """Merge one width class's heads. Each thread takes four columns, and as many segments of
    `MERGED_CHUNKS` chunks as fill a warp are merged side by side."""
    side_by_side = _WARP_ELEMENTS // width
    length, stride = window // side_by_side, elements // side_by_side
    segment, position = tl.arange(0, _MOST_SEGMENTS)[:, None], tl.arange(0, _MERGED)[None, :]
    chunk = (tl.program_id(0) * side_by_side + segment % side_by_side) * _MERGED + position
    key = first_key(batch, chunk, length)
    is_head = (key == key_before(batch, chunk * length)) & (key >= batch.low) & (key < batch.high)
    joins_next = is_head & (position < _MERGED - 1) & (key == first_key(batch, chunk + 1, length))
    joins = tl.sum(
        joins_next.to(tl.int32) << position, 1
    )  # Bit i: head i and the next share a run.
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


@triton.jit(do_not_specialize=["first_head", "to_tails", "ids", "window", "merged"])
def fix_up(
    keys: Pointer,
    tables: TableTensors,
    first_keys: Pointer,
    heads: Pointer,
    first_head: Scalar,
    to_tails: Scalar,
    ids: Scalar,
    window: Scalar,
    merged: Scalar,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTHS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PDL: tl.constexpr,
    JOINS: tl.constexpr,
    WINDOWS: tl.constexpr,
) -> None:
    """Each program finishes the runs that start in `WINDOWS` windows, one width class at a time.
    `merged` is `MERGED_CHUNKS` after `merge_heads`, and otherwise 1."""
    follow_previous_kernel(PDL, JOINS)
    heads += round_down(first_head, 8)
    first = tl.program_id(0) * WINDOWS * window
    lowest = tl.load(keys + first)
    highest = tl.load(keys + tl.minimum(first + WINDOWS * window, ids) - 1)
    for c in tl.static_range(len(WIDTHS)):
        batch = SortedKeys(keys, ids, tl.load(first_keys + c), tl.load(first_keys + c + 1))
        if TRAITS.dim or (lowest < batch.high) & (highest >= batch.low):
            _finish_runs(
                tables,
                batch,
                partials=Partials(heads + c * ELEMENTS, round_down(to_tails, 8)),
                length=window // chunks_per_window(WIDTHS[c]),
                merged=merged,
                RULE=RULE,
                TRAITS=TRAITS,
                WIDTH=WIDTHS[c],
                STRIDE=ELEMENTS // chunks_per_window(WIDTHS[c]),
                CHUNKS=WINDOWS * chunks_per_window(WIDTHS[c]),
            )
    outlast_previous_kernel(PDL, JOINS)


@triton.jit
def _finish_runs(
    tables: TableTensors,
    batch: SortedKeys,
    partials: Partials,
    length: Scalar,
    merged: Scalar,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """For the run that starts in each chunk and leaves it, add that chunk's tail and the later
    chunks' heads, and update the row. Chunks have `length` ids, and their heads lie `STRIDE`
    elements apart."""
    first_chunk = tl.program_id(0) * CHUNKS
    chunk = first_chunk + tl.arange(0, CHUNKS)[:, None]
    columns = tile_columns(WIDTH)
    head = partials.heads + chunk.to(tl.int64) * STRIDE + columns
    key = first_key(batch, chunk + 1, length)
    last = key_before(batch, (chunk + 1) * length)
    incoming = key_before(batch, chunk * length)
    owns = (key == last) & (key != incoming) & (key >= batch.low) & (key < batch.high)
    loaded = load_rows(tables, key, columns, owns, TRAITS, (chunk + 1) * length)

    # All runs add their first few heads side by side.
    total = tl.load(head + partials.to_tails, owns, 0.0) + tl.load(head + STRIDE, owns, 0.0)
    further = ((chunk + 1) & -merged) + merged
    for _ in tl.static_range(_LOCKSTEP - 1):
        reaches = owns & (first_key(batch, further, length) == key)
        total += tl.load(partials.heads + further.to(tl.int64) * STRIDE + columns, reaches, 0.0)
        further += merged

    # The longer ones then get all of the program's threads, one run after another.
    reaches = owns & (first_key(batch, further, length) == key)
    waiting = tl.where(reaches, chunk, _NO_CHUNK)
    owner = tl.min(waiting)
    while owner != _NO_CHUNK:
        first = ((owner + 1) & -merged) + _LOCKSTEP * merged
        rest = _sum_heads(batch, partials, first, length, merged, WIDTH, STRIDE, 4 * CHUNKS)
        total += tl.where(chunk == owner, rest[None, :], 0.0)
        owner = tl.min(tl.where(waiting > owner, waiting, _NO_CHUNK))

    update_rows(tables, loaded, columns, total, RULE, TRAITS)


@triton.jit
def _sum_heads(
    batch: SortedKeys,
    partials: Partials,
    first: Scalar,
    length: Scalar,
    merged: Scalar,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> Tile:
    """Return the sum of a very long run's heads from chunk `first` on, `CHUNKS` at a time."""
    key = tl.load(batch.keys + first * length)
    chunk = first + tl.arange(0, CHUNKS)[:, None] * merged
    total = tl.zeros([CHUNKS, WIDTH], tl.float32)
    reaches = first_key(batch, chunk, length) == key
    goes_on = key == key
    while goes_on:
        pointers = partials.heads + chunk.to(tl.int64) * STRIDE + tile_columns(WIDTH)
        values = tl.load(pointers, reaches, 0.0)
        first += CHUNKS * merged
        chunk += CHUNKS * merged
        reaches = first_key(batch, chunk, length) == key
        goes_on = first_key(batch, first, length) == key
        total += values
    return tl.sum(total, 0)
