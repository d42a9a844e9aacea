"""The way from an id to its part of the output's gradient.

An id's source is the element of the output at which its bag starts, and the forward writes it. Its
factor multiplies the gradient there: its per-sample weight, and under a mean its bag's share.

The gradient of the per-sample weights: each id's row times its bag's gradient.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import WEIGHTS, Tables, locate, offset_of, row_dim
from recsys_kernels._triton.language import Mask, OptionalPointer, Pointer, Scalar, Tile, aligned
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan
from recsys_kernels._triton.tiles import ceil_div

_BLOCK = tl.constexpr(2048)


class Gradients(NamedTuple):
    """The host fills it with tensors."""

    grad: Pointer  # [samples, sum of widths], flat for a variable batch, or [ids, width]
    width: Scalar  # Of the output.
    gap: Scalar  # The elements between two rows of `grad`, if it is a slice of a wider one.
    sources: OptionalPointer  # [ids]. None without pooling, or where the sort has carried them.
    weights: OptionalPointer  # [ids]
    shares: OptionalPointer  # A bag's is at `source >> share_shift`.
    share_shift: Scalar


def positions_of(keys: Tensor) -> Tensor:
    """0, 1, 2 and so on. `torch.arange` writes them at a tenth of the memory's speed."""
    positions, ids = torch.empty_like(keys, dtype=torch.int32), keys.numel()
    launch(_write_positions, (ceil_div(ids, _BLOCK.value), 1), (positions, ids))
    return positions


@triton.jit(do_not_specialize=["ids"])
def _write_positions(positions: Pointer, ids: Scalar) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(positions + at, at, at < ids)


@triton.jit
def find_gradient(
    gradients: Gradients, carried: Tile, live: Mask, POOLED: tl.constexpr
) -> tuple[Tile, Tile]:
    """The element of `grad` at which each id's gradient starts, or -1, and its factor. `carried`
    is an id's source if that is all it needs, and otherwise its position in the batch."""
    if not POOLED:
        source = tl.where(live, carried.to(tl.int64) * (gradients.width + gradients.gap), -1)
    elif gradients.sources is None:
        source = tl.where(live, carried, -1)
    else:
        source = tl.load(gradients.sources + carried, live, -1)

    factor = tl.full(carried.shape, 1.0, tl.float32)
    if gradients.weights is not None:
        factor = tl.load(gradients.weights + carried, live, 0.0)
    if gradients.shares is not None:
        factor *= tl.load(gradients.shares + (source >> gradients.share_shift), live, 0.0)
    if POOLED and gradients.gap != 0:
        source += tl.where(live, source // gradients.width * gradients.gap, 0)
    return source, factor


@triton.jit
def scaled(gradients: Gradients, values: Tile, factor: Tile) -> Tile:
    if gradients.weights is None and gradients.shares is None:
        product = values.to(tl.float32)
    else:
        product = values.to(tl.float32) * factor
    return product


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
