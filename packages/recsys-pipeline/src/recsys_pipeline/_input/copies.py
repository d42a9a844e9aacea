"""Parting a batch from its loader, which may refill what it gave while the batch waits its turn."""

import array
import copy
import itertools
from typing import Any

import numpy
import torch

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind

# An object with more parts than this is a vocabulary or a data set, which batches share.
_MOST_PARTS = 256


def with_own_data(batch: Any) -> Any:
    """New containers, objects and arrays around the same tensors, which `to` copies next."""
    return _batch.rebuild(batch, _copy_of)


def with_own_tensors(moved: dict[str, Any], sources: list[torch.Tensor]) -> dict[str, Any]:
    """The nodes of a moved batch, with a clone of each tensor still in the memory of `sources`."""
    theirs = set(map(_memory_of, sources))

    def is_theirs(tensor: torch.Tensor) -> bool:
        return not tensor.requires_grad and bool(tensor.numel()) and _memory_of(tensor) in theirs

    if not any(map(is_theirs, _batch.tensors_in(moved))):
        return moved
    return _batch.walk(
        _batch.map_tensors(moved["batch"], lambda each: each.clone() if is_theirs(each) else each)
    )


def _memory_of(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return tensor.untyped_storage().data_ptr() if is_plain else id(tensor)


def _copy_of(node: Any) -> Any:
    if _batch.kind_of(node) is not Kind.OPAQUE:
        return _batch.DESCEND
    if isinstance(node, memoryview):
        return numpy.array(node).data
    if _is_array(node):
        return copy.copy(node)
    return copy.deepcopy(node) if _batch.attributes(node) and _is_record(node) else node


def _is_array(node: Any) -> bool:
    """Lists come here only when they are long. NumPy's and pandas' arrays have `__array__`."""
    is_numpy = hasattr(type(node), "__array__") and hasattr(type(node), "copy")
    return is_numpy or isinstance(node, (array.array, bytearray, list, set))


def _is_record(node: Any) -> bool:
    """Whether `node` is a small object of the user's that holds nothing but data."""
    pending = [node]
    for count in itertools.count():
        if not pending or count > _MOST_PARTS:
            break
        part = pending.pop()
        kind = _batch.kind_of(part)
        if kind is Kind.TENSOR and part.requires_grad:
            return False
        if kind is not Kind.OPAQUE:
            pending += [child for _, child in _batch.children(part, kind)]
        elif not _is_array(part):
            if callable(part) or not (attributes := _batch.attributes(part)):
                return False
            pending += [child for _, child in attributes]
    return not pending
