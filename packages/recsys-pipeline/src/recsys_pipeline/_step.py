"""One step: start the next batch's input dist, then run forward, backward and the update."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule

from recsys_monitoring import one_time_logger
from recsys_pipeline import _model
from recsys_pipeline._batch import NO_CONTEXT, side_stream
from recsys_pipeline._common.contracts import EarlySync, ReplicaSync, as_early_sync
from recsys_pipeline._compile.compiler import Compiler
from recsys_pipeline._compile.eager_step import CompiledForward
from recsys_pipeline._graphs.cache import GraphCache
from recsys_pipeline._graphs.capture import StepGraph
from recsys_pipeline._graphs.obstacles import Obstacle
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._input.batch_queue import BatchQueue, QueueEntry
from recsys_pipeline._overlap.lookahead import Lookahead
from recsys_pipeline._overlap.mutation import tracking_versions
from recsys_pipeline._overlap.prefetch import Call, HostRowFetcher, Prefetch
from recsys_pipeline._updates import Accumulator


@dataclass(frozen=True)
class Report:
    """What a pipeline overlaps and captures, and why it does not do so for the rest.

    Modules are named as in the unwrapped model. A module's second call in a step adds " (call 2)".

    Attributes:
        overlapped: Each overlapped call, and the part of the batch that it is given.
        not_overlapped: Each other call of a sharded module or id transform, and the reason.
        graph_replays: How many steps have run from a CUDA graph.
        why_no_graph: Why the latest step did not run from a CUDA graph, or None if it did.
        lookups_in_graph: Whether the latest step's graph included the embedding lookups.
        outside_graph: What the latest step's graph left out, and why. The keys are names of
            sharded modules, "dense gradients" and "optimizer".
        graph_captures: How many times a graph has been captured.
        obstacles: All that is known to keep the latest step out of a graph. Each has `what`, the
            user's file and line as `where`, and a `remedy`. They are found on a CPU too.
        padding: The share that padding adds to the bytes of the latest graph's padded all-to-alls.
        compiled_graphs: How many graphs of the dense layers `compile` has compiled.
        not_compiled: Why a line runs eagerly despite `compile`, by the user's file and line.
    """

    overlapped: dict[str, str]
    not_overlapped: dict[str, str]
    graph_replays: int
    why_no_graph: str | None
    lookups_in_graph: bool
    outside_graph: dict[str, str] = field(default_factory=dict)
    graph_captures: int = 0
    obstacles: tuple[Obstacle, ...] = ()
    padding: float = 0.0
    compiled_graphs: int = 0
    not_compiled: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = [f"{name}: overlapped, from {source}" for name, source in self.overlapped.items()]
        lines += [f"{name}: not overlapped: {why}" for name, why in self.not_overlapped.items()]
        graphs = "in use, lookups included" if self.lookups_in_graph else "in use"
        graphs += f", with {self.padding:.0%} padding" * (self.padding > 0)
        if self.why_no_graph is not None:
            listed = [obstacle.summary for obstacle in self.obstacles]
            others = self.why_no_graph.removesuffix("; ".join(listed)).removesuffix("; ")
            graphs = f"not in use: {others}".strip()
        lines = [*(lines or ["The model has no sharded module"]), f"CUDA graphs: {graphs}"]
        lines += [f"- {obstacle}" for obstacle in self.obstacles]
        lines += [f"{name}: outside the graph: {why}" for name, why in self.outside_graph.items()]
        if self.compiled_graphs or self.not_compiled:
            lines.append(f"Compiled graphs: {self.compiled_graphs}")
        lines += [f"- {where} is not compiled: {why}" for where, why in self.not_compiled.items()]
        return "\n".join(lines)


class StepRunner:
    """Runs the entries of a `BatchQueue`, eagerly or from CUDA graphs.

    The options are those of `TrainPipeline`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device,
        group: dist.ProcessGroup | None,
        *,
        syncs: Sequence[ReplicaSync],
        id_transforms: dict[str, nn.Module],
        custom_model_fwd: Callable[..., object] | None,
        cuda_graphs: bool,
        compile: bool,
        pad_sequences: bool,
        autocast: torch.dtype | None,
        max_grad_norm: float | None,
        clip_tables: bool,
        accumulate: int,
    ) -> None:
        self._device, self._group, self._autocast = device, group, autocast
        self._accumulator = Accumulator(
            model, optimizer, device, syncs, accumulate, max_grad_norm, clip_tables
        )
        self.scaler = self._accumulator.scaler
        self._early_syncs = [*filter(None, map(as_early_sync, syncs))]
        # The modules whose work may start a step early.
        self._prefetchable = {
            name: module
            for name, module in _model.named_modules(model)
            if isinstance(module, ShardedModule)
        } | id_transforms
        self._id_stream = side_stream(device)
        self._row_fetcher = HostRowFetcher(self._id_stream)
        self._lookahead = self._new_lookahead()
        self._call_model = model if custom_model_fwd is None else custom_model_fwd
        self._graphs = self._compiler = self._compiled = None
        self._run_backward: Callable[[Tensor], object] = Tensor.backward
        if compile:
            self._compiler = Compiler(_model.bucket_bytes(model))
            self._compiled = CompiledForward(
                self._compiler, model, custom_model_fwd, self._prefetchable, group
            )
        if cuda_graphs:
            parts = ModelParts(
                model,
                custom_model_fwd,
                self._prefetchable,
                device,
                group,
                accumulate,
                self._accumulator.scaled_loss,
                self._compiler,
            )
            optimization, syncs_early = self._accumulator.optimization, bool(self._early_syncs)
            self._graphs = GraphCache(parts, optimization, pad_sequences, syncs_early)

    def run(
        self,
        queue: BatchQueue,
        entry: QueueEntry,
        training: bool,
        compute: torch.cuda.Stream | None,
    ) -> object:
        """Run `entry` on `compute`, which is the current stream, and return the model's output."""
        if entry.status.any_new_layout:
            self._lookahead = self._new_lookahead()
        if compute is not None:
            entry.staged.use_on(compute)
        upcoming = queue.upcoming(entry, training)
        if not training:
            with torch.no_grad():
                _, _, output = self._forward(queue, entry, upcoming, compute, None)
                self._fetch_host_rows(upcoming)
                return output
        try:
            with contextlib.ExitStack() as stack:
                ends_pass = not queue.may_continue(training)
                stack.enter_context(self._accumulator.begin_batch(ends_pass, self._is_float16()))
                graph, loss, output = self._forward(queue, entry, upcoming, compute, stack)
                with self._outside_autocast():
                    self._backward(loss, graph)
                # Only after backward's launches, since the host may have to wait for the ids.
                self._fetch_host_rows(upcoming)
        except BaseException:
            self._accumulator.abandon_batch()
            raise
        with self._outside_autocast():
            has_stepped = graph is not None and graph.update is not None
            self._accumulator.end_batch([] if graph is None else graph.unreduced, has_stepped)
        return output

    def finish_group(self) -> None:
        """Update with the batches accumulated so far, if any. Collective."""
        with self._outside_autocast():
            self._accumulator.finish_group()

    def after_queue_closed(self) -> None:
        """Order the compute stream after the prefetches of batches that will not run now."""
        self._row_fetcher.forget_modules()
        if self._id_stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._id_stream)

    def drop_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.clear()

    def report(self) -> Report:
        calls = self._lookahead.calls
        uncalled = [name for name in self._prefetchable if name not in calls]
        reasons = dict.fromkeys(uncalled, "it has not been called yet")
        reasons.update((name, call.why_not) for name, call in calls.items() if call.why_not)
        overlapped = {name: ", ".join(call.paths) for name, call in calls.items() if call.arguments}
        report = Report(overlapped, reasons, 0, "cuda_graphs is off", False)
        if (graphs := self._graphs) is not None:
            report = Report(
                overlapped,
                reasons,
                graphs.replays,
                graphs.why_not,
                bool(graphs.scope.lookups),
                dict(graphs.left_out),
                graphs.captures,
                tuple(graphs.obstacles),
                0.0 if graphs.scope.ids is None else graphs.scope.ids.padding(),
            )
        if (compiler := self._compiler) is None:
            return report
        return replace(
            report, compiled_graphs=compiler.graphs, not_compiled=dict(compiler.not_compiled)
        )

    def _new_lookahead(self) -> Lookahead:
        return Lookahead(self._prefetchable, self._group, self._id_stream)

    def _prefetch(self, entry: QueueEntry | None, for_graph: bool = True) -> Prefetch | None:
        """Start the entry's prefetch, unless that is done. A graph may yet run its input dists."""
        if entry is not None and entry.prefetch is None:
            entry.prefetch = prefetch = self._lookahead.prefetch(entry.staged)
            if prefetch is not None:
                waits = for_graph and self._graphs is not None
                prefetch.start(call for call in prefetch.lookups if call.remaps_ids or not waits)
        return None if entry is None else entry.prefetch

    def _fetch_host_rows(self, entry: QueueEntry | None) -> None:
        if entry is not None:
            with tracking_versions():
                self._row_fetcher.fetch(entry.prefetch)

    def _forward(
        self,
        queue: BatchQueue,
        entry: QueueEntry,
        upcoming: QueueEntry | None,
        compute: torch.cuda.Stream | None,
        training_step: contextlib.ExitStack | None,
    ) -> tuple[StepGraph | None, Tensor | None, object]:
        """Run forward, and start the next batch's input dists. `training_step` ends after backward.

        Returns:
            The graph that was replayed, if any, the loss and the output.
        """
        graphs, training, graph = self._graphs, training_step is not None, None
        with self._autocasting():
            with tracking_versions():
                # It has started already, unless it was read on demand.
                prefetch, entry.prefetch = self._prefetch(entry), None
                if prefetch is not None:
                    prefetch.receive(compute)
                syncs = _Announcement(self._early_syncs, prefetch, self._id_stream, training_step)
                if graphs is None:
                    syncs.announce()  # Now, or the syncs would wait for the next input dists.
                following = self._prefetch(upcoming)
            if graphs is not None:
                calls, both = list(self._lookahead.calls.values()), (prefetch, following)
                graph, ids = graphs.choose(calls, both, training, syncs.announce)
                with tracking_versions():
                    if prefetch is not None:
                        prefetch.start(_eager_lookups(prefetch, graph))
                        prefetch.receive(compute)
                    syncs.announce()
                    if following is not None:
                        following.start(_eager_lookups(following, graph))
                        if graph is not None and graph.has_collectives:
                            following.send_ids()  # Or they would queue behind its collectives.
                        following.sent = ids and ids.send(following)
            loss, output = self._call_or_replay(entry, prefetch, graph, training)
            syncs.withdraw(self._lookahead.ran_eagerly)
            if following is None:  # A pass's first forward has only now shown the calls.
                with tracking_versions():
                    following = self._prefetch(upcoming, for_graph=False)
        with tracking_versions():
            queue.fill()
            if following is not None:
                following.send_ids()
        return graph, loss, output

    def _call_or_replay(
        self, entry: QueueEntry, prefetch: Prefetch | None, graph: StepGraph | None, training: bool
    ) -> tuple[Tensor | None, object]:
        staged, graphs, self._run_backward = entry.staged, self._graphs, Tensor.backward
        if graphs is None or graph is None or prefetch is None:
            with self._lookahead.intercepting(staged, prefetch) as watch_ids:
                watch_ids()
                forward = functools.partial(self._call_model, staged.batch)
                # The few steps that lead up to a capture are not worth compiling.
                if self._compiled is not None and (graphs is None or graphs.stays_eager):
                    forward = functools.partial(self._compiled.run, staged.batch, prefetch)
                    self._run_backward = self._compiled.backward
                result = forward() if graphs is None else graphs.run_eagerly(forward, training)
                return _model.split_result(result, training)
        if graph.has_collectives:
            _warn_of_few_hardware_queues()
        if not graph.outside:
            self._lookahead.ran_eagerly = []
            return graphs.replay(graph, prefetch, training)
        with self._lookahead.intercepting(staged, prefetch):
            return graphs.replay(graph, prefetch, training)

    def _backward(self, loss: Tensor | None, graph: StepGraph | None) -> None:
        if loss is not None:
            # With one device, autograd's worker thread adds only the cost of waking it.
            with torch.autograd.set_multithreading_enabled(False):
                self._run_backward(self._accumulator.scaled_loss(loss))
        if graph is not None:
            graph.finish()

    def _autocasting(self) -> contextlib.AbstractContextManager[object]:
        if self._autocast is None:
            return NO_CONTEXT
        return torch.autocast(self._device.type, self._autocast)

    def _is_float16(self) -> bool:
        """Return whether forward runs under float16 autocast, the pipeline's or the caller's."""
        dtype, device_type = self._autocast, self._device.type
        if dtype is None and torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        return dtype is torch.float16

    def _outside_autocast(self) -> contextlib.AbstractContextManager[object]:
        if not torch.is_autocast_enabled(self._device.type):
            return NO_CONTEXT
        scope = contextlib.ExitStack()
        # The caller's autocast spans steps, so it would go on using its casts of the old weights.
        scope.callback(torch.clear_autocast_cache)
        scope.enter_context(torch.autocast(self._device.type, enabled=False))
        return scope


