"""Watching one ordinary forward for whatever a CUDA graph would get wrong or fail on."""

import contextlib
import functools
import pickle
import random
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchrec.distributed.types import Awaitable, ShardedModule

from recsys_pipeline import _batch
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import nn_modules, torch_core
from recsys_pipeline._graphs import index_backward
from recsys_pipeline._graphs.embeddings import ResultForm, form_of
from recsys_pipeline._graphs.snapshot import Snapshot

_LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_one_probe_at_a_time = threading.RLock()


class Probe(torch_core.TorchDispatchMode):
    """Finds the first `obstacle` to a capture, and each lookup's form. It changes no result.

    It also tells `snapshot` of each attribute of a module that `forward` reads.
    """

    def __init__(self, snapshot: Snapshot, device: torch.device) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self.finished = False
        self.lookups: list[ResultForm | None] = []  # None for a result that is never used
        self.distinct_gathers: set[Any] = set()
        self._snapshot, self._device = snapshot, device
        self._awaitables = contextlib.ExitStack()
        self._watched_thread: int | None = None
        self._unread: dict[int, nn.Module] = {}

    @contextlib.contextmanager
    def watching(self, root: nn.Module, skipped: Sequence[nn.Module]) -> Iterator[None]:
        """Watch `root.forward`, apart from the calls of `skipped`, which a graph stands in for."""
        self._unread = {id(module): module for module in skipped}
        self._snapshot.note_use(root, "forward")
        calls = [(module, functools.partial(self._unwatched, module)) for module in skipped]
        with (
            self._awaitables,
            overriding([(root, {"forward": functools.partial(self._watch, root.forward)})]),
            overriding((module, {nn_modules.WHOLE_CALL: call}) for module, call in calls),
        ):
            yield
        self.finished, self._unread = True, {}

    def _watch(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        before = _host_random_state()
        with self._hearing_of_reads(), self:
            result = forward(*args, **kwargs)
        if _host_random_state() != before:
            self._found("forward draws from Python's or NumPy's random numbers")
        return result

    @contextlib.contextmanager
    def _hearing_of_reads(self) -> Iterator[None]:
        def read(module: nn.Module, name: str) -> Any:
            if self._watched_thread == threading.get_ident() and id(module) not in self._unread:
                is_whole = name == "__dict__" and not _is_library(sys._getframe(1))
                with self._looking_away():
                    self._note_read(module, None if is_whole else name)
            return (outer or object.__getattribute__)(module, name)

        with _one_probe_at_a_time:
            outer = vars(nn.Module).get("__getattribute__")  # if a forward runs another pipeline
            self._watched_thread = threading.get_ident()
            nn.Module.__getattribute__ = read  # type: ignore[method-assign, assignment]
            try:
                yield
            finally:
                del nn.Module.__getattribute__
                if outer is not None:
                    nn.Module.__getattribute__ = outer  # type: ignore[method-assign]
                self._watched_thread = None

    def _note_read(self, module: nn.Module, name: str | None) -> None:
        if not nn_modules.is_set_up(module):  # `forward` is making it, as in `nn.ReLU()(x)`
            self._unread[id(module)] = module
            return
        for each in list(vars(module)) if name is None else [name]:
            self._snapshot.note_use(module, each)

    @contextlib.contextmanager
    def _looking_away(self) -> Iterator[None]:
        thread, self._watched_thread = self._watched_thread, None
        try:
            with torch_core.without_dispatch_modes():
                yield
        finally:
            self._watched_thread = thread

    def _unwatched(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with self._looking_away():
            result = nn_modules.call_with_hooks(module, *args, **kwargs)
        if isinstance(module, ShardedModule):
            ids = next(iter((*args, *kwargs.values())), None)
            note = functools.partial(self._note, len(self.lookups), ids)
            self.lookups.append(None)
            if isinstance(result, Awaitable):
                wait = functools.partial(note, result.wait)
                self._awaitables.enter_context(overriding([(result, {"wait": wait})]))
            else:
                note(lambda: result)
        return result

    def _note(self, index: int, ids: Any, wait: Callable[[], Any]) -> Any:
        with self._looking_away():
            result = wait()
            self.lookups[index] = form_of(result, ids)
        if self.lookups[index] is None:
            self._found(f"a sharded module returns a {type(result).__name__}, not embeddings alone")
        return result

    def _found(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        problem = not self.obstacle and _problem_with(func, (args, kwargs), result, self._device)
        if problem:
            self._found(f"forward {problem} ({func.overloadpacket} at {_callers_line()})")
        if func is torch.ops.aten.index.Tensor and args[0].requires_grad:
            key = index_backward.identify(*args)
            if key and index_backward.are_distinct(*args):
                self.distinct_gathers.add(key)
        return result


def _problem_with(op: Any, arguments: Any, result: Any, device: torch.device) -> str | None:
    inputs = _batch.tensors_in(_batch.walk(arguments))
    outputs = _batch.tensors_in(_batch.walk(result))
    if "c10d" in op.namespace:
        return "runs a collective"
    if torch.Tag.data_dependent_output in op.tags:
        return "reads a tensor's value on the host"
    if torch.Tag.dynamic_output_shape in op.tags and not _has_fixed_shape(op, inputs, arguments[1]):
        return "makes a tensor whose shape depends on values"
    from_host = [each for each in inputs if each.is_cpu and each.device != device]
    to_host = [each for each in outputs if each.is_cpu and each.device != device]
    if len(from_host) < len(inputs) and any(each.dim() for each in to_host):
        return "copies a tensor to the host"
    if op is torch.ops.aten.lift_fresh.default:
        return None if to_host else "makes a tensor from host data"
    if any(each.dim() or "copy" in op.name() for each in from_host):
        return "uses a CPU tensor"
    varies = (
        op.overloadpacket.__name__.endswith("_") or torch.Tag.nondeterministic_seeded in op.tags
    )
    if varies and outputs and len(to_host) == len(outputs):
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
    while frame.f_back and _is_library(frame):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def _is_library(frame: Any) -> bool:
    return frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS)
