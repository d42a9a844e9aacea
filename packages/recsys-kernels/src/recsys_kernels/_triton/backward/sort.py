"""Sorts a batch's keys, each with a payload that leads to its gradient.

A small batch takes `merge_sort`, and any other a radix sort. NVIDIA's `cuda-cccl` sorts only the
bits that keys use and moves an int32 payload, where `torch.sort` takes all bits and moves an int64.
All three are stable, so the results are the same.
"""

import functools
import hashlib
import importlib.util
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime import driver
from triton.runtime.cache import get_cache_manager

from recsys_kernels._triton import tiles
from recsys_kernels._triton.backward.gradients import positions_of
from recsys_kernels._triton.backward.merge_sort import merge_sort
from recsys_kernels._triton.launch import call

_logger = logging.getLogger("recsys_kernels")
_CACHED_FILE = "radix_sort.bin"
_SIZE_STEP = 1 << 14  # The library is asked for its scratch size once for so many counts of keys.


class KeySorter:
    """Sorts keys of up to `no_key`. Its radix sort is `cuda-cccl`'s if that is usable."""

    def __init__(
        self, no_key: int, key_dtype: torch.dtype, device: torch.device, pdl: bool = False
    ) -> None:
        self._bits, self._pdl = max(1, no_key.bit_length()), pdl
        self._library: _LibrarySort | None = None
        if device.type == "cuda" and torch.version.hip is None and library_is_installed():
            self._library = _library_sort(key_dtype, device)
        self._may_merge = self._library is None or self._bits >= tiles.FEWEST_MERGED_BITS
        self._has_sorted = False
        self._stream: torch.cuda.Stream | None = None

    def sort(self, keys: Tensor, payload: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the sorted keys, and the int32 payload or else their positions, in their order."""
        if self._may_merge and 0 < keys.numel() <= tiles.MOST_MERGED_IDS:
            return merge_sort(keys, payload, self._pdl)
        payload = positions_of(keys) if payload is None else payload
        results = keys.new_empty(keys.numel()), payload.new_empty(keys.numel())
        call(self._sort_into, keys, payload, *results)
        return results

    def sort_beside(self, work: Callable[[], None], keys: Tensor, *results: Tensor) -> None:
        """Write what `sort(keys)` returns to `results`, on a second stream while `work` runs."""
        if not keys.is_cuda:
            work()
            self._sort_into(keys, positions_of(keys), *results)
            return
        # Without priority its programs would wait until all of `work`'s have started.
        side = self._stream = self._stream or torch.cuda.Stream(keys.device, priority=-1)
        side.wait_stream(current := torch.cuda.current_stream())
        try:
            work()
            with torch.cuda.stream(side):
                self._sort_into(keys, positions_of(keys), *results)
        finally:
            current.wait_stream(side)

    def _sort_into(self, keys: Tensor, payload: Tensor, *results: Tensor) -> None:
        # The library compiles in the background, and the first step does not wait for it.
        may_wait, self._has_sorted = self._has_sorted, True
        if self._library and self._library.is_ready(may_wait):
            self._library.sort(keys, payload, *results, bits=self._bits)
        else:
            order = torch.empty_like(keys, dtype=torch.int64)
            torch.sort(keys, stable=True, out=(results[0], order))
            torch.index_select(payload, 0, order, out=results[1])


def library_is_installed() -> bool:
    """Return whether `cuda-cccl` is installed, without importing it."""
    return all(map(importlib.util.find_spec, ("cuda", "cuda.compute")))


class _Address(NamedTuple):
    """Stands for a tensor, which the library would keep alive until its next call."""

    address: int
    nbytes: int = 0

    def data_ptr(self) -> int:
        return self.address


class _ExampleArray:
    """Stands for an array while the sort is compiled. The library's own `ProxyArray` has a null
    address, for which version 1.2.1 silently compiles a sort that leaves the payload behind."""

    def __init__(self, itemsize: int) -> None:
        array = {"shape": (1,), "strides": None, "typestr": f"<i{itemsize}", "version": 3}
        self.__cuda_array_interface__ = {**array, "data": (256, False)}


class _StreamHandle(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class _LibrarySort:
    """The radix sort for one type of key on one device."""

    def __init__(self, key_dtype: torch.dtype, device: torch.device) -> None:
        capability = torch.cuda.get_device_capability(device)
        compiler = ThreadPoolExecutor(1, "recsys-kernels-sort")
        self._compiled: Future[Callable[..., int] | None] = compiler.submit(
            _compile, key_dtype.itemsize, capability
        )
        compiler.shutdown(wait=False)
        self._sort: Callable[..., int] | None = None
        self._scratch_bytes: dict[tuple[int, int], int] = {}  # By the keys' count and bits.
        self._in_use = threading.Lock()  # A call writes its arguments into the library's object.

    def is_ready(self, may_wait: bool) -> bool:
        """Return whether the sort has compiled. With `may_wait`, wait for the compiler first."""
        if self._sort is None and (may_wait or self._compiled.done()):
            self._sort = self._compiled.result()
        return self._sort is not None

    def sort(self, keys: Tensor, values: Tensor, *results: Tensor, bits: int) -> None:
        compiled, (sorted_keys, sorted_values) = self._sort, results
        assert compiled is not None
        run = functools.partial(
            compiled,
            d_in_keys=_Address(keys.data_ptr()),
            d_out_keys=_Address(sorted_keys.data_ptr()),
            d_in_values=_Address(values.data_ptr()),
            d_out_values=_Address(sorted_values.data_ptr()),
            end_bit=bits,
            stream=_StreamHandle(driver.active.get_current_stream(keys.get_device())),
        )
        most = tiles.ceil_div(keys.numel(), _SIZE_STEP) * _SIZE_STEP
        with self._in_use:
            if (nbytes := self._scratch_bytes.get((most, bits))) is None:
                nbytes = self._scratch_bytes[most, bits] = run(temp_storage=None, num_items=most)
            scratch = keys.new_empty(nbytes, dtype=torch.uint8)
            run(temp_storage=_Address(scratch.data_ptr(), nbytes), num_items=keys.numel())


_library_sort = functools.cache(_LibrarySort)


def _compile(key_bytes: int, capability: tuple[int, int]) -> Callable[..., int] | None:
    """Return the library's sort, or log a warning and return None if it is unusable. This touches
    no device, and the result is cached on disk with Triton's kernels."""
    try:
        from cuda import cccl, compute

        identity = f"{cccl.__version__} {torch.version.cuda} {key_bytes} {capability}"
        cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
        if path := cache.get_file(_CACHED_FILE):
            return compute.deserialize(Path(path).read_bytes())
        keys, values = _ExampleArray(key_bytes), _ExampleArray(4)
        sort = compute.make_radix_sort(
            d_in_keys=keys,
            d_out_keys=keys,
            d_in_values=values,
            d_out_values=values,
            order=compute.SortOrder.ASCENDING,
            compute_capability=capability,
        )
        cache.put(compute.serialize(sort), _CACHED_FILE)
    except Exception as error:
        _logger.warning("cuda-cccl's sort is unusable, so the slower torch.sort is used: %r", error)
        return None
    return sort
