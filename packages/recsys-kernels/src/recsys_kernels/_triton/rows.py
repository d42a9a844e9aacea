"""Finds a key's row, and applies the optimizer to a tile of distinct rows.

Keys and masks are columns, `[rows, 1]`, so that they broadcast over a tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from recsys_kernels._optimizers import Hyper, limit_norm
from recsys_kernels._triton.common import Value, aligned

# All of `Hyper` but the last, which belongs to the row.
_NUMBERS = tl.constexpr(len(Hyper._fields) - 1)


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
def row_mask(live: Value, dim: Value, columns: Value, STYLE: tl.constexpr) -> Value:
    # Either way one column is broadcast, so Triton converts its layout, and not the whole mask's.
    if STYLE.dim:
        mask = live & (columns < STYLE.dim)
    else:
        mask = columns < aligned(tl.where(live, dim, 0), STYLE)
    return mask


@triton.jit
def load_settings(tables: Tables, STYLE: tl.constexpr) -> Value:
    """What all of a program's updates share."""
    numbers: Value = ()
    for i in tl.static_range(_NUMBERS):
        numbers += (tl.load(tables.scalars + i),)
    seed = tl.load(tables.seed) if STYLE.stochastic_rounding else 0
    return numbers, seed


@triton.jit
def _load_state(state: Value, at: Value, mask: Value, WANTED: tl.constexpr) -> Value:
    if WANTED:
        values = tl.load(state + at, mask, 0.0)
    else:
        values = tl.zeros(at.shape, tl.float32)
    return values


@triton.jit
def load_row_states(tables: Tables, row: Value, live: Value, STYLE: tl.constexpr) -> Value:
    """The two states, where they are kept per row."""
    first = _load_state(tables.momentum1, row, live, STYLE.momentum1 == "row")
    return first, _load_state(tables.momentum2, row, live, STYLE.momentum2 == "row")


@triton.jit
def store_row_states(
    tables: Tables, row: Value, live: Value, states: Value, STYLE: tl.constexpr
) -> None:
    if STYLE.momentum1 == "row":
        tl.store(tables.momentum1 + row, states[0], live)
    if STYLE.momentum2 == "row":
        tl.store(tables.momentum2 + row, states[1], live)


@triton.jit
def load_elements(tables: Tables, elements: Value, mask: Value, STYLE: tl.constexpr) -> Value:
    """The weights, and the two states where they are kept per element."""
    return (
        tl.load(tables.weights + elements, mask, 0.0),
        _load_state(tables.momentum1, elements, mask, STYLE.momentum1 == "element"),
        _load_state(tables.momentum2, elements, mask, STYLE.momentum2 == "element"),
    )


@triton.jit
def update_elements(
    tables: Tables,
    settings: Value,
    place: Value,
    columns: Value,
    loaded: Value,
    row_states: Value,
    gradient: Value,
    RULE: tl.constexpr,
    STYLE: tl.constexpr,
) -> Value:
    """Apply the rule, store all that is per element, and return the new states per row."""
    numbers, seed = settings
    key, element, dim, live = place
    old, momentum1, momentum2 = loaded
    if STYLE.momentum1 == "row":
        momentum1 = row_states[0]
    if STYLE.momentum2 == "row":
        momentum2 = row_states[1]
    if STYLE.dim:
        per_column = 1.0 / STYLE.dim
    else:
        per_column = 1.0 / tl.maximum(dim, 1).to(tl.float32)
    hyper = Hyper(*numbers, per_column)  # type: ignore[call-arg]
    new, momentum1, momentum2 = RULE(old.to(tl.float32), gradient, momentum1, momentum2, hyper)
    if STYLE.limits_norm:
        new = limit_norm(new, hyper)
    if STYLE.stochastic_rounding:
        new = _round(new, _noise(seed, key, columns), old.dtype)

    elements, mask = element + columns, row_mask(live, dim, columns, STYLE)
    tl.store(tables.weights + elements, new, mask)
    if STYLE.momentum1 == "element":
        tl.store(tables.momentum1 + elements, momentum1, mask)
    if STYLE.momentum2 == "element":
        tl.store(tables.momentum2 + elements, momentum2, mask)
    return (
        momentum1 if STYLE.momentum1 == "row" else row_states[0],
        momentum2 if STYLE.momentum2 == "row" else row_states[1],
    )


@triton.jit
def update_rows(
    tables: Tables,
    key: Value,
    columns: Value,
    live: Value,
    gradient: Value,
    RULE: tl.constexpr,
    STYLE: tl.constexpr,
) -> None:
    """The whole update, for a kernel that has nothing to overlap with its loads."""
    dim = row_dim(tables, key, live, STYLE)
    element, row = locate(tables, key, dim, live, STYLE)
    loaded = load_elements(tables, element + columns, row_mask(live, dim, columns, STYLE), STYLE)
    states = load_row_states(tables, row, live, STYLE)
    settings = load_settings(tables, STYLE)
    tl.debug_barrier()  # Every warp has a row's state before one of them stores it.
    place = (key, element, dim, live)
    states = update_elements(
        tables, settings, place, columns, loaded, states, gradient, RULE, STYLE
    )
    store_row_states(tables, row, live, states, STYLE)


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
