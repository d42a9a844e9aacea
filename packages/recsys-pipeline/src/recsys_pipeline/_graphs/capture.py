"""One training or evaluation step as a CUDA graph, for one way through forward.

A full graph includes the lookups, the dense forward and backward, the tables' update, the
all-reduce, clipping and the optimizer. What its `Scope` leaves out runs eagerly around the replay.
The replay then joins autograd as a single node, so that hooks and DDP work as usual.
"""

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec.distributed.embedding_types import KJTList

from recsys_pipeline import _batch
from recsys_pipeline._batch import Kind, Nodes
from recsys_pipeline._common.contracts import dynamic_rows, held_gradient, host_rows
from recsys_pipeline._compat import nn_modules
from recsys_pipeline._compile.split_backward import SplitBackward
from recsys_pipeline._compile.unused_outputs import leaves_of
from recsys_pipeline._graphs import buffers, compiled, stand_ins
from recsys_pipeline._graphs.buffers import KeyedBuffer
from recsys_pipeline._graphs.exchange import DeviceCounts, Distributed, distribute
from recsys_pipeline._graphs.gradients import GradientBuckets
from recsys_pipeline._graphs.handover import Handover
from recsys_pipeline._graphs.id_graph import IdGraph
from recsys_pipeline._graphs.lookups import remapper_inputs, remapper_root
from recsys_pipeline._graphs.obstacles import Obstacle, Uncapturable
from recsys_pipeline._graphs.outside import OutsideResult
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.probe import cannot_refill, result_root
from recsys_pipeline._graphs.readiness import OPTIMIZER, Ready
from recsys_pipeline._graphs.recording import Recorder
from recsys_pipeline._graphs.rewrites import Rewrites
from recsys_pipeline._graphs.update import CapturedUpdate, Optimization, UncapturableUpdate
from recsys_pipeline._model import split_result
from recsys_pipeline._overlap import results
from recsys_pipeline._overlap.prefetch import Call, Prefetch, Ref

StepResult = tuple[Tensor | None, object]  # The loss and the output.


@dataclass(frozen=True)
class Scope:
    """What a graph includes besides the dense forward and backward.

    Attributes:
        lookups: The names of the calls of sharded modules that it includes.
        ids: The graph of their input dists, or None if it includes those too.
        gradients: Whether it averages the dense gradients and sets `.grad`, instead of autograd.
        optimization: The clipping and optimizer that it includes, if any.
    """

    lookups: frozenset[str] = frozenset()
    ids: IdGraph | None = None
    gradients: bool = False
    optimization: Optimization | None = None


