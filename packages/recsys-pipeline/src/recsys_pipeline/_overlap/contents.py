"""Noticing that ids changed after they were sent ahead."""

import contextlib
from typing import Any

import torch

from recsys_pipeline import _batch
from recsys_pipeline._compat import (
    torch_core,
)

_CHANGED = "its input is changed in place during forward"
_UNCHECKABLE = "its input is an inference tensor, whose changes cannot be seen"


class Contents:
    """Tells whether a node's tensors were replaced or written to."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._tensors = _batch.tensors_in(_batch.walk(node))
        self._versions = [torch_core.version(tensor) for tensor in self._tensors]

    def what_changed(self) -> str | None:
        if None in self._versions:
            return _UNCHECKABLE
        # A KeyedJaggedTensor gains tensors as it caches its offsets or lengths, which is harmless.
        present = {id(tensor) for tensor in _batch.tensors_in(_batch.walk(self._node))}
        for tensor, version in zip(self._tensors, self._versions, strict=True):
            if id(tensor) not in present or torch_core.version(tensor) != version:
                return _CHANGED
        return None


def tracking_versions() -> contextlib.AbstractContextManager[Any]:
    """Batches outlive a caller's inference mode, and their in-place changes must be visible."""
    inference = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inference else contextlib.nullcontext()
