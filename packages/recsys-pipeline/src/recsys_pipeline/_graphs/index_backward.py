"""A quicker backward for `x[:, rows, columns]`, which is how interaction layers take a triangle.

Autograd sorts every element's position in case two are equal, which can cost more than all the
matrix products beside it. When the positions are distinct, atomic adds give the same bits. If they
later stop being distinct, the sums are still right, and only their order is not fixed.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_WHOLE = slice(None)


def identify(source: torch.Tensor, indices: Sequence[Any]) -> Any:
    """A key for `source[indices]`, if those are whole dimensions (None) and then index vectors."""
    vectors = [index for index in indices if index is not None]
    if not vectors or any(index is None for index in indices[-len(vectors) :]):
        return None
    for vector in vectors:
        is_ids = type(vector) is torch.Tensor and vector.dtype is torch.int64
        if not is_ids or vector.dim() != 1 or vector.shape != vectors[0].shape:
            return None
    places = tuple((vector.data_ptr(), vector.stride(), len(vector)) for vector in vectors)
    return len(indices) - len(vectors), places, source.shape


def are_distinct(source: torch.Tensor, indices: Sequence[Any]) -> bool:
    """It waits for the device. `identify` must accept the arguments."""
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
        index: Any = (*[_WHOLE] * first, *vectors)
        return source[index]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        shape, first, vectors = ctx.shape, ctx.first, ctx.saved_tensors
        end = first + len(vectors)
        flat = grad.new_zeros((*shape[:first], math.prod(shape[first:end]), *shape[end:]))
        # Unlike `index_add_`, this kernel walks memory in order whichever dimension is indexed.
        positions = _positions(shape[first:end], vectors).view(-1, *[1] * (len(shape) - end))
        flat.scatter_add_(first, positions.expand_as(grad), grad)
        return flat.view(shape), None, *[None] * len(vectors)


class DistinctGathers(TorchFunctionMode):
    """Gives the gathers whose keys are in `distinct` the quicker backward."""

    def __init__(self, distinct: Collection[Any]) -> None:
        super().__init__()
        self._distinct = distinct

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.__getitem__ and args[0].requires_grad:
            source, given = args[0], args[1] if type(args[1]) is tuple else (args[1],)
            indices = [None if type(each) is slice and each == _WHOLE else each for each in given]
            adds_dimension = any(each is None for each in given)
            if not adds_dimension and identify(source, indices) in self._distinct:
                vectors = [index for index in indices if index is not None]
                return _Gather.apply(source, len(indices) - len(vectors), *vectors)
        return func(*args, **(kwargs or {}))
