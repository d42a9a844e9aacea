"""How an id finds its part of the output's gradient, and the per-sample weights' gradient.

An id's *source* is the element of the output at which its bag starts. The forward writes it. Its
*factor* multiplies the gradient there: its per-sample weight, and under a mean its bag's *share*,
which is one over the bag's length.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import WEIGHTS, TableTensors, locate, offset_of, row_dim
from recsys_kernels._triton.language import Mask, OptionalPointer, Pointer, Scalar, Tile, aligned
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan
from recsys_kernels._triton.tiles import ceil_div

_BLOCK = tl.constexpr(2048)
# The tile of `weight_gradient`.
_ELEMENTS = 2048
_WIDEST_TILE = 64


class OutputGradient(NamedTuple):
    """The output's gradient, and what leads from an id to its part of that."""

    grad: Pointer  # [samples, sum of widths], flat for a variable batch, or [ids, width]
    width: Scalar  # Of the output.
    gap: Scalar  # The elements between two rows of `grad`, if it is a slice of a wider one.
    sources: OptionalPointer  # [ids]. None without pooling, or if they are the sort's payload.
    weights: OptionalPointer  # [ids]
    shares: OptionalPointer  # A bag's is at `source >> share_shift`.
    share_shift: Scalar


def positions_of(keys: Tensor) -> Tensor:
    """Return 0, 1, 2 and so on as int32s, one for each key. `torch.arange` would write them at a
    tenth of the memory's speed."""
    positions, ids = keys.new_empty(keys.numel(), dtype=torch.int32), keys.numel()
    launch(_write_positions, (ceil_div(ids, _BLOCK.value), 1), (positions, ids))
    return positions


@triton.jit(do_not_specialize=["ids"])
def _write_positions(positions: Pointer, ids: Scalar) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(positions + at, at, at < ids)


@triton.jit
def find_gradient(
    gradients: OutputGradient, payload: Tile, live: Mask, POOLED: tl.constexpr
) -> tuple[Tile, Tile]:
    """Return the element of `grad` at which each id's gradient starts, or -1, and its factor.

    `payload` is what was sorted along with the keys: an id's source if that is all it needs, and
    otherwise its position in the batch.
    """
    if not POOLED:
        source = tl.where(live, payload.to(tl.int64) * (gradients.width + gradients.gap), -1)
    elif gradients.sources is None:
        source = tl.where(live, payload, -1)
    else:
        source = tl.load(gradients.sources + payload, live, -1)

    factor = tl.full(payload.shape, 1.0, tl.float32)
    if gradients.weights is not None:
        factor = tl.load(gradients.weights + payload, live, 0.0)
    if gradients.shares is not None:
        factor *= tl.load(gradients.shares + (source >> gradients.share_shift), live, 0.0)
    if POOLED and gradients.gap != 0:
        source += tl.where(live, source // gradients.width * gradients.gap, 0)
    return source, factor


@triton.jit
def apply_factor(gradients: OutputGradient, values: Tile, factor: Tile) -> Tile:
    """Return `values` in float32, times `factor` if the batch has weights or shares."""
    if gradients.weights is None and gradients.shares is None:
        product = values.to(tl.float32)
    else:
        product = values.to(tl.float32) * factor
    return product


def weight_gradient(
    plan: Plan, tables: TableTensors, keys: Tensor, gradients: OutputGradient
) -> Tensor:
    """Return the per-sample weights' gradient, `[ids]` in float32: the dot product of each id's row
    and its bag's gradient. `keys` are `[ids]`, in the batch's order."""
    ids = keys.numel()
    products = keys.new_empty(ids, dtype=torch.float32)
    width = min(tiles.width_class(plan.widest), _WIDEST_TILE)
    rows = _ELEMENTS // width
    arguments = (keys, tables, products, ids, plan.no_key, *gradients)
    launch(_weight_gradient, (tiles.ceil_div(ids, rows), 1), arguments, (plan.traits, rows, width))
    return products


@triton.jit(do_not_specialize=["ids", "no_key", "width", "gap", "share_shift"])
def _weight_gradient(
    keys: Pointer,
    tables: TableTensors,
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
    gradients = OutputGradient(grad, width, gap, sources, weights, shares, share_shift)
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
