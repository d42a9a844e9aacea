"""One step: start the next batch's ids, then forward, backward and the optimizer on this one."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.types import ShardedModule

from recsys_pipeline import _model
from recsys_pipeline._compat.ddp import reduces_nothing, without_all_reduce
from recsys_pipeline._compat.optimizers import zero_grad
from recsys_pipeline._contracts import ReplicaSync
from recsys_pipeline._graphs.cache import GraphCache
from recsys_pipeline._graphs.capture import StepGraph
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.update import Optimization
from recsys_pipeline._input.feed import Feed, Position
from recsys_pipeline._overlap.contents import LateChecks, tracking_versions
from recsys_pipeline._overlap.lookahead import Lookahead
from recsys_pipeline._overlap.prefetch import Prefetch
from recsys_pipeline._report import Report
from recsys_pipeline._streams import side_stream

# DDP with a static graph must see this many backward passes before it may be told to skip one.
_DDP_SETUP_STEPS = 2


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
    ) -> None:
        self._model, self._optimizer, self._device, self._group = model, optimizer, device, group
        self._syncs, self._autocast = syncs, autocast
        clipped = [] if max_grad_norm is None else _model.replicated_parameters(model)
        self._optimization = Optimization(optimizer, max_grad_norm, clipped)
        modules = _model.named_modules(model)
        self._ddps = [each for _, each in modules if isinstance(each, DistributedDataParallel)]
        # The modules whose work may start a step early.
        self._early = {name: each for name, each in modules if isinstance(each, ShardedModule)}
        self._early.update(id_transforms)
        self._id_stream = side_stream(device)
        self._late_checks = LateChecks()
        self._lookahead = self._new_lookahead()
        self._call_model = model if custom_model_fwd is None else custom_model_fwd
        self._graphs = None
        if cuda_graphs:
            parts = ModelParts(model, self._early, device, group)
            is_custom = custom_model_fwd is not None
            self._graphs = GraphCache(parts, self._optimization, pad_sequences, is_custom)
        self._trained_steps = 0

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
            if position.prefetch is not None:
                position.prefetch.receive(compute)
            self._start_prefetch(upcoming)
        if training and self._optimizer is not None:
            zero_grad(self._optimizer)
        with self._gradient_mode(training):
            graph, (loss, output) = self._forward(position, upcoming, training)
            with tracking_versions():
                self._start_prefetch(upcoming)  # a feed's first forward has only now shown how
                feed.fill()
                _send_ids(upcoming)
            if training:
                with self._outside_autocast():
                    self._train(loss, graph)
                for sync in self._syncs:
                    sync.maybe_sync()
        return output

    def end_feed(self) -> None:
        self._late_checks.collect(wait=True)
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
        return Lookahead(self._early, self._group, self._id_stream, self._late_checks)

    def _start_prefetch(self, position: Position | None) -> None:
        if position is not None and position.prefetch is None:
            with self._autocasting():
                position.prefetch = self._lookahead.start(position.staged)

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
            return graph, self._graphs.replay(graph, prefetch, training)

    def _train(self, loss: torch.Tensor | None, graph: StepGraph | None) -> None:
        if loss is not None:
            # With one device, autograd's worker thread adds only the cost of waking it.
            with torch.autograd.set_multithreading_enabled(False):
                (loss.sum() if loss.dim() else loss).backward()
        if graph is None:
            self._optimization.run()
        else:
            graph.finish(self._optimization)
        self._trained_steps += 1

    def _gradient_mode(self, training: bool) -> contextlib.AbstractContextManager[Any]:
        if not training:
            return torch.no_grad()
        is_set_up = self._trained_steps >= _DDP_SETUP_STEPS
        return without_all_reduce([*filter(reduces_nothing, self._ddps)] if is_set_up else [])

    def _autocasting(self) -> contextlib.AbstractContextManager[Any]:
        if self._autocast is None:
            return contextlib.nullcontext()
        return torch.autocast(self._device.type, self._autocast)

    def _outside_autocast(self) -> contextlib.AbstractContextManager[Any]:
        if not torch.is_autocast_enabled(self._device.type):
            return contextlib.nullcontext()
        scope = contextlib.ExitStack()
        # The caller's autocast spans steps, so it would go on using the old weights' casts.
        scope.callback(torch.clear_autocast_cache)
        scope.enter_context(torch.autocast(self._device.type, enabled=False))
        return scope


def _send_ids(position: Position | None) -> None:
    if position is not None and position.prefetch is not None:
        position.prefetch.send_ids()
