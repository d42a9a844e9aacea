"""The gradient of the per-sample weights: each id's row times its bag's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.backward.update import Tables, locate, row_dim
from recsys_kernels._triton.kinds import OptionalPointer, Pointer, Scalar
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.layout import aligned
from recsys_kernels._triton.plan import Plan

_ELEMENTS = 2048
_WIDEST_TILE = 64


def row_products(
    plan: Plan, tables: Tables, keys: Tensor, sources: Tensor, factors: Tensor | None, grad: Tensor
) -> Tensor:
    """Return the gradient, `[ids]` in float32.

    keys              [ids], in the batch's order
    sources, factors  [ids], from `find_sources`
    grad              [samples, sum of widths], or flat for a variable batch
    """
    ids = keys.numel()
    products = keys.new_empty(ids, dtype=torch.float32)
    width = min(tiles.width_class(plan.widest), _WIDEST_TILE)
    rows = _ELEMENTS // width
    arguments = (keys, tables, sources, factors, grad, products, ids, plan.no_key)
    launch(_row_products, (tiles.ceil_div(ids, rows), 1), arguments, (plan.traits, rows, width))
    return products


@triton.jit(do_not_specialize=["ids", "no_key"])
def _row_products(
    keys: Pointer,
    tables: Tables,
    sources: Pointer,
    factors: OptionalPointer,
    grad: Pointer,
    products: Pointer,
    ids: Scalar,
    no_key: Scalar,
    TRAITS: tl.constexpr,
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
    dim = row_dim(tables, key, live, TRAITS)
    element, _ = locate(tables, key, dim, live, TRAITS)
    source = aligned(tl.load(sources + at, live, 0), TRAITS)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, TRAITS.dim if TRAITS.dim else tl.max(dim), WIDTH):
        columns = first + tl.arange(0, WIDTH)[None, :]
        mask = live & (columns < dim)
        row = tl.load(tables.weights + element + columns, mask, 0.0).to(tl.float32)
        total += row * tl.load(grad + source + columns, mask, 0.0).to(tl.float32)
    tl.store(products + at, tl.sum(total, 1, keep_dims=True) * factor, at < ids)
