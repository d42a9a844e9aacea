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
from recsys_kernels._triton.common import Value, aligned
from recsys_kernels._triton.plan import Pass, Plan
from recsys_kernels._triton.rows import Tables, load_rows, load_settings, row_dim, update_rows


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
    ids, style = len(keys), plan.style
    window = tiles.window(ids, classes.elements)
    windows = triton.cdiv(ids, window)
    # A window on the border between two classes is walked once for each, into slots of its own.
    half = (windows + len(classes.widths)) * classes.elements
    partials = keys.new_empty(2 * half, dtype=torch.float32)
    wide_state = "element" in (style.momentum1, style.momentum2)
    shared = (tables, keys, classes.first_keys, partials, half, ids, window)
    constants = (rule, style, classes.widths, classes.elements)
    _walk_windows[(windows,)](
        *(*shared, order, sources, factors, grad, grad.stride(0), *constants),
        DEPTH=tiles.REDUCE_DEPTH_WITH_WIDE_STATE if wide_state else tiles.REDUCE_DEPTH,
        ONE_WARP=classes.warps == 1,
        num_warps=classes.warps,
    )
    group = max(1, tiles.FIX_UP_WARPS // classes.warps)
    _fix_up[(triton.cdiv(windows, group),)](
        *(*shared, *constants),
        WINDOWS=group,
        LOCKSTEP=tiles.LOCKSTEP_CHUNKS,
        num_warps=group * classes.warps,
    )


@triton.jit(do_not_specialize=["half", "ids", "window", "factors", "grad_stride"])
def _walk_windows(
    tables: Tables,
    keys: Value,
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
    ONE_WARP: tl.constexpr,
) -> None:
    first = tl.program_id(0) * window
    lowest = tl.load(keys + first)
    highest = tl.load(keys + tl.minimum(first + window, ids) - 1)
    for c in tl.static_range(len(WIDTHS)):
        low, high = tl.load(first_keys + c), tl.load(first_keys + c + 1)
        if (lowest < high) & (highest >= low):
            _walk_chunks(
                *(tables, keys, ids, low, high, partials + c * ELEMENTS, half & -8, window),
                *((order, sources, factors, grad, grad_stride), RULE, STYLE, WIDTHS[c]),
                *(ELEMENTS // WIDTHS[c], DEPTH, ONE_WARP),
            )


@triton.jit
def _find_gradients(gradients: Value, at: Value, ids: Value, DEPTH: tl.constexpr) -> Value:
    """Where the gradients of the next sorted ids start, and their factors."""
    found = ()
    for i in tl.static_range(DEPTH):
        inside = at + i < ids
        place = tl.load(gradients[0] + at + i, inside, 0)
        if gradients[1] is None:
            source = place * gradients[4]
        else:
            source = tl.load(gradients[1] + place, inside, 0)
        if gradients[2] is None:
            found += ((source,),)
        else:
            found += ((source, tl.load(gradients[2] + place, inside, 0.0)),)
    return found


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
    DEPTH: tl.constexpr,
    ONE_WARP: tl.constexpr,
) -> None:
    """A chunk's head is the sum of the run that came in from the chunk before. Its tail, `half`
    further on, is the sum of a run that starts here and goes on in the next."""
    settings = load_settings(tables, STYLE)
    length = window // CHUNKS
    chunk = tl.program_id(0) * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    head = heads + chunk.to(tl.int64) * WIDTH + columns
    at = chunk * length
    incoming = tl.load(keys + at - 1, (at > 0) & (at < ids), -1)
    key = tl.load(keys + at, at < ids, high)
    goes_on = key != key
    total = tl.zeros([CHUNKS, WIDTH], tl.float32)

    found = _find_gradients(gradients, at, ids, DEPTH)
    for _ in range(0, length, DEPTH):
        # Every load of this round starts before the first is used.
        steps = ()
        for i in tl.static_range(DEPTH):
            following = tl.load(keys + at + i + 1, at + i + 1 < ids, high)
            mine = (key >= low) & (key < high)
            dim = row_dim(tables, key, mine, STYLE)
            pointers = gradients[3] + aligned(found[i][0], STYLE) + columns
            gradient = tl.load(pointers, mine & (columns < dim), 0.0)
            ends, goes_on = mine & (key != following), mine & (key == following)
            loaded = load_rows(tables, key, dim, columns, ends & (key != incoming), STYLE)
            steps += ((key, mine, ends, gradient, loaded),)
            key = following
        at += DEPTH
        next_found = _find_gradients(gradients, at, ids, DEPTH)
        if not ONE_WARP:
            tl.debug_barrier()  # Every warp has a row's state before one of them stores it.

        for i in tl.static_range(DEPTH):
            step_key, step_mine, step_ends, step_gradient, step_rows = steps[i]
            if gradients[2] is None:
                total += step_gradient.to(tl.float32)
            else:
                total += step_gradient.to(tl.float32) * tl.where(step_mine, found[i][1], 0.0)
            if tl.max(step_ends.to(tl.int32)) > 0:
                tl.store(head, total, step_ends & (step_key == incoming))
                live = step_ends & (step_key != incoming)
                step_dim = row_dim(tables, step_key, live, STYLE)
                update_rows(
                    *(tables, settings, step_key, step_dim, columns, live, step_rows, total),
                    *(RULE, STYLE),
                )
                total = tl.where(step_ends, 0.0, total)
        found = next_found
    tl.store(head + tl.where(key == incoming, 0, half), total, goes_on)


@triton.jit(do_not_specialize=["half", "ids", "window"])
def _fix_up(
    tables: Tables,
    keys: Value,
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
                *(tables, keys, ids, low, high, partials + c * ELEMENTS, half & -8),
                *(window // (ELEMENTS // WIDTHS[c]), RULE, STYLE, WIDTHS[c]),
                *(WINDOWS * ELEMENTS // WIDTHS[c], LOCKSTEP),
            )


@triton.jit
def _first_key(keys: Value, chunk: Value, length: Value, ids: Value) -> Value:
    return tl.load(keys + chunk * length, chunk * length < ids, -1)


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
    CHUNKS: tl.constexpr,
    LOCKSTEP: tl.constexpr,
) -> None:
    """A run belongs to the chunk in which it starts: that chunk's tail, then the others' heads."""
    first_chunk = tl.program_id(0) * CHUNKS
    chunk = first_chunk + tl.arange(0, CHUNKS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    head = heads + chunk.to(tl.int64) * WIDTH + columns
    at = chunk * length
    key = _first_key(keys, chunk + 1, length, ids)
    last = tl.load(keys + at + length - 1, at + length < ids, -1)
    incoming = tl.load(keys + at - 1, (at > 0) & (at < ids), -1)
    owns = (key == last) & (key != incoming) & (key >= low) & (key < high)

    dim = row_dim(tables, key, owns, STYLE)
    loaded = load_rows(tables, key, dim, columns, owns, STYLE)
    total = tl.load(head + half, owns, 0.0)
    for i in tl.static_range(1, LOCKSTEP + 1):
        reaches = owns & (_first_key(keys, chunk + i, length, ids) == key)
        total += tl.load(head + i * WIDTH, reaches, 0.0)

    reaches = owns & (_first_key(keys, chunk + LOCKSTEP + 1, length, ids) == key)
    none: tl.constexpr = 2**31 - 1
    waiting = tl.where(reaches, chunk, none)
    owner = tl.min(waiting)
    while owner != none:
        rest = _sum_heads(keys, ids, heads, owner + LOCKSTEP + 1, length, WIDTH, 8 * CHUNKS)
        total += tl.where(chunk == owner, rest[None, :], 0.0)
        owner = tl.min(tl.where(waiting > owner, waiting, none))

    tl.debug_barrier()  # Every warp has a row's state before one of them stores it.
    settings = load_settings(tables, STYLE)
    update_rows(tables, settings, key, dim, columns, owns, loaded, total, RULE, STYLE)


@triton.jit
def _sum_heads(
    keys: Value,
    ids: Value,
    heads: Value,
    first: Value,
    length: Value,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> Value:
    """The heads of a very long run from chunk `first` on, `SPAN` chunks at a time."""
    key = tl.load(keys + first * length)
    chunk = first + tl.arange(0, SPAN)[:, None]
    total = tl.zeros([SPAN, WIDTH], tl.float32)
    reaches = _first_key(keys, chunk, length, ids) == key
    goes_on = key == key
    while goes_on:
        pointers = heads + chunk.to(tl.int64) * WIDTH + tl.arange(0, WIDTH)[None, :]
        values = tl.load(pointers, reaches, 0.0)
        first += SPAN
        chunk += SPAN
        reaches = _first_key(keys, chunk, length, ids) == key
        goes_on = _first_key(keys, first, length, ids) == key
        total += values
    return tl.sum(total, 0)
