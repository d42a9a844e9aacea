"""The gradient of the per-sample weights: each id's row times its bag's gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import WEIGHTS, offset_of
from recsys_kernels._triton.backward.sources import Gradients, find_gradient
from recsys_kernels._triton.backward.update import Tables, locate, row_dim
from recsys_kernels._triton.kinds import OptionalPointer, Pointer, Scalar
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.layout import aligned
from recsys_kernels._triton.plan import Plan

_ELEMENTS = 2048
_WIDEST_TILE = 64


def row_products(plan: Plan, tables: Tables, keys: Tensor, gradients: Gradients) -> Tensor:
    """Return the gradient, `[ids]` in float32. `keys` are `[ids]`, in the batch's order."""
    ids = keys.numel()
    products = keys.new_empty(ids, dtype=torch.float32)
    width = min(tiles.width_class(plan.widest), _WIDEST_TILE)
    rows = _ELEMENTS // width
    arguments = (keys, tables, products, ids, plan.no_key, *gradients)
    launch(_row_products, (tiles.ceil_div(ids, rows), 1), arguments, (plan.traits, rows, width))
    return products


@triton.jit(do_not_specialize=["ids", "no_key", "width", "gap", "share_shift"])
def _row_products(
    keys: Pointer,
    tables: Tables,
    products: Pointer,
    ids: Scalar,
    no_key: Scalar,
    grad: Pointer,
    width: Scalar,
    gap: Scalar,
    sources: Pointer,
    weights: OptionalPointer,
    shares: OptionalPointer,
    share_shift: Scalar,
    TRAITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    key = tl.load(keys + at, at < ids, no_key)
    live = key < no_key
    gradients = Gradients(grad, width, gap, sources, weights, shares, share_shift)
    source, factor = find_gradient(gradients, at, live, TRAITS.pooled)
    dim = row_dim(tables, key, live, TRAITS)
    element, _ = locate(tables, key, dim, live, TRAITS, WRITES=False)
    element = offset_of(tables.weights, tables.memories, element, WEIGHTS, TRAITS)
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    for first in range(0, TRAITS.dim if TRAITS.dim else tl.max(dim), WIDTH):
        columns = first + tl.arange(0, WIDTH)[None, :]
        mask = live & (columns < dim)
        row = tl.load(tables.weights + element + columns, mask, 0.0).to(tl.float32)
        total += row * tl.load(grad + aligned(source, TRAITS) + columns, mask, 0.0).to(tl.float32)
    tl.store(products + at, tl.sum(total, 1, keep_dims=True) * factor, at < ids)
