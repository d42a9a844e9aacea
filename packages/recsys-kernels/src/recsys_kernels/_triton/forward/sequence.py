"""Forward without pooling: copy the row of each checked id."""

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import WEIGHTS, offset_of
from recsys_kernels._triton.backward.update import Tables, locate
from recsys_kernels._triton.kinds import Pointer, Scalar
from recsys_kernels._triton.launch import follow_previous_kernel, launch
from recsys_kernels._triton.plan import Plan

_ELEMENTS = 4096
_WIDEST_TILE = 256


def copy_rows(plan: Plan, tables: Tables, keys: Tensor, output: Tensor) -> None:
    """Copy each key's row, and zeros for `no_key`.

    keys    [ids]
    output  [ids, dim], written
    """
    ids, dim = output.shape
    width = min(tiles.width_class(dim), _WIDEST_TILE)
    rows = _ELEMENTS // width
    grid = (tiles.ceil_div(ids, rows), tiles.ceil_div(dim, width))
    arguments = (keys, tables, output, ids, plan.no_key)
    launch(_copy_rows, grid, arguments, (plan.traits, rows, width, plan.pdl), pdl=plan.pdl)


@triton.jit(do_not_specialize=["ids", "no_key"])
def _copy_rows(
    keys: Pointer,
    tables: Tables,
    output: Pointer,
    ids: Scalar,
    no_key: Scalar,
    TRAITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    DIM: tl.constexpr = TRAITS.dim
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    key = tl.load(keys + at, at < ids, no_key)
    element, _ = locate(tables, key, DIM, key < no_key, TRAITS, WRITES=False)
    element = offset_of(tables.weights, tables.memories, element, WEIGHTS, TRAITS)
    row = tl.load(tables.weights + element + columns, (key < no_key) & (columns < DIM), 0.0)
    pointers = output + at.to(tl.int64) * DIM + columns
    # The output streams through the cache once, and must not push the hot rows out.
    tl.store(pointers, row.to(tl.float32), (at < ids) & (columns < DIM), cache_modifier=".cs")
