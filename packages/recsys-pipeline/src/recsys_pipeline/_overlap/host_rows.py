"""Fetching the next batch's rows from tables in host memory, while this batch computes."""

from typing import Any

import torch
from torch import nn

from recsys_pipeline._common.contracts import HostTables, host_rows
from recsys_pipeline._compat import sharded
from recsys_pipeline._overlap.prefetch import Prefetch
from recsys_pipeline._streams import on_stream


class RowFetcher:
    def __init__(self, stream: torch.cuda.Stream | None) -> None:
        """`stream` is the one on which a `Prefetch` receives its ids."""
        self._stream = stream
        self._has_any: dict[nn.Module, bool] = {}

    def forget_modules(self) -> None:
        """`accelerate` may be called between passes."""
        self._has_any.clear()

    def fetch(self, prefetch: Prefetch | None) -> None:
        """Call it once the batch before has had its forward."""
        if prefetch is None or not any(self._needs_rows(call.module) for call in prefetch.lookups):
            return
        received = prefetch.received_ids()
        with on_stream(self._stream), torch.no_grad():
            for call, ids in zip(prefetch.lookups, received, strict=True):
                if self._needs_rows(call.module):
                    for kernel, own in sharded.ids_by_kernel(call.module, ids):
                        if host_rows(kernel):
                            _fetch(kernel, own)

    def _needs_rows(self, module: nn.Module) -> bool:
        if module not in self._has_any:
            self._has_any[module] = any(map(host_rows, sharded.any_kernels(module)))
        return self._has_any[module]


def _fetch(kernel: HostTables, ids: Any) -> None:
    sizes = ids.stride_per_key_per_rank() if ids.variable_stride_per_key() else None
    kernel.prefetch(ids.values(), ids.offsets(), None, sizes)
