"""CUDA graphs on a CPU, so that the pipeline's choices are tested without a GPU.

As on a GPU, a capture changes no tensor, and a replay runs no Python of the model: it repeats the
recorded operators on the same memory. Streams, memory pools and CUDA's refusals are not simulated.
"""

import contextlib
import functools
import inspect
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from recsys_kernels._cpu.backend import CpuBackend
from recsys_kernels._triton import steps
from recsys_kernels._triton.backend import TritonBackend
from recsys_pipeline._compat import dynamo, group_shutdown, torch_core
from recsys_pipeline._graphs import recording

_capturing = []
_wait = dist.Work.wait


def is_in_use():
    """Return whether this runs inside `simulating`."""
    return recording.Recorder is _Recorder


@contextlib.contextmanager
def simulating():
    """Make the pipelines that start inside the block capture simulated graphs."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(recording, "Recorder", _Recorder))
        patches.enter_context(mock.patch.object(torch_core, "unowned_alias", lambda each: each))
        patches.enter_context(without_inductor())  # A simulated graph cannot record its kernels.
        for name in (
            "forward",
            "weight_gradient",
            "update",
            "gradient",
            "find_rows",
            "assign_rows",
        ):
            kernel = functools.partialmethod(_as_one_kernel, getattr(CpuBackend, name))
            patches.enter_context(mock.patch.object(CpuBackend, name, kernel))
        kernel = functools.partialmethod(_forward_only_in_replays, TritonBackend.forward)
        patches.enter_context(mock.patch.object(TritonBackend, "forward", kernel))
        for name in ("update", "find_rows", "assign_rows"):
            kernel = functools.partialmethod(_only_in_replays, getattr(TritonBackend, name))
            patches.enter_context(mock.patch.object(TritonBackend, name, kernel))
        yield


def without_inductor():
    """Return a context in which `compile=True` traces as ever, and then runs torch's operators."""
    return mock.patch.object(dynamo, "inductor", _without_kernels)


def _without_kernels(graph, inputs, changes):
    with torch._functorch.config.patch(backward_pass_autocast="off"):
        return aot_autograd(fw_compiler=boxed_nop, decompositions=changes.decompositions)(
            graph, inputs
        )


def _only_in_replays(backend, method, *args):
    """Record a Triton kernel without running it, since its changes to a cache cannot be undone."""
    if _capturing:
        return _capturing[0].record_without_running(functools.partial(method, backend), args)
    return method(backend, *args)


def _forward_only_in_replays(backend, method, *args):
    """As `_only_in_replays`, but allocate the results, which each replay then fills."""
    if not _capturing:
        return method(backend, *args)

    def forward_into(results, *args):
        with mock.patch.object(steps, "allocate", return_value=results):
            method(backend, *args)

    _, shape, _, _, weights, *_, training = args
    results = backend.allocate(shape, weights is not None, training)
    _capturing[0].record_without_running(forward_into, (results, *args))
    return results


def _as_one_kernel(backend, method, *args):
    """Record a CPU lookup as one operator. Unlike a GPU's, it reads its ids in Python."""
    if not _capturing:
        return method(backend, *args)
    with _disable_current_modes():
        return _capturing[0].record(functools.partial(method, backend), args, {})


def _wait_unless_recorded(work, *timeout):
    """Collectives end as they are recorded, and a second wait would have gloo copy again. The
    host's own messages are not recorded."""
    is_hosts = inspect.currentframe().f_back.f_globals["__name__"].endswith("._common.channel")
    return _wait(work, *timeout) if is_hosts else True


class _Recorder:
    def __init__(self, device):
        self._device, self.was_freed = device, False

    def side_by_side(self, first, second):
        first()
        second()

    def free(self):
        self.was_freed = True

    @contextlib.contextmanager
    def capturing(self, has_collectives):
        graph = _Graph(has_collectives)
        _capturing.append(graph)
        torch.clear_autocast_cache()
        guard = group_shutdown.guarding(graph, self._device, self.free)
        try:
            with (
                guard if has_collectives else contextlib.nullcontext(),
                torch.random.fork_rng([]),
                mock.patch.object(dist.Work, "wait", _wait_unless_recorded),
                graph,
            ):
                yield graph
        finally:
            _capturing.clear()
            torch.clear_autocast_cache()
            graph.undo()


class _Graph(TorchDispatchMode):
    def __init__(self, has_collectives):
        super().__init__()
        self._has_collectives = has_collectives
        self._calls, self._originals = [], {}

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        if name == "lift_fresh":  # A constant, which each replay must start from.
            return self.record(torch.clone, args, {})
        if operator.is_view or torch.Tag.inplace_view in operator.tags or "record_function" in name:
            return operator(*args, **kwargs)
        if "empty" in name:
            return operator(*args, **kwargs).zero_()
        assert self._has_collectives or operator.namespace != "c10d"
        return self.record(operator, args, kwargs)

    def record(self, function, args, kwargs):
        for storage in (each.untyped_storage() for each in _tensors((args, kwargs))):
            if storage.data_ptr() not in self._originals:
                self._originals[storage.data_ptr()] = storage, storage.clone()
        result = _finished(function(*args, **kwargs))
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, _tensors(result)))
        self._calls.append((function, *given))
        return result

    def record_without_running(self, function, args):
        self._calls.append(
            (function, tree_map_only(torch.Tensor, torch.Tensor.detach, args), {}, [])
        )

    def undo(self):
        for storage, original in self._originals.values():
            storage.copy_(original)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, outputs in self._calls:
                results = _tensors(_finished(function(*args, **kwargs)))
                for output, result in zip(outputs, results, strict=True):
                    if output.data_ptr() != result.data_ptr():
                        output.copy_(result)


def _tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def _finished(result):
    for each in tree_leaves(result):
        if isinstance(each, torch.ScriptObject):
            _wait(dist.Work.unbox(each))
    return result
