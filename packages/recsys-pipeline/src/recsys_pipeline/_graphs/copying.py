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
        if not is_dense or source.itemsize < 4 or source.nbytes > _LARGE_BYTES:
            destination.copy_(source)
        elif source.nbytes:
            # Torch joins only copies of one dtype.
            destinations.append(_as_words(destination))
            sources.append(_as_words(source))
    if sources:
        torch._foreach_copy_(destinations, sources)


def _as_words(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.int32:
        return tensor
    if tensor.itemsize > 4 and tensor.stride()[-1:] != (1,):  # as in a scalar
        tensor = tensor.as_strided((tensor.numel(),), (1,))
    return tensor.view(torch.int32)
