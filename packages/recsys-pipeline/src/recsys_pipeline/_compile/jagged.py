"""FBGEMM's padding of jagged rows as gathers, which Inductor fuses with the code around them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from recsys_pipeline._compat.dynamo import masked_index


def _pad(
    values: Tensor, offsets: Sequence[Tensor], max_lengths: Sequence[int], padding_value: float = 0
) -> Tensor:
    if len(offsets) != 1 or values.dim() > 2 or values.numel() == 0:
        return NotImplemented
    (bounds,), (longest,) = offsets, max_lengths
    rows = bounds[:-1, None] + torch.arange(longest, device=values.device)
    is_real = (rows < bounds[1:, None]) & (rows < values.shape[0])
    fill = padding_value if values.is_floating_point() else int(padding_value)
    return masked_index(values, is_real if values.dim() == 1 else is_real[..., None], [rows], fill)


def _unpad(grad: Tensor, offsets: Sequence[Tensor], total: int) -> Tensor:
    if len(offsets) != 1 or grad.dim() > 3 or grad.numel() == 0:
        return NotImplemented
    (bounds,), (bags, longest, *_) = offsets, grad.shape
    rows = torch.arange(total, device=grad.device, dtype=bounds.dtype)
    # Unlike `bucketize`, which Inductor would repeat for each column, this is computed once.
    ends = torch.zeros(total + 1, device=grad.device, dtype=torch.int32)
    ends = ends.index_add(0, bounds.clamp(max=total), torch.ones_like(bounds, dtype=torch.int32))
    bag = ends[:-1].cumsum(0) - 1
    position = rows - bounds[bag.clamp(min=0)]
    is_real = (bag >= 0) & (bag < bags) & (position < longest)
    return masked_index(grad, is_real if grad.dim() == 2 else is_real[:, None], [bag, position], 0)


def decompositions() -> dict[Any, Callable[..., Tensor]]:
    """Return the replacement of each operator. One that gives `NotImplemented` keeps FBGEMM's."""
    fbgemm = torch.ops.fbgemm
    return {
        fbgemm.jagged_to_padded_dense_forward.default: _pad,
        fbgemm.jagged_to_padded_dense_backward.default: _unpad,
    }
