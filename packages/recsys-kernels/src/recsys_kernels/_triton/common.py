"""Pieces that several kernels use."""

from typing import TypeAlias

import triton
import triton.language as tl

from recsys_kernels._triton.plan import DIM

# A pointer, scalar or tile inside a kernel, or a tuple of them.
Value: TypeAlias = tl.tensor


@triton.jit
def whole(x: Value, UNIT: tl.constexpr) -> Value:
    """x rounded down to a multiple of 1, 2, 4 or 8. Triton's analysis sees that in a shift."""
    bits: tl.constexpr = (UNIT > 1) + (UNIT > 2) + (UNIT > 4)
    return x >> bits << bits


@triton.jit
def aligned(x: Value, STYLE: tl.constexpr) -> Value:
    """x, which is a sum of widths, in a form that lets the compiler use wide loads."""
    return whole(x, STYLE.align)


@triton.jit
def tile_columns(WIDTH: tl.constexpr) -> Value:
    """A tile's columns, four to a thread whatever the type. Were float16 rows spread eight to a
    thread and their float32 gradients four, every step would shuffle one into the other."""
    return tl.max_contiguous(tl.arange(0, WIDTH), 4)[None, :]


@triton.jit
def column_of(tile: Value, index: Value) -> Value:
    """`tile[:, index, None]`. Each thread works out one id of a tile, and this one shuffle passes
    it to the threads that load its row.

    Call it before the loads whose results it meets. Triton gives a mixed expression the layout of
    its last source, and in this one's layout whole rows would pass through shared memory.
    """
    return tl.gather(tile, tl.full([tile.shape[0], 1], index, tl.int32), 1)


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
