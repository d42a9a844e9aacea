"""Allocates tables in host memory, and the device's room for their cache."""

import contextlib
import math
import mmap
import os
import weakref
from typing import Any

import torch
from torch import Tensor

from recsys_kernels._backend import HostStorage
from recsys_kernels._geometry import Geometry, Location
from recsys_kernels._memory_limits import require_memory
from recsys_kernels._options import Options
from recsys_kernels._options.values import CacheSize

_ROWS_PER_SET = 32
_PORTABLE = 1  # Every GPU of the process may read it.


def allocate(
    geometry: Geometry, options: Options, cache_size: CacheSize, device: torch.device
) -> HostStorage:
    """All zeros. If the host cannot hold them, it raises before it has taken any."""
    kinds = options.optimizer.momentum1, options.optimizer.momentum2
    dtypes = [options.weights_dtype, *(torch.float32 if k == "element" else None for k in kinds)]
    if device.type != "meta":
        require_memory(geometry.host_elements * sum(dtype.itemsize for dtype in dtypes if dtype))
    cache = torch.empty(
        _cache_bytes(cache_size, geometry, device), dtype=torch.uint8, device=device
    )
    arrays: list[Any] = [each and _zeros(geometry.host_elements, each, device) for each in dtypes]
    return HostStorage._make([*arrays, cache])


def _cache_bytes(size: CacheSize, geometry: Geometry, device: torch.device) -> int:
    """As many as FBGEMM's cache would take. Ours has the optimizer's state in them too."""
    widths = [geometry.dims[table] for table in geometry.tables_in(Location.CACHED)]
    set_bytes = _ROWS_PER_SET * max(widths, default=0) * size.itemsize
    if size.sets or not widths:
        return size.sets * set_bytes
    rows = int(geometry.rows_in(Location.CACHED) * size.load_factor)
    wanted = max(math.ceil(rows / _ROWS_PER_SET), 1) * set_bytes
    if device.type != "cuda":
        return wanted
    total = torch.cuda.get_device_properties(device).total_memory
    return max(min(wanted, total - torch.cuda.memory_reserved(device) - size.reserved_bytes), 0)


def _zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """As FBGEMM's, it counts as a tensor of the GPU, so work on it is ordered with the kernels."""
    if device.type != "cuda" or not size:
        return torch.zeros(size, dtype=dtype, device=device)
    with torch.cuda.device(device):
        return torch.as_tensor(_Registered(size * dtype.itemsize), device=device).view(dtype)


class _Registered:
    """Torch's pinned memory is slower to set up, rounds a size up to a power of two, and is never
    given back."""

    def __init__(self, nbytes: int) -> None:
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_DONTFORK)  # Or each worker of a data loader would copy it.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, nbytes, _PORTABLE))
        array = {"shape": (nbytes,), "strides": None, "typestr": "|u1", "version": 2}
        self.__cuda_array_interface__ = {**array, "data": (address, False)}
        owner = os.getpid(), torch.cuda.current_device()
        weakref.finalize(self, _release, memory, address, *owner).atexit = False


def _release(memory: mmap.mmap, address: int, process: int, device: int) -> None:
    if os.getpid() == process:
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(address)
        memory.close()
