"""Orders the prefetch stream with the other streams that use a module's cache."""

import contextlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

_REPAIR_IN_CAPTURE = (
    "A call on tables in host memory was interrupted, and their cache cannot be repaired during a "
    "CUDA graph capture. Call the module's flush() outside the capture."
)


class Streams:
    """The stream on which a module prefetches, and the streams of its callers.

    Nothing here makes the host wait. Without a GPU, as in Triton's interpreter, all work runs at
    once and in order, so there is nothing to do.
    """

    def __init__(self, device: torch.device) -> None:
        is_gpu = device.type == "cuda"
        self._prefetch = torch.cuda.Stream(device, priority=-1) if is_gpu else None
        # A prefetch waits for these: one for all eager calls, then one for each captured call.
        self._fences = [torch.cuda.Event()] if is_gpu else []
        self._is_prefetching = False  # No caller has waited for the last prefetch yet.
        self._caller: torch.cuda.Stream | None = None  # It may not have waited for the others yet.
        self._last_caller: torch.cuda.Stream | None = None  # It has.
        self.was_captured = False
        # If not, a CUDA graph may be using the cache at any time, so no prefetch is safe.
        self.replays_are_announced = True

    @property
    def is_capturing(self) -> bool:
        """Whether the current stream is capturing a CUDA graph."""
        return self._prefetch is not None and torch.cuda.is_current_stream_capturing()

    @property
    def can_prefetch(self) -> bool:
        """Whether a prefetch that starts now can be ordered with all other work on the cache."""
        return self.replays_are_announced and not self.is_capturing

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Order the block's work, on the current stream, after all earlier work on the cache and
        before later prefetches."""
        if self._prefetch is None:
            yield
            return
        fence, current = self._fences[0], torch.cuda.current_stream()
        if self.is_capturing:
            self.was_captured, self.replays_are_announced = True, False
            # Each replay records it, so a prefetch can start in the middle of a graph.
            self._fences.append(fence := torch.cuda.Event(external=torch.version.hip is None))
        else:
            self._caller = current
            if self._is_prefetching:
                current.wait_stream(self._prefetch)
            # Even reading a view writes rows back, on whichever stream the reader uses.
            if self._last_caller not in (None, current):
                current.wait_stream(self._last_caller)
            self._is_prefetching, self._last_caller = False, current
        yield
        fence.record(current)

    def for_prefetch(self, inputs: Iterable[Tensor]) -> AbstractContextManager[object]:
        """Make the prefetch stream wait for the cache and for `inputs`, which the current stream
        writes, and return it as a context manager."""
        if self._prefetch is None:
            return contextlib.nullcontext()
        self._prefetch.wait_stream(torch.cuda.current_stream())
        for fence in self._fences:
            self._prefetch.wait_event(fence)
        for tensor in inputs:
            tensor.record_stream(self._prefetch)
        self._is_prefetching = True
        return self._prefetch

    @contextlib.contextmanager
    def joined(self) -> Iterator[None]:
        """Order the block's work after all that an interrupted call has launched, and before all
        that it still launches, on any stream. Raise `RuntimeError` during a capture."""
        if self._prefetch is None:
            yield
            return
        if self.is_capturing:
            raise RuntimeError(_REPAIR_IN_CAPTURE)
        current = torch.cuda.current_stream()
        others = {self._prefetch, self._caller or current, self._last_caller or current} - {current}
        for other in others:
            current.wait_stream(other)
        try:
            yield
        finally:
            for other in others:
                other.wait_stream(current)

    def __del__(self) -> None:
        # The allocator could reuse the cache's memory while a last prefetch still writes there.
        if self._is_prefetching and self._prefetch is not None:
            self._prefetch.synchronize()
