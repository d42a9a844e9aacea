"""Compares Python containers and tensors' addresses with how they were, at every step."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch

from recsys_pipeline import _batch

Label = TypeVar("Label")

_END = object()  # Ends both sides of a comparison, so that a change of length shows too.
_shape, _requires_grad = operator.attrgetter("shape"), operator.attrgetter("requires_grad")


class Mapped:
    """A live view of `map(function, *arguments)`."""

    def __init__(self, function: Callable[..., object], *arguments: Sequence[object]) -> None:
        self._function, self._arguments = function, arguments

    def __iter__(self) -> Iterator[Any]:
        return map(self._function, *self._arguments)


class Watch(Generic[Label]):
    """Live views and tensors, each with a label by which a change is reported.

    Args:
        shapes: Whether to compare the tensors' shapes, besides their memory and `requires_grad`.
    """

    def __init__(self, shapes: bool = True) -> None:
        self._views: list[tuple[Label, Iterable[object], list[object]]] = []
        self._nonempty: list[Iterable[object]] = [[_END]]
        self._empty: list[Iterable[object]] = []  # Most views, which are quicker to check.
        self._values: list[object] = [_END]
        self._slots: tuple[list[Any], ...] = [], [], [], []  # Labels, dicts, keys and values.
        self._labels: dict[int, Label] = {}
        self._tensors: list[torch.Tensor] = []
        self._readers: list[Callable[[Any], object]] = [torch.Tensor.data_ptr, _requires_grad]
        self._readers += [_shape] * shapes
        self._addresses = self._read([])

    def __len__(self) -> int:
        return len(self._values)

    def add(self, label: Label, view: Iterable[object]) -> None:
        """Watch a view, which yields its current items each time that it is iterated."""
        values = list(view)
        self._views.append((label, view, values))
        if values:
            self._nonempty.insert(-1, view)
            self._values[-1:-1] = values
        elif hasattr(view, "__len__"):
            self._empty.append(view)

    def add_slot(self, label: Label, owner: dict[str, Any], key: str) -> None:
        """Watch one value of a dict, which may be missing."""
        for column, item in zip(self._slots, (label, owner, key, owner.get(key)), strict=True):
            column.append(item)

    def add_tensor(self, label: Label, tensor: torch.Tensor) -> None:
        if tensor.layout is torch.strided and id(tensor) not in self._labels:
            self._labels[id(tensor)] = label
            self._tensors.append(tensor)
            for known, new in zip(self._addresses, self._read([tensor]), strict=True):
                known += new

    def changes(self) -> list[Label]:
        """Return the labels of what has changed since it was added."""
        changed = []
        now = itertools.chain.from_iterable(self._nonempty)
        if any(self._empty) or not all(map(operator.is_, now, self._values)):
            for label, view, before in self._views:
                after = list(view)
                if len(after) != len(before) or not all(map(_batch.same, after, before)):
                    changed.append(label)
        labels, owners, keys, values = self._slots
        if not all(map(operator.is_, map(dict.get, owners, keys), values)):
            is_same = map(_batch.same, map(dict.get, owners, keys), values)
            changed += itertools.compress(labels, map(operator.not_, is_same))
        if (addresses := self._read(self._tensors)) != self._addresses:
            pairs = zip(
                zip(*addresses, strict=True), zip(*self._addresses, strict=True), strict=True
            )
            labelled = zip(self._labels.values(), pairs, strict=True)
            changed += [label for label, (after, before) in labelled if after != before]
        return changed

    def _read(self, tensors: list[torch.Tensor]) -> list[list[object]]:
        return [[*map(read, tensors)] for read in self._readers]
