"""The first kernel over the sorted keys. `chunks.py` defines run, chunk, window, head and tail.

It sums each run's gradients within a chunk, and updates the rows whose runs lie inside one chunk.
It looks up what it needs for several ids at once, one id to a thread. Those ids are a *span*.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TableTensors, locate, row_dim
from recsys_kernels._triton.backward.chunks import (
    Partials,
    SortedKeys,
    chunks_per_window,
    first_key,
    key_before,
    narrow_to_part,
)
from recsys_kernels._triton.backward.gradients import OutputGradient, apply_factor, find_gradient
from recsys_kernels._triton.backward.update import (
    Elements,
    RowLocations,
    RowStates,
    UpdateSettings,
    load_elements,
    load_row_states,
    load_settings,
    row_mask,
    store_row_states,
    update_elements,
)
from recsys_kernels._triton.language import (
    OptionalPointer,
    Pointer,
    Scalar,
    Tile,
    Unrolled,
    aligned,
    column_of,
    follow_previous_kernel,
    outlast_previous_kernel,
    round_down,
    tile_columns,
)

_WARP_ELEMENTS = tl.constexpr(tiles.WARP_ELEMENTS)
_sum_depth = triton.constexpr_function(tiles.sum_depth)
# An id's action says what to do once its gradient is added to the sum: continue the run, store the
# sum as a head because the run came in from the previous chunk, or update the row of this key.
_CONTINUE, _STORE_HEAD = tl.constexpr(-1), tl.constexpr(-2)


class _Fetched(NamedTuple):
    """What can be loaded for sorted ids without waiting for another load."""

    key: Tile
    next_key: Tile
    payload: Tile  # Sorted along with the key: the id's position in the batch, or its source.


class _Span(NamedTuple):
    """The next few ids of each chunk, at least one to a thread. The tiles are `[CHUNKS × SPAN]`."""

    action: Tile
    source: Tile  # Where its gradient starts, or -1 for an id of another width class.
    factor: Tile
    first_element: Tile
    dim: Tile
    row: Tile
    states: RowStates


@triton.jit
def _fetch(batch: SortedKeys, payload: Pointer, at: Tile, stop: Tile) -> _Fetched:
    """Start the loads for the sorted positions `at`, up to each chunk's `stop`."""
    next_key = tl.load(batch.keys + at + 1, (at < stop) & (at + 1 < batch.ids), -1)
    key = tl.load(batch.keys + at, at < stop, -1)
    return _Fetched(key, next_key, tl.load(payload + at, at < stop, 0))


@triton.jit
def _ids_to_walk(owned: SortedKeys, fetched: _Fetched, SPAN: tl.constexpr) -> Scalar:
    """Return how many of a span's ids to walk until every chunk is past the program's keys."""
    position = tl.arange(0, fetched.key.shape[0]) % SPAN
    return tl.max(tl.where((fetched.key >= 0) & (fetched.key < owned.high), position + 1, 0))


@triton.jit
def _prepare(
    tables: TableTensors,
    batch: SortedKeys,
    gradients: OutputGradient,
    fetched: _Fetched,
    at: Tile,
    incoming: Tile,
    TRAITS: tl.constexpr,
) -> _Span:
    """Return each fetched id's action, and where its gradient and its row are. `at` is its sorted
    position, and `incoming` the last key of the previous chunk."""
    key, next_key, payload = fetched
    in_class = (key >= batch.low) & (key < batch.high)
    ends_run = in_class & (key != next_key)
    action = tl.where(ends_run, tl.where(key == incoming, _STORE_HEAD, key), _CONTINUE)
    source, factor = find_gradient(gradients, payload, in_class, TRAITS.pooled)
    dim = row_dim(tables, key, in_class, TRAITS)
    first_element, row = locate(tables, key, dim, action >= 0, TRAITS, WRITES=True)
    if TRAITS.norm_only:
        row = at
    states = load_row_states(tables, row, action >= 0, TRAITS)
    dims = dim + tl.zeros(key.shape, tl.int32)
    return _Span(action, source, factor, first_element, dims, row, states)


