"""One CUDA graph of a model's dense forward and backward, for one shape of batch.

Id transforms stay outside it, and so do lookups unless `StaticIds` are given. They run first, as
ordinary Python with all their hooks, and their results are copied in. The graph then joins autograd
as a single node, so DDP, gradient hooks and the embedding backward work as they do without it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed.types import Awaitable
from torchrec.sparse.jagged_tensor import KeyedTensor

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind
from recsys_pipeline._compat import (
    kjts,
    nn_modules,
    sharded,
    torch_core,
)
from recsys_pipeline._graphs.index_backward import DistinctGathers
from recsys_pipeline._graphs.probe import PooledSpec, Probe
from recsys_pipeline._graphs.recording import capturing
from recsys_pipeline._graphs.static_ids import StaticIds
from recsys_pipeline._model import split_result
from recsys_pipeline._overlap.calls import Call
from recsys_pipeline._overlap.prefetch import Prefetch
from recsys_pipeline._patching import overriding


class Uncapturable(Exception):
    """Its message completes "CUDA graphs are not in use: ..."."""


def _fixed_tensors(nodes: dict[str, Any]) -> dict[str, torch.Tensor]:
    """The inputs that a graph may read: all but the ids and weights of jagged tensors."""
    tensors = {}
    for path, node in nodes.items():
        kind = _batch.kind_of(node)
        tensor = kjts.bag_sizes(node) if kind is Kind.KJT else node
        if kind in (Kind.TENSOR, Kind.KJT) and tensor is not None:
            tensors[path] = tensor
    return tensors


def _static_twin(node: Any) -> Any:
    kind = _batch.kind_of(node)
    if kind is Kind.TENSOR:
        return node.clone()
    return kjts.seal(node) if kind is Kind.KJT else _batch.DESCEND


class _PooledInput(torch.autograd.Function):
    """Pooled embeddings as the graph sees them: memory that is filled before each replay.

    Unlike a leaf, it is freed after its last use, so the rest of the graph can reuse the memory.
    """

    @staticmethod
    def forward(ctx: Any, anchor: torch.Tensor, spec: PooledSpec, grad: list[Any]) -> torch.Tensor:
        ctx.grad = grad
        return torch.empty(spec.shape, dtype=spec.dtype, device=anchor.device)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[None, None, None]:
        ctx.grad.append(grad)
        return None, None, None


class _Replayed(torch.autograd.Function):
    """Hands autograd the gradients that the replay has already computed.

    The first input gets none. It lets the loss have a backward when only tables are trained.
    """

    @staticmethod
    def forward(ctx: Any, loss: torch.Tensor, grads: list[torch.Tensor], *inputs: Any) -> Any:
        ctx.grads = grads
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> Any:
        # New tensor objects, which autograd takes as `.grad` without copying.
        return None, None, None, *[grad.detach() for grad in ctx.grads]


class DenseGraph:
    def __init__(
        self,
        root: nn.Module,
        dense_modules: Sequence[nn.Module],
        prefetch: Prefetch,
        probe: Probe,
        ids: StaticIds | None,
        training: bool,
        stream: torch.cuda.Stream,
        pool: Any,
    ) -> None:
        """Capture `root` for batches shaped like `prefetch`'s. No kernel of the model runs."""
        self._training, self.ids = training, ids
        batch = _batch.rebuild(prefetch.nodes["batch"], _static_twin)
        nodes = _batch.walk(batch)
        results: dict[str, Any] = {}
        for name, output in prefetch.transformed.items():
            results[name] = _batch.rebuild(output, _static_twin)
            nodes.update(_batch.walk(results[name], f"{name}()"))
        self._inputs = _fixed_tensors(nodes)
        self._pooled: dict[str, tuple[PooledSpec, torch.Tensor]] = {}
        self._grads: list[torch.Tensor] = []
        self._trained_lookups: list[str] = []
        self._parameters: list[nn.Parameter] = []
        self._graph = torch.cuda.CUDAGraph()

        self._anchor = anchor = torch.zeros((), device=stream.device, requires_grad=True)
        lookups = [call.name for call in prefetch.calls if call.is_lookup]
        pooled_grads: dict[str, list[torch.Tensor]] = {name: [] for name in lookups}
        gathers = probe.distinct_gathers

        def answer(call: Call) -> Any:
            return ids.look_up(call) if ids and call.is_lookup else results.pop(call.name)

        with (
            _aliased_parameters([*dense_modules, *(ids.kernels if ids else ())]) as aliases,
            _standing_in(prefetch.calls, nodes, answer),
            capturing(self._graph, stream, pool),
        ):
            # Allocated first, so that no kernel of the graph writes there before they are read.
            for name, spec in () if ids else zip(lookups, probe.lookups, strict=True):
                results[name] = spec and self._allocate_pooled(
                    name, spec, anchor, pooled_grads[name]
                )
            with DistinctGathers(gathers) if gathers else contextlib.nullcontext():
                loss, self._output = split_result(root.forward(batch), training)
            if training:
                loss = loss.sum() if loss.dim() else loss
                self._capture_backward(loss, anchor, aliases, pooled_grads)
        self._loss = loss.detach() if training else None
        _check_output(self._output)
        self._output = _batch.map_tensors(self._output, torch.Tensor.detach)
        self._grad_addresses = {grad.data_ptr() for grad in self._grads}
        # The embeddings' gradients are spent within their step, so other graphs may reuse the room.
        trained = len(self._trained_lookups)
        self._grads[:trained] = map(torch_core.unowned_alias, self._grads[:trained])

    def _allocate_pooled(
        self, name: str, spec: PooledSpec, anchor: torch.Tensor, grad: list[Any]
    ) -> Any:
        values = _PooledInput.apply(anchor if spec.requires_grad else anchor.detach(), spec, grad)
        self._pooled[name] = (spec, torch_core.unowned_alias(values.detach()))
        return sharded.ReadyOutput(KeyedTensor(spec.keys, spec.widths, values))

    def _capture_backward(
        self,
        loss: torch.Tensor,
        anchor: torch.Tensor,
        aliases: dict[nn.Parameter, torch.Tensor],
        pooled_grads: dict[str, list[torch.Tensor]],
    ) -> None:
        leaves = [*aliases.values(), anchor]
        if not _leaves_of(loss) <= {id(leaf) for leaf in leaves}:
            raise Uncapturable("the loss depends on a trainable tensor that no dense module owns")
        with (
            torch.autocast("cuda", enabled=False),
            torch.autograd.set_multithreading_enabled(False),
        ):
            grads = torch.autograd.grad(loss, leaves, allow_unused=True)
        self._trained_lookups = [name for name, grad in pooled_grads.items() if grad]
        found = [pooled_grads[name].pop().contiguous() for name in self._trained_lookups]
        for parameter, grad in zip(aliases, grads, strict=False):
            if grad is not None:
                self._parameters.append(parameter)
                found.append(grad)
        storages: set[int] = set()
        for grad in found:
            if grad.is_sparse:
                raise Uncapturable("a dense module has sparse gradients")
            # Clipping changes gradients in place, so no two may share memory.
            storage = grad.untyped_storage().data_ptr()
            self._grads.append(grad.clone() if storage in storages else grad)
            storages.add(storage)

    def move_gradients_out(self) -> None:
        """Copy any gradient that was not cleared, since the next replay of any graph spoils it."""
        for parameter in self._parameters:
            if parameter.grad is not None and parameter.grad.data_ptr() in self._grad_addresses:
                parameter.grad = parameter.grad.clone()

    def replay(self, prefetch: Prefetch) -> tuple[torch.Tensor | None, Any]:
        inputs = _fixed_tensors(prefetch.nodes)
        pending = {}
        for call in prefetch.calls:
            if self.ids is None or not call.is_lookup:
                args, kwargs = call.resolve(prefetch.nodes)
                pending[call.name] = call.module(*args, **kwargs)
        with torch.no_grad():
            if self.ids is not None:
                self.ids.refill(prefetch)
            for path, tensor in inputs.items():
                self._inputs[path].copy_(tensor)
        pooled = {name: self._fill_pooled(name, pending.pop(name)) for name in self._pooled}
        self._graph.replay()
        output = _batch.map_tensors(self._output, torch.clone)
        if not self._training:
            return None, output
        trained = [*(pooled[name] for name in self._trained_lookups), *self._parameters]
        return _Replayed.apply(self._loss, self._grads, self._anchor, *trained), output

    def _fill_pooled(self, name: str, result: Any) -> torch.Tensor:
        spec, static = self._pooled[name]
        values = (result.wait() if isinstance(result, Awaitable) else result).values()
        if values.shape != spec.shape:
            raise RuntimeError(f"{name} returned {values.shape}, but {spec.shape} was captured")
        static.copy_(values.detach())
        return values


