"""Walks a Python object's attributes, items, closures and globals, to detect later mutation.

A value is inert (it needs no watching), opaque (it is compared by its pickle), or has live views of
its contents, which are compared item by item.
"""

import dis
import enum
import functools
import itertools
import logging
import pathlib
import pickle
import re
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from recsys_pipeline import _batch
from recsys_pipeline._graphs.obstacles import is_library

# Limits on the time that it takes to compare everything at every step.
_MAX_VALUES, _MAX_BYTES = 100_000, 2**20
_IS_IMMUTABLE_TYPE = 1 << 8  # In `type.__flags__`. Only types written in C have it.

_VALUES = (str, bytes, int, float, complex, range, slice, type(None), type(...), enum.Enum)
_UNCHANGING = (np.generic, np.dtype, np.ufunc, pathlib.PurePath, re.Pattern)
_INFRASTRUCTURE = (
    logging.Logger,
    logging.LoggerAdapter,
    type(threading.Lock()),
    type(threading.RLock()),
    torch.Stream,
    torch.Event,
    dist.ProcessGroup,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
_TORCH_VALUES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo)
_INERT = (*_VALUES, *_UNCHANGING, *_INFRASTRUCTURE, *_TORCH_VALUES)
_OPERATOR_MODULES = ("torch._ops", "torch._dynamo", "torch._inductor", "torch.jit", "triton.")
_INERT_MODULES = (*_OPERATOR_MODULES, "recsys_pipeline.")
_PROTOBUF = "google."  # Its messages can be pickled, but not its repeated fields and maps.
# Any other built-in function, such as `time.time`, may answer differently at each call.
_PURE_MODULES = ("torch", "math", "cmath", "_operator", "_functools", "builtins", "numpy")

