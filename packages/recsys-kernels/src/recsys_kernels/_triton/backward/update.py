"""Finds a key's row, and applies the optimizer to a tile of distinct rows.

Keys and masks are columns, `[rows, 1]`, so that they broadcast over a tile. A row is `live` if it
is to be updated: the others only fill the tile.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._backend import SCALE
from recsys_kernels._optimizers import Hyper, limit_norm
from recsys_kernels._triton.addresses import (
    MOMENTUM1,
    MOMENTUM2,
    WEIGHTS,
    current_address,
    offset_of,
)
from recsys_kernels._triton.backward.rounding import round_stochastically, rounding_noise
from recsys_kernels._triton.kinds import Mask, OptionalPointer, Pointer, Scalar, Tile, Unrolled
from recsys_kernels._triton.layout import aligned
from recsys_kernels._triton.plan import Page

# All of `Hyper` but the last, which belongs to the row.
_NUMBERS = tl.constexpr(len(Hyper._fields) - 1)
_SCALE = tl.constexpr(SCALE)
PAGE = tl.constexpr(len(Page._fields))
ELEMENT_BASE = tl.constexpr(Page._fields.index("element_base"))
_ROW_BASE = tl.constexpr(Page._fields.index("row_base"))
PAGE_DIM = tl.constexpr(Page._fields.index("dim"))
PAGE_TABLE = tl.constexpr(Page._fields.index("table"))


class Tables(NamedTuple):
    """What an update reads and writes, as one kernel argument. The host fills it with tensors."""

    weights: Pointer
    momentum1: OptionalPointer
    momentum2: OptionalPointer
    page_table: OptionalPointer
    page_shift: Scalar
    scalars: Pointer  # `Saved.scalars`
    seed: OptionalPointer  # For stochastic rounding.
    places: OptionalPointer = None  # With tables in host memory; see `addresses.py`.
    memories: OptionalPointer = None


class Settings(NamedTuple):
    """What all of a program's updates share."""

    numbers: Unrolled  # The fields of `Hyper`, but for the last.
    seed: Scalar
    scale: Scalar


class Rows(NamedTuple):
    """Where the rows of a tile lie."""

    key: Tile
    first_element: Tile
    dim: Tile
    live: Mask


class RowStates(NamedTuple):
    """The optimizer's states that are kept per row. The others are zeros."""

    momentum1: Tile
    momentum2: Tile


class Elements(NamedTuple):
    """The weights, and the optimizer's states that are kept per element. The others are zeros."""

    weights: Tile
    momentum1: Tile
    momentum2: Tile


class LoadedRows(NamedTuple):
    """All that an update needs but the gradient."""

    rows: Rows
    number: Tile  # Among all rows.
    elements: Elements
    states: RowStates
    settings: Settings


@triton.jit
def row_dim(tables: Tables, key: Tile, live: Mask, TRAITS: tl.constexpr) -> Tile:
    if TRAITS.dim:
        dim = TRAITS.dim
    else:
        page = tables.page_table + (key >> tables.page_shift) * PAGE
        dim = aligned(tl.load(page + PAGE_DIM, live, 0).to(tl.int32), TRAITS)
    return dim


@triton.jit
def home_of(
    tables: Tables, key: Tile, dim: Tile, live: Mask, TRAITS: tl.constexpr
) -> tuple[Tile, Tile]:
    """A row's first element in its table, and its number among all rows."""
    row = key.to(tl.int64)
    element = row * dim
    if TRAITS.on_host or not TRAITS.dim:
        page = tables.page_table + (key >> tables.page_shift) * PAGE
        element += aligned(tl.load(page + ELEMENT_BASE, live, 0), TRAITS)
        row += tl.load(page + _ROW_BASE, live, 0)
    return element, row


@triton.jit
def locate(
    tables: Tables, key: Tile, dim: Tile, live: Mask, TRAITS: tl.constexpr, WRITES: tl.constexpr
) -> tuple[Tile, Tile]:
    """The same, but in its slot if it has one."""
    element, row = home_of(tables, key, dim, live, TRAITS)
    if TRAITS.on_host:
        places, memories = tables.places, tables.memories
        element = current_address(places, memories, key, element, live, TRAITS, WRITES)
    return element, row


@triton.jit
def _elements_at(
    tables: Tables, rows: Rows, columns: Tile, TRAITS: tl.constexpr
) -> tuple[Tile, Tile, Tile]:
    """The offsets of the rows' elements, in the weights and in each state."""
    first, memories = rows.first_element, tables.memories
    weights = offset_of(tables.weights, memories, first, WEIGHTS, TRAITS) + columns
    momentum1, momentum2 = weights, weights
    if TRAITS.on_host and TRAITS.momentum1 == "element":
        momentum1 = offset_of(tables.momentum1, memories, first, MOMENTUM1, TRAITS) + columns
    if TRAITS.on_host and TRAITS.momentum2 == "element":
        momentum2 = offset_of(tables.momentum2, memories, first, MOMENTUM2, TRAITS) + columns
    return weights, momentum1, momentum2


@triton.jit
def row_mask(live: Mask, dim: Tile, columns: Tile, TRAITS: tl.constexpr) -> Mask:
    # Either way one column is broadcast, so Triton converts its layout, and not the whole mask's.
    if TRAITS.dim:
        mask = live & (columns < TRAITS.dim)
    else:
        mask = columns < aligned(tl.where(live, dim, 0), TRAITS)
    return mask