def _check_output(output: Any) -> None:
    for path, node in _batch.walk(output, "output").items():
        if _batch.kind_of(node) in (Kind.OPAQUE, Kind.KJT):
            raise Uncapturable(f"{path} is a {type(node).__name__}, which a replay cannot refill")


def _leaves_of(loss: torch.Tensor) -> set[int]:
    leaves, seen, pending = set(), set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
    return leaves


@contextlib.contextmanager
def _aliased_parameters(modules: Sequence[nn.Module]) -> Iterator[dict[nn.Parameter, torch.Tensor]]:
    """Swap each trainable parameter for a new leaf over the same memory.

    The real ones' gradient accumulators belong to the compute stream and carry DDP's hooks, and a
    capture may touch neither.
    """
    aliases: dict[nn.Parameter, torch.Tensor] = {}
    swapped = []
    for slots in map(nn_modules.parameter_slots, modules):
        for name, parameter in slots.items():
            if parameter is not None and parameter.requires_grad:
                slots[name] = aliases.setdefault(parameter, nn.Parameter(parameter.detach()))
                swapped.append((slots, name, parameter))
    try:
        yield aliases
    finally:
        for slots, name, parameter in swapped:
            slots[name] = parameter


@contextlib.contextmanager
def _standing_in(
    calls: Sequence[Call], nodes: dict[str, Any], result_of: Callable[[Call], Any]
) -> Iterator[None]:
    """Answer `calls` with `result_of`, provided that the model makes exactly those."""
    expected = list(calls)
    different = Uncapturable("forward calls its sharded modules differently from step to step")

    def answer(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = expected.pop(0) if expected else None
        if call is None or call.module is not module or not call.matches(nodes, args, kwargs):
            raise different
        return result_of(call)

    modules = dict.fromkeys(call.module for call in calls)
    answers = [(module, functools.partial(answer, module)) for module in modules]
    with overriding(nn_modules.WHOLE_CALL, answers):
        yield
    if expected:
        raise different
