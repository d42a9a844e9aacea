"""Backward over the sorted ids: sum each run of equal keys, and update its row once.

The sorted ids are cut into equal chunks, whatever the runs' lengths, so all programs have the same
work. A program walks one window of ids as several chunks side by side. A run that lies inside a
chunk is applied at once. One that crosses chunks leaves a partial sum in each, and the fix-up adds
those in order. Nothing is atomic, so results repeat bit for bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.common import Value, aligned, column_of, tile_columns, whole
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Pass, Plan
from recsys_kernels._triton.rows import (
    Tables,
    load_elements,
    load_row_states,
    load_settings,
    locate,
    row_dim,
    row_mask,
    store_row_states,
    update_elements,
    update_rows,
)

_LOAD = tl.constexpr(tiles.WARP_ELEMENTS)
# What a sorted id asks for, when it is not to update the row of its key.
_ADD, _STORE_HEAD = tl.constexpr(-1), tl.constexpr(-2)


def reduce_and_update(
    plan: Plan,
    classes: Pass,
    rule: Value,
    tables: Tables,
    keys: Tensor,
    order: Tensor,
    sources: Tensor | None,
    factors: Tensor | None,
    grad: Tensor,
) -> None:
    """`keys` are sorted, and `order` has each one's place in the batch. Without `sources`, that
    place is also its row in `grad`."""
    ids, style = keys.numel(), plan.style
    window = tiles.window(ids, classes.elements)
    windows = tiles.ceil_div(ids, window)
    # A window on the border between two classes is walked once for each, into slots of its own.
    half = (windows + len(classes.widths)) * classes.elements
    partials = keys.new_empty(2 * half, dtype=torch.float32)
    shared = (keys, tables, classes.first_keys, partials, half, ids, window)
    constants = (rule, style, classes.widths, classes.elements)

    wide_state = "element" in (style.momentum1, style.momentum2)
    depth = tiles.REDUCE_DEPTH_WITH_WIDE_STATE if wide_state else tiles.REDUCE_DEPTH
    arguments = (*shared, order, sources, factors, grad, grad.stride(0))
    launch(_walk_windows, (windows, 1), arguments, (*constants, depth), classes.warps)

    group = max(1, tiles.FIX_UP_WARPS // classes.warps)
    grid, warps = (tiles.ceil_div(windows, group), 1), group * classes.warps
    launch(_fix_up, grid, shared, (*constants, group, tiles.LOCKSTEP_CHUNKS), warps)


@triton.constexpr_function
def _chunks(width: int) -> int:
    return max(1, tiles.WARP_ELEMENTS // width)


@triton.jit(do_not_specialize=["half", "ids", "window", "factors", "grad_stride"])
def _walk_windows(
    keys: Value,
    tables: Tables,
    first_keys: Value,
    partials: Value,
    half: Value,
    ids: Value,
    window: Value,
    order: Value,
    sources: Value,
    factors: Value,
    grad: Value,
    grad_stride: Value,
    RULE: tl.constexpr,
    STYLE: tl.constexpr,
    WIDTHS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    first = tl.program_id(0) * window
    lowest = tl.load(keys + first)
    highest = tl.load(keys + tl.minimum(first + window, ids) - 1)
    for c in tl.static_range(len(WIDTHS)):
        low, high = tl.load(first_keys + c), tl.load(first_keys + c + 1)
        if (lowest < high) & (highest >= low):
            _walk_chunks(
                *(tables, keys, ids, low, high, partials + c * ELEMENTS, whole(half, 8), window),
                *((order, sources, factors, grad, grad_stride), RULE, STYLE, WIDTHS[c]),
                *(_chunks(WIDTHS[c]), ELEMENTS, DEPTH if WIDTHS[c] <= _LOAD else DEPTH // 2),
            )


@triton.jit
def _first_key(keys: Value, chunk: Value, length: Value, ids: Value) -> Value:
    return tl.load(keys + chunk * length, chunk * length < ids, -1)


@triton.jit
def _key_before(keys: Value, at: Value, ids: Value) -> Value:
    return tl.load(keys + at - 1, (at > 0) & (at < ids), -1)


@triton.jit
def _fetch(keys: Value, order: Value, at: Value, stop: Value, ids: Value) -> Value:
    """Each sorted id's key, the next one's, and its place in the batch."""
    following = tl.load(keys + at + 1, (at < stop) & (at + 1 < ids), -1)
    return tl.load(keys + at, at < stop, -1), following, tl.load(order + at, at < stop, 0)


@triton.jit
def _prepare(
    tables: Tables,
    gradients: Value,
    fetched: Value,
    low: Value,
    high: Value,
    incoming: Value,
    STYLE: tl.constexpr,
) -> Value:
    """What each fetched id asks for, and where its gradient and its row lie."""
    key, following, place = fetched
    mine = (key >= low) & (key < high)
    action = tl.where(mine & (key != following), tl.where(key == incoming, _STORE_HEAD, key), _ADD)
    if gradients[1] is None:
        source = tl.where(mine, place * gradients[4], -1)
    else:
        source = tl.load(gradients[1] + place, mine, -1)
    if gradients[2] is None:
        factor = tl.full(place.shape, 1.0, tl.float32)
    else:
        factor = tl.load(gradients[2] + place, mine, 0.0)
    dim = row_dim(tables, key, mine, STYLE)
    element, row = locate(tables, key, dim, action >= 0, STYLE)
    states = load_row_states(tables, row, action >= 0, STYLE)
    return (action, source, factor, element, dim + tl.zeros(key.shape, tl.int32)), row, states


@triton.jit
def _walk_chunks(
    tables: Tables,
    keys: Value,
    ids: Value,
    low: Value,
    high: Value,
    heads: Value,
    half: Value,
    window: Value,
    gradients: Value,
    RULE: tl.constexpr,
    STYLE: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A chunk's head is the sum of the run that came in from the chunk before. Its tail, `half`
    further on, is the sum of a run that starts here and goes on in the next."""
    # Ids are prepared a span at a time, at least one to a thread, one span ahead of their use.
    SPAN: tl.constexpr = max(DEPTH, 32 // CHUNKS)
    settings = load_settings(tables, STYLE)
    length = window // CHUNKS
    chunk = tl.program_id(0) * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    columns, slots = tile_columns(WIDTH), tl.arange(0, CHUNKS * SPAN)
    head = heads + chunk.to(tl.int64) * (ELEMENTS // CHUNKS) + columns
    start = tl.program_id(0) * window + slots // SPAN * length
    at, stop = start + slots % SPAN, tl.minimum(start + length, ids)
    incoming = _key_before(keys, start, ids)
    total = tl.zeros([CHUNKS, WIDTH], tl.float32)

    fetched = _fetch(keys, gradients[0], at, stop, ids)
    next_fetched = _fetch(keys, gradients[0], at + SPAN, stop, ids)
    prepared = _prepare(tables, gradients, fetched, low, high, incoming, STYLE)
    for _ in range(0, length, SPAN):
        span, row, states = prepared
        prepared = _prepare(tables, gradients, next_fetched, low, high, incoming, STYLE)
        at += SPAN
        next_fetched = _fetch(keys, gradients[0], at + SPAN, stop, ids)
        ends = tl.max(tl.reshape(span[0] != _ADD, [CHUNKS, SPAN]).to(tl.int32), 0)
        any_ends = tl.sum(ends << tl.arange(0, SPAN))
        for first in range(0, SPAN, DEPTH):
            total, states = _walk_steps(
                *(tables, settings, gradients, span, any_ends, first, head, columns, total),
                *(states, RULE, STYLE, DEPTH),
            )
        tl.debug_barrier()  # Every warp has a row's state before one of them stores it.
        store_row_states(tables, row, span[0] >= 0, states, STYLE)

    last = _key_before(keys, (chunk + 1) * length, ids)
    goes_on = (last >= low) & (last < high) & (last == _first_key(keys, chunk + 1, length, ids))
    is_head = last == _key_before(keys, chunk * length, ids)
    tl.store(head + whole(tl.where(is_head, 0, half), 8), total, goes_on)


@triton.jit
def _take(values: Value, step: Value, total: Value) -> Value:
    """Each chunk's value at one step of a span."""
    chunks: tl.constexpr = total.shape[0]
    return column_of(tl.reshape(values, [chunks, values.shape[0] // chunks]), step)


@triton.jit
def _put(values: Value, step: Value, new: Value) -> Value:
    chunks: tl.constexpr = new.shape[0]
    by_chunk = tl.reshape(values, [chunks, values.shape[0] // chunks])
    here = tl.arange(0, by_chunk.shape[1])[None, :] == step
    return tl.reshape(tl.where(here, new, by_chunk), values.shape)


@triton.jit
def _walk_steps(
    tables: Tables,
    settings: Value,
    gradients: Value,
    span: Value,
    any_ends: Value,
    first: Value,
    head: Value,
    columns: Value,
    total: Value,
    states: Value,
    RULE: tl.constexpr,
    STYLE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[Value, Value]:
    """Take `DEPTH` ids of each chunk. All their loads start before the first is used."""
    places: Value = ()
    sources: Value = ()
    factors: Value = ()
    old_states: Value = ()
    loads: Value = ()
    for i in tl.static_range(DEPTH):
        action = _take(span[0], first + i, total)
        if STYLE.dim:
            places += ((action, action.to(tl.int64) * STYLE.dim, STYLE.dim, action >= 0),)
        else:
            element = aligned(_take(span[3], first + i, total), STYLE)
            places += (
                (action, element, aligned(_take(span[4], first + i, total), STYLE), action >= 0),
            )
        sources += (_take(span[1], first + i, total),)
        factors += (_take(span[2], first + i, total),)
        old_states += ((_take(states[0], first + i, total), _take(states[1], first + i, total)),)

    for i in tl.static_range(DEPTH):
        _, first_element, dim, live = places[i]
        pointers = gradients[3] + aligned(sources[i], STYLE) + columns
        gradient = tl.load(pointers, row_mask(sources[i] >= 0, dim, columns, STYLE), 0.0)
        rows = load_elements(
            tables, first_element + columns, row_mask(live, dim, columns, STYLE), STYLE
        )
        loads += ((gradient, rows),)

    for i in tl.static_range(DEPTH):
        if gradients[2] is None:
            total += loads[i][0].to(tl.float32)
        else:
            total += loads[i][0].to(tl.float32) * factors[i]
        # Most ids of a skewed batch end no run, and skip the costly part.
        if (any_ends >> (first + i)) & 1 != 0:
            tl.store(head, total, places[i][0] == _STORE_HEAD)
            new = update_elements(
                *(tables, settings, places[i], columns, loads[i][1], old_states[i], total),
                *(RULE, STYLE),
            )
            states = (_put(states[0], first + i, new[0]), _put(states[1], first + i, new[1]))
            total = tl.where(places[i][0] == _ADD, total, 0.0)
    return total, states


@triton.jit(do_not_specialize=["half", "ids", "window"])
def _fix_up(
    keys: Value,
    tables: Tables,
    first_keys: Value,
    partials: Value,
    half: Value,
    ids: Value,
    window: Value,
    RULE: tl.constexpr,
    STYLE: tl.constexpr,
    WIDTHS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    WINDOWS: tl.constexpr,
    LOCKSTEP: tl.constexpr,
) -> None:
    first = tl.program_id(0) * WINDOWS * window
    lowest = tl.load(keys + first)
    highest = tl.load(keys + tl.minimum(first + WINDOWS * window, ids) - 1)
    for c in tl.static_range(len(WIDTHS)):
        low, high = tl.load(first_keys + c), tl.load(first_keys + c + 1)
        if (lowest < high) & (highest >= low):
            _finish_runs(
                *(tables, keys, ids, low, high, partials + c * ELEMENTS, whole(half, 8)),
                *(window // _chunks(WIDTHS[c]), RULE, STYLE, WIDTHS[c]),
                *(ELEMENTS // _chunks(WIDTHS[c]), WINDOWS * _chunks(WIDTHS[c]), LOCKSTEP),
            )


@triton.jit
def _finish_runs(
    tables: Tables,
    keys: Value,
    ids: Value,
    low: Value,
    high: Value,
    heads: Value,
    half: Value,
    length: Value,
    RULE: tl.constexpr,
    STYLE: tl.constexpr,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    CHUNKS: tl.constexpr,
    LOCKSTEP: tl.constexpr,
) -> None:
    """A run belongs to the chunk in which it starts: that chunk's tail, then the others' heads."""
    first_chunk = tl.program_id(0) * CHUNKS
    chunk = first_chunk + tl.arange(0, CHUNKS)[:, None]
    columns = tile_columns(WIDTH)
    head = heads + chunk.to(tl.int64) * PITCH + columns
    key = _first_key(keys, chunk + 1, length, ids)
    last = _key_before(keys, (chunk + 1) * length, ids)
    incoming = _key_before(keys, chunk * length, ids)
    owns = (key == last) & (key != incoming) & (key >= low) & (key < high)

    total = tl.load(head + half, owns, 0.0)
    for i in tl.static_range(1, LOCKSTEP + 1):
        reaches = owns & (_first_key(keys, chunk + i, length, ids) == key)
        total += tl.load(head + i * PITCH, reaches, 0.0)

    reaches = owns & (_first_key(keys, chunk + LOCKSTEP + 1, length, ids) == key)
    none: tl.constexpr = 2**31 - 1
    waiting = tl.where(reaches, chunk, none)
    owner = tl.min(waiting)
    while owner != none:
        rest = _sum_heads(keys, ids, heads, owner + LOCKSTEP + 1, length, WIDTH, PITCH, 8 * CHUNKS)
        total += tl.where(chunk == owner, rest[None, :], 0.0)
        owner = tl.min(tl.where(waiting > owner, waiting, none))

    update_rows(tables, key, columns, owns, total, RULE, STYLE)


@triton.jit
def _sum_heads(
    keys: Value,
    ids: Value,
    heads: Value,
    first: Value,
    length: Value,
    WIDTH: tl.constexpr,
    PITCH: tl.constexpr,
    SPAN: tl.constexpr,
) -> Value:
    """The heads of a very long run from chunk `first` on, `SPAN` chunks at a time."""
    key = tl.load(keys + first * length)
    chunk = first + tl.arange(0, SPAN)[:, None]
    total = tl.zeros([SPAN, WIDTH], tl.float32)
    reaches = _first_key(keys, chunk, length, ids) == key
    goes_on = key == key
    while goes_on:
        pointers = heads + chunk.to(tl.int64) * PITCH + tile_columns(WIDTH)
        values = tl.load(pointers, reaches, 0.0)
        first += SPAN
        chunk += SPAN
        reaches = _first_key(keys, chunk, length, ids) == key
        goes_on = _first_key(keys, first, length, ids) == key
        total += values
    return tl.sum(total, 0)
