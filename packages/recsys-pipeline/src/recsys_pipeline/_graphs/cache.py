"""Chooses each step's graph, or none, together with the other ranks.

All ranks capture and drop graphs together, so a graph has the same number on each. In a vote at
each step, a rank gives the graphs that do not suit its batch, and what it must leave outside.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_pipeline._agreement import Agreement, agreement_among
from recsys_pipeline._compat import distributed
from recsys_pipeline._graphs import attempts, recording
from recsys_pipeline._graphs.capture import Scope, StepGraph, StepResult
from recsys_pipeline._graphs.id_graph import IdGraph
from recsys_pipeline._graphs.obstacles import Obstacle, Uncapturable
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.probe import Trace
from recsys_pipeline._graphs.readiness import GRADIENTS, OPTIMIZER, NotReady, Readiness, Ready
from recsys_pipeline._graphs.shapes import BAGS, Shape
from recsys_pipeline._graphs.update import Optimization
from recsys_pipeline._overlap.prefetch import Call, Prefetch

_logger = logging.getLogger("recsys_pipeline")

_MAX_GRAPHS = 64
# A capture takes as long as hundreds of steps, so a full cache must not replace graphs often.
_STEPS_PER_EVICTION = 500
_MAX_WARNINGS = 256
_DENSE_ONLY = Scope()


@dataclass
class _Entry:
    """A graph, or why its capture failed, and the steps that it is for."""

    shape: Shape[Trace]
    trace: Trace
    buffers: object  # The shape's, which it replaces when a capacity changes.
    outside: int  # The mask of the parts that are left out.
    scope: Scope
    graph: attempts.Outcome | None = None
    last_used: int = 0

    @property
    def is_stale(self) -> bool:
        ids = self.scope.ids
        return self.buffers is not self.shape.buffers or (ids is not None and ids.is_stale)


class GraphCache:
    """A pipeline's graphs, and the record of how the latest step ran.

    Args:
        parts: The model.
        optimization: What follows backward.
        pad_sequences: Whether the dense layers may be given padded values.
        needs_ids_early: Whether a replica sync reads a step's ids before the step runs.

    Attributes:
        replays: How many steps have been replayed.
        captures: How many times a step has been captured.
        why_not: Why the latest step had no graph, or None if it had one.
        obstacles: All that is known to keep the latest step from being captured.
        left_out: The parts that the latest step's graph left out or would, each with the reason.
        scope: What the latest step's graph included.
        stays_eager: Whether the latest step had no graph for a lasting reason, and no rank probes.
    """

    def __init__(
        self,
        parts: ModelParts,
        optimization: Optimization,
        pad_sequences: bool,
        needs_ids_early: bool,
    ) -> None:
        self.replays = self.captures = 0
        self.stays_eager = False
        self.why_not: str | None = "no step has run yet"
        self.obstacles: Sequence[Obstacle] = ()
        self.left_out: dict[str, str] = {}
        self.scope = _DENSE_ONLY
        self._parts, self._optimization = parts, optimization
        self._pad_sequences, self._needs_ids_early = pad_sequences, needs_ids_early
        # For steps and for input dists, which run at the same time and so cannot share memory.
        self._recorders: list[recording.Recorder] = []
        self._warned: set[Obstacle] = set()
        self._heartbeat: Tensor | None = None
        self._steps = self._last_eviction = 0
        self.clear()

    def clear(self) -> None:
        """Drop every graph, and all that was learned about the model and its batches."""
        options = self._parts, self._optimization, self._pad_sequences
        # For training and for evaluation.
        self._readiness = {training: Readiness(*options, training) for training in (True, False)}
        self._entries: dict[bool, dict[int, _Entry]] = {True: {}, False: {}}
        self._step: Ready | None = None
        self.scope = _DENSE_ONLY

    def choose(
        self,
        calls: list[Call],
        prefetches: tuple[Prefetch | None, Prefetch | None],
        training: bool,
        before_capture: Callable[[], object],
    ) -> tuple[StepGraph | None, IdGraph | None]:
        """Return the graph that every rank is to replay, or None for an eager step. Collective.

        The graph is captured now if it does not exist yet, and the ids that it needs are sent.

        Args:
            calls: The calls of sharded modules and id transforms that forward is known to make.
            prefetches: This step's batch and the next, each None if it has not been prefetched.
            training: Whether this is a training step.
            before_capture: Is called once this step's ids have been sent, if a capture follows.

        Returns:
            That graph, and one with which every rank can send the next batch's ids, if any.
        """
        (prefetch, following), readiness = prefetches, self._readiness[training]
        entries, ranks = self._entries[training], agreement_among(self._parts.group)
        self._steps += 1
        self._step = step = self._check(calls, prefetch, readiness)
        if prefetch is not None and prefetch.sent is not None:
            prefetch.sent.graph.check(prefetch.sent)
        names = [GRADIENTS, OPTIMIZER, *(call.name for call in calls if call.is_lookup)]
        left_out = _mask(map(names.index, self.left_out)) if step else 0
        masks = _rule_out(entries, step, following, readiness.is_stale)
        any_eager, any_refused, any_probe, outside, stale, unsuited, unsuited_next = ranks.union(
            step is None, self._is_refused, readiness.is_probing, left_out, *masks
        )
        self.stays_eager = not any_eager or bool(any_refused and not any_probe)
        readiness.is_stale = False
        if stale:
            self._drop(entries, [number for number in entries if stale >> number & 1])
            if prefetch is not None and prefetch.sent is not None:
                in_use = [entry.scope.ids for entry in entries.values()]
                prefetch.sent = prefetch.sent if prefetch.sent.graph in in_use else None
        if step is None or prefetch is None or any_eager:
            self.why_not = self.why_not or "another rank has no graph for its batch"
            return None, None
        suited = (each for number, each in entries.items() if not unsuited >> number & 1)
        entry = next((each for each in suited if each.outside == outside), None)
        left_out_names = [name for at, name in enumerate(names) if outside >> at & 1]
        has_added = False
        while entry is None or not self._send_ids(entry, prefetch, entries, ranks):
            entry = self._add_entry(step, prefetch, outside, left_out_names, training)
            if entry is None:
                return None, None
            has_added = True
        if entry.graph is None:
            before_capture()
            self.captures += 1
            build = self._builder(step, prefetch, training)
            entry.graph = attempts.capture_most(build, entry.scope, ranks)
            is_full = isinstance(entry.graph, StepGraph) and entry.graph.scope is entry.scope
            entry.scope = entry.scope if is_full else _DENSE_ONLY
        entry.last_used = self._steps
        if not isinstance(entry.graph, StepGraph):
            self._refuse(entry.graph)
            return None, None
        self._explain(entry.graph, left_out_names, training)
        if (ids := entry.scope.ids) is None or following is None:
            return entry.graph, None
        if has_added:  # The vote did not cover it.
            return entry.graph, ids if ranks.everyone(ids.accepts(following)) else None
        return entry.graph, _latest_ids(entries, unsuited_next, entry.scope.lookups)

    def replay(self, graph: StepGraph, prefetch: Prefetch, training: bool) -> StepResult:
        """Replay `graph` on the batch of `prefetch`, inside the model's wrappers. Collective.

        Returns:
            What `StepGraph.replay` returns.
        """
        assert self._step is not None
        nodes, self._step = self._step.nodes, None
        self.replays += 1
        for ddp in graph.bypassed:
            distributed.send_buffers(ddp, training)
        inner = next(
            (ddp for ddp in graph.bypassed if ddp in self._parts.wrappers), self._parts.root
        )
        result = self._parts.call(
            graph.entry, inner, nodes["batch"], lambda: graph.replay(prefetch, nodes)
        )
        if graph.has_collectives:
            # NCCL's watchdog ignores captured collectives. This one times out if the graph hangs.
            if self._heartbeat is None:
                with torch.inference_mode(False):
                    self._heartbeat = torch.zeros(1, device=self._parts.device)
            dist.all_reduce(self._heartbeat, group=self._parts.collectives, async_op=True)
        return result

    def run_eagerly(self, forward: Callable[[], object], training: bool) -> object:
        """Return `forward()` for a step that has no graph, under a probe if one is due."""
        self._step, readiness = None, self._readiness[training]
        known = readiness.obstacles
        result = readiness.run_eagerly(forward)
        if readiness.obstacles is not known:
            self.obstacles = readiness.obstacles
        return result

    def _check(
        self, calls: list[Call], prefetch: Prefetch | None, readiness: Readiness
    ) -> Ready | None:
        """Return the step if this rank could replay it, and otherwise record why not."""
        self.why_not, self.obstacles, self.left_out, self.scope = None, (), {}, _DENSE_ONLY
        for recorder in self._recorders:
            if recorder.was_freed:
                recorder.was_freed = False
                self._readiness[True].is_stale = self._readiness[False].is_stale = True
        step, self._is_refused = None, False
        try:
            step = readiness.check(calls, prefetch)
        except NotReady as reason:
            self.why_not, self.obstacles = str(reason), readiness.obstacles
        except Uncapturable as reason:
            self._is_refused = True
            self._refuse(reason.obstacles)
        self.left_out = readiness.left_out
        try:
            self._recorders = self._recorders or [
                recording.Recorder(self._parts.device) for _ in range(2)
            ]
        except Uncapturable as reason:  # The checks above still tell a user what a GPU would meet.
            self._is_refused = True
            self._warn(reason.obstacles)
            self.why_not = "; ".join(each.summary for each in (*reason.obstacles, *self.obstacles))
            return None
        return step

    def _drop(self, entries: dict[int, _Entry], numbers: list[int]) -> None:
        if self._parts.device.type == "cuda":
            torch.cuda.synchronize(self._parts.device)  # Their memory may be in use on any stream.
        for number in numbers:
            del entries[number]

    def _send_ids(
        self, entry: _Entry, prefetch: Prefetch, entries: dict[int, _Entry], ranks: Agreement
    ) -> bool:
        """Send the batch's ids for `entry`, unless that is done. False if it had to be dropped."""
        ids = entry.scope.ids
        if ids is None or (prefetch.sent is not None and prefetch.sent.graph is ids):
            return True
        prefetch.send_ids()  # Every rank must start its collectives in the same order.
        prefetch.sent = ids.send(prefetch)
        ids.check(prefetch.sent)
        if ranks.everyone(not ids.is_stale):
            return True
        prefetch.sent = None  # Some ids may have been cut off.
        self._drop(entries, [number for number, each in entries.items() if each.scope.ids is ids])
        return False

    def _add_entry(
        self, step: Ready, prefetch: Prefetch, outside: int, left_out: list[str], training: bool
    ) -> _Entry | None:
        """Return a new entry whose step is not captured yet, or None if there is no room."""
        entries = self._entries[training]
        if len(entries) == _MAX_GRAPHS:
            if self._steps - self._last_eviction < _STEPS_PER_EVICTION:
                what = (
                    f"{_MAX_GRAPHS} other shapes of batch, or values read on the host, have graphs"
                )
                self._refuse([Obstacle(what, "Pad batches to a few sizes, and use fixed bounds")])
                return None
            self._last_eviction = self._steps
            self._drop(entries, [min(entries, key=lambda number: entries[number].last_used)])
        inside = [call for call in prefetch.lookups if call.name not in left_out]
        scope = Scope(frozenset(call.name for call in inside), gradients=GRADIENTS not in left_out)
        if training and scope.gradients and OPTIMIZER not in left_out:
            scope = dataclasses.replace(scope, optimization=self._optimization)
        entry = _Entry(step.shape, step.trace, step.shape.buffers, outside, scope)
        ids = self._id_graph(
            step, prefetch, [call for call in inside if not call.remaps_ids], entries
        )
        if isinstance(ids, Sequence):
            build = self._builder(step, prefetch, training)
            entry.graph, entry.scope = attempts.capture_dense(build, scope, ids), _DENSE_ONLY
        else:
            entry.scope = dataclasses.replace(scope, ids=ids)
        entries[min(set(range(_MAX_GRAPHS)) - entries.keys())] = entry
        return entry

    def _id_graph(
        self, step: Ready, prefetch: Prefetch, calls: list[Call], entries: dict[int, _Entry]
    ) -> IdGraph | Sequence[Obstacle] | None:
        """Return a graph of these input dists, or None if the step's can have them. Collective."""
        parts, ranks = self._parts, agreement_among(self._parts.group)
        lookups = [step.lookups[call.name] for call in calls]
        # Sequences of a variable batch have counts that only the device knows, even on one rank.
        has_counts = any(
            call.paths[0] + BAGS in step.shape.capacities and not lookup.collection.is_pooled
            for call, lookup in zip(calls, lookups, strict=True)
        )
        is_early = self._needs_ids_early or any(lookup.has_host_tables for lookup in lookups)
        if not calls or not (parts.collectives or ranks.size > 1 or is_early or has_counts):
            return None
        names = {call.name for call in calls}
        (unsuited,) = ranks.union(
            _mask(
                number
                for number, each in entries.items()
                if each.shape is not step.shape
                or not each.scope.ids
                or each.scope.ids.names != names
            )
        )
        for number, entry in entries.items():
            if not unsuited >> number & 1:
                return entry.scope.ids

        def build() -> IdGraph:
            prefetch.send_ids()
            pairs = [(call, step.lookups[call.name].collection) for call in calls]
            graph = IdGraph(pairs, step.shape, prefetch, parts.device)
            graph.capture(self._recorders[1], parts.collectives is not None)
            return graph

        return attempts.on_every_rank(build, ranks)

    def _builder(
        self, step: Ready, prefetch: Prefetch, training: bool
    ) -> Callable[[Scope], attempts.Outcome]:
        """Return a collective function that captures a scope of `step` on every rank."""
        parts, recorder = self._parts, self._recorders[0]
        return lambda scope: attempts.on_every_rank(
            lambda: StepGraph(parts, step, prefetch, scope, recorder, training),
            agreement_among(parts.group),
            step.is_compiled(parts),
        )

    def _explain(self, graph: StepGraph, outside: list[str], training: bool) -> None:
        """Record what `graph` leaves out, from this rank's reasons and the vote's result."""
        self.scope = graph.scope
        others = dict.fromkeys(outside, "another rank must leave it out")
        self.left_out = others | self.left_out | graph.left_out
        if not training:
            self.left_out.pop(GRADIENTS, None)
        elif GRADIENTS in self.left_out:
            self.left_out.setdefault(OPTIMIZER, "it needs the dense gradients")

    def _refuse(self, obstacles: Sequence[Obstacle]) -> None:
        self.obstacles = obstacles
        self.why_not = "; ".join(obstacle.summary for obstacle in obstacles)
        self._warn(obstacles)

    def _warn(self, obstacles: Sequence[Obstacle]) -> None:
        for obstacle in obstacles:
            if obstacle not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add(obstacle)
                _logger.warning("CUDA graphs are not in use: %s", obstacle)


def _mask(bits: Iterable[int]) -> int:
    return sum(1 << bit for bit in bits)


def _rule_out(
    entries: dict[int, _Entry], step: Ready | None, following: Prefetch | None, all_are_stale: bool
) -> tuple[int, int, int]:
    """Return masks of the entries that are stale, unfit for `step`, and unfit for the next ids."""
    stale = unsuited = unsuited_next = 0
    accepts: dict[IdGraph | None, bool] = {None: False}
    for number, entry in entries.items():
        if (ids := entry.scope.ids) not in accepts:
            accepts[ids] = bool(ids and step and following and ids.accepts(following))
        stale |= (all_are_stale or entry.is_stale) << number
        unsuited |= (step is None or entry.trace is not step.trace) << number
        unsuited_next |= (not accepts[ids]) << number
    return stale, unsuited, unsuited_next


def _latest_ids(
    entries: dict[int, _Entry], unsuited: int, lookups: frozenset[str]
) -> IdGraph | None:
    """Return the last used graph of these lookups' input dists, of those not in `unsuited`."""
    able = [
        entry
        for number, entry in entries.items()
        if not unsuited >> number & 1 and entry.scope.lookups == lookups
    ]
    return max(able, key=lambda entry: entry.last_used).scope.ids if able else None
