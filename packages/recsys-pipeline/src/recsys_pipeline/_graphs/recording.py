"""Starts and ends the capture of a CUDA graph."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator

import torch

from recsys_pipeline._compat import group_shutdown, torch_core
from recsys_pipeline._graphs.obstacles import Obstacle, Uncapturable
from recsys_pipeline._input.loading_thread import loaders_paused


class Recorder:
    """Captures graphs on `device` that share one memory pool, and so must run one at a time.

    Attributes:
        was_freed: Set by `free`. The owner must then drop its graphs, and clear this.

    Raises:
        Uncapturable: If this process cannot capture on `device`.
    """

    def __init__(self, device: torch.device) -> None:
        if device.type != "cuda":
            raise Uncapturable(Obstacle(f"the device is {device}", "Train on a CUDA device"))
        self.was_freed = False
        try:
            self._stream, self._side = (torch_core.create_private_stream(device) for _ in range(2))
        except ImportError as error:
            obstacle = Obstacle("the package cuda-bindings is not installed", "Install it")
            raise Uncapturable(obstacle) from error
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._pool = torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def capturing(self, has_collectives: bool) -> Iterator[torch.cuda.CUDAGraph]:
        """Capture the block, and yield its graph.

        Unlike in `torch.cuda.graph`, a failure leaves CUDA usable and raises the first error.
        A graph that `has_collectives` is freed before any of its process groups ends.
        """
        others = list(self._graphs)  # A pool lasts only as long as one of its graphs.
        if not others:
            self._pool = torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        device = self._stream.device
        guard = group_shutdown.guarding(graph, device, self.free)
        with (
            guard if has_collectives else contextlib.nullcontext(),
            loaders_paused(),
            _ready_for_capture(device),
            torch.cuda.stream(self._stream),
        ):
            # Thread-local, so that other threads, such as NCCL's watchdog, may go on using CUDA.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):
                    self._end(graph)
                    graph.reset()  # A traceback may keep it and its NCCL communicators alive.
                raise
            self._end(graph)
        self._graphs.add(graph)

    def side_by_side(self, first: Callable[[], None], second: Callable[[], None]) -> None:
        """Capture two functions whose kernels may overlap. `second` runs on the usual stream."""
        self._side.wait_stream(self._stream)
        try:
            with torch.cuda.stream(self._side):
                first()
            second()
        finally:
            self._stream.wait_stream(self._side)

    def free(self) -> None:
        """Destroy every graph, which releases their NCCL communicators."""
        for graph in self._graphs:
            graph.reset()
        self._graphs.clear()
        self.was_freed = True

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            torch_core.stop_allocating_to_pool(self._stream.device, self._pool)
            # The random generator stays in capture mode until some capture ends without error.
            spare = torch.cuda.CUDAGraph()
            spare.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._stream.device)
            spare.capture_end()
            raise


@contextlib.contextmanager
def _ready_for_capture(device: torch.device) -> Iterator[None]:
    """Wait for the device, empty its caches, and pause garbage collection during the block."""
    torch.cuda.synchronize(device)
    torch.cuda.empty_cache()
    torch.clear_autocast_cache()
    collecting = gc.isenabled()
    gc.disable()  # A collection could destroy another graph, which CUDA forbids during a capture.
    try:
        yield
    finally:
        torch.clear_autocast_cache()
        if collecting:
            gc.enable()
