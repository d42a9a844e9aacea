"""Chooses each step's graph, or none, together with the other ranks.

In a vote at each step, a rank gives the shape of its batch and what it must leave outside the
graph. The result is the graph's key, so all ranks have the same graphs, and capture, replay and
drop them together.
"""

import contextlib
import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_pipeline._agreement import Agreement, agreement_among
from recsys_pipeline._graphs import recording
from recsys_pipeline._graphs.capture import GRADIENTS, OPTIMIZER, Scope, StepGraph, StepResult
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.probe import Probe
from recsys_pipeline._graphs.readiness import NotReady, Readiness, describe
from recsys_pipeline._graphs.recording import Uncapturable
from recsys_pipeline._graphs.shapes import BatchShape
from recsys_pipeline._graphs.update import Optimization
from recsys_pipeline._overlap.prefetch import Call, Prefetch

_logger = logging.getLogger("recsys_pipeline")

_MAX_GRAPHS = 8
_MAX_WARNINGS = 256
_LAST_BIT = 62  # The vote's mask has a bit for each part of a step. Later parts share this one.
_ANOTHER_RANK = "another rank has no graph for its batch"

_Key = tuple[tuple[int, ...], frozenset[str]]  # Each rank's shape, and the parts left outside.


class GraphCache:
    """A pipeline's graphs, and the record of how the latest step ran.

    Args:
        parts: The model.
        optimization: What follows backward.
        pad_sequences: Whether sequence embeddings may be given zero rows, for a fixed shape.
        has_custom_forward: Whether the user gave `custom_model_fwd`, which rules out graphs.

    Attributes:
        replays: How many steps have been replayed.
        captures: How many times a step has been captured.
        why_not: Why the latest step had no graph, or None if it had one.
        left_out: The parts that the latest step's graph left out, each with the reason.
        includes_lookups: Whether the latest step's graph included any lookup.
    """

    def __init__(
        self,
        parts: ModelParts,
        optimization: Optimization,
        pad_sequences: bool,
        has_custom_forward: bool,
    ) -> None:
        self.replays = self.captures = 0
        self.why_not: str | None = "no step has run yet"
        self.left_out: dict[str, str] = {}
        self.includes_lookups = False
        self._parts, self._optimization = parts, optimization
        self._pad_sequences, self._has_custom_forward = pad_sequences, has_custom_forward
        self._recorder: recording.Recorder | None = None
        self._probe: Probe | None = None
        self._warned: set[str] = set()
        self._heartbeat: Tensor | None = None
        self.clear()

    def clear(self) -> None:
        """Drop every graph, and all that was learned about the model and its batches."""
        options = self._parts, self._optimization, self._pad_sequences
        self._readiness = {training: Readiness(*options, training) for training in (True, False)}
        # For training and for evaluation. A string instead of a graph says why its capture failed.
        self._graphs: dict[bool, dict[_Key, StepGraph | str]] = {True: {}, False: {}}

    def choose(
        self, calls: list[Call], prefetch: Prefetch | None, training: bool
    ) -> StepGraph | None:
        """Return the graph that every rank is to replay, or None for an eager step. Collective.

        The graph is captured now if it does not exist yet.

        Args:
            calls: The calls of sharded modules and id transforms that `forward` is known to make.
            prefetch: The batch with its input dists' results, or None if they were not started.
            training: Whether this is a training step.
        """
        self.why_not, self.left_out, self.includes_lookups, self._probe = None, {}, False, None
        shape, reasons, readiness = None, {}, self._readiness[training]
        try:
            shape = self._ready_shape(calls, prefetch, readiness)
            assert prefetch is not None
            reasons = readiness.left_out(shape, prefetch)
        except NotReady as reason:
            self.why_not, self._probe = str(reason), reason.probe
        except Uncapturable as reason:
            self._refuse(str(reason))
        names = [GRADIENTS, OPTIMIZER, *(call.name for call in calls if call.is_lookup)]
        masks, numbers = self._vote(_mask_of(reasons, names) if reasons else 0, shape, training)
        if shape is None or prefetch is None or not all(numbers):
            self.why_not = self.why_not or _ANOTHER_RANK
            return None
        mask = functools.reduce(operator.or_, masks)
        outside = frozenset(name for name in names if mask and mask & _mask_of([name], names))
        graphs, key = self._graphs[training], (numbers, outside)
        if key not in graphs:
            if len(graphs) >= _MAX_GRAPHS:
                self._refuse(f"{_MAX_GRAPHS} other shapes of batch are already captured")
                return None
            scope = Scope(frozenset(names[2:]) - outside, GRADIENTS not in outside)
            if training and not outside & {GRADIENTS, OPTIMIZER}:
                scope = dataclasses.replace(scope, optimization=self._optimization)
            graphs[key] = self._capture(shape, prefetch, scope, training)
        if isinstance(graph := graphs[key], str):
            self._refuse(graph)
            return None
        self._explain(graph, reasons, outside, training)
        return graph

    def replay(self, graph: StepGraph, prefetch: Prefetch, training: bool) -> StepResult:
        """Replay `graph` on the batch of `prefetch`, inside the model's wrappers. Collective.

        Returns:
            What `StepGraph.replay` returns.
        """
        self.replays += 1
        batch = prefetch.nodes["batch"]
        result = self._parts.call(
            batch, lambda: graph.replay(prefetch), graph.scope.gradients, training
        )
        if graph.has_collectives:
            # NCCL's watchdog ignores captured collectives. This one times out if the graph hangs.
            if self._heartbeat is None:
                with torch.inference_mode(False):
                    self._heartbeat = torch.zeros(1, device=self._parts.device)
            dist.all_reduce(self._heartbeat, group=self._parts.collectives, async_op=True)
        return result

    def run_eagerly(self, forward: Callable[[], StepResult]) -> StepResult:
        """Call `forward` for a step that has no graph, under a `Probe` if one is due."""
        root, skipped = self._parts.root, self._parts.prefetchable
        with self._probe.watching(root, skipped) if self._probe else contextlib.nullcontext():
            return forward()

    def _ready_shape(
        self, calls: list[Call], prefetch: Prefetch | None, readiness: Readiness
    ) -> BatchShape:
        """Return the batch's shape, or raise `NotReady` or `Uncapturable`."""
        if self._has_custom_forward:
            raise Uncapturable("custom_model_fwd is given; move its work into the model's forward")
        self._recorder = self._recorder or recording.Recorder(self._parts.device)
        if self._recorder.was_freed:
            self._recorder.was_freed = False
            self._readiness[True].is_stale = self._readiness[False].is_stale = True
        readiness.check_model()
        for call in calls:
            if call.why_not:
                raise Uncapturable(f"{call.name} is not overlapped: {call.why_not}")
        if prefetch is None or prefetch.calls != calls:
            raise NotReady("the first step of a pass runs eagerly, to find the ids in the batch")
        if any(
            call.module.training != prefetch.modes[call] for call in calls if not call.is_lookup
        ):
            raise NotReady("this batch's id transforms ran before the model changed mode")
        return readiness.shape_of(prefetch)

    def _vote(
        self, mask: int, shape: BatchShape | None, training: bool
    ) -> tuple[list[int], tuple[int, ...]]:
        """Return each rank's mask, and each rank's shape number, which is 0 if it is not ready.

        If any rank's graphs are stale, every rank drops its graphs. Collective.
        """
        ranks, readiness = agreement_among(self._parts.group), self._readiness[training]
        number = 0 if shape is None else shape.number
        vote = ranks.vote(readiness.is_stale, *ranks.at_own_rank(mask), *ranks.at_own_rank(number))
        any_stale, *rest = vote.result()
        if any_stale:
            self._graphs[training].clear()
            readiness.is_stale = False
        return rest[: ranks.size], tuple(rest[ranks.size :])

    def _capture(
        self, shape: BatchShape, prefetch: Prefetch, scope: Scope, training: bool
    ) -> StepGraph | str:
        """Capture `scope`, or else the dense part alone, or else return why not. Collective."""
        ranks = agreement_among(self._parts.group)

        def attempt(scope: Scope) -> StepGraph | str:
            assert self._recorder is not None
            graph: StepGraph | str
            try:
                graph = StepGraph(self._parts, shape, prefetch, scope, self._recorder, training)
            except Exception as error:  # If the model is at fault, the eager step raises it.
                graph = describe(error)
            return _agreed(graph, ranks)

        self.captures += 1
        if scope == Scope():
            return attempt(scope)
        # A rank that fails halfway through the collectives could leave the others waiting in one.
        # So several ranks first capture the dense part, which has none.
        dense = attempt(Scope()) if ranks.size > 1 else None
        if isinstance(dense, str):
            return dense
        full = _why_gradients_differ(dense, ranks) or attempt(scope)
        if not isinstance(full, str):
            return full
        fallback = dense or attempt(Scope())
        if not isinstance(fallback, str):
            wanted = [*scope.lookups, *[GRADIENTS] * scope.gradients]
            fallback.left_out.update(dict.fromkeys(wanted, full))
        return fallback

    def _explain(
        self, graph: StepGraph, reasons: dict[str, str], outside: frozenset[str], training: bool
    ) -> None:
        """Record what `graph` leaves out, from this rank's `reasons` and the vote's result."""
        self.includes_lookups = bool(graph.scope.lookups)
        others = dict.fromkeys(sorted(outside), "another rank must leave it out")
        self.left_out = others | reasons | graph.left_out
        if not training:
            self.left_out.pop(GRADIENTS, None)
        elif GRADIENTS in self.left_out:
            self.left_out.setdefault(OPTIMIZER, "it needs the dense gradients")

    def _refuse(self, reason: str) -> None:
        self.why_not = reason
        if reason not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(reason)
            _logger.warning("CUDA graphs are not in use: %s", reason)


def _mask_of(chosen: Iterable[str], names: list[str]) -> int:
    return sum({1 << min(names.index(name), _LAST_BIT) for name in chosen})


def _agreed(graph: StepGraph | str, ranks: Agreement) -> StepGraph | str:
    """Return `graph` if every rank's capture succeeded, and otherwise a reason. Collective."""
    if ranks.everyone(not isinstance(graph, str)) or isinstance(graph, str):
        return graph
    return "another rank's capture failed"


def _why_gradients_differ(dense: StepGraph | None, ranks: Agreement) -> str | None:
    if dense is None or len(set(ranks.gather(dense.gradients.order))) == 1:
        return None
    return "the ranks use different parameters, or use them in another order"
