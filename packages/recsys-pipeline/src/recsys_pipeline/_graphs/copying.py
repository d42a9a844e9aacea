"""Makes several device copies in one launch, since a replayed step is bound by the host."""

from collections.abc import Iterable

import torch
from torch import Tensor

Copy = tuple[Tensor, Tensor]  # destination, source

# The joint copy's kernel gives each block 256 KiB, so a larger tensor is copied faster alone.
_LARGE_BYTES = 2**24


def copy_all(copies: Iterable[Copy]) -> None:
    """Copy each source to its destination, which has the same shape and dtype."""
    destinations, sources = [], []
    for destination, source in copies:
        is_dense = source.is_contiguous() and destination.is_contiguous()
        nbytes, itemsize = source.nbytes, source.itemsize
        if not is_dense or itemsize < 4 or nbytes > _LARGE_BYTES:
            destination.copy_(source)
        elif nbytes:
            if itemsize > 4:
                destination, source = _with_unit_stride(destination), _with_unit_stride(source)
            if source.dtype is not torch.int32:  # Torch joins only copies of one dtype.
                destination, source = destination.view(torch.int32), source.view(torch.int32)
            destinations.append(destination)
            sources.append(source)
    if sources:
        torch._foreach_copy_(destinations, sources)


def _with_unit_stride(tensor: Tensor) -> Tensor:
    """Return a view with a last stride of 1, which a view as a narrower dtype requires."""
    return tensor if tensor.stride()[-1:] == (1,) else tensor.as_strided((tensor.numel(),), (1,))
