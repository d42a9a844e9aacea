"""Device functions that apply the optimizer to a tile of distinct rows, and round the result.

Keys and masks are columns, `[rows, 1]`, so that they broadcast over a tile. A row is `live` if it
is to be updated. The others only fill the tile.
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
    TableTensors,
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

# All fields of `Hyper` but the last, which depends on the row's width.
_NUMBERS = tl.constexpr(len(Hyper._fields) - 1)
_SCALE = tl.constexpr(SCALE)


class UpdateSettings(NamedTuple):
    """What all of a program's updates share."""

    numbers: Unrolled  # The fields of `Hyper`, but for the last.
    seed: Scalar
    scale: Scalar


class RowLocations(NamedTuple):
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

    rows: RowLocations
    number: Tile  # Among all rows.
    elements: Elements
    states: RowStates
    settings: UpdateSettings


@triton.jit
def _elements_at(
    tables: TableTensors, rows: RowLocations, columns: Tile, TRAITS: tl.constexpr
) -> tuple[Tile, Tile, Tile]:
    """Return the offsets of the rows' elements, in the weights and in each state."""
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
    """Return which elements of a tile belong to a live row."""
    # Either way one column is broadcast, so Triton converts its layout, and not the full mask's.
    if TRAITS.dim:
        mask = live & (columns < TRAITS.dim)
    else:
        mask = columns < aligned(tl.where(live, dim, 0), TRAITS)
    return mask


@triton.jit
def load_settings(tables: TableTensors, TRAITS: tl.constexpr) -> UpdateSettings:
    """Load the optimizer's hyperparameters, the rounding seed and the gradient's scale."""
    numbers: Unrolled = ()
    for i in tl.static_range(_NUMBERS):
        numbers += (tl.load(tables.scalars + i),)
    seed = tl.load(tables.seed) if TRAITS.stochastic_rounding else 0
    return UpdateSettings(numbers, seed, tl.load(tables.scalars + _SCALE) if TRAITS.scaled else 1.0)


@triton.jit
def _load_if_kept(state: OptionalPointer, at: Tile, mask: Mask, IS_KEPT: tl.constexpr) -> Tile:
    if IS_KEPT:
        values = tl.load(state + at, mask, 0.0)
    else:
        values = tl.zeros(at.shape, tl.float32)
    return values


@triton.jit
def load_row_states(tables: TableTensors, row: Tile, live: Mask, TRAITS: tl.constexpr) -> RowStates:
    """Load the per-row optimizer states of rows, by their numbers among all rows."""
    return RowStates(
        _load_if_kept(tables.momentum1, row, live, TRAITS.momentum1 == "row"),
        _load_if_kept(tables.momentum2, row, live, TRAITS.momentum2 == "row"),
    )


@triton.jit
def store_row_states(
    tables: TableTensors, row: Tile, live: Mask, states: RowStates, TRAITS: tl.constexpr
) -> None:
    """Store what `load_row_states` loads."""
    if TRAITS.momentum1 == "row":
        tl.store(tables.momentum1 + row, states.momentum1, live)
    if TRAITS.momentum2 == "row":
        tl.store(tables.momentum2 + row, states.momentum2, live)


@triton.jit
def load_elements(
    tables: TableTensors, rows: RowLocations, columns: Tile, TRAITS: tl.constexpr
) -> Elements:
    """Load these columns of the rows' weights and per-element optimizer states."""
    at, at1, at2 = _elements_at(tables, rows, columns, TRAITS)
    mask = row_mask(rows.live, rows.dim, columns, TRAITS)
    return Elements(
        _load_if_kept(tables.weights, at, mask, not TRAITS.norm_only),
        _load_if_kept(tables.momentum1, at1, mask, TRAITS.momentum1 == "element"),
        _load_if_kept(tables.momentum2, at2, mask, TRAITS.momentum2 == "element"),
    )


