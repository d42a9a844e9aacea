"""A faster backward for `x[:, rows, columns]`, which is how interaction layers take a triangle.

Autograd sorts every element's position in case two are equal, which can cost more than all the
matrix products beside it. When the positions are distinct, atomic adds give the same bits. If they
later stop being distinct, the sums are still right, and only their order is not fixed.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import torch

_ALL = slice(None)


def identify(source: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Hashable:
    """Return a key that identifies `source[indices]`, or None if it is not supported.

    `indices` must be any number of None, for full dimensions, and then int64 vectors of one length.
    """
    vectors = [index for index in indices if index is not None]
    if not vectors or any(index is None for index in indices[-len(vectors) :]):
        return None
    for vector in vectors:
        is_ids = type(vector) is torch.Tensor and vector.dtype is torch.int64
        if not is_ids or vector.dim() != 1 or vector.shape != vectors[0].shape:
            return None
    addresses = tuple((vector.data_ptr(), vector.stride(), len(vector)) for vector in vectors)
    return len(indices) - len(vectors), addresses, source.shape


def are_distinct(source: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> bool:
    """Return whether `source[indices]` reads no element twice. It waits for the device.

    `identify` must accept the arguments.
    """
    vectors = [index for index in indices if index is not None]
    positions = _positions(source.shape[len(indices) - len(vectors) : len(indices)], vectors)
    return len(positions.unique()) == len(positions)


def _positions(sizes: Sequence[int], vectors: Sequence[torch.Tensor]) -> torch.Tensor:
    positions = vectors[0] % sizes[0]  # negative indices count from the end
    for size, vector in zip(sizes[1:], vectors[1:], strict=True):
        positions = positions * size + vector % size
    return positions


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, first: int, *vectors: torch.Tensor) -> torch.Tensor:
        ctx.shape, ctx.first = source.shape, first
        ctx.save_for_backward(*vectors)
        index: tuple[slice | torch.Tensor, ...] = (*[_ALL] * first, *vectors)
        return source[index]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        shape, first, vectors = ctx.shape, ctx.first, ctx.saved_tensors
        end = first + len(vectors)
        flat = grad.new_zeros((*shape[:first], math.prod(shape[first:end]), *shape[end:]))
        # Unlike `index_add_`, this kernel walks memory in order whichever dimension is indexed.
        positions = _positions(shape[first:end], vectors).view(-1, *[1] * (len(shape) - end))
        flat.scatter_add_(first, positions.expand_as(grad), grad)
        return flat.view(shape), None, *[None] * len(vectors)


def index(source: torch.Tensor, items: Any, distinct: Collection[Hashable]) -> torch.Tensor:
    """Return `source[items]`, with the faster backward if its key from `identify` is `distinct`."""
    given = items if type(items) is tuple else (items,)
    if source.requires_grad and not any(item is None for item in given):  # None adds a dimension.
        indices = [None if type(item) is slice and item == _ALL else item for item in given]
        if identify(source, indices) in distinct:
            vectors = [index for index in indices if index is not None]
            return _Gather.apply(source, len(indices) - len(vectors), *vectors)
    return source[items]
