"""A metric's states, described and made ready for an exchange."""

import functools
from typing import Any, NamedTuple

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_cat

from recsys_metrics._exchange import lists
from recsys_metrics._exchange.layout import SUM, MetricSpec, StateSpec
from recsys_metrics._exchange.plan import Reduction
from recsys_metrics._torchmetrics.packing import Rules

_VERSION = tuple(int(part) for part in torchmetrics.__version__.split(".")[:2])


class Snapshot(NamedTuple):
    """One metric's part of an exchange. The lists follow the order of `spec.states`."""

    spec: MetricSpec
    idle: bool
    states: list[Any]
    reductions: list[Reduction]
    devices: list[torch.device]


def take_snapshot(metric: Metric, label: str, rules: Rules, *, pad_lists: bool) -> Snapshot:
    """With `pad_lists`, lists of limited length become fixed-shape states."""
    limit_of = rules.row_limits.get(type(metric)) if pad_lists else None
    limit = limit_of(metric) if limit_of else None
    attributes, defaults = vars(metric), metric._defaults
    specs, states, reductions, devices = [], [], [], []
    for name, reduction in sorted(metric._reductions.items()):
        state, default = attributes[name], defaults[name]
        declared = None if isinstance(default, list) else (default.dtype, default.shape)
        reduction_name = _reduction_name(reduction, rules)
        if isinstance(state, list):
            join = rules.join_of(type(metric))
            join = join or (dim_zero_cat if reduction is dim_zero_cat else None)
            state = [join(state)] if join and len(state) > 1 else state
            form, device = None, state[0].device if state else metric.device
            if limit is not None and lists.can_pad(state, limit):
                state = lists.pad(state[0], limit)
                reduction = functools.partial(lists.reduce_padded, reduction, device)
                declared = form = (state.dtype, state.shape)
        else:
            form, device = (state.dtype, state.shape), state.device
        specs.append(StateSpec(name, reduction_name, declared, form))
        states.append(state)
        reductions.append(reduction)
        devices.append(device)
    spec = MetricSpec(label, type(metric).__qualname__, tuple(specs))
    return Snapshot(spec, metric._update_count == 0, states, reductions, devices)  # type: ignore[arg-type]


def _reduction_name(reduction: Any, rules: Rules) -> str:
    if any(reduction is known for known in rules.sums):
        return SUM
    if reduction is None:
        return "none"
    # The brackets keep a user's function that is named `sum` apart from torchmetrics' own.
    return getattr(reduction, "__qualname__", type(reduction).__qualname__) + "()"


def describe_unpacked(metric: Metric, label: str, rules: Rules) -> Snapshot:
    """A part that sends no state, so that ranks still check that they all hold this metric."""
    kind = f"{type(metric).__qualname__} that synchronises itself"
    if metric._to_sync and rules.reproduces_sync(type(metric)):
        # torchmetrics makes a call for each tensor in a list, so unequal counts would hang.
        counts = [
            _count_gathers(metric, name, rules)
            for name in sorted(metric._reductions)
            if isinstance(getattr(metric, name), list)
        ]
        kind += f" (sending {sum(counts)} listed tensors)" if counts else ""
    return Snapshot(MetricSpec(label, kind, ()), False, [], [], [])


def _count_gathers(metric: Metric, name: str, rules: Rules) -> int:
    count = sum(isinstance(item, Tensor) for item in getattr(metric, name))
    if metric._reductions[name] is dim_zero_cat:
        return 1 if _VERSION >= (1, 4) else min(count, 1)
    return min(count, 1) if rules.join_of(type(metric)) else count
