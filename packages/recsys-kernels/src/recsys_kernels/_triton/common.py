"""Pieces that several kernels use."""

from typing import Any

import triton
import triton.language as tl

from recsys_kernels._triton.plan import DIM

# A pointer, scalar or tile inside a kernel.
Value = Any


@triton.jit
def aligned(x: Value, STYLE: tl.constexpr) -> Value:
    """x, which is a sum of widths, in a form that lets the compiler use wide loads."""
    return x & -STYLE.align


@triton.jit
def feature_dim(record: Value, STYLE: tl.constexpr) -> Value:
    if STYLE.dim:
        dim = STYLE.dim
    else:
        dim = aligned(tl.load(record + DIM).to(tl.int32), STYLE)
    return dim


@triton.jit
def feature_bags(feature: Value, samples: Value, first_bags: Value) -> tuple[Value, Value]:
    """A feature's first bag and its number of bags. Only a variable batch has `first_bags`."""
    if first_bags is None:
        first = feature.to(tl.int32) * samples
        count = samples
    else:
        first = tl.load(first_bags + feature)
        count = tl.load(first_bags + feature + 1) - first
    return first, count


@triton.jit
def check_ids(ids: Value, rows: Value) -> tuple[Value, Value, Value]:
    """Each id's row, whether it reads one, and whether it is bad. -1 is padding, and not bad."""
    bad = (ids < -1) | (ids >= rows)
    return tl.where(bad, 0, ids), (ids != -1) & (rows > 0), bad


@triton.jit
def report(faults: Value, alarm: Value, count: Value) -> None:
    if count > 0:
        tl.atomic_add(faults, count.to(tl.int64), sem="relaxed")
        tl.store(alarm, 1)
