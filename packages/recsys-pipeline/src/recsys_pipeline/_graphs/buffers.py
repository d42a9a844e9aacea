"""A graph's copy of a step's inputs, at fixed addresses and with fixed shapes."""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from recsys_pipeline._batch import Nodes
from recsys_pipeline._compat import kjts
from recsys_pipeline._graphs.handover import copy_rows
from recsys_pipeline._graphs.padded import PaddedKJT, pad_bags, plain_kjt
from recsys_pipeline._graphs.segments import zero_from
from recsys_pipeline._graphs.shapes import BAGS, Shape


class Buffer(abc.ABC):
    """The memory for one tensor or jagged tensor.

    Attributes:
        targets: Its tensors.
    """

    targets: list[Tensor]

    @abc.abstractmethod
    def sources(self, node: Any) -> Sequence[Tensor]:
        """Return the tensor of `node` for each of `targets`. Rows beyond those are in no bag."""

    @abc.abstractmethod
    def read(self) -> Any:
        """Return its contents during a capture. Each call gives a new object."""


def _like(example: Tensor, rows: int, device: torch.device) -> Tensor:
    return torch.zeros((rows, *example.shape[1:]), dtype=example.dtype, device=device)


def _present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


class Writable(torch.autograd.Function):
    """Gives a leaf's memory as a tensor that the model may change in place."""

    @staticmethod
    def forward(_: Any, leaf: Tensor) -> Tensor:
        return leaf.data

    @staticmethod
    def backward(_: Any, grad: Tensor) -> Tensor:
        return grad


class TensorBuffer(Buffer):
    """Holds a tensor of a fixed shape.

    Attributes:
        leaf: The tensor of the latest `read`, which gets a gradient if the example did.
    """

    def __init__(self, example: Tensor, device: torch.device) -> None:
        self._tensor = torch.zeros_like(example, device=device)
        self.targets, self._requires_grad = [self._tensor], example.requires_grad

    def sources(self, node: Tensor) -> Sequence[Tensor]:
        return (node,)

    def read(self) -> Tensor:
        self.leaf = self._tensor.detach().requires_grad_(self._requires_grad)
        return Writable.apply(self.leaf)


class JaggedBuffer(Buffer):
    """Holds a `JaggedTensor` with up to `capacity` rows. The rest of them are read as zeros.

    Attributes:
        leaf: The values of the latest `read`, which get a gradient if the example's did.
    """

    def __init__(
        self, example: JaggedTensor, capacity: int, is_padded: bool, device: torch.device
    ) -> None:
        sizes, weights = kjts.bag_sizes(example), example.weights_or_none()
        assert sizes is not None
        self._sizes = torch.zeros_like(sizes, device=device)
        self._name = "lengths" if kjts.has_lengths(example) else "offsets"
        self._values = _like(example.values(), capacity, device)
        self._weights = None if weights is None else _like(weights, capacity, device)
        self._is_padded, self._requires_grad = is_padded, example.values().requires_grad
        self.targets = _present(self._sizes, self._values, self._weights)

    def sources(self, node: JaggedTensor) -> Sequence[Tensor]:
        return _present(getattr(node, self._name)(), node.values(), node.weights_or_none())

    def read(self) -> JaggedTensor:
        self.leaf = self._values.detach().requires_grad_(self._requires_grad)
        values, weights, sizes = Writable.apply(self.leaf), self._weights, self._sizes
        if self._is_padded:
            count = sizes.sum().view(1) if self._name == "lengths" else sizes[-1:]
            values = zero_from(values, count)
            weights = None if weights is None else zero_from(weights, count)
        return JaggedTensor(values, weights, **{self._name: sizes})


