"""A lookup's result in a form that Dynamo traces."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.types import Awaitable, LazyNoWait
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedTensor


class Pooled(KeyedTensor):
    """Pooled embeddings that have arrived."""

    def wait(self) -> "Pooled":
        return self

    def __getitem__(self, key: str) -> Tensor:
        columns = super().__getitem__(key)
        columns.wait = columns.contiguous  # TorchRec's are lazy too.
        return columns


class Sequences(dict[str, JaggedTensor]):
    """Each feature's sequence of embeddings, once they have arrived."""

    def wait(self) -> "Sequences":
        return self


def arrived(result: object) -> object:
    """Wait for a sharded module's result. Dynamo cannot follow TorchRec's lazy awaitables."""
    if type(result) is tuple:
        return tuple(map(arrived, result))
    if not isinstance(result, Awaitable):
        return result
    value = result.wait()
    if type(value) is KeyedTensor:
        return Pooled(value.keys(), value.length_per_key(), value.values(), value.key_dim())
    if issubclass(type(value), dict) and all(type(each) is JaggedTensor for each in value.values()):
        return Sequences({key: _with_lengths(each) for key, each in value.items()})
    return LazyNoWait(value)


def _with_lengths(sequence: JaggedTensor) -> JaggedTensor:
    return JaggedTensor(sequence.values(), sequence.weights_or_none(), sequence.lengths())


def marked(result: Any) -> Any:
    """Return a result that has `arrived`, with marks on its embeddings and varying sizes."""
    for tensor in tensors_of(result):
        tensor.is_embedding = tensor.is_floating_point()  # type: ignore[attr-defined]
    for part in result if type(result) is tuple else (result,):
        for sequence in part.values() if type(part) is Sequences else ():
            for rows in (sequence.values(), sequence.weights_or_none()):
                if rows is not None:
                    torch._dynamo.maybe_mark_dynamic(rows, 0)
    return result


def is_embedding(value: object) -> bool:
    """Return whether `value` is one of the embeddings of a result that is `marked`."""
    return getattr(value, "is_embedding", False)


def map_tensors(result: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a result that has `arrived`, with `function(tensor)` for each embedding or length."""
    if type(result) is tuple:
        return tuple([map_tensors(part, function) for part in result])
    if type(result) is Pooled:
        values = function(result.values())
        return Pooled(result.keys(), result.length_per_key(), values, result.key_dim())
    if type(result) is not Sequences:
        return result
    mapped = Sequences()
    for key, sequence in result.items():
        values, weights = function(sequence.values()), sequence.weights_or_none()
        weights = None if weights is None else function(weights)
        mapped[key] = JaggedTensor(values, weights, function(sequence.lengths()))
    return mapped


def tensors_of(result: object) -> list[Tensor]:
    """Return the tensors that `map_tensors` would replace, in its order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(result, note)
    return found
