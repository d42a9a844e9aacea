"""Backward over the sorted keys: sum each run's gradients, and update its row once.

The keys are cut into equal chunks, as `chunks.py` shows, so all programs have the same work.
Nothing is atomic, so results repeat bit for bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._optimizers import Rule
from recsys_kernels._triton import tiles
from recsys_kernels._triton.backward.chunks import (
    Partials,
    SortedKeys,
    chunks_per_window,
    first_key,
    key_before,
)
from recsys_kernels._triton.backward.fix_up import fix_up
from recsys_kernels._triton.backward.update import (
    Elements,
    Rows,
    RowStates,
    Settings,
    Tables,
    load_elements,
    load_row_states,
    load_settings,
    locate,
    row_dim,
    row_mask,
    store_row_states,
    update_elements,
)
from recsys_kernels._triton.kinds import OptionalPointer, Pointer, Scalar, Tile, Unrolled
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.layout import aligned, column_of, round_down, tile_columns
from recsys_kernels._triton.plan import Plan, ReducePass

_WARP_ELEMENTS = tl.constexpr(tiles.WARP_ELEMENTS)
# An id's action is what follows once its gradient is added to the sum. An id that ends a run has
# its key as its action, and updates that row, unless the run came in from the chunk before.
_GO_ON, _STORE_HEAD = tl.constexpr(-1), tl.constexpr(-2)


def reduce_and_update(
    plan: Plan,
    classes: ReducePass,
    rule: Rule,
    tables: Tables,
    keys: Tensor,
    order: Tensor,
    sources: Tensor | None,
    factors: Tensor | None,
    grad: Tensor,
) -> None:
    """Update the rows of these width classes.

    keys     [ids], sorted
    order    [ids], each sorted key's position in the batch
    sources  [ids] by position, from `find_sources`; without pooling None, for row `position`
    factors  [ids] by position, or None for all ones
    grad     [samples, sum of widths], flat for a variable batch, or [ids, width] without pooling
    """
    ids, traits = keys.numel(), plan.traits
    window = tiles.window(ids, classes.elements)
    windows = tiles.ceil_div(ids, window)
    # A window on the border between two classes is walked once for each, into slots of its own.
    to_tails = (windows + len(classes.widths)) * classes.elements
    partials = keys.new_empty(2 * to_tails, dtype=torch.float32)
    shared = (keys, tables, classes.first_keys, partials, to_tails, ids, window)
    constants = (rule, traits, classes.widths, classes.elements)

    wide_state = "element" in (traits.momentum1, traits.momentum2)
    depth = tiles.REDUCE_DEPTH_WITH_WIDE_STATE if wide_state else tiles.REDUCE_DEPTH
    arguments = (*shared, order, sources, factors, grad, grad.stride(0))
    launch(_walk_windows, (windows, 1), arguments, (*constants, depth), classes.warps)

    per_program = max(1, tiles.FIX_UP_WARPS // classes.warps)
    grid = (tiles.ceil_div(windows, per_program), 1)
    launch(fix_up, grid, shared, (*constants, per_program), per_program * classes.warps)


class _Gradients(NamedTuple):
    """The way from a sorted id to its gradient."""

    order: Pointer
    sources: OptionalPointer
    factors: OptionalPointer
    grad: Pointer
    stride: Scalar


class _Fetched(NamedTuple):
    """What can be loaded of sorted ids with no load before it."""

    key: Tile
    next_key: Tile
    position: Tile  # In the batch.


class _Span(NamedTuple):
    """The next few ids of each chunk, at least one to a thread. The tiles are `[CHUNKS × SPAN]`."""

    action: Tile
    source: Tile  # Where its gradient starts, or -1 for an id of another class.
    factor: Tile
    first_element: Tile
    dim: Tile
    row: Tile
    states: RowStates


@triton.jit(do_not_specialize=["to_tails", "ids", "window", "factors", "grad_stride"])
def _walk_windows(
    keys: Pointer,
    tables: Tables,
    first_keys: Pointer,
    heads: Pointer,
    to_tails: Scalar,
    ids: Scalar,
    window: Scalar,
    order: Pointer,
    sources: OptionalPointer,
    factors: OptionalPointer,
    grad: Pointer,
    grad_stride: Scalar,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTHS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A program walks one window, once for each width class that has keys in it."""
    first = tl.program_id(0) * window
    lowest = tl.load(keys + first)
    highest = tl.load(keys + tl.minimum(first + window, ids) - 1)
    for c in tl.static_range(len(WIDTHS)):
        batch = SortedKeys(keys, ids, tl.load(first_keys + c), tl.load(first_keys + c + 1))
        if (lowest < batch.high) & (highest >= batch.low):
            _walk_chunks(
                tables,
                batch,
                Partials(heads + c * ELEMENTS, round_down(to_tails, 8)),
                window,
                _Gradients(order, sources, factors, grad, grad_stride),
                RULE,
                TRAITS,
                WIDTH=WIDTHS[c],
                CHUNKS=chunks_per_window(WIDTHS[c]),
                ELEMENTS=ELEMENTS,
                DEPTH=DEPTH if WIDTHS[c] <= _WARP_ELEMENTS else DEPTH // 2,
            )


