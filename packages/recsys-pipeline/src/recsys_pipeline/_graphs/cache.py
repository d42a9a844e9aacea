"""Choosing each step's graph, or none, together with the other ranks.

One vote a step tells every rank each rank's shape of batch, and what any must leave outside. That
names the graph, so all ranks hold the same set, and capture, replay and drop them together.
"""

import contextlib
import dataclasses
import functools
import logging
import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from recsys_pipeline._agreement import Agreement, agreement_among
from recsys_pipeline._graphs import recording
from recsys_pipeline._graphs.capture import GRADIENTS, OPTIMIZER, Scope, StepGraph
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.probe import Probe
from recsys_pipeline._graphs.readiness import NotYet, Readiness, describe
from recsys_pipeline._graphs.recording import Uncapturable
from recsys_pipeline._graphs.shapes import Shape
from recsys_pipeline._graphs.update import Optimization
from recsys_pipeline._overlap.prefetch import Call, Prefetch

_logger = logging.getLogger("recsys_pipeline")

_MOST_GRAPHS = 8
_MOST_WARNINGS = 256
_LAST_BIT = 62  # Parts from here on share a bit of the vote.
_ANOTHER_RANK = "another rank has no graph for its batch"


class GraphCache:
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
        self.holds_lookups = False
        self._parts, self._optimization = parts, optimization
        self._pad_sequences, self._has_custom_forward = pad_sequences, has_custom_forward
        self._recorder: recording.Recorder | None = None
        self._probe: Probe | None = None
        self._warned: set[str] = set()
        self._pulse: torch.Tensor | None = None
        self.clear()

    def clear(self) -> None:
        options = self._parts, self._optimization, self._pad_sequences
        self._readiness = {training: Readiness(*options, training) for training in (True, False)}
        # A string says why there is no graph.
        self._graphs: dict[bool, dict[Any, StepGraph | str]] = {True: {}, False: {}}

    def choose(
        self, calls: list[Call], prefetch: Prefetch | None, training: bool
    ) -> StepGraph | None:
        """The graph that every rank is to replay, captured now if need be."""
        self.why_not, self.left_out, self.holds_lookups, self._probe = None, {}, False, None
        shape, reasons, readiness = None, {}, self._readiness[training]
        try:
            shape = self._ready_shape(calls, prefetch, readiness)
            assert prefetch is not None
            reasons = readiness.left_out(shape, prefetch)
        except NotYet as reason:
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
            if len(graphs) >= _MOST_GRAPHS:
                self._refuse(f"{_MOST_GRAPHS} other shapes of batch are already captured")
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

    def replay(self, graph: StepGraph, prefetch: Prefetch, training: bool) -> tuple[Any, Any]:
        self.replays += 1
        batch = prefetch.nodes["batch"]
        result = self._parts.call(
            batch, lambda: graph.replay(prefetch), graph.scope.gradients, training
        )
        if graph.has_collectives:
            # NCCL's watchdog cannot see into a graph. Behind it, this times out if the graph hangs.
            if self._pulse is None:
                with torch.inference_mode(False):
                    self._pulse = torch.zeros(1, device=self._parts.device)
            dist.all_reduce(self._pulse, group=self._parts.collectives, async_op=True)
        return result

    def watch(self, as_written: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
        """Run a step for which `choose` gave no graph."""
        root, early = self._parts.root, self._parts.early
        with self._probe.watching(root, early) if self._probe else contextlib.nullcontext():
            return as_written()

    def _ready_shape(
        self, calls: list[Call], prefetch: Prefetch | None, readiness: Readiness
    ) -> Shape:
        if self._has_custom_forward:
            raise Uncapturable("custom_model_fwd is given; move its work into the model's forward")
        self._recorder = self._recorder or recording.Recorder(self._parts.device)
        if self._recorder.was_freed:
            self._recorder.was_freed = False
            for each in self._readiness.values():
                each.is_stale = True
        readiness.check_model()
        for call in calls:
            if call.why_not:
                raise Uncapturable(f"{call.name} is not overlapped: {call.why_not}")
        if prefetch is None or prefetch.calls != calls:
            raise NotYet("the first batch of a pass shows where its ids are")
        if any(c.module.training != prefetch.modes[c] for c in calls if not c.is_lookup):
            raise NotYet("this batch's id transforms ran before the mode changed")
        return readiness.shape_of(prefetch)

    def _vote(self, mask: int, shape: Shape | None, training: bool) -> tuple[Any, Any]:
        """Each rank's mask, and its shape's number or 0. If any rank's graphs are stale, all go."""
        ranks, readiness = agreement_among(self._parts.group), self._readiness[training]
        number = 0 if shape is None else shape.number
        vote = ranks.vote(readiness.is_stale, *ranks.at_own_rank(mask), *ranks.at_own_rank(number))
        any_stale, *rest = vote.result()
        if any_stale:
            self._graphs[training].clear()
            readiness.is_stale = False
        return rest[: ranks.size], tuple(rest[ranks.size :])

    def _capture(
        self, shape: Shape, prefetch: Prefetch, scope: Scope, training: bool
    ) -> StepGraph | str:
        ranks = agreement_among(self._parts.group)

        def attempt(scope: Scope) -> StepGraph | str:
            assert self._recorder is not None
            graph: StepGraph | str
            try:
                graph = StepGraph(self._parts, shape, prefetch, scope, self._recorder, training)
            except Exception as error:  # the model's own fault is raised by the plain step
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
        whole = _why_gradients_differ(dense, ranks) or attempt(scope)
        if not isinstance(whole, str):
            return whole
        fallback = dense or attempt(Scope())
        if not isinstance(fallback, str):
            wanted = [*scope.lookups, *[GRADIENTS] * scope.gradients]
            fallback.left_out.update(dict.fromkeys(wanted, whole))
        return fallback

    def _explain(
        self, graph: StepGraph, reasons: dict[str, str], outside: frozenset[str], training: bool
    ) -> None:
        self.holds_lookups = bool(graph.scope.lookups)
        others = dict.fromkeys(sorted(outside), "another rank must leave it out")
        self.left_out = others | reasons | graph.left_out
        if not training:
            self.left_out.pop(GRADIENTS, None)
        elif GRADIENTS in self.left_out:
            self.left_out.setdefault(OPTIMIZER, "it needs the dense gradients")

    def _refuse(self, reason: str) -> None:
        self.why_not = reason
        if reason not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(reason)
            _logger.warning("CUDA graphs are not in use: %s", reason)


def _mask_of(chosen: Iterable[str], names: list[str]) -> int:
    return sum({1 << min(names.index(name), _LAST_BIT) for name in chosen})


def _agreed(graph: StepGraph | str, ranks: Agreement) -> StepGraph | str:
    if ranks.everyone(not isinstance(graph, str)) or isinstance(graph, str):
        return graph
    return "another rank's capture failed"


def _why_gradients_differ(dense: StepGraph | None, ranks: Agreement) -> str | None:
    if dense is None or len(set(ranks.gather(dense.gradients.order))) == 1:
        return None
    return "the ranks use different parameters, or use them in another order"
