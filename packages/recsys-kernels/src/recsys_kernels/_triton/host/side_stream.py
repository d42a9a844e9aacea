"""The stream on which a prefetch runs, and its order with all other work on the slots."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor


class SideStream:
    """Off a GPU, as in Triton's interpreter, all work runs at once and in order."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._fence: torch.cuda.Event | None = None
        self._is_busy = False
        self.was_captured = False  # From then on a CUDA graph may use the slots at any time.

    @property
    def is_usable(self) -> bool:
        is_capturing = self._stream is not None and torch.cuda.is_current_stream_capturing()
        return not (self.was_captured or is_capturing)

    @contextlib.contextmanager
    def excluded(self) -> Iterator[None]:
        """Work inside it, on the current stream, follows earlier prefetches and precedes later."""
        if self._stream is None:
            yield
            return
        if torch.cuda.is_current_stream_capturing():  # Torch has waited for the device.
            self.was_captured, self._is_busy = True, False
        if self._is_busy:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._is_busy = False
        try:
            yield
        finally:
            if not self.was_captured:
                self._fence = torch.cuda.current_stream().record_event()

    @contextlib.contextmanager
    def running(self, inputs: Iterable[Tensor]) -> Iterator[None]:
        """Work inside it reads `inputs`, which the current stream writes."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream())
            if self._fence is not None:
                self._stream.wait_event(self._fence)
            for tensor in inputs:
                tensor.record_stream(self._stream)
            self._is_busy = True
        with contextlib.nullcontext() if self._stream is None else self._stream:
            yield

    def __del__(self) -> None:
        # The allocator would hand out the slots' memory while a last prefetch still writes there.
        if self._is_busy and self._stream is not None:
            self._stream.synchronize()
