"""Uploads host constants once, so that a graph finds them on the device at every replay."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import torch
from torch import Tensor

_uploads: ContextVar[list[Tensor]] = ContextVar("uploads")


@contextlib.contextmanager
def kept_in(uploads: list[Tensor]) -> Iterator[None]:
    """Wrap a capture, and add its constants to `uploads`. Keep that list as long as the graph."""
    token = _uploads.set(uploads)
    try:
        yield
    finally:
        _uploads.reset(token)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a CPU tensor's values on `device`. The result must not be written to."""
    if device.type != "cuda" or not torch.cuda.is_current_stream_capturing():
        return tensor.to(device, non_blocking=True)
    return _made_outside_the_capture(lambda: tensor.to(device))


def pinned(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a CPU tensor's values in pinned memory, from which a graph on `device` may copy."""

    def pin() -> Tensor:
        with torch.cuda.device(device):
            return tensor.pin_memory()

    return _made_outside_the_capture(pin)


def _made_outside_the_capture(make: Callable[[], Tensor]) -> Tensor:
    # CUDA forbids this thread to allocate or wait outside its capture, and allows any other.
    with ThreadPoolExecutor(1) as thread:
        tensor = thread.submit(make).result()
    _uploads.get().append(tensor)
    return tensor


@torch.compiler.disable
def integers(values: Iterable[int], device: torch.device) -> Tensor:
    """Return `values` as an int64 constant on `device`."""
    return upload(torch.tensor(list(values), dtype=torch.int64, device="cpu"), device)


def bounds_of(sizes: Iterable[int]) -> list[int]:
    """Return where each of `sizes` starts when they are laid end to end, and then their sum."""
    return list(itertools.accumulate(sizes, initial=0))
