"""Observes one eager forward, to find what a CUDA graph would get wrong or fail on."""

import contextlib
import functools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverload
from torchrec.distributed.types import Awaitable, ShardedModule

from recsys_pipeline import _batch
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import nn_modules, torch_core
from recsys_pipeline._graphs import index_backward
from recsys_pipeline._graphs.embeddings import ResultSpec, spec_of
from recsys_pipeline._graphs.snapshot import Snapshot

_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_one_probe_at_a_time = threading.RLock()


class Probe(torch_core.TorchDispatchMode):
    """Observes one forward, and changes no result.

    Args:
        snapshot: Is told of each attribute of a module that `forward` reads.
        device: The model's device.

    Attributes:
        obstacle: The first reason found why the forward cannot be captured, or None.
        finished: Whether a forward has run to its end under this probe.
        lookups: Describes each lookup's result in order, with None for one that is never used.
        distinct_gathers: The keys of the indexings that `index_backward` may speed up.
    """

    def __init__(self, snapshot: Snapshot, device: torch.device) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.finished = False
        self.lookups: list[ResultSpec | None] = []
        self.distinct_gathers: set[Hashable] = set()
        self._snapshot, self._device = snapshot, device
        self._awaitables = contextlib.ExitStack()
        self._watched_thread: int | None = None
        self._ignored: dict[int, nn.Module] = {}

    @contextlib.contextmanager
    def watching(self, root: nn.Module, skipped: Sequence[nn.Module]) -> Iterator[None]:
        """Observe `root.forward`, except in calls of `skipped`, which a capture replaces."""
        self._ignored = {id(module): module for module in skipped}
        self._snapshot.note_use(root, "forward")
        calls = [(module, functools.partial(self._call_unobserved, module)) for module in skipped]
        with (
            self._awaitables,
            overriding([(root, {"forward": functools.partial(self._watch, root.forward)})]),
            overriding((module, {nn_modules.CALL_OVERRIDE: call}) for module, call in calls),
        ):
            yield
        self.finished, self._ignored = True, {}

    def _watch(self, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        before = _host_random_state()
        with self._noting_reads(), self:
            result = forward(*args, **kwargs)
        if _host_random_state() != before:
            self._note_obstacle("forward draws from Python's or NumPy's random numbers")
        return result

    @contextlib.contextmanager
    def _noting_reads(self) -> Iterator[None]:
        """Patch `nn.Module.__getattribute__`, to see the attributes that this thread reads."""

        def read(module: nn.Module, name: str) -> object:
            if self._watched_thread == threading.get_ident() and id(module) not in self._ignored:
                reads_all = name == "__dict__" and not _is_library(sys._getframe(1))
                with self._suspended():
                    self._note_read(module, None if reads_all else name)
            return (outer or object.__getattribute__)(module, name)

        with _one_probe_at_a_time:
            outer = vars(nn.Module).get("__getattribute__")  # Set if this runs inside a forward.
            try:
                self._watched_thread = threading.get_ident()
                nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
                yield
            finally:
                if outer is not None:
                    nn.Module.__getattribute__ = outer  # type: ignore[method-assign]
                elif "__getattribute__" in vars(nn.Module):
                    del nn.Module.__getattribute__
                self._watched_thread = None

    def _note_read(self, module: nn.Module, name: str | None) -> None:
        if not nn_modules.is_set_up(module):  # `forward` is building it, as in `nn.ReLU()(x)`
            self._ignored[id(module)] = module
            return
        for attribute in list(vars(module)) if name is None else [name]:
            self._snapshot.note_use(module, attribute)

    @contextlib.contextmanager
    def _suspended(self) -> Iterator[None]:
        """Stop observing attribute reads and operators."""
        thread, self._watched_thread = self._watched_thread, None
        try:
            with torch_core.without_dispatch_modes():
                yield
        finally:
            self._watched_thread = thread

    def _call_unobserved(self, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        with self._suspended():
            result = nn_modules.call_with_hooks(module, *args, **kwargs)
        if isinstance(module, ShardedModule):
            ids = next(iter((*args, *kwargs.values())), None)
            note = functools.partial(self._note_lookup, len(self.lookups), ids)
            self.lookups.append(None)
            if isinstance(result, Awaitable):
                wait = functools.partial(note, result.wait)
                self._awaitables.enter_context(overriding([(result, {"wait": wait})]))
            else:
                note(lambda: result)
        return result

    def _note_lookup(self, index: int, ids: object, wait: Callable[[], object]) -> object:
        with self._suspended():
            result = wait()
            self.lookups[index] = spec_of(result, ids)
        if self.lookups[index] is None:
            self._note_obstacle(
                f"a sharded module returns a {type(result).__name__}, not embeddings alone"
            )
        return result

    def _note_obstacle(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        problem = not self.obstacle and _problem_with(func, (args, kwargs), result, self._device)
        if problem:
            self._note_obstacle(f"forward {problem} ({func.overloadpacket} at {_callers_line()})")
        if func is torch.ops.aten.index.Tensor and args[0].requires_grad:
            key = index_backward.identify(*args)
            if key and index_backward.are_distinct(*args):
                self.distinct_gathers.add(key)
        return result


def _problem_with(
    op: OpOverload,
    arguments: tuple[object, dict[str, object]],
    result: object,
    device: torch.device,
) -> str | None:
    """Return what is wrong with an operator's call, in words that follow "forward", or None."""
    inputs = _batch.tensors_in(_batch.walk(arguments))
    outputs = _batch.tensors_in(_batch.walk(result))
    if "c10d" in op.namespace:
        return "runs a collective"
    if torch.Tag.data_dependent_output in op.tags:
        return "reads a tensor's value on the host"
    if torch.Tag.dynamic_output_shape in op.tags and not _has_fixed_shape(op, inputs, arguments[1]):
        return "makes a tensor whose shape depends on values"
    from_host = [tensor for tensor in inputs if tensor.is_cpu and tensor.device != device]
    to_host = [tensor for tensor in outputs if tensor.is_cpu and tensor.device != device]
    if len(from_host) < len(inputs) and any(tensor.dim() for tensor in to_host):
        return "copies a tensor to the host"
    if op is torch.ops.aten.lift_fresh.default:
        return None if to_host else "makes a tensor from host data"
    if any(tensor.dim() or "copy" in op.name() for tensor in from_host):
        return "uses a CPU tensor"
    varies = (
        op.overloadpacket.__name__.endswith("_") or torch.Tag.nondeterministic_seeded in op.tags
    )
    if varies and outputs and len(to_host) == len(outputs):
        return "changes a CPU tensor or draws a random one"
    return None


def _has_fixed_shape(op: OpOverload, inputs: list[torch.Tensor], kwargs: dict[str, object]) -> bool:
    if op.overloadpacket is torch.ops.aten.index:
        return all(index.dtype not in (torch.bool, torch.uint8) for index in inputs[1:])
    return kwargs.get("output_size") is not None


def _host_random_state() -> tuple[object, bytes]:
    numpy = sys.modules.get("numpy")
    return random.getstate(), pickle.dumps(numpy and numpy.random.get_state())


def _callers_line() -> str:
    """Return the file and line of the innermost caller outside torch and this package."""
    frame = sys._getframe()
    while frame.f_back and _is_library(frame):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _is_library(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)