@triton.jit
def _take(values: Tile, index: Scalar, CHUNKS: tl.constexpr) -> Tile:
    """Return each chunk's value at one id of a span, as `[CHUNKS, 1]`."""
    return column_of(tl.reshape(values, [CHUNKS, values.shape[0] // CHUNKS]), index)


@triton.jit
def _put(values: Tile, index: Scalar, new: Tile) -> Tile:
    """Return `values`, with `new` where `_take` reads."""
    CHUNKS: tl.constexpr = new.shape[0]
    by_chunk = tl.reshape(values, [CHUNKS, values.shape[0] // CHUNKS])
    here = tl.arange(0, by_chunk.shape[1])[None, :] == index
    return tl.reshape(tl.where(here, new, by_chunk), values.shape)


@triton.jit
def _take_rows(
    span: _Span, index: Scalar, CHUNKS: tl.constexpr, TRAITS: tl.constexpr
) -> RowLocations:
    """Return the row that each chunk updates at one id. If it updates none, the key is negative:
    it is the id's action."""
    action = _take(span.action, index, CHUNKS)
    if TRAITS.dim and not TRAITS.on_host:
        first_element = action.to(tl.int64) * TRAITS.dim
    else:
        first_element = aligned(_take(span.first_element, index, CHUNKS), TRAITS)
    if TRAITS.dim:
        rows = RowLocations(action, first_element, TRAITS.dim, action >= 0)
    else:
        dim = aligned(_take(span.dim, index, CHUNKS), TRAITS)
        rows = RowLocations(action, first_element, dim, action >= 0)
    return rows


class _WindowPart(NamedTuple):
    """What a program walks: of each chunk of a window, the runs that begin in a part of it."""

    window: Scalar  # Its number.
    length: Scalar  # Of a chunk.
    start: Scalar  # Of the part, within a chunk.
    stop: Scalar


@triton.jit(
    do_not_specialize=[
        *("first_head", "to_tails", "ids", "window", "longest_chunk", "shift", "last_shift"),
        *("last_windows", "width", "gap", "weights", "share_shift"),
    ]
)
def walk_windows(
    keys: Pointer,
    tables: TableTensors,
    first_keys: Pointer,
    heads: Pointer,
    first_head: Scalar,
    to_tails: Scalar,
    ids: Scalar,
    window: Scalar,
    longest_chunk: Scalar,
    shift: Scalar,
    last_shift: Scalar,
    last_windows: Scalar,
    payload: Pointer,
    grad: Pointer,
    width: Scalar,
    gap: Scalar,
    sources: OptionalPointer,
    weights: OptionalPointer,
    shares: OptionalPointer,
    share_shift: Scalar,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTHS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PDL: tl.constexpr,
    JOINS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program walks its part of a window, once for each width class that has keys in it."""
    follow_previous_kernel(PDL, JOINS)
    # From the highest keys down: the widest rows take longest, and so must not come last.
    program, number = tl.num_programs(0) - 1 - tl.program_id(0), 0
    if program < last_windows << last_shift:
        shift = last_shift
    else:
        program, number = program - (last_windows << last_shift), last_windows
    number += program >> shift
    part_length = longest_chunk >> shift
    skipped = (program & ((1 << shift) - 1)) * part_length
    first = number * window
    lowest = tl.load(keys + first)
    highest = tl.load(keys + tl.minimum(first + window, ids) - 1)
    for c in tl.static_range(len(WIDTHS)):
        batch = SortedKeys(keys, ids, tl.load(first_keys + c), tl.load(first_keys + c + 1))
        length = window // chunks_per_window(WIDTHS[c])
        has_ids = skipped < tl.minimum(length, ids - first)
        if not TRAITS.dim:
            has_ids &= (lowest < batch.high) & (highest >= batch.low)
        if has_ids:
            (_walk_chunks if len(WIDTHS) == 1 else _walk_chunks_apart)(
                tables,
                batch,
                Partials(heads + round_down(first_head, 8) + c * ELEMENTS, round_down(to_tails, 8)),
                _WindowPart(number, length, skipped, tl.minimum(skipped + part_length, length)),
                payload,
                OutputGradient(grad, width, gap, sources, weights, shares, share_shift),
                RULE,
                TRAITS,
                WIDTH=WIDTHS[c],
                CHUNKS=chunks_per_window(WIDTHS[c]),
                ELEMENTS=ELEMENTS,
                DEPTH=DEPTH if WIDTHS[c] <= _WARP_ELEMENTS else DEPTH // 2,
                SUM_DEPTH=_sum_depth(
                    WIDTHS[c], len(WIDTHS), grad.dtype.element_ty.primitive_bitwidth
                ),
            )
    outlast_previous_kernel(PDL, JOINS)


@triton.jit
def _walk_chunks(
    tables: TableTensors,
    batch: SortedKeys,
    partials: Partials,
    part: _WindowPart,
    payload: Pointer,
    gradients: OutputGradient,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    DEPTH: tl.constexpr,
    SUM_DEPTH: tl.constexpr,
) -> None:
    """Walk a window's chunks side by side, with a running sum for each."""
    SPAN: tl.constexpr = max(DEPTH, 32 // CHUNKS)
    settings, length = load_settings(tables, TRAITS), part.length
    chunk = part.window * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    columns, lanes = tile_columns(WIDTH), tl.arange(0, CHUNKS * SPAN)
    head = partials.heads + chunk.to(tl.int64) * (ELEMENTS // CHUNKS) + columns
    start = (part.window * CHUNKS + lanes // SPAN) * length
    at, stop = start + part.start + lanes % SPAN, tl.minimum(start + length, batch.ids)
    incoming = key_before(batch, start)
    owned = narrow_to_part(batch, start, part.start, part.stop)
    total = tl.zeros([CHUNKS, WIDTH], tl.float32)

    # A span is fetched two rounds before its use and prepared one before, which hides both loads.
    # The first round walks nothing: a second copy of `_prepare` would take seconds to compile.
    next_fetched = _fetch(batch, payload, at, stop)
    absent = tl.full(at.shape, -1, incoming.dtype)
    nothing = _Fetched(absent, absent, tl.zeros(at.shape, tl.int32))
    prepared = _prepare(
        tables, SortedKeys(batch.keys, 0, 0, 0), gradients, nothing, at, absent, TRAITS
    )
    next_count = -1
    while next_count != 0:
        span, count, fetched = prepared, next_count, next_fetched
        at += SPAN
        next_fetched = _fetch(batch, payload, at, stop)
        prepared = _prepare(tables, owned, gradients, fetched, at - SPAN, incoming, TRAITS)
        next_count = _ids_to_walk(owned, fetched, SPAN)
        ends = tl.max(tl.reshape(span.action != _CONTINUE, [CHUNKS, SPAN]).to(tl.int32), 0)
        any_ends = tl.sum(ends << tl.arange(0, SPAN))  # Bit i: a run of some chunk ends at id i.
        if SUM_DEPTH > DEPTH and any_ends == 0:
            for first in range(0, count, SUM_DEPTH):
                total = _sum_ids(gradients, span, first, columns, total, TRAITS, SUM_DEPTH)
        else:
            states = span.states
            for first in range(0, count, DEPTH):
                total, states = _walk_ids(
                    *(tables, settings, gradients, span, any_ends, first, head, columns, total),
                    *(states, RULE, TRAITS, DEPTH),
                )
            tl.debug_barrier()  # Every warp has a row's state before one of them stores it.
            store_row_states(tables, span.row, span.action >= 0, states, TRAITS)

    # A run that goes on in the next chunk leaves a tail, or a head if it also came in.
    last = key_before(batch, (chunk + 1) * length)
    by_chunk = narrow_to_part(batch, chunk * length, part.start, part.stop)
    is_owned = (last >= by_chunk.low) & (last < by_chunk.high)
    goes_on = is_owned & (last == first_key(batch, chunk + 1, length))
    is_head = last == key_before(batch, chunk * length)
    tl.store(head + round_down(tl.where(is_head, 0, partials.to_tails), 8), total, goes_on)


# The time to compile grows with the square of a function's length, so each class gets its own.
_walk_chunks_apart = triton.jit(_walk_chunks.fn, noinline=True)


@triton.jit
def _sum_ids(
    gradients: OutputGradient,
    span: _Span,
    first: Scalar,
    columns: Tile,
    total: Tile,
    TRAITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> Tile:
    """Add `DEPTH` ids of each chunk, none of which ends a run. With no table rows to load, more
    gradients fit in the registers."""
    CHUNKS: tl.constexpr = total.shape[0]
    dims: Unrolled = ()
    sources: Unrolled = ()
    factors: Unrolled = ()
    for i in tl.static_range(DEPTH):
        dims += (_take_rows(span, first + i, CHUNKS, TRAITS).dim,)
        sources += (_take(span.source, first + i, CHUNKS),)
        factors += (_take(span.factor, first + i, CHUNKS),)
    grads: Unrolled = ()
    for i in tl.static_range(DEPTH):
        pointers = gradients.grad + aligned(sources[i], TRAITS) + columns
        grads += (tl.load(pointers, row_mask(sources[i] >= 0, dims[i], columns, TRAITS), 0.0),)
    for i in tl.static_range(DEPTH):
        total += apply_factor(gradients, grads[i], factors[i])
    return total


@triton.jit
def _walk_ids(
    tables: TableTensors,
    settings: UpdateSettings,
    gradients: OutputGradient,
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
    """Add `DEPTH` ids of each chunk and carry out their actions. All their loads start before the
    first is used."""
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
        target = RowLocations(*rows[i])  # In Triton, `+=` drops the field names of what it appends.
        pointers = gradients.grad + aligned(sources[i], TRAITS) + columns
        grads += (tl.load(pointers, row_mask(sources[i] >= 0, target.dim, columns, TRAITS), 0.0),)
        old += (load_elements(tables, target, columns, TRAITS),)

    for i in tl.static_range(DEPTH):
        total += apply_factor(gradients, grads[i], factors[i])
        target = RowLocations(*rows[i])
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
            total = tl.where(target.key == _CONTINUE, total, 0.0)
    return total, states
