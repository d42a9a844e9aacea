"""What a Python value holds, as views that show its later changes."""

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
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from recsys_pipeline import _batch

# What is watched is compared at every step.
_MOST_VALUES, _MOST_BYTES = 100_000, 2**20
_IS_IMMUTABLE_TYPE = 1 << 8  # In `type.__flags__`. No class statement makes one.

_VALUES = (str, bytes, int, float, complex, range, slice, type(None), type(...), enum.Enum)
_UNCHANGING = (np.generic, np.dtype, np.ufunc, pathlib.PurePath, re.Pattern)
_PLUMBING = (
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
# A module reports each of its attributes as it is used.
_INERT = (*_VALUES, *_UNCHANGING, *_PLUMBING, *_TORCH_VALUES, nn.Module)
_OPERATOR_MODULES = ("torch._ops", "torch._dynamo", "torch._inductor", "torch.jit", "triton.")
# Any other built-in function, such as `time.time`, may answer differently at each call.
_PURE_MODULES = ("torch", "math", "cmath", "_operator", "_functools", "builtins", "numpy")
_LIBRARIES = {"torch", "torchrec", "fbgemm_gpu", "numpy", "triton", *sys.stdlib_module_names}

_MAPPINGS = (dict, OrderedDict, defaultdict, types.MappingProxyType)
_COLLECTIONS = (list, tuple, deque, set, frozenset, torch.Size)
_LINKS: dict[type, tuple[str, ...]] = {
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
_TRANSPARENT = {*_MAPPINGS, *_COLLECTIONS, *_LINKS, types.FunctionType, weakref.ref, type}


class Unwatchable(Exception):
    """Its message completes "forward uses model.attribute, which ..."."""


class Part(NamedTuple):
    view: Iterable[Any]
    children: Sequence[tuple[str, Any]]  # each with the step to it, such as ".rate" or "[2]"
    is_global: bool = False


def is_inert(value: Any) -> bool:
    """Whether `value` cannot change, or computes nothing."""
    kind = type(value)
    if issubclass(kind, _INERT) or str(kind.__module__).startswith(_OPERATOR_MODULES):
        return True
    if issubclass(kind, types.ModuleType):
        return _is_library(value.__name__)
    if kind is types.BuiltinFunctionType:
        owner = value.__module__ or getattr(value.__self__, "__module__", "")
        return _is_unbound(value) and (owner or "builtins").partition(".")[0] in _PURE_MODULES
    return issubclass(kind, type) and not own_classes(value)


def is_opaque(value: Any) -> bool:
    """Whether `value` keeps state that Python cannot see, as arrays and random generators do."""
    return not isinstance(value, type) and _native_base(type(value)) not in _TRANSPARENT


def fingerprint(value: Any) -> bytes:
    name = type(value).__name__
    too_large = Unwatchable(f"is a {name} of over {_MOST_BYTES >> 20} MiB, too much to compare")
    if isinstance(value, (torch.Tensor, np.ndarray)) and value.nbytes > _MOST_BYTES:
        raise too_large
    try:
        if isinstance(value, torch.Tensor):  # Its pickle holds an address.
            value = value.dtype, value.shape, value.detach().flatten().tolist()
        state = pickle.dumps(value)
    except Exception:  # whatever its `__reduce__` raises
        raise Unwatchable(f"is a {name}, whose changes cannot be seen") from None
    if len(state) > 4 * _MOST_BYTES:
        raise too_large
    return state


def parts_of(value: Any) -> list[Part]:
    """For a value that is neither inert nor opaque."""
    if isinstance(value, type):
        return [_attributes(vars(base)) for base in own_classes(value) if not _is_module(base)]
    base = _native_base(type(value))
    if base is types.FunctionType:
        return list(_function_parts(value))
    if base is types.BuiltinFunctionType and _is_unbound(value) and is_inert(value.__self__):
        raise Unwatchable(f"is {value.__name__}, and may give something else at each call")
    names = (*_LINKS.get(base, ()), *_batch.slot_names(value.__class__))
    getters = {f".{name}": functools.partial(getattr, value, name, None) for name in names}
    if base is weakref.ref:
        getters["()"] = value
    parts = [_read_by(getters), Part((), [("", type(value))])]
    if base in (*_MAPPINGS, *_COLLECTIONS):
        check_count(len(value))
        items = value.items() if base in _MAPPINGS else enumerate(value)
        parts.append(Part(value, [(f"[{key!r}]", each) for key, each in items]))
        parts += [Part(value.values(), ())] if base in _MAPPINGS else []
    if base is not types.MethodType and hasattr(value, "__dict__"):
        parts.append(_attributes(vars(value)))
    return parts


def check_count(values: int) -> None:
    if values > _MOST_VALUES:
        raise Unwatchable(f"makes more than {_MOST_VALUES:,} values to compare")


def class_data(kind: type) -> list[tuple[str, Any]]:
    """The class's own attributes, apart from methods and properties."""
    named = _attributes(vars(kind)).children
    return [(step[1:], each) for step, each in named if not hasattr(type(each), "__get__")]


def own_classes(kind: type) -> list[type]:
    """The classes behind `kind` that are the user's."""
    return [base for base in kind.__mro__ if not _is_library(base.__module__)]


def _is_unbound(built_in: Any) -> bool:
    return built_in.__self__ is None or isinstance(built_in.__self__, (type, types.ModuleType))


def _is_module(kind: type) -> bool:
    return issubclass(kind, nn.Module)


def _function_parts(function: Any) -> Iterator[Part]:
    yield _attributes(vars(function))  # with `__wrapped__`, if it is a decorator's
    home = str(function.__globals__.get("__name__"))
    if home.partition(".")[0] == "torch":  # Its decorators keep caches in their closures.
        return
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    getters = {f"'s {name}": functools.partial(_cell_value, cell) for name, cell in cells}
    for name in ("__defaults__", "__kwdefaults__"):
        getters[f".{name}"] = functools.partial(getattr, function, name)
    yield _read_by(getters)
    if not _is_library(home):
        yield from _global_parts(function)


def _global_parts(function: Any) -> Iterator[Part]:
    reads = list(_instructions(function.__code__))
    names = {each.argval for each in reads if each.opname == "LOAD_GLOBAL"}
    attributes = {each.argval for each in reads if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    spaces = [(function.__globals__, names)]
    for each in map(function.__globals__.get, names):  # as in `config.SCALE`
        if isinstance(each, types.ModuleType) and not is_inert(each):
            spaces.append((vars(each), attributes))
    for space, wanted in spaces:
        getters = {f"'s {n}": functools.partial(space.get, n) for n in wanted & space.keys()}
        view, children, _ = _read_by(getters)
        others = [each for each in children if not isinstance(each[1], types.ModuleType)]
        yield Part(view, others, is_global=True)


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    inner = (_instructions(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return itertools.chain(dis.get_instructions(code), *inner)


def _attributes(space: Any) -> Part:
    # Python's own entries, such as a dataclass's fields, describe the code and hold no state.
    wanted = [
        (n, v) for n, v in space.items() if not str(n).startswith(("__", "_abc_")) or callable(v)
    ]
    return Part(space.values(), [(f".{name}", value) for name, value in wanted])


class _Getters(list[Callable[[], Any]]):
    def __iter__(self) -> Iterator[Any]:
        return (get() for get in super().__iter__())


def _read_by(getters: Mapping[str, Callable[[], Any]]) -> Part:
    view = _Getters(getters.values())
    return Part(view if getters else (), list(zip(getters, view, strict=True)))


def _native_base(kind: type) -> type:
    """The nearest class behind `kind` that is not written in Python."""
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & _IS_IMMUTABLE_TYPE
        or isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
    )


@functools.lru_cache(maxsize=1024)
def _is_library(module_name: str) -> bool:
    module = sys.modules.get(module_name)
    file = (vars(module).get("__file__") or "") if module else ""
    return str(module_name).partition(".")[0] in _LIBRARIES or "-packages/" in file
