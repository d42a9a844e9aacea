"""Starting and ending a CUDA graph's capture."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch

from recsys_pipeline._compat import (
    torch_core,
)


@contextlib.contextmanager
def capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any) -> Iterator[None]:
    """Like `torch.cuda.graph`, but a failure leaves CUDA usable and raises the first error."""
    torch.cuda.synchronize(stream.device)
    torch.cuda.empty_cache()
    torch.clear_autocast_cache()
    collecting = gc.isenabled()
    gc.disable()  # a collection could destroy another graph, which a capture forbids
    try:
        with torch.cuda.stream(stream):
            # Thread-local, so that data loading and NCCL's watchdog may go on using CUDA.
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                yield
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    _end_capture(graph, stream, pool)
                raise
            _end_capture(graph, stream, pool)
    finally:
        torch.clear_autocast_cache()
        if collecting:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        torch_core.stop_allocating_to_pool(stream.device, pool)
        # The random generator still thinks it is being captured, until a capture ends well.
        spare = torch.cuda.CUDAGraph()
        spare.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=stream.device)
        spare.capture_end()
        raise
