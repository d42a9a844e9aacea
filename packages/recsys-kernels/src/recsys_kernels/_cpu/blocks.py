"""Views adjacent tables of one width as one matrix, to sum its rows and to update them."""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from recsys_kernels._backend import Storage
from recsys_kernels._geometry import Geometry
from recsys_kernels._optimizers import Hyper, StateKind, limit_norm, on_torch
from recsys_kernels._options import Options

# A sequential float32 sum of more rows than this loses too many digits.
_LONGEST_FLOAT32_RUN = 4096


class Block(NamedTuple):
    """Adjacent tables of one width, which form one matrix."""

    dim: int
    rows: slice  # Among the rows of all tables.
    elements: slice  # In the flat weights.
    features: list[int]  # The features that read these tables.

    def view(self, flat: Tensor, kind: StateKind = "element") -> Tensor:
        """Return this block's part of the flat weights or of an optimizer state, as a matrix."""
        flat = flat.detach()
        return flat[self.rows, None] if kind == "row" else flat[self.elements].view(-1, self.dim)


def blocks_of(geometry: Geometry) -> list[Block]:
    blocks, tables = [], geometry.feature_tables
    for dim, neighbours in groupby(range(len(geometry.dims)), geometry.dims.__getitem__):
        members = list(neighbours)
        first, stop = members[0], members[-1] + 1
        rows = slice(geometry.first_rows[first], geometry.first_rows[stop])
        elements = slice(geometry.first_elements[first], geometry.first_elements[stop])
        features = [feature for feature, table in enumerate(tables) if first <= table < stop]
        blocks.append(Block(dim, rows, elements, features))
    return blocks


def rows_of(contiguous: Tensor, dim: int) -> Tensor:
    """Return a view whose row i is the `dim` elements that start at element i."""
    return contiguous.view(-1).unfold(0, dim, 1)


def sum_runs(matrix: Tensor, picks: Tensor, lengths: Tensor, scales: Tensor | None) -> Tensor:
    """Sum the float32 rows `matrix[picks]`, times their `scales`, in runs of these `lengths`."""
    if int(lengths.max()) > _LONGEST_FLOAT32_RUN:
        distinct, picks = picks.unique(return_inverse=True)
        matrix, scales = matrix[distinct].double(), None if scales is None else scales.double()
    starts = lengths.cumsum(0) - lengths
    return embedding_bag(picks, matrix, starts, mode="sum", per_sample_weights=scales).float()


def update_rows(
    options: Options,
    storage: Storage,
    scalars: Tensor,
    block: Block,
    rows: Tensor,
    gradients: Tensor,
    noise: torch.Generator | None = None,
) -> None:
    """Apply the optimizer to distinct `rows` of the block."""
    kinds = (options.optimizer.momentum1, options.optimizer.momentum2)
    table = block.view(storage.weights)
    states = [
        None if flat is None else block.view(flat, kind)
        for flat, kind in zip((storage.momentum1, storage.momentum2), kinds, strict=True)
    ]
    numbers = scalars[: len(Hyper._fields) - 1].tolist()
    hyper = Hyper._make([*numbers, 1 / block.dim])
    old = [None if state is None else state.index_select(0, rows) for state in states]
    weights = table.index_select(0, rows).float()
    weights, *new = on_torch(options.rule)(weights, gradients, *old, hyper)
    if options.limits_norm:
        weights = on_torch(limit_norm)(weights, hyper)
    if options.stochastic_rounding:
        weights = _round_stochastically(weights, table.dtype, noise)
    for target, values in zip((table, *states), (weights, *new), strict=True):
        if target is not None:
            target.index_copy_(0, rows, values.to(target.dtype))


def _round_stochastically(
    values: Tensor, dtype: torch.dtype, noise: torch.Generator | None
) -> Tensor:
    nearest = values.to(dtype)
    error = values - nearest.float()
    other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    chance = error / (other.float() - nearest.float())
    return torch.where(torch.empty_like(values).uniform_(generator=noise) < chance, other, nearest)
