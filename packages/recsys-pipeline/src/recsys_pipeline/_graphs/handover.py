"""Has a graph copy its own inputs in and its outputs out, so that a replay is one launch.

Their addresses change at every replay. The host uploads them in a table, which a kernel reads.
"""

import ctypes
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from recsys_pipeline._compat import torch_core

# CUDA sends a table of up to 24 KB along with its commands, without a copy engine or a wait.
_MOST_ROWS = 1000

_Place = tuple[Tensor, int, int]  # One of a graph's tensors, its address and its size in bytes.


@torch.library.custom_op("recsys_pipeline::copy_bytes", mutates_args=())
def _copy_bytes(table: Tensor, most_bytes: int) -> None:
    """Make the copy in each row of `table`: a target's address, a source's, and a size in bytes."""
    if table.is_cuda:
        from recsys_pipeline._graphs import copy_kernels  # CPU builds of torch lack Triton.

        with torch.cuda.device(table.device):
            copy_kernels.copy_bytes(table, most_bytes)
    else:
        for target, source, size in table.tolist():
            ctypes.memmove(target, source, size)


def copy_rows(target: Tensor, source: Tensor) -> None:
    """Copy as many of the first rows as both tensors have."""
    if source.shape != target.shape:
        target, source = target[: len(source)], source[: len(target)]
    target.copy_(source, non_blocking=True)


class Handover:
    """The copies of one graph on `device`. Make it before the capture begins.

    It keeps none of the graph's tensors allocated, so that other graphs may share the memory of
    those that were made in the capture. The caller keeps them at least until the capture ends.
    """

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._table = torch.zeros((_MOST_ROWS, 3), dtype=torch.int64, device=device)
        self._device, self._rows = self._table.device, 0
        # The address is 0 for a tensor that has no row in the table, and is copied eagerly.
        self._targets: list[_Place] = []
        self._outputs: list[_Place] = []

    def capture_inputs(self, targets: Sequence[Tensor]) -> None:
        """Capture the copies that fill `targets`. Call it once, before `capture_outputs`."""
        self._targets = self._capture(targets)

    def capture_outputs(self, outputs: Sequence[Tensor]) -> None:
        """Capture the copies of `outputs`, which have their final values. Call it once at most."""
        self._outputs = self._capture(outputs)

    def _capture(self, tensors: Sequence[Tensor]) -> list[_Place]:
        first, places = self._rows, []
        for tensor in tensors:
            fits = self._rows < _MOST_ROWS and self._is_bytes(tensor) and tensor.numel()
            if fits and not tensor.is_complex():  # A flag may stand for its conjugation.
                places.append((torch_core.unowned_alias(tensor), tensor.data_ptr(), tensor.nbytes))
                self._rows += 1
            else:
                places.append((tensor, 0, 0))
        if self._rows > first:
            _copy_bytes(self._table[first : self._rows], max(size for _, _, size in places))
        self._on_device = self._table[: self._rows].view(-1)
        self._on_host = torch.empty_like(self._on_device, device="cpu")
        self._cells = self._on_host.numpy().data
        return places

    def _is_bytes(self, tensor: Tensor) -> bool:
        is_dense = type(tensor) is Tensor and tensor.layout is torch.strided
        return is_dense and tensor.device == self._device and tensor.is_contiguous()

    def replay(self, graph: torch.cuda.CUDAGraph, sources: Sequence[Tensor]) -> list[Tensor]:
        """Replay `graph` as if after `copy_rows` of each source. Return copies of its outputs."""
        cells: list[int] = []
        for (target, address, size), source in zip(self._targets, sources, strict=True):
            if address and source.dtype is target.dtype and self._is_bytes(source):
                cells += address, source.data_ptr(), min(source.nbytes, size)
            else:
                copy_rows(target, source)
                cells += (0, 0, 0) if address else ()
        copies, late = [], []
        for output, address, size in self._outputs:
            copies.append(copy := torch.empty_like(output))
            if address:
                cells += copy.data_ptr(), address, size
            else:
                late.append((copy, output))
        struct.pack_into(f"{len(cells)}q", self._cells, 0, *cells)
        self._on_device.copy_(self._on_host, True)  # Pageable memory is read before this returns.
        graph.replay()
        for copy, output in late:
            copy.copy_(output, non_blocking=True)
        return copies
