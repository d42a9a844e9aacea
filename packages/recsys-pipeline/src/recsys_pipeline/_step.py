"""One step: start the next batch's ids, then forward, backward and the optimizer on this one."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import ShardedModule

from recsys_monitoring import one_time_logger
from recsys_pipeline import _model
from recsys_pipeline._common.contracts import ReplicaSync, as_early_sync
from recsys_pipeline._graphs.cache import GraphCache
from recsys_pipeline._graphs.capture import StepGraph
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._groups import Groups
from recsys_pipeline._input.feed import Feed, Position
from recsys_pipeline._overlap.contents import tracking_versions
from recsys_pipeline._overlap.host_rows import RowFetcher
from recsys_pipeline._overlap.lookahead import Lookahead
from recsys_pipeline._overlap.prefetch import Prefetch
from recsys_pipeline._report import Report
from recsys_pipeline._streams import QUEUES_WERE_SET, side_stream


class StepRunner:
    """Runs a feed's steps. The options are `TrainPipeline`'s."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        device: torch.device,
        group: dist.ProcessGroup | None,
        *,
        syncs: Sequence[ReplicaSync],
        id_transforms: dict[str, nn.Module],
        custom_model_fwd: Callable[[Any], Any] | None,
        cuda_graphs: bool,
        pad_sequences: bool,
        autocast: torch.dtype | None,
        max_grad_norm: float | None,
        clip_tables: bool,
        accumulate: int,
    ) -> None:
        self._device, self._group, self._autocast = device, group, autocast
        self._groups = Groups(
            model, optimizer, device, syncs, accumulate, max_grad_norm, clip_tables
        )
        self.scaler = self._groups.loss_scale.scaler
        self._early_syncs = [*filter(None, map(as_early_sync, syncs))]
        modules = _model.named_modules(model)
        # The modules whose work may start a step early.
        self._early = {name: each for name, each in modules if isinstance(each, ShardedModule)}
        self._early.update(id_transforms)
        self._id_stream = side_stream(device)
        self._row_fetcher = RowFetcher(self._id_stream)
        self._lookahead = self._new_lookahead()
        self._call_model = model if custom_model_fwd is None else custom_model_fwd
        self._graphs = None
        if cuda_graphs:
            parts = ModelParts(model, self._early, device, group, accumulate, self._groups.share_of)
            is_custom = custom_model_fwd is not None
            self._graphs = GraphCache(parts, self._groups.optimization, pad_sequences, is_custom)

    def run(
        self, feed: Feed, position: Position, training: bool, compute: torch.cuda.Stream | None
    ) -> Any:
        """Run the batch at `position` on the current stream, and return the model's output."""
        if position.tally.any_new_layout:
            self._lookahead = self._new_lookahead()
        if compute is not None:
            position.staged.hand_to(compute)
        upcoming = feed.upcoming(position, training)
        with tracking_versions():
            self._start_prefetch(position)  # if its batch was read on demand
            if position.prefetch is not None:
                position.prefetch.receive(compute)
            received = None
            if training and self._early_syncs and self._id_stream is not None:
                received = self._id_stream.record_event()
            self._start_prefetch(upcoming)
        if not training:
            with torch.no_grad():
                output = self._forward_and_send(feed, position, upcoming, training)[2]
                self._fetch_rows(upcoming)
                return output
        try:
            with contextlib.ExitStack() as stack:
                ends_pass = not feed.goes_on(training)
                stack.enter_context(self._groups.begin_batch(ends_pass, self._is_float16()))
                withdrawals = self._announce(position.prefetch, received, stack)
                graph, loss, output = self._forward_and_send(feed, position, upcoming, training)
                for withdraw, module in itertools.product(withdrawals, self._lookahead.as_written):
                    withdraw(module)
                with self._outside_autocast():
                    self._backward(loss, graph)
                self._fetch_rows(upcoming)
        except BaseException:
            self._groups.abandon_batch()
            raise
        with self._outside_autocast():
            has_stepped = graph is not None and graph.update is not None
            self._groups.end_batch(graph and graph.unreduced, has_stepped)
        return output

    def finish_group(self) -> None:
        with self._outside_autocast():
            self._groups.finish()

    def end_feed(self) -> None:
        self._row_fetcher.forget_modules()
        # Order the compute stream after the early work of batches that will not run now.
        if self._id_stream is not None:
            torch.cuda.current_stream(self._device).wait_stream(self._id_stream)

    def drop_graphs(self) -> None:
        if self._graphs is not None:
            self._graphs.clear()

    def report(self) -> Report:
        calls = self._lookahead.calls
        reasons = {name: "it has not been called yet" for name in self._early if name not in calls}
        reasons.update((name, call.why_not) for name, call in calls.items() if call.why_not)
        overlapped = {name: ", ".join(call.paths) for name, call in calls.items() if call.arguments}
        if (graphs := self._graphs) is None:
            return Report(overlapped, reasons, 0, "cuda_graphs is off", False)
        counts = graphs.replays, graphs.why_not, graphs.holds_lookups
        return Report(overlapped, reasons, *counts, dict(graphs.left_out), graphs.captures)

    def _new_lookahead(self) -> Lookahead:
        return Lookahead(self._early, self._group, self._id_stream)

    def _start_prefetch(self, position: Position | None) -> None:
        if position is not None and position.prefetch is None:
            with self._autocasting():
                position.prefetch = self._lookahead.start(position.staged)

    def _fetch_rows(self, position: Position | None) -> None:
        """It comes after the backward's launches, since the host may have to wait for the ids."""
        if position is not None:
            with tracking_versions():
                self._row_fetcher.fetch(position.prefetch)

    def _announce(
        self,
        prefetch: Prefetch | None,
        received: torch.cuda.Event | None,
        stack: contextlib.ExitStack,
    ) -> list[Callable[[nn.Module], None]]:
        """Tell the replica syncs of this step's ids, until `stack` ends."""
        if prefetch is None or not self._early_syncs:
            return []
        lookups = [(call.module, prefetch.results[call][1]) for call in prefetch.lookups]
        return [stack.enter_context(s.expecting_ids(lookups, received)) for s in self._early_syncs]

    def _forward_and_send(
        self, feed: Feed, position: Position, upcoming: Position | None, training: bool
    ) -> tuple[StepGraph | None, Any, Any]:
        graph, (loss, output) = self._forward(position, upcoming, training)
        with tracking_versions():
            self._start_prefetch(upcoming)  # a feed's first forward has only now shown how
            feed.fill()
            _send_ids(upcoming)
        return graph, loss, output

    def _forward(
        self, position: Position, upcoming: Position | None, training: bool
    ) -> tuple[StepGraph | None, tuple[Any, Any]]:
        prefetch, position.prefetch = position.prefetch, None
        staged = position.staged
        with self._autocasting(), self._lookahead.intercepting(staged, prefetch) as watch_ids:

            def as_written() -> tuple[Any, Any]:
                watch_ids()
                return _model.split_result(self._call_model(staged.batch), training)

            if self._graphs is None:
                return None, as_written()
            if prefetch is None and not self._early:
                prefetch = Prefetch([], staged, None)
            graph = self._graphs.choose(list(self._lookahead.calls.values()), prefetch, training)
            if graph is None or prefetch is None:
                return None, self._graphs.watch(as_written)
            if graph.has_collectives:  # The ids would otherwise queue behind all of them.
                with tracking_versions():
                    _send_ids(upcoming)
                if self._early_syncs and not QUEUES_WERE_SET:
                    _warn_of_few_queues()
            return graph, self._graphs.replay(graph, prefetch, training)

    def _backward(self, loss: torch.Tensor | None, graph: StepGraph | None) -> None:
        if loss is not None:
            # With one device, autograd's worker thread adds only the cost of waking it.
            with torch.autograd.set_multithreading_enabled(False):
                self._groups.share_of(loss).backward()
        if graph is not None:
            graph.finish()

    def _autocasting(self) -> contextlib.AbstractContextManager[Any]:
        if self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._autocast)

    def _is_float16(self) -> bool:
        """Whether the forward runs under float16 autocast, the pipeline's or the caller's."""
        dtype, kind = self._autocast, self._device.type
        if dtype is None and torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
        return dtype is torch.float16

    def _outside_autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not torch.is_autocast_enabled(self._device.type):
            return contextlib.nullcontext()
        scope = contextlib.ExitStack()
        # The caller's autocast spans steps, so it would go on using the old weights' casts.
        scope.callback(torch.clear_autocast_cache)
        scope.enter_context(torch.autocast(self._device.type, enabled=False))
        return scope


@functools.cache
def _warn_of_few_queues() -> None:
    one_time_logger("recsys_pipeline").warning(
        "With CUDA graphs, each replica sync may make the host wait for its step. To prevent that,"
        " start the job with CUDA_DEVICE_MAX_CONNECTIONS=32 in its environment."
    )


def _send_ids(position: Position | None) -> None:
    if position is not None and position.prefetch is not None:
        position.prefetch.send_ids()
