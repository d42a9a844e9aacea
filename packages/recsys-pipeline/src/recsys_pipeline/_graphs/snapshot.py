"""Noticing when the Python state that a CUDA graph froze has changed."""

import itertools
import operator
import random
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import nn

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind
from recsys_pipeline._compat import (
    nn_modules,
)

# Deep enough for `module.config.weights["click"]`.
_DEPTH = 3


class Snapshot:
    """The attributes of some modules, and where their tensors live. Cheap to check each step."""

    def __init__(self, modules: Sequence[tuple[str, nn.Module]]) -> None:
        # Each view is live: it shows what its dict or list holds now.
        self._views: list[Any] = []
        self._names: list[str] = []
        self._generators: list[tuple[str, Any]] = []
        for name, module in modules:
            self._watch(name or type(module).__name__, vars(module), _DEPTH)
        self._values = [list(view) for view in self._views]
        self._flat = list(itertools.chain.from_iterable(self._values))
        self._tensors = [each for _, module in modules for each in nn_modules.own_tensors(module)]
        self._places = self._tensor_places()
        self._draws = [_state_of(generator) for _, generator in self._generators]

    def _watch(self, name: str, container: Any, depth: int) -> None:
        is_dict = isinstance(container, dict)
        self._views.append(container.values() if is_dict else container)
        self._names.append(name)
        for key, value in container.items() if is_dict else enumerate(container):
            if not depth or key in nn_modules.INERT_ATTRIBUTES or isinstance(value, nn.Module):
                continue
            if isinstance(value, random.Random) or hasattr(type(value), "bit_generator"):
                self._generators.append((f"{name}.{key}", value))
            elif isinstance(value, (dict, list, deque, set)):
                self._watch(f"{name}.{key}", value, depth - 1)
            elif _is_settings(value):
                self._watch(f"{name}.{key}", vars(value), depth - 1)

    def _tensor_places(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]

    def what_changed(self) -> str | None:
        now = list(itertools.chain.from_iterable(self._views))
        if len(now) != len(self._flat) or not all(map(operator.is_, now, self._flat)):
            for name, view, before in zip(self._names, self._views, self._values, strict=True):
                if len(view) != len(before) or not all(map(_batch.same, view, before)):
                    return f"the Python state of {name}"
        if self._tensor_places() != self._places:
            return "a parameter's or buffer's memory or requires_grad"
        for (name, generator), state in zip(self._generators, self._draws, strict=True):
            if _state_of(generator) != state:
                return f"the random generator {name}"
        return None


def _is_settings(value: Any) -> bool:
    is_data = _batch.kind_of(value) not in (Kind.TENSOR, Kind.CONSTANT) and not callable(value)
    return is_data and type(getattr(value, "__dict__", None)) is dict and not _is_library(value)


def _is_library(value: Any) -> bool:
    """Loggers, process groups and Python modules change by themselves, and compute nothing."""
    return type(value).__module__.partition(".")[0] in ("builtins", "logging", "torch")


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return object()
    is_python = isinstance(generator, random.Random)
    return generator.getstate() if is_python else repr(generator.bit_generator.state)
