"""Forward without pooling: copy the row of each checked id."""

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.kinds import Pointer, Scalar
from recsys_kernels._triton.launch import follow_previous_kernel, launch
from recsys_kernels._triton.plan import Plan

_ELEMENTS = 4096
_WIDEST_TILE = 256


def copy_rows(plan: Plan, weights: Tensor, keys: Tensor, output: Tensor) -> None:
    """Copy each key's row, and zeros for `no_key`. With one width, a key is its row's number.

    weights  [rows of all tables × dim]
    keys     [ids]
    output   [ids, dim], written
    """
    ids, dim = output.shape
    width = min(tiles.width_class(dim), _WIDEST_TILE)
    rows = _ELEMENTS // width
    grid = (tiles.ceil_div(ids, rows), tiles.ceil_div(dim, width))
    arguments = (weights, keys, output, ids, plan.no_key)
    launch(_copy_rows, grid, arguments, (dim, rows, width, plan.pdl), pdl=plan.pdl)


@triton.jit(do_not_specialize=["ids", "no_key"])
def _copy_rows(
    weights: Pointer,
    keys: Pointer,
    output: Pointer,
    ids: Scalar,
    no_key: Scalar,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    key = tl.load(keys + at, at < ids, no_key)
    row = tl.load(weights + key.to(tl.int64) * DIM + columns, (key < no_key) & (columns < DIM), 0.0)
    pointers = output + at.to(tl.int64) * DIM + columns
    # The output streams through the cache once, and must not push the hot rows out.
    tl.store(pointers, row.to(tl.float32), (at < ids) & (columns < DIM), cache_modifier=".cs")
