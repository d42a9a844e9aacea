"""Reads a torchmetrics metric's states for an exchange, and keeps its bookkeeping right.

A metric is *packable* if an exchange can sync its states in place of the metric's own collectives.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
import torchmetrics
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.metric import CompositionalMetric
from torchmetrics.utilities.data import dim_zero_cat, dim_zero_sum
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.utilities.exceptions import TorchMetricsUserError
from torchmetrics.wrappers import ClasswiseWrapper, MultioutputWrapper, MultitaskWrapper

from recsys_metrics._exchange.layout import SUM, MetricSpec, StateSpec
from recsys_metrics._exchange.packing import Reduction, State, can_pad, pad, reduce_padded


def is_synced(metric: Metric) -> bool:
    return metric._is_synced


def require_unsynced(metric: Metric, label: str) -> None:
    if is_synced(metric):
        raise TorchMetricsUserError(f"{label!r} has already been synced: call unsync() first")


def unsynced_compute(metric: Metric) -> dict[str, object]:
    """Return attributes under which `compute` uses the current states, with no collective."""
    return {"_to_sync": False, "_computed": None, "_update_count": max(metric._update_count, 1)}


def forget_value(metric: Metric) -> None:
    """Drop the cached value, with which `compute` would skip collectives that others wait for."""
    vars(metric)["_computed"] = None


def count_updates(metric: Metric, count: int) -> None:
    """Note updates that were added to the states from outside."""
    vars(metric).update(_update_count=metric._update_count + count, _computed=None)


def state_devices(metric: Metric) -> set[torch.device]:
    return {getattr(metric, name).device for name in metric._defaults}


def enter_synced(metric: Metric, states: dict[str, State]) -> None:
    """Leave the metric as its own `sync` would, so that `unsync` undoes it."""
    cache = {name: getattr(metric, name) for name in metric._defaults}
    vars(metric).update(states, _cache=cache, _is_synced=True)


Join = Callable[[list[Tensor]], Tensor]

# These only combine their children's values. Other wrappers may rewrite their children's states.
_CONTAINERS = (
    MetricCollection,
    CompositionalMetric,
    ClasswiseWrapper,
    MultioutputWrapper,
    MultitaskWrapper,
)
_SYNC_METHODS = ("sync", "unsync", "sync_context", "_wrap_compute")


class Rules(NamedTuple):
    """How a family of metrics syncs: torchmetrics' own, or TorchRec's."""

    # Versions of `_sync_dist` that an exchange reproduces, with how each first joins a list state.
    syncs: Mapping[Callable[..., None], Join | None]
    # The reductions that add up the ranks' states.
    sums: tuple[Callable[..., Tensor], ...]
    # Classes whose joined list states stay within some length, and how to ask a metric for it.
    row_limits: Mapping[type, Callable[[Metric], int | None]]

    def reproduces_sync(self, kind: type[Metric]) -> bool:
        return _inherits_sync_methods(kind) and _sync_of(kind) in self.syncs

    def join_of(self, kind: type[Metric]) -> Join | None:
        return self.syncs[_sync_of(kind)]


PLAIN_RULES = Rules({Metric._sync_dist: None}, (dim_zero_sum,), {})


def _sync_of(kind: type[Metric]) -> Callable[..., None]:
    """Return the class's `_sync_dist`. One marked `_sync_by_exchange` counts as the default."""
    is_ours = kind._sync_dist is getattr(kind, "_sync_by_exchange", None)
    return Metric._sync_dist if is_ours else kind._sync_dist


