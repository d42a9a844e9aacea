"""Detects changes to the Python state that a CUDA graph froze.

Every attribute of a module is watched for being replaced. One that `forward` uses is also followed
to everything that it refers to. If some of that cannot be watched, the model cannot be captured.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import nn

from recsys_pipeline import _batch
from recsys_pipeline._compat import nn_modules
from recsys_pipeline._graphs import python_state
from recsys_pipeline._graphs.python_state import Unwatchable

_END = object()  # Ends both sides of a comparison, so that a change of length shows too.
_shape, _requires_grad = operator.attrgetter("shape"), operator.attrgetter("requires_grad")


class Snapshot:
    """The state of a model's dense modules, to compare with at every step.

    Args:
        modules: The modules, each with its name.
        device: Tensors on it are compared by address, shape and `requires_grad`, not by value.

    Attributes:
        obstacle: The first reason found why the model cannot be captured, or None.
    """

    def __init__(self, modules: Sequence[tuple[str, nn.Module]], device: torch.device) -> None:
        self.obstacle: str | None = None
        self._device = device
        self._modules: dict[int, tuple[str, nn.Module]] = {}
        self._used: set[tuple[int, str]] = set()
        self._visited: dict[tuple[int, bool], object] = {}  # Kept, so that no id is reused.
        self._classes: set[type] = set()
        # Each view's name, the live view, and what it showed when it was first watched.
        self._views: list[tuple[str, Iterable[object], list[object]]] = []
        self._nonempty: list[Iterable[object]] = [[_END]]
        self._empty: list[Iterable[object]] = []  # Most views, which are quicker to check.
        self._values: list[object] = [_END]
        self._tensors: dict[int, torch.Tensor] = {}
        self._addresses = _addresses([])
        self._fingerprints: list[tuple[str, Callable[[], bytes], bytes]] = []
        for name, module in modules:
            self._add_module(name or type(module).__name__, module)

    def note_use(self, module: nn.Module, attribute: str) -> None:
        """Watch all that an attribute refers to. Call it before `forward` can change that."""
        if (id(module), attribute) in self._used:
            return
        self._used.add((id(module), attribute))
        if id(module) not in self._modules:  # It is reachable, but is not a submodule.
            self._add_module(type(module).__name__, module)
        name, _ = self._modules[id(module)]
        for namespace in (vars(module), *nn_modules.tensor_slots(module)):
            if attribute in namespace and attribute not in nn_modules.REGISTRIES:
                self._follow(f"{name}.{attribute}", namespace[attribute])
        for base in python_state.own_classes(type(module)):
            self._follow(f"{name}.{attribute}", vars(base).get(attribute))

    def what_changed(self) -> str | None:
        """Return the name of something that has changed since it was first watched, or None."""
        now = itertools.chain.from_iterable(self._nonempty)
        if any(self._empty) or not all(map(operator.is_, now, self._values)):
            for name, view, before in self._views:
                after = list(view)
                if len(after) != len(before) or not all(map(_batch.same, after, before)):
                    return f"the Python state of {name}"
        if _addresses(self._tensors.values()) != self._addresses:
            return "a tensor's memory, shape or requires_grad"
        for name, take, taken in self._fingerprints:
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
            self._watch_tensor(tensor)
        for base in python_state.own_classes(type(module)):
            if base not in self._classes:
                self._classes.add(base)
                self._watch(base.__name__, vars(base).values())
                # A read through the class, as in `type(self).table`, is invisible to the probe.
                for attribute, value in python_state.class_data(base):
                    self._follow(f"{base.__name__}.{attribute}", value, is_owned=False)

    def _watch(self, name: str, view: Iterable[object]) -> None:
        values = list(view)
        self._views.append((name, view, values))
        if values:
            self._nonempty.insert(-1, view)
            self._values[-1:-1] = values
        else:
            self._empty.append(view)

    def _watch_tensor(self, tensor: torch.Tensor) -> None:
        if tensor.layout is torch.strided and id(tensor) not in self._tensors:
            self._tensors[id(tensor)] = tensor
            for known, new in zip(self._addresses, _addresses([tensor]), strict=True):
                known += new

    def _follow(self, name: str, value: object, is_owned: bool = True) -> None:
        """Watch `value` and all that it refers to.

        What cannot be watched is an obstacle only if a module owns it, which excludes globals.
        """
        pending = [(name, value, is_owned)]
        while pending:
            name, value, is_owned = pending.pop()
            if (id(value), is_owned) in self._visited or python_state.is_inert(value):
                continue
            self._visited[id(value), is_owned] = value
            try:
                for view in self._views_of(name, value):
                    python_state.check_count(len(self._values) + len(view.children))
                    self._watch(name, view.live)
                    is_also_owned = is_owned and not view.is_global
                    pending += [
                        (name + step, child, is_also_owned) for step, child in view.children
                    ]
            except Exception as error:  # Inspecting an object may run the user's code.
                if is_owned:
                    problem = error if isinstance(error, Unwatchable) else "cannot be inspected"
                    self.obstacle = self.obstacle or f"forward uses {name}, which {problem}"
                    return

    def _views_of(self, name: str, value: object) -> list[python_state.StateView]:
        if isinstance(value, torch.Tensor) and value.device == self._device:
            if type(value) not in (nn.Parameter, torch.Tensor):
                raise Unwatchable(f"is a {type(value).__name__}")
            self._watch_tensor(value)  # A replay reads its current values.
            return []
        if python_state.is_opaque(value):
            take = functools.partial(python_state.fingerprint, value)
            self._fingerprints.append((name, take, take()))
            return []
        return python_state.views_of(value)


def _addresses(tensors: Collection[torch.Tensor]) -> list[list[object]]:
    return [[*map(read, tensors)] for read in (torch.Tensor.data_ptr, _shape, _requires_grad)]