@triton.jit
def update_elements(
    tables: TableTensors,
    settings: UpdateSettings,
    rows: RowLocations,
    columns: Tile,
    old: Elements,
    states: RowStates,
    gradient: Tile,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> RowStates:
    """Apply `RULE` to the `old` values, store the weights and the per-element states, and return
    the new per-row states, which the caller stores."""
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
        if TRAITS.on_host and TRAITS.dim:  # Round as the same table on the device would.
            _, key = locate_in_table(tables, key, rows.dim, rows.live, TRAITS)
        noise = rounding_noise(settings.seed, key, columns)
        weights = round_stochastically(weights, noise, old.weights.dtype)

    at, at1, at2 = _elements_at(tables, rows, columns, TRAITS)
    mask = row_mask(rows.live, rows.dim, columns, TRAITS)
    if not TRAITS.norm_only:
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
    tables: TableTensors,
    key: Tile,
    columns: Tile,
    live: Mask,
    TRAITS: tl.constexpr,
    at: Tile = None,
) -> LoadedRows:
    """Load all that `update_rows` needs. Call it early, so that its loads overlap the gradient's.
    Under `TRAITS.norm_only`, `at` is one of the sorted positions of each row's run."""
    dim = row_dim(tables, key, live, TRAITS)
    first_element, row = locate(tables, key, dim, live, TRAITS, WRITES=True)
    if TRAITS.norm_only:
        row = at
    rows = RowLocations(key, first_element, dim, live)
    old = load_elements(tables, rows, columns, TRAITS)
    states = load_row_states(tables, row, live, TRAITS)
    return LoadedRows(rows, row, old, states, load_settings(tables, TRAITS))


@triton.jit
def update_rows(
    tables: TableTensors,
    loaded: LoadedRows,
    columns: Tile,
    gradient: Tile,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
) -> None:
    """Apply `RULE` to rows that `load_rows` has loaded, and store them with all their state."""
    rows, row, old, states, settings = loaded
    tl.debug_barrier()  # Every warp has a row's state before one of them stores it.
    states = update_elements(tables, settings, rows, columns, old, states, gradient, RULE, TRAITS)
    store_row_states(tables, row, rows.live, states, TRAITS)


def rounding_seed(like: torch.Tensor, seed: int | None = None) -> torch.Tensor:
    """Return the seed for stochastic rounding, as one int64 on the device of `like`. Unless it is
    given, it is drawn there from torch's generator, which a CUDA graph's replay advances."""
    result = like.new_empty(1, dtype=torch.int64)
    return result.random_() if seed is None else result.fill_(seed)


@triton.jit
def _mix(x: Tile) -> Tile:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x46CA68B5
    return x ^ (x >> 16)


@triton.jit
def rounding_noise(seed: Scalar, key: Tile, columns: Tile) -> Tile:
    """Return 32 random bits for each element, of which the high ones are best.

    Rows and columns are hashed separately, which leaves one multiplication per element where
    `tl.rand` takes 70 instructions.
    """
    by_row = _mix(key.to(tl.uint32) + seed.to(tl.uint32))
    by_column = _mix(columns.to(tl.uint32) + (seed >> 32).to(tl.uint32))
    return (by_row ^ by_column) * 0x2C1B3C6D


@triton.jit
def round_stochastically(values: Tile, noise: Tile, DTYPE: tl.constexpr) -> Tile:
    """Round float32 values to the precision of a 16-bit `DTYPE`: add noise below its last bit, and
    cut those bits off. The cast that follows is exact."""
    if tl.float16 == DTYPE:
        # Scaled so, float16's subnormals are float32's, and also end 13 bits up.
        bits = (values * 2.0**-112).to(tl.uint32, bitcast=True)
        rounded = ((bits + (noise >> 19)) >> 13 << 13).to(tl.float32, bitcast=True) * 2.0**112
    else:
        bits = values.to(tl.uint32, bitcast=True)
        rounded = ((bits + (noise >> 16)) >> 16 << 16).to(tl.float32, bitcast=True)
    # The noise could carry out of a NaN's bits.
    return tl.where(values == values, rounded, values)
