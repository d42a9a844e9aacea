"""Detects changes to the Python state that a CUDA graph froze.

Every attribute of a module that forward reaches is watched for being replaced. One that forward
names is also followed to everything that it refers to. If some of that cannot be watched, the model
cannot be captured. Python modules and installed classes are followed by name in the same way.
"""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from recsys_pipeline._compat import nn_modules
from recsys_pipeline._graphs import python_state
from recsys_pipeline._graphs.obstacles import Obstacle, defined_at
from recsys_pipeline._graphs.python_state import Unwatchable
from recsys_pipeline._graphs.watch import Mapped, Watch

_OVERRIDDEN = ("forward", nn_modules.CALL_OVERRIDE)  # The probe sets these on some modules.


class State(NamedTuple):
    """A name for some state, and the user's line that uses it, if that is known."""

    name: str
    where: str | None = None


class _Owner(NamedTuple):
    """An object whose attributes are followed by name."""

    value: object
    name: str
    namespaces: Sequence[Mapping[str, Any]]
    is_owned: bool  # If not, it was reached through a global, and need not be watchable.
    is_complete: bool  # Whether all its attributes are watched for being replaced.


class Snapshot:
    """The state that the probes have seen a model use. It is a `tracing.Listener`.

    Args:
        modules: The modules whose state counts, each with its name.
        wrappers: The parallel wrappers. Only the attributes that forward names are watched.
        ignored: The modules that a capture does not call as they are.
        device: Tensors on it are compared by address, shape and `requires_grad`, not by value.

    Attributes:
        obstacles: Why the model cannot be captured.
    """

    def __init__(
        self,
        modules: Sequence[tuple[str, nn.Module]],
        wrappers: Sequence[nn.Module],
        ignored: Sequence[nn.Module],
        device: torch.device,
    ) -> None:
        self.obstacles: dict[Obstacle, None] = {}
        self._device, self._wrappers = device, wrappers
        self._module_names = {id(module): (name, module) for name, module in modules}
        self._ignored = {id(module): module for module in ignored}
        self._owners: dict[int, _Owner] = {}
        self._used: dict[tuple[int, str], str | None] = {}  # By owner, with the first line.
        self._names: dict[str, str | None] = {"backward": None}  # The probe sees only forward.
        self._visited: dict[tuple[int, bool], object] = {}  # Kept, so that no id is reused.
        self._watch: Watch[State | tuple[_Owner, dict[str, object]]] = Watch()
        self._fingerprints: list[tuple[State, Callable[[], bytes], bytes]] = []

    def note_attribute(self, owner: object, name: str | None, where: str | None) -> None:
        if issubclass(type(owner), nn.Module):
            self._add_module(owner)  # type: ignore[arg-type]
        if (known := self._owners.get(id(owner))) is None:
            return
        own = known.namespaces if known.is_complete else known.namespaces[:1]
        for each in [key for space in own for key in list(space)] if name is None else [name]:
            self._use(known, each, where, every_child=name is None and each in self._names)

    def note_name(self, name: str, where: str | None) -> None:
        if name not in self._names:
            self._names[name] = where
            for owner in list(self._owners.values()):
                self._use(owner, name, where)

    def note_global(self, namespace: dict[str, Any], name: str, where: str | None) -> None:
        if name in namespace and (id(namespace), name) not in self._used:
            self._used[id(namespace), name] = where
            self._watch.add_slot(State(name, where), namespace, name)
            self._follow(State(name, where), namespace[name], is_owned=False)

    def note_callable(self, function: object) -> None:
        """Watch a `custom_model_fwd`. Of the object of a method, only named parts count."""
        while isinstance(function, functools.partial):
            for argument in (*function.args, *function.keywords.values()):
                self.note_callable(argument)
            function = function.func
        owner = getattr(function, "__self__", function)
        if isinstance(owner, (types.FunctionType, nn.Module)) or not hasattr(owner, "__dict__"):
            self._follow(State("custom_model_fwd", defined_at(function)), owner, is_owned=True)
        else:
            spaces = [vars(owner), *map(vars, python_state.own_classes(type(owner)))]
            self._add_owner(_Owner(owner, type(owner).__name__, spaces, True, False))

    def changes(self) -> list[State]:
        """Return what has changed since it was first watched."""
        changed = [state for label in self._watch.changes() for state in self._states(label)]
        for state, take, taken in self._fingerprints:
            with contextlib.suppress(Unwatchable):
                if take() == taken:
                    continue
            changed.append(state)
        return changed

    def _states(self, label: State | tuple[_Owner, dict[str, object]]) -> list[State]:
        if isinstance(label, State):
            return [label]
        owner, before = label
        now, missing = owner.namespaces[0], object()
        names = [
            key
            for key in {**before, **now}
            if before.get(key, missing) is not now.get(key, missing)
        ]
        lines = [self._used.get((id(owner.value), name)) for name in names]
        return [
            State(f"{owner.name}.{name}", line) for name, line in zip(names, lines, strict=True)
        ]

    def _add_module(self, module: nn.Module) -> None:
        if id(module) in self._owners or id(module) in self._ignored:
            return
        if not nn_modules.is_set_up(module):  # Forward is building it, as in `nn.ReLU()(x)`.
            self._ignored[id(module)] = module
            return
        name = self._module_names.get(id(module), ("",))[0] or type(module).__name__
        classes = python_state.own_classes(type(module))
        spaces = [*nn_modules.namespaces(module), *map(vars, classes)]
        owner = _Owner(module, name, spaces, True, module not in self._wrappers)
        if owner.is_complete:
            for hook in nn_modules.hooks(module):
                what = f"{name} has hooks, and a replay runs no Python"
                self.obstacles[Obstacle(what, "Remove the hook", defined_at(hook))] = None
            self._watch.add((owner, dict(vars(module))), vars(module).values())
            for registry in nn_modules.REGISTRIES:
                self._watch.add(State(name), vars(module)[registry].values())
            for tensor in nn_modules.own_tensors(module):
                self._watch.add_tensor(State(f"a tensor of {name}"), tensor)
        self._add_owner(owner)
        if owner.is_complete:
            self._follow(State(type(module).__name__), type(module), is_owned=True)

    def _add_owner(self, owner: _Owner) -> None:
        if self._owners.setdefault(id(owner.value), owner) is owner:
            for name in self._names.keys() & set().union(*map(_keys, owner.namespaces)):
                self._use(owner, name, self._names[name])

    def _use(self, owner: _Owner, name: str, where: str | None, every_child: bool = False) -> None:
        spaces = [space for space in owner.namespaces if name in space]
        if not spaces or name in nn_modules.REGISTRIES:
            return
        if every_child:  # As in `getattr(self.child, name)`.
            self.note_attribute(spaces[0][name], None, where)
        if (id(owner.value), name) in self._used:
            return
        self._used[id(owner.value), name] = where
        state = State(f"{owner.name}.{name}", where)
        if not owner.is_complete:
            if name in _OVERRIDDEN and isinstance(owner.value, nn.Module):
                return
            for space in owner.namespaces:
                if isinstance(space, dict):
                    self._watch.add_slot(state, space, name)
                else:
                    self._watch.add(state, Mapped(space.get, [name]))
        for space in spaces:
            self._follow(state, space[name], owner.is_owned)

    def _follow(self, state: State, value: object, is_owned: bool) -> None:
        """Watch `value` and all that it refers to.

        What cannot be watched is an obstacle only if a module owns it, which excludes globals.
        """
        pending = [(state.name, value, is_owned)]
        while pending:
            name, value, is_owned = pending.pop()
            if (id(value), is_owned) in self._visited or python_state.is_inert(value):
                continue
            self._visited[id(value), is_owned] = value
            try:
                for view in self._views_of(State(name, state.where), value, is_owned):
                    python_state.check_count(len(self._watch) + len(view.children))
                    self._watch.add(State(name, state.where), view.live)
                    is_also_owned = is_owned and not view.is_global
                    pending += [
                        (name + step, child, is_also_owned) for step, child in view.children
                    ]
            except Exception as error:  # Inspecting an object may run the user's code.
                if is_owned:
                    problem = error if isinstance(error, Unwatchable) else "cannot be inspected"
                    what, remedy = f"forward uses {name}, which {problem}", "Keep it in a buffer"
                    self.obstacles[Obstacle(what, remedy, state.where)] = None
                    return

    def _views_of(self, state: State, value: Any, is_owned: bool) -> list[python_state.StateView]:
        if isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, types.ModuleType):
            self._add_owner(_Owner(value, state.name, [vars(value)], is_owned, False))
        elif isinstance(value, torch.Tensor) and value.device == self._device:
            if type(value) not in (nn.Parameter, torch.Tensor):
                raise Unwatchable(f"is a {type(value).__name__}")
            self._watch.add_tensor(state, value)  # A replay reads its current values.
        elif python_state.is_opaque(value):
            if isinstance(value, (operator.attrgetter, operator.methodcaller)):
                for name in repr(value).split("'")[1::2]:
                    for part in name.split("."):
                        self.note_name(part, state.where)
            take = functools.partial(python_state.fingerprint, value)
            self._fingerprints.append((state, take, take()))
        else:
            views = python_state.views_of(value)
            if isinstance(value, type):
                spaces = [*map(vars, python_state.own_classes(value))]
                self._add_owner(_Owner(value, value.__name__, spaces, is_owned, True))
            return views
        return []


def _keys(namespace: Mapping[str, object]) -> Iterable[str]:
    return namespace.keys()
