"""The gradient of the per-sample weights: each id's row times its bag's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.common import Value, aligned
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan
from recsys_kernels._triton.rows import Tables, locate, row_dim

_ELEMENTS = 2048
_WIDEST_TILE = 64


def row_products(
    plan: Plan, tables: Tables, keys: Tensor, sources: Tensor, factors: Tensor | None, grad: Tensor
) -> Tensor:
    ids = keys.numel()
    products = keys.new_empty(ids, dtype=torch.float32)
    width = min(tiles.width_class(plan.widest), _WIDEST_TILE)
    rows = _ELEMENTS // width
    arguments = (keys, tables, sources, factors, grad, products, ids, plan.no_key)
    launch(_row_products, (tiles.ceil_div(ids, rows), 1), arguments, (plan.style, rows, width))
    return products


@triton.jit(do_not_specialize=["ids", "no_key"])
def _row_products(
    keys: Value,
    tables: Tables,
    sources: Value,
    factors: Value,
    grad: Value,
    products: Value,
    ids: Value,
    no_key: Value,
    STYLE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    key = tl.load(keys + at, at < ids, no_key)
    live = key < no_key
    factor = 1.0
    if factors is not None:
        factor = tl.load(factors + at, live, 0.0)
        live &= factor != 0
    dim = row_dim(tables, key, live, STYLE)
    element, _ = locate(tables, key, dim, live, STYLE)
    source = aligned(tl.load(sources + at, live, 0), STYLE)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, STYLE.dim if STYLE.dim else tl.max(dim), WIDTH):
        columns = first + tl.arange(0, WIDTH)[None, :]
        mask = live & (columns < dim)
        row = tl.load(tables.weights + element + columns, mask, 0.0).to(tl.float32)
        total += row * tl.load(grad + source + columns, mask, 0.0).to(tl.float32)
    tl.store(products + at, tl.sum(total, 1, keep_dims=True) * factor, at < ids)
