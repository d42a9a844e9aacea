"""One step: start the next batch's input dist, then run forward, backward and the update."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed.types import ShardedModule

from recsys_monitoring import one_time_logger
from recsys_pipeline import _model
from recsys_pipeline._batch import side_stream
from recsys_pipeline._common.contracts import ReplicaSync, as_early_sync
from recsys_pipeline._graphs.cache import GraphCache
from recsys_pipeline._graphs.capture import StepGraph
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._input.batch_queue import BatchQueue, QueueEntry
from recsys_pipeline._overlap.lookahead import Lookahead
from recsys_pipeline._overlap.mutation import tracking_versions
from recsys_pipeline._overlap.prefetch import HostRowFetcher, Prefetch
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
    """

    overlapped: dict[str, str]
    not_overlapped: dict[str, str]
    graph_replays: int
    why_no_graph: str | None
    lookups_in_graph: bool
    outside_graph: dict[str, str] = field(default_factory=dict)
    graph_captures: int = 0

    def __str__(self) -> str:
        lines = [f"{name}: overlapped, from {source}" for name, source in self.overlapped.items()]
        lines += [f"{name}: not overlapped: {why}" for name, why in self.not_overlapped.items()]
        graphs = "in use, lookups included" if self.lookups_in_graph else "in use"
        graphs = graphs if self.why_no_graph is None else f"not in use: {self.why_no_graph}"
        lines = [*(lines or ["The model has no sharded module"]), f"CUDA graphs: {graphs}"]
        lines += [f"{name}: outside the graph: {why}" for name, why in self.outside_graph.items()]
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
        self._graphs = None
        if cuda_graphs:
            scaled_loss, optimization = (
                self._accumulator.scaled_loss,
                self._accumulator.optimization,
            )
            parts = ModelParts(model, self._prefetchable, device, group, accumulate, scaled_loss)
            is_custom = custom_model_fwd is not None
            self._graphs = GraphCache(parts, optimization, pad_sequences, is_custom)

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
        with tracking_versions():
            self._start_prefetch(entry)  # It has started already, unless it was read on demand.
            if entry.prefetch is not None:
                entry.prefetch.receive(compute)
            ids_received = None
            if training and self._early_syncs and self._id_stream is not None:
                ids_received = self._id_stream.record_event()
            self._start_prefetch(upcoming)
        if not training:
            with torch.no_grad():
                _, _, output = self._forward_and_send_ids(queue, entry, upcoming, training)
                self._fetch_host_rows(upcoming)
                return output
        try:
            with contextlib.ExitStack() as stack:
                ends_pass = not queue.may_continue(training)
                stack.enter_context(self._accumulator.begin_batch(ends_pass, self._is_float16()))
                withdrawals = self._announce_ids(entry.prefetch, ids_received, stack)
                graph, loss, output = self._forward_and_send_ids(queue, entry, upcoming, training)
                for withdraw, module in itertools.product(withdrawals, self._lookahead.ran_eagerly):
                    withdraw(module)
                with self._outside_autocast():
                    self._backward(loss, graph)
                # Only after backward's launches, since the host may have to wait for the ids.
                self._fetch_host_rows(upcoming)
        except BaseException:
            self._accumulator.abandon_batch()
            raise
        with self._outside_autocast():
            has_stepped = graph is not None and graph.update is not None
            self._accumulator.end_batch(None if graph is None else graph.unreduced, has_stepped)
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
        if (graphs := self._graphs) is None:
            return Report(overlapped, reasons, 0, "cuda_graphs is off", False)
        counts = graphs.replays, graphs.why_not, graphs.includes_lookups
        return Report(overlapped, reasons, *counts, dict(graphs.left_out), graphs.captures)

    def _new_lookahead(self) -> Lookahead:
        return Lookahead(self._prefetchable, self._group, self._id_stream)

    def _start_prefetch(self, entry: QueueEntry | None) -> None:
        if entry is not None and entry.prefetch is None:
            with self._autocasting():
                entry.prefetch = self._lookahead.start_prefetch(entry.staged)

    def _fetch_host_rows(self, entry: QueueEntry | None) -> None:
        if entry is not None:
            with tracking_versions():
                self._row_fetcher.fetch(entry.prefetch)

    def _announce_ids(
        self,
        prefetch: Prefetch | None,
        received: torch.cuda.Event | None,
        stack: contextlib.ExitStack,
    ) -> list[Callable[[nn.Module], None]]:
        """Tell the replica syncs this step's ids, until `stack` ends.

        Return a function for each sync, which withdraws the ids of a module that ran eagerly.
        """
        if prefetch is None or not self._early_syncs:
            return []
        lookups = [(call.module, prefetch.results[call][1]) for call in prefetch.lookups]
        return [stack.enter_context(s.expecting_ids(lookups, received)) for s in self._early_syncs]

    def _forward_and_send_ids(
        self, queue: BatchQueue, entry: QueueEntry, upcoming: QueueEntry | None, training: bool
    ) -> tuple[StepGraph | None, Tensor | None, object]:
        graph, (loss, output) = self._forward(entry, upcoming, training)
        with tracking_versions():
            self._start_prefetch(upcoming)  # A pass's first forward has only now shown the calls.
            queue.fill()
            _send_ids(upcoming)
        return graph, loss, output

    def _forward(
        self, entry: QueueEntry, upcoming: QueueEntry | None, training: bool
    ) -> tuple[StepGraph | None, tuple[Tensor | None, object]]:
        """Return the graph that was replayed, if any, with the loss and the output."""
        prefetch, entry.prefetch = entry.prefetch, None
        staged = entry.staged
        with self._autocasting(), self._lookahead.intercepting(staged, prefetch) as watch_ids:

            def run_eagerly() -> tuple[Tensor, object]:
                watch_ids()
                return _model.split_result(self._call_model(staged.batch), training)

            if self._graphs is None:
                return None, run_eagerly()
            if prefetch is None and not self._prefetchable:
                prefetch = Prefetch([], staged, None)
            graph = self._graphs.choose(list(self._lookahead.calls.values()), prefetch, training)
            if graph is None or prefetch is None:
                return None, self._graphs.run_eagerly(run_eagerly)
            if graph.has_collectives:
                with tracking_versions():
                    _send_ids(upcoming)  # Now, or they would queue behind the graph's collectives.
                _warn_of_few_hardware_queues()
            return graph, self._graphs.replay(graph, prefetch, training)

    def _backward(self, loss: Tensor | None, graph: StepGraph | None) -> None:
        if loss is not None:
            # With one device, autograd's worker thread adds only the cost of waking it.
            with torch.autograd.set_multithreading_enabled(False):
                self._accumulator.scaled_loss(loss).backward()
        if graph is not None:
            graph.finish()

    def _autocasting(self) -> contextlib.AbstractContextManager[object]:
        if self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._autocast)

    def _is_float16(self) -> bool:
        """Return whether forward runs under float16 autocast, the pipeline's or the caller's."""
        dtype, device_type = self._autocast, self._device.type
        if dtype is None and torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
        return dtype is torch.float16

    def _outside_autocast(self) -> contextlib.AbstractContextManager[object]:
        if not torch.is_autocast_enabled(self._device.type):
            return contextlib.nullcontext()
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


def _send_ids(entry: QueueEntry | None) -> None:
    if entry is not None and entry.prefetch is not None:
        entry.prefetch.send_ids()
