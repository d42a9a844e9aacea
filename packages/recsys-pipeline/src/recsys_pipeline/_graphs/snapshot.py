"""Noticing when the Python state that a CUDA graph froze has changed.

Every attribute of a module is watched for being replaced. One that `forward` uses is also followed
to all that it leads to, and what cannot be watched there is an `obstacle`.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from recsys_pipeline import _batch
from recsys_pipeline._compat import nn_modules
from recsys_pipeline._graphs import held
from recsys_pipeline._graphs.held import Unwatchable

_END = object()  # Ends both lists of a comparison, so that a change of length shows too.
_shape, _requires_grad = operator.attrgetter("shape"), operator.attrgetter("requires_grad")


class Snapshot:
    def __init__(self, modules: Sequence[tuple[str, nn.Module]], device: torch.device) -> None:
        self.obstacle: str | None = None
        self._device = device
        self._modules: dict[int, tuple[str, nn.Module]] = {}
        self._used: set[tuple[int, str]] = set()
        self._visited: dict[tuple[int, bool], Any] = {}  # kept alive, so their ids stay theirs
        self._classes: set[type] = set()
        # Each view is live: it shows what its dict, list or object holds now.
        self._views: list[tuple[str, Iterable[Any], list[Any]]] = []
        self._filled: list[Iterable[Any]] = [[_END]]
        self._empty: list[Iterable[Any]] = []  # Most are, and that is quicker to check.
        self._values: list[Any] = [_END]
        self._tensors: dict[int, torch.Tensor] = {}
        self._places = _places([])
        self._prints: list[tuple[str, Callable[[], bytes], bytes]] = []
        for name, module in modules:
            self._add_module(name or type(module).__name__, module)

    def note_use(self, module: nn.Module, attribute: str) -> None:
        """Call it before `forward` can change what the attribute holds."""
        if (id(module), attribute) in self._used:
            return
        self._used.add((id(module), attribute))
        if id(module) not in self._modules:  # one that is held, but is no submodule
            self._add_module(type(module).__name__, module)
        name, _ = self._modules[id(module)]
        for holder in (vars(module), *nn_modules.tensor_slots(module)):
            if attribute in holder and attribute not in nn_modules.REGISTRIES:
                self._follow(f"{name}.{attribute}", holder[attribute])
        for base in held.own_classes(type(module)):
            self._follow(f"{name}.{attribute}", vars(base).get(attribute))

    def what_changed(self) -> str | None:
        now = itertools.chain.from_iterable(self._filled)
        if any(self._empty) or not all(map(operator.is_, now, self._values)):
            for name, view, before in self._views:
                after = list(view)
                if len(after) != len(before) or not all(map(_batch.same, after, before)):
                    return f"the Python state of {name}"
        if _places(self._tensors.values()) != self._places:
            return "a tensor's memory, shape or requires_grad"
        for name, take, taken in self._prints:
            with contextlib.suppress(Unwatchable):
                if take() == taken:
                    continue
            return f"the state of {name}"
        return None

    def _add_module(self, name: str, module: nn.Module) -> None:
        self._modules[id(module)] = name, module
        if nn_modules.hooks(module):
            self.obstacle = self.obstacle or f"{name} has hooks, and a replay runs no Python"
        self._watch(name, vars(module).values())
        for registry in nn_modules.REGISTRIES:
            self._watch(name, vars(module)[registry].values())
        for tensor in nn_modules.own_tensors(module):
            self._watch_place(tensor)
        for base in held.own_classes(type(module)):
            if base not in self._classes:
                self._classes.add(base)
                self._watch(base.__name__, vars(base).values())
                # A read through the class, as in `type(self).table`, is not heard of.
                for attribute, value in held.class_data(base):
                    self._follow(f"{base.__name__}.{attribute}", value, is_held=False)

    def _watch(self, name: str, view: Iterable[Any]) -> None:
        values = list(view)
        self._views.append((name, view, values))
        if values:
            self._filled.insert(-1, view)
            self._values[-1:-1] = values
        else:
            self._empty.append(view)

    def _watch_place(self, tensor: torch.Tensor) -> None:
        if tensor.layout is torch.strided and id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor
            for known, new in zip(self._places, _places([tensor]), strict=True):
                known += new

    def _follow(self, name: str, value: Any, is_held: bool = True) -> None:
        """What is not held, such as a global, is watched where it can be, and bars nothing."""
        pending = [(name, value, is_held)]
        while pending:
            name, value, is_held = pending.pop()
            if (id(value), is_held) in self._visited or held.is_inert(value):
                continue
            self._visited[id(value), is_held] = value
            try:
                for part in self._parts(name, value):
                    held.check_count(len(self._values) + len(part.children))
                    self._watch(name, part.view)
                    is_also_held = is_held and not part.is_global
                    pending += [(name + step, each, is_also_held) for step, each in part.children]
            except Exception as error:  # Looking at an object may run any code of its own.
                if is_held:
                    problem = error if isinstance(error, Unwatchable) else "cannot be looked into"
                    self.obstacle = self.obstacle or f"forward uses {name}, which {problem}"
                    return

    def _parts(self, name: str, value: Any) -> list[held.Part]:
        if isinstance(value, torch.Tensor) and value.device == self._device:
            if type(value) not in (nn.Parameter, torch.Tensor):
                raise Unwatchable(f"is a {type(value).__name__}")
            self._watch_place(value)  # A graph reads its values afresh.
            return []
        if held.is_opaque(value):
            take = functools.partial(held.fingerprint, value)
            self._prints.append((name, take, take()))
            return []
        return held.parts_of(value)


def _places(tensors: Collection[torch.Tensor]) -> list[list[object]]:
    return [[*map(read, tensors)] for read in (torch.Tensor.data_ptr, _shape, _requires_grad)]
