"""One training or evaluation step as a CUDA graph, for one shape of batch.

At its fullest it holds the lookups, the dense forward and backward, the tables' update, the
all-reduce, clipping and the optimizer. What a `Scope` leaves out runs as ordinary Python around the
replay, which joins autograd as a single node, so that hooks and DDP work as they do without it.
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind
from recsys_pipeline._common.contracts import (
    ReplayableLookup,
    StepCounter,
    held_gradient,
    host_rows,
)
from recsys_pipeline._graphs.copying import Copy, copy_all
from recsys_pipeline._graphs.embeddings import StaticEmbeddings
from recsys_pipeline._graphs.gradients import Gradients
from recsys_pipeline._graphs.index_backward import DistinctGathers
from recsys_pipeline._graphs.kernels import Kernels
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.recording import Recorder, Uncapturable
from recsys_pipeline._graphs.shapes import Shape
from recsys_pipeline._graphs.standing_in import StaticBatch, aliased, as_in_backward
from recsys_pipeline._graphs.static_ids import StaticIds, make_static
from recsys_pipeline._graphs.update import Optimization, Outside, Update
from recsys_pipeline._model import split_result
from recsys_pipeline._overlap.prefetch import Call, Prefetch

GRADIENTS, OPTIMIZER = "dense gradients", "optimizer"


@dataclass(frozen=True)
class Scope:
    """What a graph holds besides the dense forward and backward."""

    lookups: frozenset[str] = frozenset()
    gradients: bool = False  # Whether it averages them and sets `.grad`, in place of autograd.
    optimization: Optimization | None = None


class _Replayed(torch.autograd.Function):
    """Hands autograd the gradients that the replay has already computed."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *inputs: Tensor) -> Any:
        ctx.grads = grads
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        grads, ctx.grads = ctx.grads, None  # Autograd takes them as `.grad` if nothing else has.
        return None, None, *grads


