"""One training or evaluation step as a CUDA graph, for one shape of batch.

A full graph includes the lookups, the dense forward and backward, the tables' update, the
all-reduce, clipping and the optimizer. What its `Scope` leaves out runs eagerly around the replay.
The replay then joins autograd as a single node, so that hooks and DDP work as usual.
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
from recsys_pipeline._graphs.gradients import GradientBuckets
from recsys_pipeline._graphs.index_backward import DistinctGathers
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.recording import Recorder, Uncapturable
from recsys_pipeline._graphs.shapes import BatchShape
from recsys_pipeline._graphs.stand_ins import StaticBatch, aliased, as_in_backward
from recsys_pipeline._graphs.static_ids import StaticIds, make_static
from recsys_pipeline._graphs.tbes import ModuleTBEs
from recsys_pipeline._graphs.update import CapturedUpdate, Optimization, UncapturableUpdate
from recsys_pipeline._model import split_result
from recsys_pipeline._overlap.prefetch import Call, Prefetch

# The names in `Report.outside_graph` of the parts of a step that are not lookups.
GRADIENTS, OPTIMIZER = "dense gradients", "optimizer"

StepResult = tuple[Tensor | None, object]  # The loss and the output.


@dataclass(frozen=True)
class Scope:
    """What a graph includes besides the dense forward and backward.

    Attributes:
        lookups: The names of the calls of sharded modules that it includes.
        gradients: Whether it averages the dense gradients and sets `.grad`, instead of autograd.
        optimization: The clipping and optimizer that it includes, if any.
    """

    lookups: frozenset[str] = frozenset()
    gradients: bool = False
    optimization: Optimization | None = None


class _Replayed(torch.autograd.Function):
    """Gives autograd the gradients of `inputs`, which the replay has already computed."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, grads: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.grads = grads
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None  # Autograd would copy a gradient that is kept here.
        return None, None, *grads


class StepGraph:
    """A captured step. Constructing it captures, and runs none of the model's kernels.

    Args:
        parts: The model.
        shape: What is known about batches of this shape.
        prefetch: One such batch, with its input dists' results.
        scope: What to include.
        recorder: Makes the capture.
        training: Whether to capture backward too.

    Attributes:
        left_out: The parts of `scope` that could not be included, each with the reason.
        update: The captured clipping and optimizer, if any.
        unreduced: The DDP that a replay bypasses without averaging the gradients, if any.
        has_collectives: Whether the graph may include collectives.

    Raises:
        Uncapturable: If a replay would not do what the eager step does.
    """

    def __init__(
        self,
        parts: ModelParts,
        shape: BatchShape,
        prefetch: Prefetch,
        scope: Scope,
        recorder: Recorder,
        training: bool,
    ) -> None:
        self.scope, self._training = scope, training
        self.left_out: dict[str, str] = {}
        self.update: CapturedUpdate | None = None
        bypassed = parts.ddp if scope.gradients else None
        # Accumulated gradients are averaged after the group's last replay.
        self.unreduced = bypassed if parts.accumulate > 1 else None
        self.gradients = GradientBuckets(None if self.unreduced else bypassed)
        self._batch = StaticBatch(prefetch)
        self._ids: dict[str, StaticIds] = {}
        self._embeddings: dict[str, StaticEmbeddings] = {}
        self._counters: list[StepCounter] = []
        self._tbes: list[ReplayableLookup] = []
        modules = parts.dense_modules()
        for call in prefetch.lookups:
            name, spec, capacities = call.name, shape.specs[call.name], shape.capacity_of(call.name)
            if spec and name in scope.lookups:
                context, received = prefetch.results[call]
                self._ids[name] = make_static(call.module, context, received, spec, capacities)
                module_tbes = ModuleTBEs(call.module)
                self._counters += module_tbes.step_counters()
                self._tbes += module_tbes.tbes
                modules += module_tbes.inner_modules
            elif spec:
                self._embeddings[name] = StaticEmbeddings(name, spec, capacities)
        if scope.optimization is not None:
            try:
                self.update = CapturedUpdate(scope.optimization, parts.parameters)
            except UncapturableUpdate as reason:
                self.left_out[OPTIMIZER] = str(reason)
        self._host_rows = [*filter(None, map(host_rows, modules))]
        # A leaf that the embeddings of lookups outside the graph depend on, for their gradients.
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
                self._backward(parts.scaled_loss(loss), anchor, aliases, parts)
            for ids in self._ids.values():
                ids.clear()
        self._output = _batch.map_tensors(output, Tensor.detach)
        self.gradients.release()
        for embeddings in self._embeddings.values():
            embeddings.release_gradients()

    def _forward(
        self, parts: ModelParts, shape: BatchShape, anchor: Tensor
    ) -> tuple[Tensor, object]:
        # Allocated first, so that no kernel of the graph writes there before they are read.
        results = {name: static.allocate(anchor) for name, static in self._embeddings.items()}

        def look_up(call: Call) -> object:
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

    def replay(self, prefetch: Prefetch) -> StepResult:
        """Copy the batch of `prefetch` in, run the lookups that are left out, and launch the graph.

        Returns:
            The loss, or None if nothing outside the graph needs a backward pass, and a copy of the
            model's output. In training, call `finish` after that backward.
        """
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
        trained: list[tuple[Tensor, Tensor]] = []
        for name, embeddings in self._embeddings.items():
            trained += embeddings.fill(pending.pop(name))
        if self.update is not None:
            self.update.before_replay()
        for rows in self._host_rows:
            rows.before_replay()
        self._graph.replay()
        for counter in self._counters:
            counter.count_replayed_step()
        for tbe in self._tbes:
            tbe.after_replay()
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

    def _copy_out(self) -> tuple[object, list[Tensor]]:
        """Copy the output and the dense gradients to memory that no later replay overwrites."""
        copies: list[Copy] = []

        def copy(tensor: Tensor) -> Tensor:
            copies.append((fresh := torch.empty_like(tensor), tensor))
            return fresh

        result = _batch.map_tensors(self._output, copy), self.gradients.copy_out(copy)
        copy_all(copies)
        return result

    def finish(self) -> None:
        """End a replayed training batch: finish the optimizer's step, and set or add to `.grad`."""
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
    """Return the `id` of each leaf tensor that the backward of `loss` would reach."""
    leaves, seen, pending = set(), set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
    return leaves