_MAPPINGS = (dict, OrderedDict, defaultdict, types.MappingProxyType)
_COLLECTIONS = (list, tuple, deque, set, frozenset, torch.Size)
_REFERENCES: dict[type, tuple[str, ...]] = {
    object: (),
    types.ModuleType: (),
    types.SimpleNamespace: (),
    types.MethodType: ("__self__", "__func__"),
    types.MethodWrapperType: ("__self__",),
    types.BuiltinFunctionType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_TRANSPARENT = {*_MAPPINGS, *_COLLECTIONS, *_REFERENCES, types.FunctionType, weakref.ref, type}


class Unwatchable(Exception):
    """Changes to a value cannot be detected. The message completes "forward uses x, which ..."."""


class StateView(NamedTuple):
    """Some of an object's contents.

    Attributes:
        live: Yields the current contents each time that it is iterated.
        children: The values to walk next, each with the end of its path, such as ".rate" or "[2]".
        is_global: Whether the children are a function's globals.
    """

    live: Iterable[object]
    children: Sequence[tuple[str, object]]
    is_global: bool = False


def is_inert(value: Any) -> bool:
    """Return whether `value` needs no watching: it cannot change, or does not affect results."""
    kind = type(value)
    if issubclass(kind, _INERT) or str(kind.__module__).startswith(_INERT_MODULES):
        return True
    if issubclass(kind, types.ModuleType):
        return is_library(value.__name__)
    if kind is types.BuiltinFunctionType:
        owner = value.__module__ or getattr(value.__self__, "__module__", "")
        return _is_unbound(value) and (owner or "builtins").partition(".")[0] in _PURE_MODULES
    return issubclass(kind, type) and not own_classes(value)


def is_opaque(value: object) -> bool:
    """Return whether `value` has state that Python cannot see, as an array does."""
    return not isinstance(value, type) and _native_base(type(value)) not in _TRANSPARENT


def fingerprint(value: object) -> bytes:
    """Return bytes that change when an opaque value does, or raise `Unwatchable`."""
    name = type(value).__name__
    too_large = Unwatchable(f"is a {name} of over {_MAX_BYTES >> 20} MiB, too much to compare")
    if isinstance(value, (torch.Tensor, np.ndarray)) and value.nbytes > _MAX_BYTES:
        raise too_large
    try:
        if isinstance(value, torch.Tensor):  # Its pickle would include an address.
            value = value.dtype, value.shape, value.detach().flatten().tolist()
        elif isinstance(value, Collection) and type(value).__module__.startswith(_PROTOBUF):
            value = list(value.items() if isinstance(value, Mapping) else value)
        state = pickle.dumps(value)
    except Exception:  # whatever its `__reduce__` raises
        raise Unwatchable(f"is a {name}, whose changes cannot be seen") from None
    if len(state) > 4 * _MAX_BYTES:
        raise too_large
    return state


def views_of(value: Any) -> list[StateView]:
    """Return views of all the contents of a value that is neither inert nor opaque.

    Raises:
        Unwatchable: If it is too large, or is a built-in function that may not be pure.
    """
    if isinstance(value, type):
        return [_class_view(base) for base in own_classes(value)]
    base = _native_base(type(value))
    if base is types.FunctionType:
        return list(_function_views(value))
    if base is types.BuiltinFunctionType and _is_unbound(value) and is_inert(value.__self__):
        raise Unwatchable(f"is {value.__name__}, and may give something else at each call")
    names = (*_REFERENCES.get(base, ()), *_batch.slot_names(value.__class__))
    getters = {f".{name}": functools.partial(getattr, value, name, None) for name in names}
    if base is weakref.ref:
        getters["()"] = value
    views = [_view_of_getters(getters), StateView((), [("", type(value))])]
    if base in (*_MAPPINGS, *_COLLECTIONS):
        check_count(len(value))
        items = value.items() if base in _MAPPINGS else enumerate(value)
        views.append(StateView(value, [(f"[{key!r}]", item) for key, item in items]))
        views += [StateView(value.values(), ())] if base in _MAPPINGS else []
    if base is not types.MethodType and hasattr(value, "__dict__"):
        views.append(_attributes(vars(value)))
    return views


def check_count(values: int) -> None:
    """Raise `Unwatchable` if this many values are too many to compare at every step."""
    if values > _MAX_VALUES:
        raise Unwatchable(f"makes more than {_MAX_VALUES:,} values to compare")


def _class_view(kind: type) -> StateView:
    """Return a class's attributes. Of an installed class, the snapshot walks those it names."""
    view = _attributes(vars(kind))
    if _is_installed(kind.__module__):
        return StateView(view.live, ())
    if issubclass(kind, nn.Module):
        data = [child for child in view.children if not hasattr(type(child[1]), "__get__")]
        return StateView(view.live, data, is_global=True)
    return view


def own_classes(kind: type) -> list[type]:
    """Return the classes in the MRO of `kind` that are not a library's."""
    return [base for base in kind.__mro__ if not is_library(base.__module__)]


def _is_unbound(built_in: types.BuiltinFunctionType) -> bool:
    return built_in.__self__ is None or isinstance(built_in.__self__, (type, types.ModuleType))


def _function_views(function: types.FunctionType) -> Iterator[StateView]:
    yield _attributes(vars(function))  # with `__wrapped__`, if it is a decorator's
    module_name = str(function.__globals__.get("__name__"))
    if module_name.partition(".")[0] == "torch":  # Its decorators keep caches in their closures.
        return
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    getters = {f"'s {name}": functools.partial(_cell_value, cell) for name, cell in cells}
    for name in ("__defaults__", "__kwdefaults__"):
        getters[f".{name}"] = functools.partial(getattr, function, name)
    yield _view_of_getters(getters)
    # The probe finds the globals that forward uses. This also finds those of backward hooks.
    if not _is_installed(module_name):
        yield from _global_views(function)


def _global_views(function: types.FunctionType) -> Iterator[StateView]:
    reads = list(_instructions(function.__code__))
    names = {read.argval for read in reads if read.opname == "LOAD_GLOBAL"}
    attributes = {read.argval for read in reads if read.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    spaces = [(function.__globals__, names)]
    for value in map(function.__globals__.get, names):  # as in `config.SCALE`
        if isinstance(value, types.ModuleType) and not is_inert(value):
            spaces.append((vars(value), attributes))
    for space, wanted in spaces:
        getters = {f"'s {n}": functools.partial(space.get, n) for n in wanted & space.keys()}
        view, children, _ = _view_of_getters(getters)
        others = [child for child in children if not isinstance(child[1], types.ModuleType)]
        yield StateView(view, others, is_global=True)


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    inner = (_instructions(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return itertools.chain(dis.get_instructions(code), *inner)


def _attributes(space: Mapping[str, object]) -> StateView:
    # Python's own entries, such as a dataclass's fields, describe the code and are not state.
    wanted = [
        (name, value)
        for name, value in space.items()
        if not str(name).startswith(("__", "_abc_")) or callable(value)
    ]
    return StateView(space.values(), [(f".{name}", value) for name, value in wanted])


class _Getters:
    """Yields the current results of some functions, each time that it is iterated."""

    def __init__(self, getters: Iterable[Callable[[], object]]) -> None:
        self._getters = list(getters)

    def __iter__(self) -> Iterator[object]:
        return iter([get() for get in self._getters])


def _view_of_getters(getters: Mapping[str, Callable[[], object]]) -> StateView:
    view = _Getters(getters.values())
    return StateView(view if getters else (), list(zip(getters, view, strict=True)))


def _native_base(kind: type) -> type:
    """Return the first class in the MRO of `kind` that is not written in Python."""
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & _IS_IMMUTABLE_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@functools.lru_cache(maxsize=1024)
def _is_installed(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    file = (vars(module).get("__file__") or "") if module else ""
    return is_library(module_name) or "-packages/" in file
