"""Several copies on the device in one launch, since launches are what the host is short of."""

from collections.abc import Iterable

import torch
from torch import Tensor

Copy = tuple[Tensor, Tensor]  # destination, source

# The shared kernel gives a block 256 KiB, so a tensor this large is copied sooner on its own.
_LARGE_BYTES = 2**24


def copy_all(copies: Iterable[Copy]) -> None:
    """Each pair has one shape and one dtype."""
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
    """A view as a narrower dtype needs a last stride of 1, which a scalar, for one, lacks."""
    return tensor if tensor.stride()[-1:] == (1,) else tensor.as_strided((tensor.numel(),), (1,))
