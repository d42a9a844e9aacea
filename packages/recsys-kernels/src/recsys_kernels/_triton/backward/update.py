"""Finds a key's row, and applies the optimizer to a tile of distinct rows.

Keys and masks are columns, `[rows, 1]`, so that they broadcast over a tile. A row is `live` if it
is to be updated: the others only fill the tile.

Stochastic rounding of float32 to a 16-bit table's type.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from recsys_kernels._backend import SCALE
from recsys_kernels._optimizers import Hyper, limit_norm
from recsys_kernels._triton.addresses import (
    MOMENTUM1,
    MOMENTUM2,
    WEIGHTS,
    Tables,
    locate,
    locate_in_table,
    offset_of,
    row_dim,
)
from recsys_kernels._triton.language import (
    Mask,
    OptionalPointer,
    Scalar,
    Tile,
    Unrolled,
    aligned,
)

# All of `Hyper` but the last, which belongs to the row.
_NUMBERS = tl.constexpr(len(Hyper._fields) - 1)
_SCALE = tl.constexpr(SCALE)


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
            _, key = locate_in_table(tables, key, rows.dim, rows.live, TRAITS)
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


def rounding_seed(beside: torch.Tensor, seed: int | None = None) -> torch.Tensor:
    """Unless given, it is drawn on the device from torch's generator, which a replay advances."""
    room = beside.new_empty(1, dtype=torch.int64)
    return room.random_() if seed is None else room.fill_(seed)


@triton.jit
def _mix(x: Tile) -> Tile:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x46CA68B5
    return x ^ (x >> 16)


@triton.jit
def rounding_noise(seed: Scalar, key: Tile, columns: Tile) -> Tile:
    """32 random bits an element, the high ones best. Rows and columns are hashed apart, which
    leaves one multiplication per element where `tl.rand` takes seventy instructions."""
    by_row = _mix(key.to(tl.uint32) + seed.to(tl.uint32))
    by_column = _mix(columns.to(tl.uint32) + (seed >> 32).to(tl.uint32))
    return (by_row ^ by_column) * 0x2C1B3C6D


@triton.jit
def round_stochastically(values: Tile, noise: Tile, DTYPE: tl.constexpr) -> Tile:
    """Add noise below the target's last place, then cut those bits. The cast after it is exact."""
    if tl.float16 == DTYPE:
        # Scaled so, float16's subnormals are float32's, and their last place is 13 bits up too.
        bits = (values * 2.0**-112).to(tl.uint32, bitcast=True)
        rounded = ((bits + (noise >> 19)) >> 13 << 13).to(tl.float32, bitcast=True) * 2.0**112
    else:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = ((bits + (noise >> 16)) >> 16 << 16).to(tl.float32, bitcast=True)
    # The noise could carry out of a NaN's bits.
    return tl.where(values == values, rounded, values)
