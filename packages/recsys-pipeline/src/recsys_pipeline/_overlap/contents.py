"""Noticing that ids changed after they were sent ahead.

A tensor's version shows most changes at no cost. A write through `.data`, NumPy or a custom kernel
leaves it as it was, so values are compared too. On a GPU that makes the host wait for the compute
stream, so there they are compared only if something asked for writable memory.
"""

import contextlib
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch

from recsys_pipeline import _batch
from recsys_pipeline._compat import torch_core

CHANGED = "its input is changed in place during forward"
_UNCHECKABLE = "its input is an inference tensor, whose changes cannot be seen"

# On a CPU, comparing waits for nothing, and torch forbids clearing a mark inside a parallel loop.
_MARKED_DEVICE = "cuda"


class Contents:
    """Tells whether a node's tensors were replaced or written to."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self.tensors = _batch.tensors_in(_batch.walk(node))
        self._versions = [torch_core.version(tensor) for tensor in self.tensors]
        self._values: list[torch.Tensor] | None = None

    def keep_values(self) -> "Contents":
        """Call it before the model's own Python runs, which a graph's replay never does."""
        self._values = _bytes_by_device(self.tensors)
        return self

    def what_changed(self, unwritten: Container[int] = ()) -> str | None:
        """It waits for a device to compare values, unless each tensor there is in `unwritten`."""
        if None in self._versions:
            return _UNCHECKABLE
        # A KeyedJaggedTensor gains tensors as it caches its offsets or lengths, which is harmless.
        present = {id(tensor) for tensor in _batch.tensors_in(_batch.walk(self._node))}
        for tensor, version in zip(self.tensors, self._versions, strict=True):
            if id(tensor) not in present or torch_core.version(tensor) != version:
                return CHANGED
        if self._values is None:
            return None
        devices = {each.device for each in self.tensors if id(each) not in unwritten}
        now = _bytes_by_device([each for each in self.tensors if each.device in devices])
        before = [each for each in self._values if each.device in devices]
        is_same = len(before) == len(now) and all(map(torch.equal, before, now))
        return None if is_same else CHANGED


class WriteWatch:
    """Tells on the host which GPU tensors cannot have been written to, even by queued work.

    It marks their storage as copy-on-write. Whatever asks for writable memory clears the mark, at
    no cost, since the storage has no other owner. `record_stream` ignores marked storage, so call
    `pause` before the tensors go to another stream.
    """

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        # Each with an alias, which shows an assignment to `.data`.
        self._unwritten = {
            id(each): (each, each.detach())
            for each in tensors
            if each.device.type == _MARKED_DEVICE and _batch.is_plain(each)
        }
        self._is_watching = False

    def watch(self) -> None:
        self._is_watching = True
        for _, alias in self._unwritten.values():
            torch_core.mark_copy_on_write(alias)

    def pause(self) -> Container[int]:
        """Clear the marks, and return the `id` of each tensor that has kept its mark so far."""
        if self._is_watching:
            self._is_watching = False
            watched, self._unwritten = self._unwritten, {}
            for key, (tensor, alias) in watched.items():
                if torch_core.is_copy_on_write(tensor) and tensor.is_set_to(alias):
                    self._unwritten[key] = tensor, alias
            for _, alias in watched.values():  # Only now, since tensors may share a storage.
                alias.data_ptr()
        return self._unwritten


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
