"""A lookup outside a graph: its embeddings are copied in, and their gradients come back out."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.types import Awaitable
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from recsys_pipeline._compat import sharded, torch_core


@dataclass(frozen=True)
class Part:
    """The form of one tensor in a lookup's result."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    feature: str = ""  # of a sequence
    is_by_id: bool = False  # Whether it has a row for each of the feature's ids.


@dataclass(frozen=True)
class ResultForm:
    """Pooled embeddings, which have `widths`, or a `JaggedTensor` for each of `keys`."""

    keys: list[str]
    widths: list[int] | None
    parts: list[Part]

    @property
    def is_jagged(self) -> bool:
        return self.widths is None

    @functools.cached_property
    def features(self) -> list[str]:
        """Those that have a row for each id."""
        return list(dict.fromkeys(part.feature for part in self.parts if part.is_by_id))

    def count_rows(self, ids: KeyedJaggedTensor) -> list[int]:
        """The rows of each of `features`, in the result for `ids`."""
        if not self.is_jagged:
            return []
        counts = dict(zip(ids.keys(), ids.length_per_key(), strict=True))
        return [counts[feature] for feature in self.features]

    def shapes(self, rows: Sequence[int]) -> list[tuple[int, ...]]:
        by_feature = dict(zip(self.features, rows, strict=False))
        return [
            (by_feature[part.feature], *part.shape[1:]) if part.is_by_id else part.shape
            for part in self.parts
        ]

    def build(self, tensors: Sequence[Tensor]) -> Any:
        """The inverse of `tensors_of`, as the model is given it."""
        if self.widths is not None:
            return sharded.ReadyOutput(KeyedTensor(self.keys, self.widths, tensors[0]))
        size = len(tensors) // len(self.keys)
        jagged = {}
        for index, key in enumerate(self.keys):
            lengths, values, *ids = tensors[index * size : (index + 1) * size]
            jagged[key] = JaggedTensor(values, ids[0] if ids else None, lengths)
        return sharded.ReadyOutput(jagged)


def tensors_of(result: Any) -> list[Tensor]:
    if isinstance(result, KeyedTensor):
        return [result.values()]
    parts = [(each.lengths(), each.values(), each.weights_or_none()) for each in result.values()]
    return [tensor for tensors in parts for tensor in tensors if tensor is not None]


def form_of(result: Any, ids: Any) -> ResultForm | None:
    """None for a result that is neither an `EmbeddingBagCollection`'s nor a sequence's."""
    if isinstance(result, KeyedTensor):
        return ResultForm(result.keys(), result.length_per_key(), [_part(result.values())])
    if not result or type(result) is not dict or not isinstance(ids, KeyedJaggedTensor):
        return None
    parts = []
    for key, jagged in result.items():
        # A key names its feature, and its table too if several read that feature.
        feature = key if key in ids.keys() else key.rpartition("@")[0]  # noqa: SIM118
        if not isinstance(jagged, JaggedTensor) or feature not in ids.keys():  # noqa: SIM118
            return None
        lengths, *by_id = tensors_of({key: jagged})
        parts += [_part(lengths, feature), *(_part(tensor, feature, True) for tensor in by_id)]
    return ResultForm(list(result), None, parts)


def _part(tensor: Tensor, feature: str = "", is_by_id: bool = False) -> Part:
    return Part(tensor.shape, tensor.dtype, tensor.requires_grad, feature, is_by_id)


class _Input(torch.autograd.Function):
    """Memory that is filled before each replay.

    Unlike a leaf, it is freed after its last use, so the rest of the graph can reuse the memory.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, shape: Any, dtype: Any, keep: Callable[..., Any]) -> Any:
        ctx.keep = keep
        return torch.empty(shape, dtype=dtype, device=anchor.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.keep(grad.contiguous())
        return None, None, None, None


class StaticEmbeddings:
    def __init__(self, name: str, form: ResultForm, rows: Sequence[int]) -> None:
        """`rows` is the room for each of `form.count_rows`. What a step leaves of it is zeros."""
        self._name, self._form, self._shapes = name, form, form.shapes(rows)
        self._inputs: list[Tensor] = []
        self._grads: dict[int, Tensor] = {}

    def allocate(self, anchor: Tensor) -> Any:
        """The lookup's result, during a capture. `anchor` is a leaf, to make backward reach it."""
        tensors = []
        for index, (part, shape) in enumerate(zip(self._form.parts, self._shapes, strict=True)):

            def keep(grad: Tensor, index: int = index) -> None:
                self._grads[index] = grad

            origin = anchor if part.requires_grad else anchor.detach()
            tensors.append(_Input.apply(origin, shape, part.dtype, keep))
        self._inputs = [torch_core.unowned_alias(tensor.detach()) for tensor in tensors]
        return self._form.build(tensors)

    def release_gradients(self) -> None:
        """They are spent within their step, so other graphs may reuse the room."""
        self._grads = {index: torch_core.unowned_alias(each) for index, each in self._grads.items()}

    def fill(self, result: Any) -> Iterator[tuple[Tensor, Tensor]]:
        """Copy `result` in, and yield each tensor that is trained with its coming gradient."""
        tensors = tensors_of(result.wait() if isinstance(result, Awaitable) else result)
        for index, (static, tensor) in enumerate(zip(self._inputs, tensors, strict=True)):
            rows = len(tensor)
            if self._form.parts[index].is_by_id:
                static[rows:].zero_()
                static = static[:rows]
            if static.shape != tensor.shape:
                raise RuntimeError(f"{self._name} returned {tensor.shape}, not {static.shape}")
            static.copy_(tensor.detach())
            if index in self._grads:
                yield tensor, self._grads[index][:rows]
