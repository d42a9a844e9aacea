"""The layout of a set of metrics: the names, dtypes, shapes and reductions of their states.

Ranks must agree on it before they exchange states. This file reconciles their layouts, or says
how they differ.
"""

import json
import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

Form = tuple[torch.dtype, tuple[int, ...]]  # A state's dtype and shape.

SUM = "sum"
_MAX_REPORTED = 8


class MetricMismatchError(RuntimeError):
    """The ranks of a group have different metrics, or states of different shapes or dtypes."""


class StateSpec(NamedTuple):
    """A state's name and reduction, and its form when declared and now (None for a list)."""

    name: str
    reduction: str
    declared: Form | None
    form: Form | None


class MetricSpec(NamedTuple):
    label: str
    kind: str
    states: tuple[StateSpec, ...]


Layout = tuple[MetricSpec, ...]


def can_adopt(layout: Layout, idle: Collection[str], agreed: Layout) -> bool:
    """Whether a rank with `layout` can send its states in the `agreed` one.

    An update may change a state's dtype, or broadcast it to a larger shape. The metrics labelled
    in `idle` were never updated, so they follow the ranks where they were.
    """
    return len(layout) == len(agreed) and all(
        own == other or (own.label in idle and _can_follow(own, other))
        for own, other in zip(layout, agreed, strict=True)
    )


def _can_follow(own: MetricSpec, other: MetricSpec) -> bool:
    if (own.label, own.kind, len(own.states)) != (other.label, other.kind, len(other.states)):
        return False
    return all(
        mine == theirs or (mine._replace(form=theirs.form) == theirs and _widens(mine, theirs.form))
        for mine, theirs in zip(own.states, other.states, strict=True)
    )


def _widens(state: StateSpec, form: Form | None) -> bool:
    if state.form is None or form is None or state.form != state.declared:
        return False
    shape, target = state.form[1], form[1]
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def count_changed_states(metrics: Sequence[MetricSpec]) -> int:
    """Count the states that no longer have the form they were declared with."""
    return sum(state.form != state.declared for metric in metrics for state in metric.states)


def reconcile(offers: dict[int, tuple[Layout, Collection[str]]]) -> Layout:
    """Return the layout that every rank can send, given each one's layout and idle metrics."""
    by_label = {rank: {spec.label: spec for spec in layout} for rank, (layout, _) in offers.items()}
    agreed, problems = [], []
    for label in sorted({label for specs in by_label.values() for label in specs}):
        specs_of = {rank: specs[label] for rank, specs in by_label.items() if label in specs}
        leader = max(specs_of, key=lambda rank: count_changed_states([specs_of[rank]]))
        agreed.append(specs_of[leader])
        for rank, (_, idle) in offers.items():
            if rank not in specs_of or not can_adopt((specs_of[rank],), idle, (specs_of[leader],)):
                sides = (f"on rank {leader}", f"on rank {rank}")
                problems.append(_difference(label, specs_of[leader], specs_of.get(rank), *sides))
                break
    if problems:
        raise mismatch(problems)
    return tuple(agreed)


def differences(first: Layout, second: Layout, first_side: str, second_side: str) -> list[str]:
    """Describe each metric that differs. A side is a phrase such as "on rank 0"."""
    ours, theirs = ({spec.label: spec for spec in layout} for layout in (first, second))
    return [
        _difference(label, ours.get(label), theirs.get(label), first_side, second_side)
        for label in sorted(ours.keys() | theirs.keys())
        if ours.get(label) != theirs.get(label)
    ]


def mismatch(problems: list[str]) -> MetricMismatchError:
    shown = problems[:_MAX_REPORTED]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more")
    return MetricMismatchError("the ranks hold different metrics: " + "; ".join(shown))


def _difference(
    label: str, first: MetricSpec | None, second: MetricSpec | None, here: str, there: str
) -> str:
    if first is None or second is None:
        present, absent = (there, here) if first is None else (here, there)
        return f"{label!r} exists {present} but not {absent}"
    if first.kind != second.kind:
        return f"{label!r} is {first.kind} {here} but {second.kind} {there}"
    ours, theirs = ({state.name: state for state in spec.states} for spec in (first, second))
    name = min(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
    one, other = _describe(ours.get(name)), _describe(theirs.get(name))
    return f"state {name!r} of {label!r} is {one} {here} but {other} {there}"


def _describe(state: StateSpec | None) -> str:
    if state is None:
        return "missing"
    origin = "" if state.form == state.declared else f", declared as {_form_text(state.declared)}"
    return f"{_form_text(state.form)} (reduction {state.reduction}{origin})"


def _form_text(form: Form | None) -> str:
    return "a list" if form is None else f"{dtype_name(form[0])}{list(form[1])}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def encode(layout: Layout, idle: Collection[str]) -> bytes:
    """Encode a layout and its idle metrics as bytes, for the other ranks."""
    return zlib.compress(json.dumps([layout, sorted(idle)], default=dtype_name).encode())


def decode(encoded: bytes) -> tuple[Layout, frozenset[str]]:
    def form(stored: list | None) -> Form | None:
        return None if stored is None else (getattr(torch, stored[0]), tuple(stored[1]))

    metrics, idle = json.loads(zlib.decompress(encoded))
    layout = tuple(
        MetricSpec(label, kind, tuple(StateSpec(n, r, form(d), form(f)) for n, r, d, f in states))
        for label, kind, states in metrics
    )
    return layout, frozenset(idle)
