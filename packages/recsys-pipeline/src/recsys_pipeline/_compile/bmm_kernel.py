"""The Triton kernel of `small_bmm`. Each program multiplies one pair of matrices."""

import triton
import triton.language as tl
from torch import Tensor

_SMALLEST_TILE, _TERMS_PER_STEP, _ELEMENTS_PER_WARP = 16, 32, 1024


@triton.jit
def _multiply(
    result: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    left_step: tl.tensor,
    right_step: tl.tensor,
    ROWS: tl.constexpr,
    TERMS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_TERMS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """`STRIDES` has two for a left matrix and two for a right one. A step leads to the next."""
    pair = tl.program_id(0).to(tl.int64)
    row, column = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, TILE_COLUMNS)[None, :]
    left += pair * left_step + row.to(tl.int64) * STRIDES[0]
    right += pair * right_step + column.to(tl.int64) * STRIDES[3]
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for first in tl.static_range(0, TERMS, TILE_TERMS):
        term = first + tl.arange(0, TILE_TERMS).to(tl.int64)
        across, down = term[None, :], term[:, None]
        a = tl.load(left + across * STRIDES[1], (row < ROWS) & (across < TERMS), 0.0)
        b = tl.load(right + down * STRIDES[2], (down < TERMS) & (column < COLUMNS), 0.0)
        total = tl.dot(a, b, total, input_precision=PRECISION)
    result += (pair * ROWS + row) * COLUMNS + column
    tl.store(result, total, (row < ROWS) & (column < COLUMNS))


def multiply(result: Tensor, left: Tensor, right: Tensor, allows_tf32: bool) -> None:
    """Write `torch.bmm(left, right)` to `result`, which is contiguous."""
    sizes, strides = (*left.shape[1:], right.shape[2]), (*left.stride()[1:], *right.stride()[1:])
    rows, terms, columns = (max(triton.next_power_of_2(size), _SMALLEST_TILE) for size in sizes)
    tile = rows, min(terms, _TERMS_PER_STEP), columns
    warps = min(max(rows * columns // _ELEMENTS_PER_WARP, 2), 8)
    steps = left.stride(0), right.stride(0)
    constants = *sizes, strides, *tile, "tf32" if allows_tf32 else "tf32x3"  # As exact as float32.
    _multiply[(len(result),)](result, left, right, *steps, *constants, num_warps=warps)