class _Splits(NamedTuple):
    """Where a captured backward pauses."""

    embeddings: SplitBackward  # After compiled layers.
    updates: SplitBackward  # Before the tables' update, beside which the dense one then runs.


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
        step: A step to capture.
        prefetch: That step's batch.
        scope: What to include.
        recorder: Makes the capture.
        training: Whether to capture backward too.

    Attributes:
        left_out: The parts of `scope` that could not be included, each with the reason.
        outside: The result of each lookup that is left out, by the name of its call.
        update: The captured clipping and optimizer, if any.
        bypassed: The DDPs whose work a replay does.
        unreduced: Those of them whose gradients it leaves to be averaged later.
        has_collectives: Whether the graph may include collectives.
        is_compiled: Whether its dense layers have compiled code.

    Raises:
        Uncapturable: If a replay would not do what the eager step does.
    """

    def __init__(
        self,
        parts: ModelParts,
        step: Ready,
        prefetch: Prefetch,
        scope: Scope,
        recorder: Recorder,
        training: bool,
    ) -> None:
        self.scope, self._training, self.entry = scope, training, step.trace.entry
        self.left_out: dict[str, str] = {}
        self.update: CapturedUpdate | None = None
        self.has_collectives = bool(parts.collectives and (scope.lookups or scope.gradients))
        ddps, parameters = step.ddps_and_parameters(parts, scope.lookups)
        self.bypassed = ddps if scope.gradients else []
        # Accumulated gradients are averaged after the group's last replay.
        self.unreduced = self.bypassed if parts.accumulate > 1 else []
        self.gradients = GradientBuckets([] if self.unreduced else self.bypassed)
        if scope.optimization is not None:
            try:
                self.update = CapturedUpdate(scope.optimization, parameters)
            except UncapturableUpdate as reason:
                self.left_out[OPTIMIZER] = str(reason)

        inside = [call for call in prefetch.lookups if call.name in scope.lookups]
        lookups = [step.lookups[call.name] for call in inside]
        modules = [*parts.dense_modules(), *(each for lookup in lookups for each in lookup.modules)]
        self._counters = [counter for lookup in lookups for counter in lookup.counters]
        self._tbes = [tbe for lookup in lookups for tbe in lookup.tbes]
        self._host_rows = [*filter(None, map(host_rows, modules))]
        self._remapping = {call.name: step.lookups[call.name].remapper for call in inside}
        self._allocate(step, inside, prefetch, parts.device)
        trace = step.trace
        rewrites = Rewrites(parts.device, trace.answers, trace.has_padding, trace.distinct_gathers)
        self._constants = rewrites.uploads
        self.is_compiled = step.is_compiled(parts)
        if self.is_compiled:
            buffers.fill(self._inputs, step.nodes)
            compiled.rehearse(parts, step, lambda own: self._read_inputs(step, own, {}), training)

        self._handover = Handover(parts.device)
        with contextlib.ExitStack() as capture:
            for counter in dict.fromkeys(self._counters):
                capture.enter_context(counter.uncounted())
            self._held_passes = [
                capture.enter_context(held.recording())
                for held in dict.fromkeys(map(held_gradient, modules))
                if held is not None and held.is_on
            ]
            self._id_maps = [
                (maps, capture.enter_context(maps.recording()))
                for maps in filter(None, map(dynamic_rows, dict.fromkeys(modules)))
            ]
            aliases = capture.enter_context(stand_ins.aliased(modules))
            self._graph = capture.enter_context(recorder.capturing(self.has_collectives))
            capture.callback(self.gradients.wait)  # After a failure too, or it could not end.
            self._handover.capture_inputs(self._targets())
            splits = _Splits(SplitBackward(), SplitBackward())
            loss, output = self._forward(parts, step, prefetch, rewrites, splits)
            outputs: list[Tensor] = []
            self._build_output = _builder(output, outputs)
            self._output_count = len(outputs)
            if training:
                with rewrites.in_backward(self.is_compiled), stand_ins.as_in_backward(parts.device):
                    self._backward(parts, parts.scaled_loss(loss), aliases, parameters, splits)
                    recorder.side_by_side(
                        lambda: self._end(outputs),
                        lambda: splits.updates.finish([*aliases.values()]),
                    )
            else:
                self._end(outputs)
        if self.update is not None:
            self.update.capture_wrapped(recorder)
        self.gradients.release()
        if self.update is not None:
            self.update.use_gradients(self.gradients.in_place())
        for result in self.outside.values():
            result.release_gradients()

    def _allocate(
        self, step: Ready, inside: list[Call], prefetch: Prefetch, device: torch.device
    ) -> None:
        """Find the buffers of the inputs, and of the results of the lookups that are left out."""
        with_ids = set(step.trace.with_ids)
        for call in inside:
            if call.remaps_ids:
                with_ids |= {at for at in step.nodes if at.startswith(remapper_root(call.name))}
            elif self.scope.ids is None:
                with_ids.add(call.paths[0])
        with torch.inference_mode(False):
            self._inputs = buffers.input_buffers(step.shape, step.nodes, with_ids, device)
            self.outside = {
                call.name: OutsideResult(call, step.shape, step.trace, device)
                for call in prefetch.lookups
                if call not in inside
            }

    def _targets(self) -> list[Tensor]:
        """Return the tensors that each replay fills."""
        ids = [] if self.scope.ids is None else [self.scope.ids.handed_over]
        outside = [target for result in self.outside.values() for target in result.targets]
        return [*buffers.targets(self._inputs), *ids, *outside]

    def _read_inputs(self, step: Ready, rewrites: Rewrites, reads: dict[str, str | None]) -> Nodes:
        """Return the stand-ins for the batch and for the id transforms' outputs."""

        def replace(path: str, node: object) -> object:
            buffer = self._inputs.get(path)
            if not isinstance(buffer, KeyedBuffer):
                return copy.copy(node) if buffer is None else buffer.read()
            return buffer.read().laid_out() if path in step.trace.with_ids else buffer.sealed()

        # Dynamo inspects what it passes on, which a `Passenger` would take for a use.
        passengers = step.shape.passengers, None if self.is_compiled else reads
        nodes: Nodes = {}
        with rewrites.in_lookup():
            for root in step.roots:
                nodes |= stand_ins.substitute(step.nodes, root, replace, *passengers)
        return nodes

    def _forward(
        self,
        parts: ModelParts,
        step: Ready,
        prefetch: Prefetch,
        rewrites: Rewrites,
        splits: _Splits,
    ) -> tuple[Tensor, object]:
        reads: dict[str, str | None] = {}
        pending: dict[int, object] = {}

        def wait_in_lookup(awaitable: object, wait: Callable[[], object]) -> object:
            del pending[id(awaitable)]
            with rewrites.in_lookup():
                return wait()

        def answer(call: Call) -> object:
            if not call.is_lookup:
                return nodes[result_root(call)]
            with rewrites.in_lookup():
                if call.name in self.outside:
                    return self.outside[call.name].read(reads)
                ids = self._ids_for(call, step, prefetch)
                result = step.lookups[call.name].compute(*ids, splits.updates)
            stand_ins.awaiting_once(result, wait_in_lookup)
            pending.update((id(each), each) for each in stand_ins.awaitables(result))
            return result

        def answer_early(call: Call) -> object:
            # Forward may make the call under `no_grad`.
            examples = _batch.tensors_in(step.trace.results.get(call.name, {}))
            with torch.set_grad_enabled(any(each.requires_grad for each in examples)):
                return answer(call)

        with stand_ins.refusing(reads):
            with rewrites.intercepting():
                nodes = self._read_inputs(step, rewrites, reads)
                if self.is_compiled:
                    answers = list(map(results.arrived, list(map(answer_early, step.calls))))
                else:
                    result = stand_ins.run_forward(parts, nodes, step.calls, answer)
                # A collective that nothing waits for would outlast the capture.
                stand_ins.awaited(list(pending.values()))
            if self.is_compiled:
                answers = [results.map_tensors(each, splits.embeddings.detach) for each in answers]
                # A rank that failed among the collectives could leave the others waiting.
                with rewrites.in_compiled_code(
                    "eager_on_recompile" if self.has_collectives else "fail_on_recompile"
                ):
                    result = compiled.run_forward(parts, nodes, step.calls, answers)
        loss, output = split_result(result, self._training)
        output = stand_ins.with_references(output, nodes)
        for path, node in _batch.walk(output, "output").items():
            if _batch.kind_of(node) in (Kind.OPAQUE, Kind.KJT):
                raise Uncapturable(cannot_refill(path, node))
        return loss, _batch.map_tensors(output, Tensor.detach)

    def _ids_for(self, call: Call, step: Ready, prefetch: Prefetch) -> Distributed:
        """Return the context and the padded result of a lookup's input dist, during the capture."""
        if call.remaps_ids:
            root = remapper_root(call.name)
            nodes = stand_ins.substitute(step.nodes, root, lambda at, _: self._inputs[at].read())
            context = copy.copy(prefetch.results[call][0])
            context.divisor = nodes[root]["divisor"]
            return context, KJTList(nodes[root]["ids"])
        if self.scope.ids is not None:
            return self.scope.ids.results()[call.name]
        collection = step.lookups[call.name].collection
        return distribute(collection, self._inputs[call.paths[0]].read(), DeviceCounts([]))

    def _backward(
        self,
        parts: ModelParts,
        loss: Tensor,
        aliases: dict[Tensor, Tensor],
        trained: list[Tensor],
        splits: _Splits,
    ) -> None:
        """Capture backward, up to the tables' update."""
        embeddings = [leaf for result in self.outside.values() for leaf in result.leaves.values()]
        leaves = [
            *aliases.values(),
            *embeddings,
            *splits.embeddings.anchors,
            *splits.updates.anchors,
        ]
        used, _ = leaves_of(loss)
        if not set(used) <= set(leaves):
            what = "the loss depends on a trainable tensor that no module owns"
            raise Uncapturable(Obstacle(what, "Register it as a parameter"))
        self._loss = loss.detach()
        own = {parameter: aliases[parameter] for parameter in trained}
        with self.gradients.collecting(own, as_they_arrive=parts.parameters):
            loss.backward(inputs=used)
            splits.embeddings.finish(leaves)

    @torch.no_grad()
    def _end(self, outputs: list[Tensor]) -> None:
        """Capture the dense update, and the copies of the output and of the dense gradients."""
        self.gradients.wait()
        if self.update is not None:
            self.update.capture(self.gradients.in_place())
        self._handover.capture_outputs([*outputs, *self.gradients.buckets])

    def replay(self, prefetch: Prefetch, nodes: Nodes) -> StepResult:
        """Run the lookups that are left out, and launch the graph on a step's inputs.

        Returns:
            The loss, or None if nothing outside the graph needs a backward pass, and a copy of the
            model's output. In training, call `finish` after that backward.
        """
        pending = []
        for call in prefetch.calls:
            if call.name in self.outside:
                args, kwargs = call.resolve(nodes)
                result = nn_modules.call_with_hooks(call.module, *args, **kwargs)
                pending.append((self.outside[call.name], result))
                continue
            result, remapper = prefetch.results.pop(call, None), self._remapping.get(call.name)
            if remapper is not None:
                ids = remapper_inputs(result[0], remapper.before_replay(result[1]))
                nodes = nodes | _batch.walk(ids, remapper_root(call.name))
        sources = buffers.sources(self._inputs, nodes)
        if self.scope.ids is not None:
            sources.append(self.scope.ids.hand_over(prefetch.sent))
        trained: list[tuple[Tensor, Tensor]] = []
        for outside, result in pending:
            nodes = nodes | outside.receive(result, sources, trained)
        if self.update is not None:
            self.update.before_replay()
        for maps, steps in self._id_maps:
            maps.before_replay(len(steps))
        for rows in self._host_rows:
            rows.before_replay()
        copies = self._handover.replay(self._graph, sources)
        for counter in self._counters:
            counter.count_replayed_step()
        for tbe in self._tbes:
            tbe.after_replay()
        for passes in self._held_passes:
            for add_pass in passes:
                add_pass()
        output = self._build_output(copies, nodes)
        self._grads = self.gradients.split(copies[self._output_count :])
        if not self.scope.gradients:
            trained += zip(self.gradients.parameters, self._grads, strict=True)
            self._grads = []
        if not trained:
            return None, output
        inputs, grads = zip(*trained, strict=True)
        return _Replayed.apply(self._loss, grads, *inputs), output

    def finish(self) -> None:
        """End a replayed training batch: set or add to `.grad`, and finish the optimizer's step."""
        if self.update is None:
            self._set_gradients()
        else:
            self.update.finish(self._set_gradients)

    def _set_gradients(self) -> None:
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


def _builder(output: Any, tensors: list[Tensor]) -> Callable[[list[Tensor], Nodes], object]:
    """Add the tensors of `output` to `tensors`, and return a function that makes such an output.

    That takes a replacement for each of `tensors`, and the nodes that each `Ref` refers to.
    """
    if isinstance(output, Tensor):
        index = len(tensors)
        tensors.append(output)
        return lambda fresh, _: fresh[index]
    if type(output) is Ref:
        return lambda _, nodes: nodes[output.path]
    kind = _batch.kind_of(output)
    if kind is Kind.CONSTANT:
        return lambda *_: output
    parts = [(key, _builder(child, tensors)) for key, child in _batch.children(output, kind)]
    if type(output) in (tuple, list):
        return lambda *given: type(output)([build(*given) for _, build in parts])
    return lambda *given: _batch.with_children(
        output, kind, [(k, build(*given)) for k, build in parts]
    )
