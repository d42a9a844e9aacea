"""Detecting that the model changed a batch's ids after their input dist had started.

A tensor's version counter shows most changes at no cost. A write through `.data`, NumPy or a custom
kernel does not raise it, so values are compared too. On a GPU a comparison makes the host wait for
the compute stream, so there it is made only if something asked for writable memory.
"""

import contextlib
from collections.abc import Container, Iterable, Sequence

import torch

from recsys_pipeline import _batch
from recsys_pipeline._compat import torch_core

CHANGED = "its input is changed in place during forward"
_UNCHECKABLE = "its input is an inference tensor, whose changes cannot be detected"

# On a CPU a comparison waits for nothing, and torch forbids clearing a mark in a parallel loop.
_MARKED_DEVICE = "cuda"


class MutationCheck:
    """Detects whether the tensors under `node` have been replaced or written to."""

    def __init__(self, node: object) -> None:
        self._node = node
        self.tensors = _batch.tensors_in(_batch.walk(node))
        self._versions = [torch_core.version(tensor) for tensor in self.tensors]
        self._values: list[torch.Tensor] | None = None

    def save_values(self) -> "MutationCheck":
        """Copy the values, to compare them later. A replay runs no Python, so it needs no copy."""
        self._values = _bytes_by_device(self.tensors)
        return self

    def what_changed(self, unwritten: Container[int] = ()) -> str | None:
        """Return why the node cannot be trusted to be unchanged, or None.

        Comparing values waits for a device, unless `unwritten` has the `id` of each tensor there.
        """
        if None in self._versions:
            return _UNCHECKABLE
        # A KeyedJaggedTensor gains tensors as it caches its offsets or lengths, which is harmless.
        present = {id(tensor) for tensor in _batch.tensors_in(_batch.walk(self._node))}
        for tensor, version in zip(self.tensors, self._versions, strict=True):
            if id(tensor) not in present or torch_core.version(tensor) != version:
                return CHANGED
        if self._values is None:
            return None
        devices = {tensor.device for tensor in self.tensors if id(tensor) not in unwritten}
        now = _bytes_by_device([tensor for tensor in self.tensors if tensor.device in devices])
        before = [values for values in self._values if values.device in devices]
        is_same = len(before) == len(now) and all(map(torch.equal, before, now))
        return None if is_same else CHANGED


class WriteWatch:
    """Finds the GPU tensors that no kernel, finished or queued, can have written. It never waits.

    It marks their storage as copy-on-write. A request for writable memory clears the mark, without
    a copy, since the storage has no other owner. `record_stream` ignores marked storage, so call
    `pause` before the tensors go to another stream.
    """

    def __init__(self, tensors: Iterable[torch.Tensor] = ()) -> None:
        # The alias keeps the original storage, which reveals an assignment to `.data`.
        self._unwritten = {
            id(tensor): (tensor, tensor.detach())
            for tensor in tensors
            if tensor.device.type == _MARKED_DEVICE and _batch.is_plain(tensor)
        }
        self._is_watching = False

    def watch(self) -> None:
        """Mark the tensors that are still unwritten."""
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
            for _, alias in watched.values():  # A second loop, since tensors may share a storage.
                alias.data_ptr()
        return self._unwritten


def tracking_versions() -> contextlib.AbstractContextManager[object]:
    """Return a context outside the caller's inference mode, whose tensors have no versions."""
    inference = torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if inference else _batch.NO_CONTEXT


def _bytes_by_device(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copy the tensors in one launch for each device. They become bytes, so NaN equals NaN."""
    parts: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        for part in _batch.dense_parts(tensor):
            if part.numel():
                flat = part.detach().contiguous().view(-1)
                flat = flat.as_strided(flat.shape, (1,))  # A single element may have any stride.
                parts.setdefault(part.device, []).append(flat.view(torch.uint8))
    return [torch.cat(on_device) for on_device in parts.values()]
