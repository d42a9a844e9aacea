"""Finds a key's row, and applies the optimizer to a tile of distinct rows.

Keys and masks are columns, `[rows, 1]`, so that they broadcast over a tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from recsys_kernels._optimizers import Hyper, limit_norm
from recsys_kernels._triton.common import Value, aligned


class Tables(NamedTuple):
    """What an update reads and writes, as one kernel argument."""

    weights: Any
    momentum1: Any
    momentum2: Any
    pages: Any
    page_shift: Any
    scalars: Any
    seed: Any


@triton.jit
def row_dim(tables: Tables, key: Value, live: Value, STYLE: tl.constexpr) -> Value:
    if STYLE.dim:
        dim = STYLE.dim
    else:
        page = tables.pages + (key >> tables.page_shift) * 4
        dim = aligned(tl.load(page + 2, live, 0).to(tl.int32), STYLE)
    return dim


@triton.jit
def locate(
    tables: Tables, key: Value, dim: Value, live: Value, STYLE: tl.constexpr
) -> tuple[Value, Value]:
    """A row's first element, and its number among all rows."""
    row = key.to(tl.int64)
    element = row * dim
    if not STYLE.dim:
        page = tables.pages + (key >> tables.page_shift) * 4
        element += aligned(tl.load(page, live, 0), STYLE)
        row += tl.load(page + 1, live, 0)
    return element, row


@triton.jit
def load_settings(tables: Tables, STYLE: tl.constexpr) -> Value:
    """What all of a program's updates share."""
    at = tables.scalars
    rates = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3), tl.load(at + 4)
    more = tl.load(at + 5), tl.load(at + 6), tl.load(at + 7), tl.load(at + 8), tl.load(at + 9)
    if STYLE.stochastic_rounding:
        seed = tl.load(tables.seed)
    else:
        seed = tl.load(at)
    return rates, more, seed


@triton.jit
def _load_state(
    state: Value, elements: Value, row: Value, live: Value, mask: Value, KIND: tl.constexpr
) -> Value:
    if KIND == "element":
        values = tl.load(state + elements, mask, 0.0)
    elif KIND == "row":
        values = tl.load(state + row, live, 0.0)
    else:
        values = tl.zeros(row.shape, tl.float32)
    return values


@triton.jit
def load_rows(
    tables: Tables, key: Value, dim: Value, columns: Value, live: Value, STYLE: tl.constexpr
) -> Value:
    """Start loading the weights and state of the live rows, for `update_rows`."""
    element, row = locate(tables, key, dim, live, STYLE)
    elements, mask = element + columns, live & (columns < dim)
    return (
        tl.load(tables.weights + elements, mask, 0.0),
        _load_state(tables.momentum1, elements, row, live, mask, STYLE.momentum1),
        _load_state(tables.momentum2, elements, row, live, mask, STYLE.momentum2),
    )


@triton.jit
def _store_state(
    state: Value,
    values: Value,
    elements: Value,
    row: Value,
    live: Value,
    mask: Value,
    KIND: tl.constexpr,
) -> None:
    if KIND == "element":
        tl.store(state + elements, values, mask)
    elif KIND == "row":
        tl.store(state + row, values, live)


@triton.jit
def update_rows(
    tables: Tables,
    settings: Value,
    key: Value,
    dim: Value,
    columns: Value,
    live: Value,
    loaded: Value,
    gradient: Value,
    RULE: tl.constexpr,
    STYLE: tl.constexpr,
) -> None:
    rates, more, seed = settings
    old, momentum1, momentum2 = loaded
    if STYLE.dim:
        per_column = 1.0 / STYLE.dim
    else:
        per_column = 1.0 / tl.maximum(dim, 1).to(tl.float32)
    hyper = Hyper(*rates, *more, per_column)
    new, momentum1, momentum2 = RULE(old.to(tl.float32), gradient, momentum1, momentum2, hyper)
    if STYLE.limits_norm:
        new = limit_norm(new, hyper)
    if STYLE.stochastic_rounding:
        new = _round(new, _noise(seed, key, columns), old.dtype)

    element, row = locate(tables, key, dim, live, STYLE)
    elements, mask = element + columns, live & (columns < dim)
    tl.store(tables.weights + elements, new, mask)
    _store_state(tables.momentum1, momentum1, elements, row, live, mask, STYLE.momentum1)
    _store_state(tables.momentum2, momentum2, elements, row, live, mask, STYLE.momentum2)


@triton.jit
def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x46CA68B5
    return x ^ (x >> 16)


@triton.jit
def _noise(seed: Value, key: Value, columns: Value) -> Value:
    """32 random bits an element, the high ones best. Rows and columns are hashed apart, which
    leaves one multiplication per element where `tl.rand` takes seventy instructions."""
    by_row = _mix(key.to(tl.uint32) + seed.to(tl.uint32))
    by_column = _mix(columns.to(tl.uint32) + (seed >> 32).to(tl.uint32))
    return (by_row ^ by_column) * 0x2C1B3C6D


@triton.jit
def _round(values: Value, noise: Value, DTYPE: tl.constexpr) -> Value:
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