@triton.jit
def load_settings(tables: Tables, TRAITS: tl.constexpr) -> Settings:
    numbers: Unrolled = ()
    for i in tl.static_range(_NUMBERS):
        numbers += (tl.load(tables.scalars + i),)
    seed = tl.load(tables.seed) if TRAITS.stochastic_rounding else 0
    return Settings(numbers, seed, tl.load(tables.scalars + _SCALE) if TRAITS.scaled else 1.0)


@triton.jit
def _load_state(state: OptionalPointer, at: Tile, mask: Mask, IS_KEPT: tl.constexpr) -> Tile:
    if IS_KEPT:
        values = tl.load(state + at, mask, 0.0)
    else:
        values = tl.zeros(at.shape, tl.float32)
    return values


@triton.jit
def load_row_states(tables: Tables, row: Tile, live: Mask, TRAITS: tl.constexpr) -> RowStates:
    return RowStates(
        _load_state(tables.momentum1, row, live, TRAITS.momentum1 == "row"),
        _load_state(tables.momentum2, row, live, TRAITS.momentum2 == "row"),
    )


@triton.jit
def store_row_states(
    tables: Tables, row: Tile, live: Mask, states: RowStates, TRAITS: tl.constexpr
) -> None:
    if TRAITS.momentum1 == "row":
        tl.store(tables.momentum1 + row, states.momentum1, live)
    if TRAITS.momentum2 == "row":
        tl.store(tables.momentum2 + row, states.momentum2, live)


@triton.jit
def load_elements(tables: Tables, rows: Rows, columns: Tile, TRAITS: tl.constexpr) -> Elements:
    at, at1, at2 = _elements_at(tables, rows, columns, TRAITS)
    mask = row_mask(rows.live, rows.dim, columns, TRAITS)
    return Elements(
        _load_state(tables.weights, at, mask, not TRAITS.measures),
        _load_state(tables.momentum1, at1, mask, TRAITS.momentum1 == "element"),
        _load_state(tables.momentum2, at2, mask, TRAITS.momentum2 == "element"),
    )


@triton.jit
def update_elements(
    tables: Tables,
    settings: Settings,
    rows: Rows,
    columns: Tile,
    old: Elements,
    states: RowStates,
    gradient: Tile,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> RowStates:
    """Apply the rule, store all that is per element, and return the new states per row."""
    momentum1 = states.momentum1 if TRAITS.momentum1 == "row" else old.momentum1
    momentum2 = states.momentum2 if TRAITS.momentum2 == "row" else old.momentum2
    if TRAITS.dim:
        per_column = 1.0 / TRAITS.dim
    else:
        per_column = 1.0 / tl.maximum(rows.dim, 1).to(tl.float32)
    hyper = Hyper(*settings.numbers, per_column)  # type: ignore[call-arg]
    weights = old.weights.to(tl.float32)
    if TRAITS.scaled:
        gradient *= settings.scale
    weights, momentum1, momentum2 = RULE(weights, gradient, momentum1, momentum2, hyper)
    if TRAITS.limits_norm:
        weights = limit_norm(weights, hyper)
    if TRAITS.stochastic_rounding:
        key = rows.key
        if TRAITS.on_host and TRAITS.dim:  # The key that the row would have on the device.
            _, key = home_of(tables, key, rows.dim, rows.live, TRAITS)
        noise = rounding_noise(settings.seed, key, columns)
        weights = round_stochastically(weights, noise, old.weights.dtype)

    at, at1, at2 = _elements_at(tables, rows, columns, TRAITS)
    mask = row_mask(rows.live, rows.dim, columns, TRAITS)
    if not TRAITS.measures:
        tl.store(tables.weights + at, weights, mask)
    if TRAITS.momentum1 == "element":
        tl.store(tables.momentum1 + at1, momentum1, mask)
    if TRAITS.momentum2 == "element":
        tl.store(tables.momentum2 + at2, momentum2, mask)
    return RowStates(
        momentum1 if TRAITS.momentum1 == "row" else states.momentum1,
        momentum2 if TRAITS.momentum2 == "row" else states.momentum2,
    )


@triton.jit
def load_rows(
    tables: Tables, key: Tile, columns: Tile, live: Mask, TRAITS: tl.constexpr, at: Tile = None
) -> LoadedRows:
    """The first half of a whole update. Call it early, so that its loads overlap the gradient's."""
    dim = row_dim(tables, key, live, TRAITS)
    first_element, row = locate(tables, key, dim, live, TRAITS, WRITES=True)
    if TRAITS.measures:
        row = at  # One of its run's sorted positions.
    rows = Rows(key, first_element, dim, live)
    old = load_elements(tables, rows, columns, TRAITS)
    states = load_row_states(tables, row, live, TRAITS)
    return LoadedRows(rows, row, old, states, load_settings(tables, TRAITS))


@triton.jit
def update_rows(
    tables: Tables,
    loaded: LoadedRows,
    columns: Tile,
    gradient: Tile,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    rows, row, old, states, settings = loaded
    tl.debug_barrier()  # Every warp has a row's state before one of them stores it.
    states = update_elements(tables, settings, rows, columns, old, states, gradient, RULE, TRAITS)
    store_row_states(tables, row, rows.live, states, TRAITS)