@triton.jit
def _walk_chunks(
    tables: Tables,
    batch: SortedKeys,
    partials: Partials,
    window: Scalar,
    gradients: _Gradients,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Walk a window's chunks side by side, with a running sum for each."""
    SPAN: tl.constexpr = max(DEPTH, 32 // CHUNKS)
    settings = load_settings(tables, TRAITS)
    length = window // CHUNKS
    chunk = tl.program_id(0) * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    columns, slots = tile_columns(WIDTH), tl.arange(0, CHUNKS * SPAN)
    head = partials.heads + chunk.to(tl.int64) * (ELEMENTS // CHUNKS) + columns
    start = tl.program_id(0) * window + slots // SPAN * length
    at, stop = start + slots % SPAN, tl.minimum(start + length, batch.ids)
    incoming = key_before(batch, start)
    total = tl.zeros([CHUNKS, WIDTH], tl.float32)

    # A span is fetched two rounds before its use and prepared one before, which hides both loads.
    fetched = _fetch(batch, gradients, at, stop)
    next_fetched = _fetch(batch, gradients, at + SPAN, stop)
    prepared = _prepare(tables, batch, gradients, fetched, incoming, TRAITS)
    for _ in range(0, length, SPAN):
        span = prepared
        states = span.states
        prepared = _prepare(tables, batch, gradients, next_fetched, incoming, TRAITS)
        at += SPAN
        next_fetched = _fetch(batch, gradients, at + SPAN, stop)
        ends = tl.max(tl.reshape(span.action != _GO_ON, [CHUNKS, SPAN]).to(tl.int32), 0)
        any_ends = tl.sum(ends << tl.arange(0, SPAN))  # Bit i: a run of some chunk ends at id i.
        for first in range(0, SPAN, DEPTH):
            total, states = _walk_ids(
                *(tables, settings, gradients, span, any_ends, first, head, columns, total),
                *(states, RULE, TRAITS, DEPTH),
            )
        tl.debug_barrier()  # Every warp has a row's state before one of them stores it.
        store_row_states(tables, span.row, span.action >= 0, states, TRAITS)

    # A run that goes on in the next chunk leaves a tail, or a head if it also came in.
    last = key_before(batch, (chunk + 1) * length)
    in_class = (last >= batch.low) & (last < batch.high)
    goes_on = in_class & (last == first_key(batch, chunk + 1, length))
    is_head = last == key_before(batch, chunk * length)
    tl.store(head + round_down(tl.where(is_head, 0, partials.to_tails), 8), total, goes_on)


@triton.jit
def _fetch(batch: SortedKeys, gradients: _Gradients, at: Tile, stop: Tile) -> _Fetched:
    next_key = tl.load(batch.keys + at + 1, (at < stop) & (at + 1 < batch.ids), -1)
    key = tl.load(batch.keys + at, at < stop, -1)
    return _Fetched(key, next_key, tl.load(gradients.order + at, at < stop, 0))


@triton.jit
def _prepare(
    tables: Tables,
    batch: SortedKeys,
    gradients: _Gradients,
    fetched: _Fetched,
    incoming: Tile,
    TRAITS: tl.constexpr,
) -> _Span:
    """Each fetched id's action, and where its gradient and its row lie. `incoming` is the last key
    of the chunk before."""
    key, next_key, position = fetched
    in_class = (key >= batch.low) & (key < batch.high)
    ends_run = in_class & (key != next_key)
    action = tl.where(ends_run, tl.where(key == incoming, _STORE_HEAD, key), _GO_ON)
    if gradients.sources is None:
        source = tl.where(in_class, position * gradients.stride, -1)
    else:
        source = tl.load(gradients.sources + position, in_class, -1)
    if gradients.factors is None:
        factor = tl.full(position.shape, 1.0, tl.float32)
    else:
        factor = tl.load(gradients.factors + position, in_class, 0.0)
    dim = row_dim(tables, key, in_class, TRAITS)
    first_element, row = locate(tables, key, dim, action >= 0, TRAITS)
    states = load_row_states(tables, row, action >= 0, TRAITS)
    dims = dim + tl.zeros(key.shape, tl.int32)
    return _Span(action, source, factor, first_element, dims, row, states)


@triton.jit
def _take(values: Tile, index: Scalar, CHUNKS: tl.constexpr) -> Tile:
    """Each chunk's value at one id of a span, as `[CHUNKS, 1]`."""
    return column_of(tl.reshape(values, [CHUNKS, values.shape[0] // CHUNKS]), index)


@triton.jit
def _put(values: Tile, index: Scalar, new: Tile) -> Tile:
    """`values`, with `new` where `_take` reads."""
    CHUNKS: tl.constexpr = new.shape[0]
    by_chunk = tl.reshape(values, [CHUNKS, values.shape[0] // CHUNKS])
    here = tl.arange(0, by_chunk.shape[1])[None, :] == index
    return tl.reshape(tl.where(here, new, by_chunk), values.shape)


@triton.jit
def _take_rows(span: _Span, index: Scalar, CHUNKS: tl.constexpr, TRAITS: tl.constexpr) -> Rows:
    """The row that each chunk updates at one id. A row that is not live has an action for a key."""
    action = _take(span.action, index, CHUNKS)
    if TRAITS.dim:
        rows = Rows(action, action.to(tl.int64) * TRAITS.dim, TRAITS.dim, action >= 0)
    else:
        first_element = aligned(_take(span.first_element, index, CHUNKS), TRAITS)
        dim = aligned(_take(span.dim, index, CHUNKS), TRAITS)
        rows = Rows(action, first_element, dim, action >= 0)
    return rows


@triton.jit
def _walk_ids(
    tables: Tables,
    settings: Settings,
    gradients: _Gradients,
    span: _Span,
    any_ends: Scalar,
    first: Scalar,
    head: Tile,
    columns: Tile,
    total: Tile,
    states: RowStates,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple[Tile, RowStates]:
    """Take `DEPTH` ids of each chunk. All their loads start before the first is used."""
    CHUNKS: tl.constexpr = total.shape[0]
    rows: Unrolled = ()
    sources: Unrolled = ()
    factors: Unrolled = ()
    old_states: Unrolled = ()
    for i in tl.static_range(DEPTH):
        rows += (_take_rows(span, first + i, CHUNKS, TRAITS),)
        sources += (_take(span.source, first + i, CHUNKS),)
        factors += (_take(span.factor, first + i, CHUNKS),)
        momentum1 = _take(states.momentum1, first + i, CHUNKS)
        old_states += (RowStates(momentum1, _take(states.momentum2, first + i, CHUNKS)),)

    grads: Unrolled = ()
    old: Unrolled = ()
    for i in tl.static_range(DEPTH):
        target = Rows(*rows[i])  # In Triton, `+=` drops the field names of what it appends.
        pointers = gradients.grad + aligned(sources[i], TRAITS) + columns
        grads += (tl.load(pointers, row_mask(sources[i] >= 0, target.dim, columns, TRAITS), 0.0),)
        old += (load_elements(tables, target, columns, TRAITS),)

    for i in tl.static_range(DEPTH):
        if gradients.factors is None:
            total += grads[i].to(tl.float32)
        else:
            total += grads[i].to(tl.float32) * factors[i]
        target = Rows(*rows[i])
        # Most ids of a skewed batch end no run, and skip the costly part.
        if (any_ends >> (first + i)) & 1 != 0:
            elements, row_states = Elements(*old[i]), RowStates(*old_states[i])
            tl.store(head, total, target.key == _STORE_HEAD)
            new = update_elements(
                tables, settings, target, columns, elements, row_states, total, RULE, TRAITS
            )
            states = RowStates(
                _put(states.momentum1, first + i, new.momentum1),
                _put(states.momentum2, first + i, new.momentum2),
            )
            total = tl.where(target.key == _GO_ON, total, 0.0)
    return total, states
