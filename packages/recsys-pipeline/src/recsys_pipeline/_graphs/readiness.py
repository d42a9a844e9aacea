"""Decides whether this rank could replay a step, and what it would leave outside the graph.

A shape of batch runs eagerly the first time, runs under a `Probe` the second time, and is ready to
be captured the third time. A change to the model's Python state starts that again.
"""

import itertools
from typing import NoReturn

from recsys_pipeline._common.contracts import StepCounter
from recsys_pipeline._graphs import shapes, static_ids
from recsys_pipeline._graphs.capture import GRADIENTS, OPTIMIZER
from recsys_pipeline._graphs.extra_rows import ExtraRowsCheck
from recsys_pipeline._graphs.parts import ModelParts
from recsys_pipeline._graphs.probe import Probe
from recsys_pipeline._graphs.recording import Uncapturable
from recsys_pipeline._graphs.shapes import BatchShape, ShapeKey
from recsys_pipeline._graphs.snapshot import Snapshot
from recsys_pipeline._graphs.stand_ins import DIFFERENT_CALLS
from recsys_pipeline._graphs.tbes import ModuleTBEs
from recsys_pipeline._graphs.update import Optimization
from recsys_pipeline._overlap.prefetch import Prefetch

_MAX_SHAPES = 256
# State that changes this many times in a row, each within so few steps, is not worth capturing.
_MAX_CHANGES, _FEW_STEPS = 8, 50
_MAX_OPTIMIZER_CHANGES = 3


