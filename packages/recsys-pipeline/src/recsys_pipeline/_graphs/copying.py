"""Makes several device copies in one launch, since a replayed step is bound by the host."""

from collections.abc import Iterable

import torch
from torch import Tensor

Copy = tuple[Tensor, Tensor]  # destination, source

# The joint copy's kernel gives each block 256 KiB, so a larger tensor is copied faster alone.
_LARGE_BYTES = 2**24


def copy_all(copies: Iterable[Copy]) -> None:
    """Copy each source to its destination, which has the same shape."""
    destinations, sources, dtypes = [], [], set()
    for destination, source in copies:
        dtype = source.dtype
        is_dense = source.is_contiguous() and destination.is_contiguous()
        is_alike = dtype is destination.dtype and source.is_cpu == destination.is_cpu
        if not (is_dense and is_alike) or dtype.itemsize < 4 or source.nbytes > _LARGE_BYTES:
            destination.copy_(source, non_blocking=True)
        elif source.numel():
            destinations.append(destination)
            sources.append(source)
            dtypes.add(dtype)
    if len(dtypes) > 1:  # Torch joins only copies of one dtype.
        destinations, sources = list(map(_as_words, destinations)), list(map(_as_words, sources))
    if sources:
        torch._foreach_copy_(destinations, sources)


def _as_words(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.int32:
        return tensor
    if tensor.itemsize > 4 and tensor.stride()[-1:] != (1,):  # A narrower view needs this stride.
        tensor = tensor.as_strided((tensor.numel(),), (1,))
    return tensor.view(torch.int32)