class KeyedBuffer(Buffer):
    """Holds a `KeyedJaggedTensor`, and is read as a `PaddedKJT`.

    Args:
        example: One that it is to hold.
        capacities: For each key's ids.
        bag_capacities: For each key's bags, if the batch is variable.
    """

    def __init__(
        self,
        example: KeyedJaggedTensor,
        capacities: Sequence[int],
        bag_capacities: Sequence[int] | None,
    ) -> None:
        sizes, weights, device = (
            kjts.bag_sizes(example),
            example.weights_or_none(),
            example.device(),
        )
        assert sizes is not None
        self._keys, self._capacities = example.keys(), capacities
        self._has_lengths, self._bag_capacities = kjts.has_lengths(example), bag_capacities
        self._values = _like(example.values(), sum(capacities), device)
        self._weights = None if weights is None else _like(weights, sum(capacities), device)
        self._stride, self._inverse, variable = example.stride(), None, []
        if bag_capacities is None:
            self._sizes = torch.zeros_like(sizes)
        else:
            self._sizes = _like(sizes, sum(bag_capacities) + (not self._has_lengths), device)
            self._bags = torch.zeros(len(self._keys), dtype=torch.int64, device=device)
            variable.append(self._bags)
            if inverse := example.inverse_indices_or_none():
                self._inverse = inverse[0], torch.zeros_like(inverse[1])
                variable.append(self._inverse[1])
        self.targets = _present(self._sizes, self._values, self._weights, *variable)

    def sources(self, node: KeyedJaggedTensor) -> Sequence[Tensor]:
        sizes = node.lengths() if self._has_lengths else node.offsets()
        found = _present(sizes, node.values(), node.weights_or_none())
        if self._bag_capacities is not None:
            found.append(torch.tensor(node.stride_per_key(), dtype=torch.int64, device="cpu"))
        if self._inverse is not None:
            found.append(node.inverse_indices()[1])
        return found

    def read(self) -> PaddedKJT:
        lengths = self._sizes if self._has_lengths else self._sizes.diff()
        arrays = self._values, self._weights
        if self._bag_capacities is None:
            packed = plain_kjt(self._keys, arrays, self._stride, lengths=lengths)
        else:
            lengths = pad_bags(lengths, self._bags, self._bag_capacities)
            strides = [[bags] for bags in self._bag_capacities]
            packed = plain_kjt(
                self._keys, arrays, strides, lengths=lengths, inverse_indices=self._inverse
            )
        return PaddedKJT.from_packed(packed, self._capacities)

    def sealed(self) -> KeyedJaggedTensor:
        """Return the lengths alone, as `kjts.seal` does."""
        is_fixed = self._bag_capacities is None
        return kjts.seal(self._keys, self._sizes if is_fixed else None, self._has_lengths)


class LengthsBuffer(KeyedBuffer):
    """Holds only the lengths of a `KeyedJaggedTensor`, for a graph that reads none of its ids."""

    def __init__(self, example: KeyedJaggedTensor) -> None:
        super().__init__(example, [], [] if example.variable_stride_per_key() else None)
        self.targets = self.targets[: self._bag_capacities is None]

    def sources(self, node: KeyedJaggedTensor) -> Sequence[Tensor]:
        return [node.lengths() if self._has_lengths else node.offsets() for _ in self.targets]


def keyed_buffer(shape: Shape[Any], path: str, example: KeyedJaggedTensor) -> KeyedBuffer:
    """Return a new buffer for the KJT at `path`, with the capacities of `shape`."""
    bags = shape.capacities.get(path + BAGS)
    return KeyedBuffer(example, shape.capacities[path].sizes, None if bags is None else bags.sizes)


def input_buffers(
    shape: Shape[Any], nodes: Nodes, with_ids: Iterable[str], device: torch.device
) -> dict[str, Buffer]:
    """Return a buffer for each tensor and jagged tensor of `shape`, by path.

    The shape's graphs share them. Only the KJTs at the paths `with_ids` get room for their ids.
    """
    buffers, with_ids = {}, set(with_ids)
    for path in shape.description:
        node, key = nodes[path], (path, path in with_ids)
        if key not in shape.buffers:
            if isinstance(node, KeyedJaggedTensor):
                buffer: Buffer = keyed_buffer(shape, path, node) if key[1] else LengthsBuffer(node)
            elif type(node) is JaggedTensor:
                capacity = shape.capacities[path]
                buffer = JaggedBuffer(node, capacity.sizes[0], not capacity.pinned, device)
            elif isinstance(node, Tensor) and node.device == device:
                buffer = TensorBuffer(node, device)
            else:
                continue
            shape.buffers[key] = buffer
        buffers[path] = shape.buffers[key]
    return buffers


def targets(buffers: Mapping[str, Buffer]) -> list[Tensor]:
    return [target for buffer in buffers.values() for target in buffer.targets]


def sources(buffers: Mapping[str, Buffer], nodes: Nodes) -> list[Tensor]:
    """Return the tensor for each of `targets(buffers)`, from the nodes at their paths."""
    return [source for path, buffer in buffers.items() for source in buffer.sources(nodes[path])]


def fill(buffers: Mapping[str, Buffer], nodes: Nodes) -> None:
    """Fill `buffers` from the nodes at their paths, without a graph."""
    for target, source in zip(targets(buffers), sources(buffers, nodes), strict=True):
        copy_rows(target, source)
