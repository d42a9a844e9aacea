"""Tells shapes of batch apart, and keeps what has been learned about each.

A shape is all that Python can learn of a step's inputs without reading a tensor on the device. It
leaves out how many values a jagged tensor has, and the passengers: parts that differ from batch to
batch, or that a graph cannot be given, and that forward does not read.
"""

import enum
import types
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind, Nodes
from recsys_pipeline._compat import kjts
from recsys_pipeline._graphs.capacity import Capacity
from recsys_pipeline._graphs.host_reads import MAX_VALUES, Branch
from recsys_pipeline._graphs.obstacles import Obstacle

T = TypeVar("T")
Description = dict[str, tuple[object, ...]]  # By path.
Counts = dict[str, list[int]]  # By path. A variable batch also has its bags, at the path + `BAGS`.

BAGS = " bags"
_MAX_SHAPES = 256
# Python compares these by identity, which no stand-in could detect.
_SINGLETONS = (bool, type(None), enum.Enum, type, types.FunctionType, torch.dtype)
_UNSUPPORTED = "unsupported"


def is_jagged(node: object) -> bool:
    return type(node) is JaggedTensor or isinstance(node, KeyedJaggedTensor)


def describe(node: Any, device: torch.device) -> tuple[object, ...]:
    """Return what a graph assumes about one node, apart from its children."""
    kind = _batch.kind_of(node)
    if kind is Kind.TENSOR:
        if not node.requires_grad and node.layout is torch.strided and not node.is_nested:
            if node.device == device:
                return node.shape, node.dtype
            if node.is_cpu and node.numel() <= MAX_VALUES:
                return node.shape, node.dtype, repr(node.tolist())
    elif kind is Kind.KJT or type(node) is JaggedTensor:
        return _describe_jagged(node, device)
    elif kind is Kind.CONSTANT:
        return type(node), node
    elif kind is Kind.SEQUENCE:
        return type(node), tuple(node) if _are_constants(node) else len(node)
    elif kind is not Kind.OPAQUE:
        return type(node), *(key for key, _ in _batch.children(node, kind))
    elif isinstance(node, _SINGLETONS) or type(node) is object:
        return type(node), node
    return _UNSUPPORTED, type(node)


def _describe_jagged(node: Any, device: torch.device) -> tuple[object, ...]:
    sizes, values, weights = kjts.bag_sizes(node), node.values(), node.weights_or_none()
    needs_grad = values.requires_grad or (weights is not None and weights.requires_grad)
    if sizes is None or values.device != device or needs_grad:
        return _UNSUPPORTED, type(node)
    rows = values.dtype, values.shape[1:], weights is None or (weights.dtype, weights.shape[1:])
    bags: Hashable = sizes.shape, kjts.has_lengths(node)
    if type(node) is JaggedTensor:
        return rows, sizes.dtype, bags
    if node.variable_stride_per_key():
        inverse = node.inverse_indices_or_none()
        bags = inverse and (*inverse[0], inverse[1].shape, inverse[1].dtype), kjts.has_lengths(node)
    return rows, sizes.dtype, bags, node.variable_stride_per_key(), *node.keys()


def _are_constants(nodes: Sequence[object]) -> bool:
    return all(isinstance(node, _batch.CONSTANTS) for node in nodes)


def inner_paths(path: str, node: object, nodes: Nodes) -> list[tuple[Any, str]]:
    """Return the key and path of each child that is described apart from `node`."""
    kind = _batch.kind_of(node)
    if is_jagged(node) or (kind is Kind.SEQUENCE and _are_constants(node)):  # type: ignore[arg-type]
        return []
    paths = [(key, _batch.child_path(path, kind, key)) for key, _ in _batch.children(node, kind)]
    return [(key, child) for key, child in paths if child in nodes]


def count_values(
    nodes: Nodes, paths: Collection[str], count_ids: Callable[[KeyedJaggedTensor], list[int]]
) -> Counts:
    """Return the counts of the jagged tensors at `paths`. A keyed one has a count for each key."""
    counts = {}
    for path in paths:
        if type(node := nodes[path]) is JaggedTensor:
            counts[path] = [node.values().shape[0]]
            continue
        counts[path] = count_ids(node)
        if node.variable_stride_per_key():
            counts[path + BAGS] = node.stride_per_key()
    return counts


