"""Watching one ordinary forward for whatever a CUDA graph would get wrong or fail on."""

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchrec.distributed.types import Awaitable, ShardedModule
from torchrec.sparse.jagged_tensor import KeyedTensor

from recsys_pipeline import _batch
from recsys_pipeline._compat import (
    nn_modules,
    torch_core,
)
from recsys_pipeline._graphs import index_backward
from recsys_pipeline._patching import overriding

_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")


@dataclass(frozen=True)
class PooledSpec:
    """The form of one lookup's result."""

    keys: list[str]
    widths: list[int]
    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool


class Probe(torch_core.TorchDispatchMode):
    """Finds the first `obstacle` to a capture, and each lookup's form. It changes no result."""

    def __init__(self) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.finished = False
        self.lookups: list[PooledSpec | None] = []  # None for a result that is never used
        self.distinct_gathers: set[Any] = set()
        self._awaitables = contextlib.ExitStack()

    @contextlib.contextmanager
    def watching(self, root: nn.Module, skipped: Sequence[nn.Module]) -> Iterator[None]:
        """Watch `root.forward`, apart from the calls of `skipped`, which stay outside a graph."""
        calls = [(module, functools.partial(self._unwatched, module)) for module in skipped]
        with (
            self._awaitables,
            overriding("forward", [(root, functools.partial(self._watch, root.forward))]),
            overriding(nn_modules.WHOLE_CALL, calls),
        ):
            yield
        self.finished = True

    def _watch(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = _host_random_state()
        with self:
            result = forward(*args, **kwargs)
        if _host_random_state() != before:
            self._found("forward draws from Python's or NumPy's random numbers")
        return result

    def _unwatched(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with torch_core.without_dispatch_modes():
            result = nn_modules.call_with_hooks(module, *args, **kwargs)
        if isinstance(module, ShardedModule):
            self.lookups.append(None)
            if isinstance(result, Awaitable):
                wait = functools.partial(self._unwatched_wait, result.wait, len(self.lookups) - 1)
                self._awaitables.enter_context(overriding("wait", [(result, wait)]))
            else:
                self._note(result, len(self.lookups) - 1)
        return result

    def _unwatched_wait(self, wait: Callable[[], Any], index: int) -> Any:
        with torch_core.without_dispatch_modes():
            result = wait()
        self._note(result, index)
        return result

    def _note(self, result: Any, index: int) -> None:
        if not isinstance(result, KeyedTensor):
            self._found("a sharded module returns jagged embeddings, whose shapes vary")
            return
        values = result.values()
        self.lookups[index] = PooledSpec(
            result.keys(), result.length_per_key(), values.shape, values.dtype, values.requires_grad
        )

    def _found(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.obstacle is None and (problem := _problem_with(func, (args, kwargs), result)):
            self._found(f"forward {problem} ({func.overloadpacket} at {_callers_line()})")
        if func is torch.ops.aten.index.Tensor and args[0].requires_grad:
            key = index_backward.identify(*args)
            if key and index_backward.are_distinct(*args):
                self.distinct_gathers.add(key)
        return result


def _problem_with(op: Any, arguments: Any, result: Any) -> str | None:
    inputs = _batch.tensors_in(_batch.walk(arguments))
    outputs = _batch.tensors_in(_batch.walk(result))
    if "c10d" in op.namespace:
        return "runs a collective"
    if torch.Tag.data_dependent_output in op.tags:
        return "reads a tensor's value on the host"
    if torch.Tag.dynamic_output_shape in op.tags and not _has_fixed_shape(op, inputs, arguments[1]):
        return "makes a tensor whose shape depends on values"
    if any(each.is_cuda for each in inputs) and any(each.is_cpu and each.dim() for each in outputs):
        return "copies a tensor to the host"
    if op is torch.ops.aten.lift_fresh.default:
        return "makes a tensor from host data" if outputs[0].is_cuda else None
    if any(each.is_cpu and (each.dim() or "copy" in op.name()) for each in inputs):
        return "uses a CPU tensor"
    varies = (
        op.overloadpacket.__name__.endswith("_") or torch.Tag.nondeterministic_seeded in op.tags
    )
    if varies and outputs and all(each.is_cpu for each in outputs):
        return "changes a CPU tensor or draws a random one"
    return None


def _has_fixed_shape(op: Any, inputs: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    if op.overloadpacket is torch.ops.aten.index:
        return all(each.dtype not in (torch.bool, torch.uint8) for each in inputs[1:])
    return kwargs.get("output_size") is not None


def _host_random_state() -> tuple[Any, bytes]:
    numpy = sys.modules.get("numpy")
    return random.getstate(), pickle.dumps(numpy and numpy.random.get_state())


def _callers_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
