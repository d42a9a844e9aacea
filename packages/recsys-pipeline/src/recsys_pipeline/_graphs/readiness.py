"""Decides whether this rank could replay a step, and what it would leave outside the graph.

A way through forward runs eagerly the first time, runs under a `Probe` the second time, and is
ready to be captured the third time. A change to the model's Python state starts that again.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.sparse.jagged_tensor import JaggedTensor

from recsys_pipeline import _batch
from recsys_pipeline._batch import Nodes
from recsys_pipeline._graphs import shapes
from recsys_pipeline._graphs.host_reads import Branch
from recsys_pipeline._graphs.lookups import Lookup, remapper_inputs, remapper_root
from recsys_pipeline._graphs.obstacles import Obstacle, Uncapturable
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.probe import Probe, Slot, Trace, result_root
from recsys_pipeline._graphs.shapes import BAGS, Shape, Shapes
from recsys_pipeline._graphs.snapshot import Snapshot, State
from recsys_pipeline._graphs.trial import Trial
from recsys_pipeline._graphs.update import Optimization, OptimizerState, state_of
from recsys_pipeline._overlap.prefetch import Call, Prefetch

# The names in `Report.outside_graph` of the parts of a step that are not lookups.
GRADIENTS, OPTIMIZER = "dense gradients", "optimizer"

# State that changes this many times in a row, each within so few steps, is not worth capturing.
_MAX_CHANGES, _FEW_STEPS = 8, 50
_MAX_OPTIMIZER_CHANGES, _MAX_NEW_VALUES = 3, 24
# A probe takes as long as many steps. After the first so many, there is one in so many steps.
_FIRST_PROBES, _STEPS_PER_PROBE = 128, 250


class NotReady(Exception):
    """The step must run eagerly for a passing reason, which needs no warning."""


@dataclass
class Ready:
    """A step that this rank could replay.

    Attributes:
        shape: The shape of its inputs.
        trace: Its way through forward.
        calls: Its calls of sharded modules and id transforms.
        roots: The paths at which the trees of forward's inputs begin.
        nodes: Those inputs, and the ids that managed collisions are about to remap.
        lookups: The module of each call that a graph may include, by the name of the call.
    """

    shape: Shape[Trace]
    trace: Trace
    calls: list[Call]
    roots: list[str]
    nodes: Nodes
    lookups: dict[str, Lookup]

    def is_compiled(self, parts: ModelParts) -> bool:
        """Return whether its dense layers have compiled code, the pipeline's or the user's."""
        return parts.compiler is not None or self.trace.has_compiled_code

    def ddps_and_parameters(
        self, parts: ModelParts, inside: Iterable[str]
    ) -> tuple[list[DistributedDataParallel], list[torch.Tensor]]:
        """Return the DDPs and the parameters of a graph that includes the lookups `inside`."""
        lookups = [lookup for name, lookup in self.lookups.items() if name in inside]
        inner: list[Any] = [ddp for lookup in lookups for ddp in lookup.collection.ddps]
        own = [parameter for lookup in lookups for parameter in lookup.parameters]
        ddps = [*parts.ddps_from(self.trace.entry), *inner]
        return list(dict.fromkeys(ddps)), list(dict.fromkeys([*parts.parameters, *own]))


class _ChangeCounter:
    """Counts consecutive changes that each came within a few steps of the one before."""

    def __init__(self) -> None:
        self.in_a_row = self._quiet_steps = 0

    def step(self, has_changed: bool) -> None:
        self._quiet_steps += 1
        if has_changed:
            self.in_a_row = self.in_a_row + 1 if self._quiet_steps < _FEW_STEPS else 0
            self._quiet_steps = 0


class Readiness:
    """This rank's checks of the model and its batches, for either training or evaluation.

    Args:
        parts: The model.
        optimization: What follows backward.
        pad_sequences: Whether the dense layers may be given padded values.
        training: Whether the steps train.

    Attributes:
        is_stale: Whether something that the existing graphs froze has changed.
        obstacles: All that is known to keep the latest step from being captured.
        left_out: The parts that a graph of the latest step must leave out, each with the reason.
    """

    def __init__(
        self, parts: ModelParts, optimization: Optimization, pad_sequences: bool, training: bool
    ) -> None:
        self.is_stale = False
        self.obstacles: Sequence[Obstacle] = ()
        self.left_out: dict[str, str] = {}
        self._parts, self._optimization = parts, optimization
        self._pad_sequences, self._training = pad_sequences, training
        self._shapes: Shapes[Trace] = Shapes(parts.device)
        self._snapshot: Snapshot | None = None
        self._lookups: dict[nn.Module, Lookup] = {}
        self._gradient_checks: dict[Hashable, Callable[[], str | None]] = {}
        self._probe: tuple[Probe, Shape[Trace]] | None = None
        self._probed: Sequence[Obstacle] | None = None  # What the latest probe found.
        self._probes_left, self._new_in_a_row = float(_FIRST_PROBES), 0
        self._model_changes, self._optimizer_changes = _ChangeCounter(), _ChangeCounter()
        self._optimizer_state: OptimizerState | None = None

    def check(self, calls: list[Call], prefetch: Prefetch | None) -> Ready:
        """Return the step of `prefetch`, or raise `NotReady` or `Uncapturable`.

        It also fits the capacities to the batch, and sets `is_stale` after a change.
        """
        self.left_out = {}
        if self.is_probing:
            self._probe = None
        self._check_model()
        if prefetch is None or prefetch.calls != [c for c in calls if c.arguments is not None]:
            raise NotReady("the first step of a pass runs eagerly, to find the ids in the batch")
        if any(call.module.training != mode for call, mode in prefetch.modes.items()):
            raise NotReady("this batch's id transforms ran before the model changed mode")
        if (hooks := self._parts.hooks_around()) and self._probed is not None:
            self._refuse([*self._probed, *hooks])
        step = self._find_step(calls, prefetch)
        self.left_out = self._left_out(step)
        if step.trace.obstacles:
            self._refuse([*step.trace.obstacles])
        self.obstacles = ()
        return step

    @property
    def is_probing(self) -> bool:
        """Whether the step that was checked last is to be probed."""
        return self._probe is not None and not self._probe[0].finished

    def run_eagerly(self, forward: Callable[[], object]) -> object:
        """Return `forward()` for a step that has no graph, under a probe if one is due."""
        if self._probe is None or not self.is_probing or self._snapshot is None:
            return forward()
        probe, shape = self._probe
        result = probe.run(forward)
        changes, hooks = self._snapshot.changes(), self._parts.hooks_around()
        found = [*self._snapshot.obstacles, *hooks, *map(_keeps_changing, changes)]
        probe.may_repeat &= not found
        probe.trace.obstacles |= dict.fromkeys([*shape.obstacles, *self._snapshot.obstacles])
        self.obstacles = self._probed = [*dict.fromkeys([*probe.trace.obstacles, *found])]
        return result

    def _refuse(self, obstacles: Sequence[Obstacle]) -> NoReturn:
        self.obstacles = list(dict.fromkeys(obstacles))
        raise Uncapturable(*self.obstacles)

    def _check_model(self) -> None:
        """Start over if the model's state has changed, and raise if it cannot even be probed."""
        if self._model_changes.in_a_row >= _MAX_CHANGES:
            self._refuse(self.obstacles)
        changes = self._snapshot.changes() if self._snapshot else []
        self._model_changes.step(bool(changes))
        if changes:
            self.is_stale, self._snapshot, self._probe = True, None, None
            self._shapes.clear()
            if self._model_changes.in_a_row >= _MAX_CHANGES:
                self._refuse([*(self._probed or ()), *map(_keeps_changing, changes)])
        if self._snapshot is None and (obstacles := self._parts.inspect(self._training)):
            self._refuse(obstacles)

    def _current_lookups(self, calls: list[Call]) -> dict[str, Lookup]:
        """Return the `Lookup` of each overlapped call of a sharded module, by the call's name."""
        called = {call.name: call.module for call in calls if call.is_lookup and not call.why_not}
        for module in set(called.values()):
            if (known := self._lookups.get(module)) is None or known.has_changed():
                self._lookups[module] = lookup = Lookup(module)
                self._gradient_checks.clear()
                self.is_stale |= known is not None and known.why_outside is None
                if known is not None and lookup.processors != known.processors:
                    self._probe = None
                    self._shapes.clear()
        return {name: self._lookups[module] for name, module in called.items()}

    def _find_step(self, calls: list[Call], prefetch: Prefetch) -> Ready:
        device, lookups = self._parts.device, self._current_lookups(calls)
        roots = ["batch", *(result_root(call) for call in prefetch.modes)]
        nodes, all_roots = prefetch.nodes, roots
        for call in prefetch.lookups:
            if call.remaps_ids and (inputs := remapper_inputs(*prefetch.results[call])):
                nodes = nodes | _batch.walk(inputs, remapper_root(call.name))
                all_roots = [*all_roots, remapper_root(call.name)]
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        modes = (
            autocast,
            torch.backends.cuda.matmul.fp32_precision,
            torch.is_inference_mode_enabled(),
        )
        context = tuple([call.why_not or call.signature for call in calls]), modes

        def find_shape() -> Shape[Trace]:
            shape = self._shapes.find(nodes, all_roots, context)
            shape.fit(shapes.count_values(nodes, shape.jagged, prefetch.count_ids))
            return shape

        shape = find_shape()
        if self._probe is not None and not self._conclude(*self._probe, context):
            shape = find_shape()
        branch = shape.traces
        branch.visits += 1
        if branch.has_reads:
            with (
                prefetch.on_id_stream(),
                torch.no_grad(),
                torch.autocast(device.type, enabled=False),
            ):
                try:
                    branch = branch.follow(nodes)
                except Exception as error:  # The eager step raises it, if forward gets that far.
                    raise NotReady(f"a host read failed with {type(error).__name__}") from None
            branch.visits += 1
        self._probes_left = min(self._probes_left + 1 / _STEPS_PER_PROBE, _FIRST_PROBES)
        self._new_in_a_row = self._new_in_a_row + 1 if branch.visits == 1 else 0
        trace = branch.value
        if trace is None or any(
            key not in shape.capacities[path].pinned for path, key in trace.pins
        ):
            self._plan_probe(branch, shape, calls, lookups, roots, prefetch.nodes)
        return Ready(shape, trace, calls, roots, nodes, lookups)

    def _plan_probe(
        self,
        branch: Branch[Trace],
        shape: Shape[Trace],
        calls: list[Call],
        lookups: dict[str, Lookup],
        roots: list[str],
        nodes: Nodes,
    ) -> NoReturn:
        """Have the eager step probed if that is worth it, and raise."""
        # A new value of a host read changes no more than a size, and there may be dozens of them.
        is_new_value = branch is not shape.traces
        patience = _MAX_NEW_VALUES if is_new_value else _MAX_CHANGES
        keeps_changing = self._new_in_a_row > patience or self._probes_left < 1
        if self._probed is None if keeps_changing else branch.visits > 1 or is_new_value:
            parts = self._parts
            if obstacles := parts.inspect(self._training):
                self._refuse(obstacles)
            self._gradient_checks.clear()
            modules = parts.named_dense_modules()
            self._snapshot = self._snapshot or Snapshot(
                modules, parts.wrappers, parts.prefetchable, parts.device
            )
            processors = {each: name for name, own in lookups.items() for each in own.processors}
            self._probe = Probe(parts, self._snapshot, calls, processors, roots, nodes), shape
            self._probes_left -= 1
        if keeps_changing:
            own = self._shapes.why_new()
            if is_new_value:
                what = "forward reads a value on the host that keeps changing"
                own = [
                    Obstacle(what, "Use a fixed bound, such as the longest length", branch.where)
                ]
            self._refuse([*(self._probed or ()), *own])
        raise NotReady(f"this shape of batch is {'being checked' if self._probe else 'new'}")

    def _conclude(self, probe: Probe, shape: Shape[Trace], context: Hashable) -> bool:
        """Finish a probe's trace and store it. Return False if the shapes have been forgotten."""
        self._probe, trace = None, probe.trace
        if shape.context != context:
            return True
        trial, is_valid = Trial(self._parts, probe, self._training), True
        passengers = shape.passengers
        while probe.may_repeat and passengers and (reads := trial.find_reads(passengers)):
            for path, where in reads.items():
                self._shapes.note_read(path, where)
            passengers, is_valid = self._shapes.passengers(probe.inputs, probe.roots), False
        if not is_valid:
            return False
        self._choose_padding(probe, shape)
        if trace.has_padding and not self._pad_sequences:
            what = "forward is given jagged values, and pad_sequences is off"
            trace.obstacles[Obstacle(what, "Pass pad_sequences=True")] = None
        elif trace.has_padding and probe.may_repeat:
            trace.obstacles |= dict.fromkeys(trial.check_padding())
        if probe.may_repeat:
            trace.why_outside = trial.check_processors() | trace.why_outside
        elif not trace.obstacles:  # A hook around the model kept it from the trial.
            return True
        self._probed = [*trace.obstacles]
        shape.traces.add(trace.reads, trace)
        return True

    def _choose_padding(self, probe: Probe, shape: Shape[Trace]) -> None:
        """Decide which counts the dense layers see, and leave those unpadded that never vary."""
        trace, seen = probe.trace, set[Slot | None]()
        for path in shape.jagged:
            if path in trace.with_ids or type(probe.inputs.get(path)) is JaggedTensor:
                seen |= {(path, key) for key in range(len(shape.capacities[path].sizes))}
                seen |= {None} if path + BAGS in shape.capacities else set()
        seen |= set(trace.rows.values())
        # Managed collisions may drop ids, so their sequences' sizes can change at any time.
        exact = {slot for slot in seen if slot is not None and slot[0] in shape.jagged}
        for call in probe.calls:
            if not call.has_row_per_id:
                exact -= {trace.rows.get(path) for path in trace.results.get(call.name, ())}
        for path in shape.jagged:
            keys = range(len(shape.capacities[path].sizes))
            shape.unpin(path, [key for key in keys if (path, key) not in exact])
        trace.pins = {(path, key) for path, key in exact if key in shape.capacities[path].pinned}
        trace.has_padding = seen != trace.pins

    def _left_out(self, step: Ready) -> dict[str, str]:
        """Return each part of the step that must stay outside the graph, with the reason."""
        reasons: dict[str, str | None] = {}
        for call in step.calls:
            if (lookup := step.lookups.get(call.name)) is not None:
                reasons[call.name] = self._why_lookup_is_outside(step, call, lookup)
        inside = tuple([name for name, reason in reasons.items() if reason is None])
        if (key := (step.trace.entry, inside)) not in self._gradient_checks:
            ddps, parameters = step.ddps_and_parameters(self._parts, inside)
            self._gradient_checks[key] = self._parts.gradient_check(
                ddps, parameters, self._training
            )
        reasons[GRADIENTS] = self._gradient_checks[key]()
        if self._training:
            for name in inside if reasons[GRADIENTS] else ():
                if step.lookups[name].collection.ddps:
                    reasons[name] = "its data-parallel tables need the dense gradients"
            reasons[OPTIMIZER] = self._optimization.why_outside or self._why_optimizer_is_outside()
        return {name: reason for name, reason in reasons.items() if reason}

    def _why_lookup_is_outside(self, step: Ready, call: Call, lookup: Lookup) -> str | None:
        reason = self._parts.why_no_collectives or lookup.why_outside
        if reason := reason or step.trace.why_outside.get(call.name):
            return reason
        if not (lookup.counters or call.remaps_ids):
            return None
        times = sum(other.module is call.module for other in step.calls)
        if call.remaps_ids and (times > 1 or remapper_root(call.name) not in step.nodes):
            return "its managed collisions are called twice, or on a variable batch"
        # A module that is called twice counts two steps in each replay.
        reports = any(counter.reports_within(times) for counter in lookup.counters)
        return "this step reports its statistics" if reports else None

    def _why_optimizer_is_outside(self) -> str | None:
        if self._optimizer_changes.in_a_row < _MAX_OPTIMIZER_CHANGES:
            has_changed = self._optimizer_state is not None and self._optimizer_state.has_changed()
            if has_changed or self._optimizer_state is None:
                self._optimizer_state = state_of(self._optimization.optimizer)
            self._optimizer_changes.step(has_changed)
            self.is_stale |= has_changed
        if self._optimizer_changes.in_a_row < _MAX_OPTIMIZER_CHANGES:
            return None
        return "a setting other than the learning rate keeps changing"


def _keeps_changing(state: State) -> Obstacle:
    what = f"the state of {state.name} keeps changing, and a replay runs no Python"
    return Obstacle(what, "Keep it in a buffer and update it in place, or in the loop", state.where)