class Shape(Generic[T]):
    """What is known about the batches that have one description.

    Attributes:
        description: The description of each node that counts.
        context: What else the step depends on, such as autocast.
        passengers: The paths of the passengers, each with its type.
        jagged: The paths of the jagged tensors.
        obstacles: Why such a batch cannot be given to a graph.
        traces: What the probe has found for each way through forward.
        capacities: The capacity for each of `count_values`.
        device_capacities: The capacities of the `DeviceCounts` of each set of lookups.
        buffers: The graphs' input buffers, which they share. A new dict once a capacity changes.
    """

    def __init__(
        self, description: Description, context: Hashable, passengers: dict[str, type], nodes: Nodes
    ) -> None:
        self.description, self.context, self.passengers = description, context, passengers
        self.obstacles: list[Obstacle] = []
        self.jagged = [
            path
            for path, node in description.items()
            if is_jagged(nodes[path]) and not _is_unsupported(node)
        ]
        self.traces: Branch[T] = Branch()
        self.capacities: dict[str, Capacity] = {}
        self.device_capacities: dict[Hashable, list[Capacity]] = {}
        self.buffers: dict[Hashable, Any] = {}

    def matches(self, nodes: Nodes, context: Hashable, device: torch.device) -> bool:
        for path, expected in self.description.items():
            if path not in nodes or describe(nodes[path], device) != expected:
                return False
        types_ = (type(nodes.get(path)) is kind for path, kind in self.passengers.items())
        return context == self.context and all(types_)

    def fit(self, counts: Counts) -> None:
        """Make the capacities cover a batch's `counts`."""
        for path, values in counts.items():
            if path not in self.capacities:
                self.capacities[path] = Capacity(values, pins=True)
            elif self.capacities[path].adapt(values):
                self.buffers = {}

    def unpin(self, path: str, indices: Collection[int]) -> None:
        if self.capacities[path].unpin(indices):
            self.buffers = {}


class Shapes(Generic[T]):
    """The shapes that a model has been given, and the parts of them that it is known to read."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._read: dict[str, str | None] = {}  # Each path, with the line that reads it.
        self._changing: set[str] = set()
        self.clear()

    def clear(self) -> None:
        self._known: dict[Hashable, Shape[T]] = {}
        self._latest: Shape[T] | None = None
        self._new_in_a_row = 0
        self._differences: list[str] = []

    def note_read(self, path: str, where: str | None) -> None:
        """Record that forward reads a supposed passenger, and forget the shapes without it."""
        self._read[path] = where
        self.clear()

    def find(self, nodes: Nodes, roots: Sequence[str], context: Hashable) -> Shape[T]:
        """Return the shape of the inputs whose trees begin at `roots`."""
        latest = self._latest
        if latest is not None and latest.matches(nodes, context, self._device):
            self._new_in_a_row = 0
            return latest
        shape = self._look_up(nodes, roots, context)
        if shape.traces.visits or latest is None:
            self._new_in_a_row = 0
        else:
            self._new_in_a_row += 1
            before = latest.description
            self._differences = [
                path for path, now in shape.description.items() if before.get(path, now) != now
            ]
            # A tensor's shape also changes with the batch's size, so it takes more than once.
            self._changing.update(
                path
                for path in self._differences
                if self._new_in_a_row > 2 or not _has_tensors(nodes[path])
            )
            shape = self._look_up(nodes, roots, context)
        self._latest = shape
        return shape

    def passengers(self, nodes: Nodes, roots: Sequence[str]) -> dict[str, type]:
        """Return the passengers among `nodes`."""
        return self._describe(nodes, roots)[1]

    def why_new(self) -> list[Obstacle]:
        """Return the obstacles to report if the latest shape is one of many new ones in a row."""
        remedy = "Pad it, and pass changing numbers as tensors"
        return [
            Obstacle(
                f"batches keep changing shape or value, in {path}", remedy, self._read.get(path)
            )
            for path in self._differences or ["the other ranks' batches"]
        ]

    def _look_up(self, nodes: Nodes, roots: Sequence[str], context: Hashable) -> Shape[T]:
        description, passengers = self._describe(nodes, roots)
        key = tuple(description.items()), tuple(passengers.items()), context
        if key not in self._known:
            if len(self._known) >= _MAX_SHAPES:
                self._known = {k: each for k, each in self._known.items() if each.traces.visits > 1}
            shape = self._known[key] = Shape(description, context, passengers, nodes)
            for path in [path for path in description if _is_unsupported(description[path])]:
                what = (
                    f"forward reads {path}, a {type(nodes[path]).__name__} that no graph can take"
                )
                remedy = "Pass it as a dense tensor on the model's device, without a gradient"
                shape.obstacles.append(Obstacle(what, remedy, self._read.get(path)))
        return self._known[key]

    def _describe(self, nodes: Nodes, roots: Sequence[str]) -> tuple[Description, dict[str, type]]:
        description, passengers, pending = {}, {}, list(reversed(roots))
        while pending:
            node = nodes[path := pending.pop()]
            own = describe(node, self._device)
            if path not in roots and self._may_be_passenger(path, node, own):
                passengers[path] = type(node)
            else:
                description[path] = own
                pending += [child for _, child in reversed(inner_paths(path, node, nodes))]
        return description, passengers

    def _may_be_passenger(self, path: str, node: object, description: Hashable) -> bool:
        if path in self._read or isinstance(node, _SINGLETONS) or type(node) is object:
            return False
        if path in self._changing or _is_unsupported(description):
            return True
        # The rest of a record with one changing field is likely to change later.
        inside = (each.startswith((f"{path}.", f"{path}[")) for each in self._changing)
        return any(inside) and not _has_tensors(node)


def _has_tensors(node: object) -> bool:
    return bool(_batch.tensors_in(_batch.walk(node)))


def _is_unsupported(description: Any) -> bool:
    return description[0] is _UNSUPPORTED
