"""Allocates host tables in pinned memory, and the GPU memory for their cache."""

import contextlib
import math
import mmap
import os
import weakref

import torch
from torch import Tensor

from recsys_kernels._backend import HostStorage
from recsys_kernels._common.memory import memory_limits
from recsys_kernels._geometry import Geometry, Location
from recsys_kernels._options import Options
from recsys_kernels._options.values import CacheSize

_ROWS_PER_SET = 32  # The associativity of FBGEMM's cache.
_REGISTER_PORTABLE = 1  # `cudaHostRegisterPortable`: every GPU of the process may read the memory.


def allocate(
    geometry: Geometry, options: Options, cache_size: CacheSize, device: torch.device
) -> HostStorage:
    """Return zeroed host tables with their per-element optimizer state, and an empty cache.

    Raises `MemoryError`, before it allocates anything, if the host has too little memory.
    """
    elements, optimizer = geometry.host_elements, options.optimizer
    kinds = optimizer.momentum1, optimizer.momentum2
    if device.type != "meta":
        _require_memory(elements * (options.weights_dtype.itemsize + 4 * kinds.count("element")))
    cache = torch.empty(
        _cache_bytes(cache_size, geometry, device), dtype=torch.uint8, device=device
    )
    weights = _pinned_zeros(elements, options.weights_dtype, device)
    momentum1, momentum2 = (
        _pinned_zeros(elements, torch.float32, device) if kind == "element" else None
        for kind in kinds
    )
    return HostStorage(weights, momentum1, momentum2, cache)


def _require_memory(needed: int) -> None:
    """Raise `MemoryError` unless `needed` bytes are free, and every local rank can have as many.

    Ranks build their modules at the same time, so what is free now is not enough to go by. They
    cannot ask each other either, because a rank may build no module at all.
    """
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    need = f"the tables in host memory and their optimizer state need {_gib(needed)}"
    remedy = "Use fewer rows, 16-bit tables or a row-wise optimizer, or give the job more memory"
    for total, available, file in memory_limits():
        owner = "this host" if file is None else f"the cgroup {file.parent}"
        if needed > available:
            raise MemoryError(
                f"{need}, and {owner} has {_gib(available)} free of {_gib(total)}. {remedy}"
            )
        if needed * ranks > total:
            raise MemoryError(
                f"{need} on each of this host's {ranks} ranks, and {owner} has {_gib(total)}. "
                f"{remedy}. If the other ranks need less, lower LOCAL_WORLD_SIZE while you build "
                "this module"
            )


def _gib(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB"


def _cache_bytes(size: CacheSize, geometry: Geometry, device: torch.device) -> int:
    """Return the bytes that FBGEMM's cache would take. Ours fits optimizer state into them too."""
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


def _pinned_zeros(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return host memory as a CUDA tensor, as FBGEMM does, so torch orders its use on streams."""
    if device.type != "cuda" or not size:
        return torch.zeros(size, dtype=dtype, device=device)
    with torch.cuda.device(device):
        return torch.as_tensor(_PinnedMemory(size * dtype.itemsize), device=device).view(dtype)


class _PinnedMemory:
    """Zeroed host memory that is registered with CUDA, and freed with this object.

    Torch's own pinned memory is slower to set up, rounds sizes up to a power of two, and is never
    returned to the operating system.
    """

    def __init__(self, nbytes: int) -> None:
        memory = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_DONTFORK)  # Otherwise each data loader worker would copy it.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        address = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
        status = torch.cuda.cudart().cudaHostRegister(address, nbytes, _REGISTER_PORTABLE)
        torch.cuda.check_error(status)
        array = {"shape": (nbytes,), "strides": None, "typestr": "|u1", "version": 2}
        self.__cuda_array_interface__ = {**array, "data": (address, False)}
        owner = os.getpid(), torch.cuda.current_device()
        weakref.finalize(self, _release, memory, address, *owner).atexit = False


def _release(memory: mmap.mmap, address: int, process: int, device: int) -> None:
    if os.getpid() == process:  # A forked child has neither the memory nor a CUDA context.
        torch.cuda.synchronize(device)
        torch.cuda.cudart().cudaHostUnregister(address)
        memory.close()