@functools.lru_cache(maxsize=1024)
def _inherits_sync_methods(kind: type[Metric]) -> bool:
    return all(getattr(kind, name) is getattr(Metric, name) for name in _SYNC_METHODS)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_metrics(module: nn.Module, label: str, rules: Rules) -> tuple[dict[str, Metric], bool]:
    """Return the metrics with states in `module`, by label, and whether all are packable."""
    if isinstance(module, MetricCollection):
        # Members of a compute group receive their leader's states only when they are listed.
        module.values(copy_state=False)
    found, packable = {}, True
    if isinstance(module, Metric) and type(module) not in _CONTAINERS:
        found[label] = module
        packable = is_packable(module, rules)
    for name, child in module._modules.items():
        if child is not None:
            nested, nested_packable = find_metrics(child, f"{label}.{name}", rules)
            transparent = type(module) in _CONTAINERS or isinstance(module, nn.ModuleList)
            found.update(nested)
            packable &= not nested or (nested_packable and transparent)
    return found, packable


def is_packable(metric: Metric, rules: Rules) -> bool:
    """Whether the metric would gather and reduce its states in the usual way."""
    attributes = vars(metric)
    return (
        rules.reproduces_sync(type(metric))
        and metric._to_sync
        and is_default_gather(metric.dist_sync_fn)
        and attributes.keys().isdisjoint(("_sync_dist", *_SYNC_METHODS))
        and is_distributed()
        and metric.distributed_available_fn()
        and all(_is_state(attributes.get(name)) for name in metric._reductions)
    )


def is_default_gather(dist_sync_fn: object) -> bool:
    return dist_sync_fn is None or dist_sync_fn is gather_all_tensors


def _is_state(value: object) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, Tensor) for item in value)
    return isinstance(value, Tensor)


def fuse(metrics: list[Metric], rules: Rules) -> Metric | None:
    """Return a copy of the first metric, in which each state has one element from every metric.

    Return None unless all of them are packable, in one group, and have states of shape (1,).
    """
    first = metrics[0]
    if not all(
        is_packable(metric, rules)
        and not metric._is_synced
        and metric.process_group is first.process_group
        for metric in metrics
    ):
        return None
    states = {}
    for name in first._defaults:
        column = [vars(metric)[name] for metric in metrics]
        dtype, device = column[0].dtype, column[0].device
        if any(s.shape != (1,) or s.dtype != dtype or s.device != device for s in column):
            return None
        states[name] = torch.cat(column)
    joined = object.__new__(type(first))
    vars(joined).update(vars(first), **states, _defaults=states, _update_count=1)
    return joined


_VERSION = tuple(int(part) for part in torchmetrics.__version__.split(".")[:2])


class Snapshot(NamedTuple):
    """One metric's input to an exchange. The lists follow the order of `spec.states`."""

    spec: MetricSpec
    idle: bool
    states: list[State]
    reductions: list[Reduction]
    devices: list[torch.device]


def take_snapshot(metric: Metric, label: str, rules: Rules, *, pad_lists: bool) -> Snapshot:
    """Collect its states. With `pad_lists`, lists of limited length get a fixed shape."""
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
            if limit is not None and callable(reduction) and can_pad(state, limit):
                state = pad(state[0], limit)
                reduction = functools.partial(reduce_padded, reduction, device)
                declared = form = (state.dtype, state.shape)
        else:
            form, device = (state.dtype, state.shape), state.device
        specs.append(StateSpec(name, reduction_name, declared, form))
        states.append(state)
        reductions.append(reduction)
        devices.append(device)
    spec = MetricSpec(label, type(metric).__qualname__, tuple(specs))
    return Snapshot(spec, metric._update_count == 0, states, reductions, devices)  # type: ignore[arg-type]


def _reduction_name(reduction: object, rules: Rules) -> str:
    if any(reduction is known for known in rules.sums):
        return SUM
    if reduction is None:
        return "none"
    # The brackets keep a user's function that is named `sum` apart from torchmetrics' own.
    return getattr(reduction, "__qualname__", type(reduction).__qualname__) + "()"


def describe_unpacked(metric: Metric, label: str, rules: Rules) -> Snapshot:
    """Describe a metric that syncs itself, so that the ranks still check that all have it."""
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
