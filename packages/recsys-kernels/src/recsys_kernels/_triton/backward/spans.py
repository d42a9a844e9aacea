"""The walk works out what it needs of several ids at once, one to a thread. They are a span."""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._triton.backward.chunks import SortedKeys
from recsys_kernels._triton.backward.sources import Gradients, find_gradient
from recsys_kernels._triton.backward.update import (
    Rows,
    RowStates,
    Tables,
    load_row_states,
    locate,
    row_dim,
)
from recsys_kernels._triton.kinds import Pointer, Scalar, Tile
from recsys_kernels._triton.layout import aligned, column_of

# An id's action is what follows once its gradient is added to the sum. An id that ends a run has
# its key as its action, and updates that row, unless the run came in from the chunk before.
GO_ON, STORE_HEAD = tl.constexpr(-1), tl.constexpr(-2)


class Fetched(NamedTuple):
    """What can be loaded of sorted ids with no load before it."""

    key: Tile
    next_key: Tile
    carried: Tile  # Through the sort: its position in the batch, or its source.


class Span(NamedTuple):
    """The next few ids of each chunk, at least one to a thread. The tiles are `[CHUNKS × SPAN]`."""

    action: Tile
    source: Tile  # Where its gradient starts, or -1 for an id of another class.
    factor: Tile
    first_element: Tile
    dim: Tile
    row: Tile
    states: RowStates


@triton.jit
def fetch(batch: SortedKeys, carried: Pointer, at: Tile, stop: Tile) -> Fetched:
    next_key = tl.load(batch.keys + at + 1, (at < stop) & (at + 1 < batch.ids), -1)
    key = tl.load(batch.keys + at, at < stop, -1)
    return Fetched(key, next_key, tl.load(carried + at, at < stop, 0))


@triton.jit
def ids_to_walk(owned: SortedKeys, fetched: Fetched, SPAN: tl.constexpr) -> Scalar:
    """How far into a span some chunk is not yet past the program's keys."""
    place = tl.arange(0, fetched.key.shape[0]) % SPAN
    return tl.max(tl.where((fetched.key >= 0) & (fetched.key < owned.high), place + 1, 0))


@triton.jit
def prepare(
    tables: Tables,
    batch: SortedKeys,
    gradients: Gradients,
    fetched: Fetched,
    at: Tile,
    incoming: Tile,
    TRAITS: tl.constexpr,
) -> Span:
    """Each fetched id's action, and where its gradient and its row lie. `at` is its position, and
    `incoming` the last key of the chunk before."""
    key, next_key, carried = fetched
    in_class = (key >= batch.low) & (key < batch.high)
    ends_run = in_class & (key != next_key)
    action = tl.where(ends_run, tl.where(key == incoming, STORE_HEAD, key), GO_ON)
    source, factor = find_gradient(gradients, carried, in_class, TRAITS.pooled)
    dim = row_dim(tables, key, in_class, TRAITS)
    first_element, row = locate(tables, key, dim, action >= 0, TRAITS, WRITES=True)
    if TRAITS.measures:
        row = at
    states = load_row_states(tables, row, action >= 0, TRAITS)
    dims = dim + tl.zeros(key.shape, tl.int32)
    return Span(action, source, factor, first_element, dims, row, states)


@triton.jit
def take(values: Tile, index: Scalar, CHUNKS: tl.constexpr) -> Tile:
    """Each chunk's value at one id of a span, as `[CHUNKS, 1]`."""
    return column_of(tl.reshape(values, [CHUNKS, values.shape[0] // CHUNKS]), index)


@triton.jit
def put(values: Tile, index: Scalar, new: Tile) -> Tile:
    """`values`, with `new` where `take` reads."""
    CHUNKS: tl.constexpr = new.shape[0]
    by_chunk = tl.reshape(values, [CHUNKS, values.shape[0] // CHUNKS])
    here = tl.arange(0, by_chunk.shape[1])[None, :] == index
    return tl.reshape(tl.where(here, new, by_chunk), values.shape)


@triton.jit
def take_rows(span: Span, index: Scalar, CHUNKS: tl.constexpr, TRAITS: tl.constexpr) -> Rows:
    """The row that each chunk updates at one id. A row that is not live has an action for a key."""
    action = take(span.action, index, CHUNKS)
    if TRAITS.dim and not TRAITS.on_host:
        first_element = action.to(tl.int64) * TRAITS.dim
    else:
        first_element = aligned(take(span.first_element, index, CHUNKS), TRAITS)
    if TRAITS.dim:
        rows = Rows(action, first_element, TRAITS.dim, action >= 0)
    else:
        dim = aligned(take(span.dim, index, CHUNKS), TRAITS)
        rows = Rows(action, first_element, dim, action >= 0)
    return rows
