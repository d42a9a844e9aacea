"""The stream on which a prefetch runs, and its order with all other work on the slots."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class SideStream:
    """Off a GPU, as in Triton's interpreter, all work runs at once and in order."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._fences: list[torch.cuda.Event] = []  # The last one outside graphs, then theirs.
        if self._stream is not None:
            self._fences.append(torch.cuda.Event())
        self._is_busy = False
        self._last_user: torch.cuda.Stream | None = None
        self.was_captured = False
        self.hears_of_replays = True  # Or a CUDA graph may be using the slots at any time.

    @property
    def is_usable(self) -> bool:
        is_capturing = self._stream is not None and torch.cuda.is_current_stream_capturing()
        return self.hears_of_replays and not is_capturing

    @contextlib.contextmanager
    def excluded(self) -> Iterator[None]:
        """Work inside it, on the current stream, follows all earlier work on the slots, and
        precedes later prefetches."""
        if self._stream is None:
            yield
            return
        fence, current = self._fences[0], torch.cuda.current_stream()
        if torch.cuda.is_current_stream_capturing():
            self.was_captured, self.hears_of_replays = True, False
            # Each replay records it, so a prefetch can start in the middle of a graph.
            self._fences.append(fence := torch.cuda.Event(external=torch.version.hip is None))
        else:
            if self._is_busy:
                current.wait_stream(self._stream)
            # A mere read of a view writes rows back, on whatever stream its caller is.
            if self._last_user not in (None, current):
                current.wait_stream(self._last_user)
            self._is_busy, self._last_user = False, current
        try:
            yield
        finally:
            fence.record(current)

    @contextlib.contextmanager
    def running(self, inputs: Iterable[Tensor]) -> Iterator[None]:
        """Work inside it reads `inputs`, which the current stream writes."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
            for fence in self._fences:
                self._stream.wait_event(fence)
            for tensor in inputs:
                tensor.record_stream(self._stream)
            self._is_busy = True
        with contextlib.nullcontext() if self._stream is None else self._stream:
            yield

    def __del__(self) -> None:
        # The allocator would hand out the slots' memory while a last prefetch still writes there.
        if self._is_busy and self._stream is not None:
            self._stream.synchronize()
