"""Describes lookups' results, and connects a graph to a lookup that runs outside it.

Such a lookup's embeddings are copied into the graph, and their gradients are read back from it.
"""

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
class TensorSpec:
    """Describes one tensor of a lookup's result."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    feature: str = ""  # The feature's name, for sequences.
    has_row_per_id: bool = False


@dataclass(frozen=True)
class ResultSpec:
    """Describes a lookup's result: a `KeyedTensor`, or a dict of `JaggedTensor`s.

    Attributes:
        keys: The result's keys.
        widths: The width of each key's pooled embedding, or None for sequences.
        tensors: Describes each of `tensors_of(result)`.
    """

    keys: list[str]
    widths: list[int] | None
    tensors: list[TensorSpec]

    @property
    def is_jagged(self) -> bool:
        """Whether it is a result for sequences."""
        return self.widths is None

    @functools.cached_property
    def features(self) -> list[str]:
        """The features that have a row for each id."""
        return list(dict.fromkeys(spec.feature for spec in self.tensors if spec.has_row_per_id))

    def count_rows(self, ids: KeyedJaggedTensor) -> list[int]:
        """Return how many rows each of `features` has in the result for `ids`."""
        if not self.is_jagged:
            return []
        counts = dict(zip(ids.keys(), ids.length_per_key(), strict=True))
        return [counts[feature] for feature in self.features]

    def shapes(self, rows: Sequence[int]) -> list[tuple[int, ...]]:
        """Return each tensor's shape, given the number of rows for each of `features`."""
        by_feature = dict(zip(self.features, rows, strict=False))
        return [
            (by_feature[spec.feature], *spec.shape[1:]) if spec.has_row_per_id else spec.shape
            for spec in self.tensors
        ]

    def build(self, tensors: Sequence[Tensor]) -> sharded.ReadyOutput:
        """Return the result whose `tensors_of` are `tensors`, as the sharded module would."""
        if self.widths is not None:
            return sharded.ReadyOutput(KeyedTensor(self.keys, self.widths, tensors[0]))
        size = len(tensors) // len(self.keys)
        jagged = {}
        for index, key in enumerate(self.keys):
            lengths, values, *ids = tensors[index * size : (index + 1) * size]
            jagged[key] = JaggedTensor(values, ids[0] if ids else None, lengths)
        return sharded.ReadyOutput(jagged)


def tensors_of(result: KeyedTensor | dict[str, JaggedTensor]) -> list[Tensor]:
    """Return the pooled values, or each key's lengths, values and any ids."""
    if isinstance(result, KeyedTensor):
        return [result.values()]
    by_key = [(jt.lengths(), jt.values(), jt.weights_or_none()) for jt in result.values()]
    return [tensor for tensors in by_key for tensor in tensors if tensor is not None]


def spec_of(result: object, ids: object) -> ResultSpec | None:
    """Describe the `result` of looking up `ids`. Return None unless it is embeddings alone."""
    if isinstance(result, KeyedTensor):
        return ResultSpec(result.keys(), result.length_per_key(), [_tensor_spec(result.values())])
    if not result or type(result) is not dict or not isinstance(ids, KeyedJaggedTensor):
        return None
    specs = []
    for key, jagged in result.items():
        # A key is "feature", or "feature@table" if several tables read that feature.
        feature = key if key in ids.keys() else key.rpartition("@")[0]  # noqa: SIM118
        if not isinstance(jagged, JaggedTensor) or feature not in ids.keys():  # noqa: SIM118
            return None
        lengths, *by_id = tensors_of({key: jagged})
        specs += [
            _tensor_spec(lengths, feature),
            *(_tensor_spec(tensor, feature, True) for tensor in by_id),
        ]
    return ResultSpec(list(result), None, specs)


def _tensor_spec(tensor: Tensor, feature: str = "", has_row_per_id: bool = False) -> TensorSpec:
    return TensorSpec(tensor.shape, tensor.dtype, tensor.requires_grad, feature, has_row_per_id)


class _StaticInput(torch.autograd.Function):
    """Allocates memory that is filled before each replay, and passes its gradient to `keep`.

    Unlike a leaf, it is freed after its last use, so the rest of the graph can reuse the memory.
    """

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        keep: Callable[[Tensor], None],
    ) -> Tensor:
        ctx.keep = keep
        return torch.empty(shape, dtype=dtype, device=anchor.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        ctx.keep(grad.contiguous())
        return None, None, None, None


class StaticEmbeddings:
    """A graph's buffers for the result of a lookup that runs outside it.

    Args:
        name: The name of the call, for errors.
        spec: Describes the result.
        rows: The capacity for each of `spec.features`. Rows that a step does not use are zeros.
    """

    def __init__(self, name: str, spec: ResultSpec, rows: Sequence[int]) -> None:
        self._name, self._spec, self._shapes = name, spec, spec.shapes(rows)
        self._inputs: list[Tensor] = []
        self._grads: dict[int, Tensor] = {}

    def allocate(self, anchor: Tensor) -> sharded.ReadyOutput:
        """Return the result for a capture. Backward reaches it on its way to the leaf `anchor`."""
        tensors = []
        for index, (spec, shape) in enumerate(zip(self._spec.tensors, self._shapes, strict=True)):

            def keep(grad: Tensor, index: int = index) -> None:
                self._grads[index] = grad

            origin = anchor if spec.requires_grad else anchor.detach()
            tensors.append(_StaticInput.apply(origin, shape, spec.dtype, keep))
        self._inputs = [torch_core.unowned_alias(tensor.detach()) for tensor in tensors]
        return self._spec.build(tensors)

    def release_gradients(self) -> None:
        """Let other graphs reuse the gradients' memory, since they are consumed within the step."""
        self._grads = {index: torch_core.unowned_alias(grad) for index, grad in self._grads.items()}

    def fill(
        self, result: Awaitable | KeyedTensor | dict[str, JaggedTensor]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Copy `result` in. Yield each trained tensor with the gradient that a replay writes."""
        tensors = tensors_of(result.wait() if isinstance(result, Awaitable) else result)
        for index, (static, tensor) in enumerate(zip(self._inputs, tensors, strict=True)):
            rows = len(tensor)
            if self._spec.tensors[index].has_row_per_id:
                static[rows:].zero_()
                static = static[:rows]
            if static.shape != tensor.shape:
                raise RuntimeError(f"{self._name} returned {tensor.shape}, not {static.shape}")
            static.copy_(tensor.detach())
            if index in self._grads:
                yield tensor, self._grads[index][:rows]
