"""Noticing that ids changed after they were sent ahead.

A tensor's version shows most changes at no cost. A write through `.data`, NumPy or a custom kernel
leaves it as it was, so values are compared too.
"""

import contextlib
import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

from recsys_pipeline import _batch
from recsys_pipeline._compat import torch_core

_logger = logging.getLogger("recsys_pipeline")

CHANGED = "its input is changed in place during forward"
_UNCHECKABLE = "its input is an inference tensor, whose changes cannot be seen"


class Contents:
    """Tells whether a node's tensors were replaced or written to."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._tensors = _batch.tensors_in(_batch.walk(node))
        self._versions = [torch_core.version(tensor) for tensor in self._tensors]
        self._values: list[torch.Tensor] | None = None

    def keep_values(self) -> "Contents":
        """Call it before the model's own Python runs, which a graph's replay never does."""
        self._values = _bytes_by_device(self._tensors)
        return self

    def what_changed(self, late: "LateChecks | None" = None) -> str | None:
        """It waits for the device to compare values, unless `late` takes that over."""
        if None in self._versions:
            return _UNCHECKABLE
        # A KeyedJaggedTensor gains tensors as it caches its offsets or lengths, which is harmless.
        present = {id(tensor) for tensor in _batch.tensors_in(_batch.walk(self._node))}
        for tensor, version in zip(self._tensors, self._versions, strict=True):
            if id(tensor) not in present or torch_core.version(tensor) != version:
                return CHANGED
        if self._values is None:
            return None
        # Asked first, since the copy below makes the stream busy.
        later = late if late is not None and late.is_quicker(self._values) else None
        values = _bytes_by_device(self._tensors)
        if [each.shape for each in values] != [each.shape for each in self._values]:
            return CHANGED
        for before, now in zip(self._values, values, strict=True):
            if later is not None and now.is_cuda:
                later.add(before.ne(now).any())
            elif not torch.equal(before, now):
                return CHANGED
        return None


class LateChecks:
    """Comparisons that a busy GPU answers a step or two later, so that the host need not wait."""

    def __init__(self) -> None:
        self._pending: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()
        self._has_failed = False

    def is_quicker(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether to check later: waiting for an idle GPU costs next to nothing, and is exact."""
        streams = [torch.cuda.current_stream(each.device) for each in tensors if each.is_cuda]
        return not self._has_failed and not all(stream.query() for stream in streams)

    def add(self, differs: torch.Tensor) -> None:
        answer = differs.to("cpu", non_blocking=True)
        self._pending.append((answer, torch.cuda.current_stream(differs.device).record_event()))

    def collect(self, wait: bool = False) -> None:
        while self._pending and (wait or self._pending[0][1].query()):
            answer, ready = self._pending.popleft()
            ready.synchronize()
            if answer and not self._has_failed:
                self._has_failed = True
                _logger.warning(
                    "forward changed ids through .data or a custom kernel after they had been sent"
                    " ahead, so up to three recent steps looked up the unchanged ids. From now on"
                    " each step waits for the GPU to check. Change the ids without .data, or in one"
                    " of id_transforms."
                )


def tracking_versions() -> contextlib.AbstractContextManager[Any]:
    """Batches outlive a caller's inference mode, and their in-place changes must be visible."""
    inference = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inference else contextlib.nullcontext()


def _bytes_by_device(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A copy of the tensors in one launch a device, as bytes, so that a NaN equals itself."""
    parts: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        for part in _batch.dense_parts(tensor):
            if part.numel():
                flat = part.detach().contiguous().view(-1)
                flat = flat.as_strided(flat.shape, (1,))  # one element may have any stride
                parts.setdefault(part.device, []).append(flat.view(torch.uint8))
    return [torch.cat(each) for each in parts.values()]