@functools.cache
def _warn_of_few_hardware_queues() -> None:
    if torch.cuda.is_initialized() and "CUDA_DEVICE_MAX_CONNECTIONS" not in os.environ:
        one_time_logger("recsys_pipeline").warning(
            "A CUDA graph with collectives takes all 8 of CUDA's default hardware queues, so"
            " copies, input dists and replica syncs may wait for it instead of overlapping. Start"
            " the job with CUDA_DEVICE_MAX_CONNECTIONS=32 in its environment."
        )


def _eager_lookups(prefetch: Prefetch, graph: StepGraph | None) -> list[Call]:
    """Return the lookups whose input dists no graph runs, in a step that replays `graph`."""
    return [call for call in prefetch.lookups if graph is None or call.name in graph.outside]


class _Announcement:
    """Tells the replica syncs a training step's ids, until `training_step` ends."""

    def __init__(
        self,
        syncs: Sequence[EarlySync],
        prefetch: Prefetch | None,
        id_stream: torch.cuda.Stream | None,
        training_step: contextlib.ExitStack | None,
    ) -> None:
        self._syncs, self._prefetch, self._id_stream = syncs, prefetch, id_stream
        self._step = training_step
        self._withdrawals: list[Callable[[nn.Module], None]] = []

    def announce(self) -> None:
        """Announce the ids that have been distributed so far, unless that is done."""
        if self._syncs and self._prefetch and self._step and not self._withdrawals:
            lookups = self._prefetch.distributed_ids()
            received = None if self._id_stream is None else self._id_stream.record_event()
            contexts = [sync.expecting_ids(lookups, received) for sync in self._syncs]
            self._withdrawals = list(map(self._step.enter_context, contexts))

    def withdraw(self, modules: Sequence[nn.Module]) -> None:
        """Withdraw the ids of modules that were given others."""
        for withdraw, module in itertools.product(self._withdrawals, modules):
            withdraw(module)
