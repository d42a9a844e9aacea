"""Small tables need no gather and no sort.

Forward counts each bag's ids into a matrix C of bags by rows, and the output is C × table. Backward
reuses it: the table's gradient is Cᵀ × the output's gradient. Both products run on tensor cores.
This is what the two passes share: where C lies, and how to multiply by it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._triton.kinds import Mask, Pointer, Scalar, Tile
from recsys_kernels._triton.layout import round_down
from recsys_kernels._triton.records import FIRST_BIN, ROWS

# Both sides of a product's tile.
TILE = tl.constexpr(64)
# Bins are padded so that a bag's counts start on a 32-byte sector.
BIN_ALIGN = tl.constexpr(8)
# bfloat16 holds whole numbers exactly up to here.
LARGEST_EXACT_COUNT = tl.constexpr(256)
# Triton's interpreter has no bfloat16 product. The terms are the same numbers in either type.
_OPERAND = tl.constexpr(tl.float32 if triton.knobs.runtime.interpret else tl.bfloat16)


class CountMatrix(NamedTuple):
    """One feature's C."""

    rows: Scalar  # Of its table.
    bins: Scalar  # Per bag: one for each row, and padding.
    counts: Pointer  # [samples, bins]
    lengths: Pointer  # [samples], of its bags. Kept only for a mean.


@triton.jit
def count_matrix(record: Pointer, all_counts: Pointer, samples: Scalar) -> CountMatrix:
    rows = tl.load(record + ROWS).to(tl.int32)
    bins = round_down(rows + BIN_ALIGN - 1, BIN_ALIGN)
    counts = all_counts + round_down(tl.load(record + FIRST_BIN), BIN_ALIGN) * samples
    return CountMatrix(rows, bins, counts, counts + bins.to(tl.int64) * samples)


@triton.jit
def mean_divisor(lengths: Pointer, sample: Tile, live: Mask) -> Tile:
    return tl.maximum(tl.load(lengths + sample, live, 0), 1).to(tl.float32)


@triton.jit
def as_operand(counts: Tile) -> Tile:
    """A count that bfloat16 cannot hold becomes NaN, and spoils the product."""
    return tl.where(counts > LARGEST_EXACT_COUNT, float("nan"), counts.to(tl.float32)).to(_OPERAND)


@triton.jit
def _leading_bits(values: Tile) -> Tile:
    return (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def product(counts: Tile, values: Tile, SOURCE_DTYPE: tl.constexpr) -> Tile:
    """counts × values to float32 accuracy, or not finite.

    Three bfloat16 terms hold all 24 bits of a float32, at any magnitude, so no scale is needed and
    small rows survive beside large ones. Tensor cores truncate as they add: the small terms go
    first, and the caller adds up the results.
    """
    high = _leading_bits(values)
    total = tl.zeros([counts.shape[0], values.shape[1]], tl.float32)
    if tl.bfloat16 != SOURCE_DTYPE:
        middle = _leading_bits(values - high)
        if tl.float32 == SOURCE_DTYPE:
            total = tl.dot(counts, (values - high - middle).to(_OPERAND), total)
        total = tl.dot(counts, middle.to(_OPERAND), total)
    return tl.dot(counts, high.to(_OPERAND), total)


@triton.jit
def is_spoilt(total: Tile) -> Scalar:
    """By a large count, or by an infinity or NaN, which 0 × spreads to bags that never read it.
    The caller then adds up `outer_product`s, which is slow and exact."""
    return tl.max(tl.where(tl.abs(total) < float("inf"), 0, 1)) > 0


@triton.jit
def outer_product(counts: Tile, values: Tile) -> Tile:
    return tl.where(counts[:, None] > 0, counts[:, None].to(tl.float32) * values[None, :], 0.0)