class NotReady(Exception):
    """The step must run eagerly for a passing reason, which needs no warning.

    `probe`, if there is one, must observe that step.
    """

    def __init__(self, reason: str, probe: Probe | None = None) -> None:
        super().__init__(reason)
        self.probe = probe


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
        pad_sequences: Whether sequence embeddings may be given zero rows, for a fixed shape.
        training: Whether the steps train.

    Attributes:
        is_stale: Whether something that the existing graphs froze has changed.
    """

    def __init__(
        self, parts: ModelParts, optimization: Optimization, pad_sequences: bool, training: bool
    ) -> None:
        self.is_stale = False
        self._parts, self._optimization = parts, optimization
        self._pad_sequences, self._training = pad_sequences, training
        self._shapes: dict[ShapeKey, BatchShape] = {}
        self._numbers = itertools.count(1)
        self._new_shapes = 0
        self._snapshot: Snapshot | None = None
        self._obstacle: str | None = None
        self._model_changes, self._optimizer_changes = _ChangeCounter(), _ChangeCounter()
        self._frozen_state: dict[str, list[object]] = {}

    def check_model(self) -> None:
        """Look for changes to the model, and raise `Uncapturable` if it cannot be captured."""
        if self._model_changes.in_a_row < _MAX_CHANGES:
            change = self._snapshot.what_changed() if self._snapshot else None
            self._model_changes.step(bool(change))
            if self._snapshot is None or change:
                self._start_over(change)
        if obstacle := self._obstacle or (self._snapshot and self._snapshot.obstacle):
            raise Uncapturable(obstacle)
        if self._parts.has_hooks_around():
            raise Uncapturable(
                "the model's wrapper or an id transform has hooks, or there are global module hooks"
            )

    def _start_over(self, change: str | None) -> None:
        self.is_stale, self._shapes, self._snapshot = True, {}, None
        if self._model_changes.in_a_row >= _MAX_CHANGES:
            self._obstacle = f"{change} keeps changing, and a replay runs no Python"
            return
        self._obstacle = self._parts.inspect(self._training)
        if self._obstacle is None:
            self._snapshot = Snapshot(self._parts.named_dense_modules(), self._parts.device)

    def shape_of(self, prefetch: Prefetch) -> BatchShape:
        """Return the batch's shape after `check_model`, or raise `NotReady` or `Uncapturable`."""
        assert self._snapshot is not None
        key = shapes.key_of(prefetch, self._parts.device)
        if (shape := self._shapes.get(key)) is None:
            self._note_new_shape(key)
        self._new_shapes = 0
        if not shape.is_checked:
            if shape.probe is None or not shape.probe.finished:
                shape.probe = Probe(self._snapshot, self._parts.device)
                raise NotReady("this shape of batch is being checked", shape.probe)
            shape.is_checked = True
            shape.obstacle = shape.probe.obstacle or self._learn(shape, shape.probe, prefetch)
        if shape.obstacle:
            raise Uncapturable(shape.obstacle)
        return shape

    def _note_new_shape(self, key: ShapeKey) -> NoReturn:
        if len(self._shapes) >= _MAX_SHAPES:
            self._shapes = {known: shape for known, shape in self._shapes.items() if shape.probe}
        previous = next(reversed(self._shapes), key)
        self._shapes[key] = BatchShape(next(self._numbers))
        self._new_shapes += 1
        if self._new_shapes > _MAX_CHANGES:
            where = shapes.differences(key, previous)
            raise Uncapturable(f"batches keep changing shape or value, in {where}")
        raise NotReady("this shape of batch is new")

    def _learn(self, shape: BatchShape, probe: Probe, prefetch: Prefetch) -> str | None:
        """Store the probe's findings in `shape`, and return why it cannot be captured, or None."""
        if len(probe.lookups) != len(prefetch.lookups):
            return DIFFERENT_CALLS
        shape.specs = dict(
            zip((call.name for call in prefetch.lookups), probe.lookups, strict=True)
        )
        shape.distinct_gathers = probe.distinct_gathers
        if not any(spec and spec.is_jagged for spec in probe.lookups):
            return None
        if not self._pad_sequences:
            return "a sharded module returns jagged embeddings; pass pad_sequences=True"
        modules, device = self._parts.dense_modules(), self._parts.device
        try:
            ExtraRowsCheck(modules, prefetch, shape.specs, device, self._training).run()
        except Exception as error:  # If the model is at fault, the eager step raises it.
            return describe(error)
        return None

    def left_out(self, shape: BatchShape, prefetch: Prefetch) -> dict[str, str]:
        """Return each part of the step that must stay outside the graph, with the reason.

        It also fits the capacities of `shape` to the batch, and sets `is_stale` after a change.
        """
        reasons: dict[str, str | None] = {}
        counters: list[tuple[str, StepCounter]] = []
        no_collectives = self._parts.why_no_collectives
        for call in prefetch.lookups:
            name, spec = call.name, shape.specs[call.name]
            if spec is None:
                reasons[name] = "forward does not use its result"
                continue
            if spec.is_jagged:
                self.is_stale |= shape.fit(name, spec.count_rows(prefetch.ids_for(call)))
            tbes = ModuleTBEs(call.module)
            if reason := no_collectives or tbes.why_outside():
                reasons[name] = reason
                continue
            if not spec.is_jagged:
                _, received = prefetch.results[call]
                self.is_stale |= shape.fit(name, static_ids.count_ids(call.module, received))
            self._has_changed(name, tbes.frozen_state())
            counters += [(name, counter) for counter in tbes.step_counters()]
        for name, counter in counters:
            # A module that is called twice counts two steps in each replay.
            if counter.reports_within(sum(other is counter for _, other in counters)):
                reasons[name] = "this step reports its statistics"
        reasons[GRADIENTS] = self._parts.why_autograd(self._training)
        if self._training:
            reasons[OPTIMIZER] = self._optimization.why_outside or self._why_optimizer_is_outside()
        return {name: reason for name, reason in reasons.items() if reason}

    def _why_optimizer_is_outside(self) -> str | None:
        if self._optimizer_changes.in_a_row < _MAX_OPTIMIZER_CHANGES:
            self._optimizer_changes.step(
                self._has_changed(OPTIMIZER, self._optimization.frozen_state())
            )
        if self._optimizer_changes.in_a_row < _MAX_OPTIMIZER_CHANGES:
            return None
        return "a setting other than the learning rate keeps changing"

    def _has_changed(self, name: str, state: list[object]) -> bool:
        has_changed = self._frozen_state.get(name, state) != state
        self._frozen_state[name] = state
        self.is_stale |= has_changed
        return has_changed


def describe(error: Exception) -> str:
    """Return the reason to report for an error that a capture or a check raised."""
    if isinstance(error, Uncapturable):
        return str(error)
    first_line = str(error).partition("\n")[0]
    return f"the capture failed with {type(error).__name__}: {first_line}"