class StepGraph:
    def __init__(
        self,
        parts: ModelParts,
        shape: Shape,
        prefetch: Prefetch,
        scope: Scope,
        recorder: Recorder,
        training: bool,
    ) -> None:
        """Capture a step on batches shaped like `prefetch`'s. No kernel of the model runs."""
        self.scope, self._training = scope, training
        self.left_out: dict[str, str] = {}
        self.update: Update | None = None
        bypassed = parts.ddp if scope.gradients else None
        # Accumulated gradients are averaged after the group's last replay.
        self.unreduced = bypassed if parts.accumulate > 1 else None
        self.gradients = Gradients(None if self.unreduced else bypassed)
        self._batch = StaticBatch(prefetch)
        self._ids: dict[str, StaticIds] = {}
        self._embeddings: dict[str, StaticEmbeddings] = {}
        self._counters: list[StepCounter] = []
        self._kernels: list[ReplayableLookup] = []
        modules = parts.dense_modules()
        for call in prefetch.lookups:
            name, form, sizes = call.name, shape.forms[call.name], shape.room_for(call.name)
            if form and name in scope.lookups:
                context, received = prefetch.results[call]
                self._ids[name] = make_static(call.module, context, received, form, sizes)
                kernels = Kernels(call.module)
                self._counters += kernels.step_counters()
                self._kernels += kernels.all
                modules += kernels.inner_modules
            elif form:
                self._embeddings[name] = StaticEmbeddings(name, form, sizes)
        if scope.optimization is not None:
            try:
                self.update = Update(scope.optimization, parts.parameters)
            except Outside as reason:
                self.left_out[OPTIMIZER] = str(reason)
        self._host_rows = [*filter(None, map(host_rows, modules))]
        anchor = torch.zeros((), device=parts.device, requires_grad=True)
        self.has_collectives = bool(parts.collectives and (scope.lookups or scope.gradients))

        with contextlib.ExitStack() as capture:
            for counter in dict.fromkeys(self._counters):
                capture.enter_context(counter.uncounted())
            self._held_passes = [
                capture.enter_context(held.recording())
                for held in dict.fromkeys(map(held_gradient, modules))
                if held is not None and held.is_on
            ]
            aliases = capture.enter_context(aliased(modules))
            self._graph = capture.enter_context(recorder.capturing(self.has_collectives))
            loss, output = self._forward(parts, shape, anchor)
            if training:
                self._backward(parts.share_of(loss), anchor, aliases, parts)
            for ids in self._ids.values():
                ids.clear()
        self._output = _batch.map_tensors(output, Tensor.detach)
        self.gradients.release()
        for embeddings in self._embeddings.values():
            embeddings.release_gradients()

    def _forward(self, parts: ModelParts, shape: Shape, anchor: Tensor) -> tuple[Any, Any]:
        # Allocated first, so that no kernel of the graph writes there before they are read.
        results = {name: each.allocate(anchor) for name, each in self._embeddings.items()}

        def look_up(call: Call) -> Any:
            ids = self._ids.get(call.name)
            return results.pop(call.name, None) if ids is None else ids.look_up()

        gathers = shape.distinct_gathers
        with DistinctGathers(gathers) if gathers else contextlib.nullcontext():
            loss, output = split_result(self._batch.forward(parts.root, look_up), self._training)
        for path, node in _batch.walk(output, "output").items():
            if _batch.kind_of(node) in (Kind.OPAQUE, Kind.KJT):
                kind = type(node).__name__
                raise Uncapturable(f"{path} is a {kind}, which a replay cannot refill")
        return loss, output

    def _backward(
        self, loss: Tensor, anchor: Tensor, aliases: dict[Tensor, Tensor], parts: ModelParts
    ) -> None:
        leaves = [*aliases.values(), anchor]
        if not _leaves_of(loss) <= {id(leaf) for leaf in leaves}:
            raise Uncapturable("the loss depends on a trainable tensor that no dense module owns")
        self._loss = loss.detach()
        dense = {parameter: aliases[parameter] for parameter in parts.parameters}
        with as_in_backward(parts.device):
            with self.gradients.collecting(dense):
                loss.backward(inputs=leaves)
            if self.update is not None:
                with torch.no_grad():
                    self.update.capture(dense)

    def replay(self, prefetch: Prefetch) -> tuple[Tensor | None, Any]:
        """The loss, if anything outside the graph needs its backward, and the model's output."""
        copies, pending = list(self._batch.copies(prefetch)), {}
        for call in prefetch.calls:
            if call.name in self._ids:
                copies += self._ids[call.name].copies(*prefetch.results.pop(call))
            elif call.is_lookup:
                args, kwargs = call.resolve(prefetch.nodes)
                pending[call.name] = call.module(*args, **kwargs)
            else:
                del prefetch.results[call]
        copy_all(copies)
        trained = [pair for n, e in self._embeddings.items() for pair in e.fill(pending.pop(n))]
        if self.update is not None:
            self.update.before_replay()
        for rows in self._host_rows:
            rows.before_replay()
        self._graph.replay()
        for counter in self._counters:
            counter.count_replayed_step()
        for kernel in self._kernels:
            kernel.after_replay()
        for passes in self._held_passes:
            for add_pass in passes:
                add_pass()
        output, self._grads = self._copy_out()
        if not self.scope.gradients:
            trained += zip(self.gradients.parameters, self._grads, strict=True)
            self._grads = []
        if not trained:
            return None, output
        inputs, grads = zip(*trained, strict=True)
        return _Replayed.apply(self._loss, grads, *inputs), output

    def _copy_out(self) -> tuple[Any, list[Tensor]]:
        """The output and the dense gradients, in memory that no later replay overwrites."""
        copies: list[Copy] = []

        def copy(tensor: Tensor) -> Tensor:
            copies.append((fresh := torch.empty_like(tensor), tensor))
            return fresh

        result = _batch.map_tensors(self._output, copy), self.gradients.copy_out(copy)
        copy_all(copies)
        return result

    def finish(self) -> None:
        """End a replayed training batch, after the backward of what was outside the graph."""
        if self.update is not None:
            self.update.after_replay()
        grads, self._grads = self._grads, []
        totals, added = [], []
        for parameter, grad in zip(self.gradients.parameters, grads, strict=False):
            if (total := parameter.grad) is None:
                parameter.grad = grad
            else:
                totals.append(total)
                added.append(grad)
        if totals:
            torch._foreach_add_(totals, added)


def _leaves_of(loss: Tensor) -> set[int]:
    leaves, seen, pending = set(), set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
    return leaves
