"""All that this package reads or writes of torchmetrics' private parts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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

from recsys_metrics import _lists
from recsys_metrics._layout import SUM, MetricSpec, StateSpec
from recsys_metrics._plan import Reduction

Join = Callable[[list[Tensor]], Tensor]

# Versions of `_sync_dist` that an exchange reproduces, with how each first joins a list state.
KNOWN_SYNCS: dict[Callable[..., None], Join | None] = {Metric._sync_dist: None}
SUMS: set[Callable[..., Tensor]] = {dim_zero_sum}
# Classes whose joined list states stay within some length, and how to ask a metric for it.
ROW_LIMITS: dict[type, Callable[[Any], int | None]] = {}

# These only combine their children's values. Other wrappers may rewrite their children's states.
_CONTAINERS = (
    MetricCollection,
    CompositionalMetric,
    ClasswiseWrapper,
    MultioutputWrapper,
    MultitaskWrapper,
)
_SYNC_METHODS = ("sync", "unsync", "sync_context", "_wrap_compute")
_VERSION = tuple(int(part) for part in torchmetrics.__version__.split(".")[:2])


class Snapshot(NamedTuple):
    """One metric's part of an exchange. The lists follow the order of `spec.states`."""

    spec: MetricSpec
    idle: bool
    states: list[Any]
    reductions: list[Reduction]
    devices: list[torch.device]


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_metrics(module: nn.Module, label: str) -> tuple[dict[str, Metric], bool]:
    """The metrics with states in `module`, by label, and whether all of them can be packed."""
    if isinstance(module, MetricCollection):
        # Members of a compute group receive their leader's states only when they are listed.
        module.values(copy_state=False)
    found, packable = {}, True
    if isinstance(module, Metric) and type(module) not in _CONTAINERS:
        found[label] = module
        packable = is_packable(module)
    for name, child in module._modules.items():
        if child is not None:
            nested, nested_packable = find_metrics(child, f"{label}.{name}")
            transparent = type(module) in _CONTAINERS or isinstance(module, nn.ModuleList)
            found.update(nested)
            packable &= not nested or (nested_packable and transparent)
    return found, packable


def is_packable(metric: Metric) -> bool:
    """Whether the metric would gather and reduce its states in the usual way."""
    attributes = vars(metric)
    return (
        _has_usual_sync(type(metric))
        and metric._to_sync
        and is_default_gather(metric.dist_sync_fn)
        and attributes.keys().isdisjoint(("_sync_dist", *_SYNC_METHODS))
        and is_distributed()
        and metric.distributed_available_fn()
        and all(_is_state(attributes.get(name)) for name in metric._reductions)
    )


def is_default_gather(dist_sync_fn: Any) -> bool:
    return dist_sync_fn is None or dist_sync_fn is gather_all_tensors


@functools.lru_cache(maxsize=1024)
def _has_usual_sync(kind: type[Metric]) -> bool:
    inherited = all(getattr(kind, name) is getattr(Metric, name) for name in _SYNC_METHODS)
    return inherited and kind._sync_dist in KNOWN_SYNCS


def _is_state(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, Tensor) for item in value)
    return isinstance(value, Tensor)


def side_by_side(metrics: list[Any]) -> Any:
    """A copy of the first metric, in which each state has one element from every metric.

    None unless all of them are packable, in one group, and have states of shape (1,).
    """
    first = metrics[0]
    if not all(
        is_packable(metric)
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


def is_synced(metric: Metric) -> bool:
    return metric._is_synced


def require_unsynced(metric: Metric, label: str) -> None:
    if is_synced(metric):
        raise TorchMetricsUserError(f"{label!r} has already been synced: call unsync() first")


def snapshot(metric: Metric, label: str, *, pad_lists: bool) -> Snapshot:
    """With `pad_lists`, lists of limited length become fixed-shape states."""
    limit = ROW_LIMITS[type(metric)](metric) if pad_lists and type(metric) in ROW_LIMITS else None
    attributes, defaults = vars(metric), metric._defaults
    specs, states, reductions, devices = [], [], [], []
    for name, reduction in sorted(metric._reductions.items()):
        state, default = attributes[name], defaults[name]
        declared = None if isinstance(default, list) else (default.dtype, default.shape)
        reduction_name = _reduction_name(reduction)
        if isinstance(state, list):
            join = KNOWN_SYNCS[type(metric)._sync_dist]
            join = join or (dim_zero_cat if reduction is dim_zero_cat else None)
            state = [join(state)] if join and len(state) > 1 else state
            form, device = None, state[0].device if state else metric.device
            if limit is not None and _lists.can_pad(state, limit):
                state = _lists.pad(state[0], limit)
                reduction = functools.partial(_lists.reduce_padded, reduction, device)
                declared = form = (state.dtype, state.shape)
        else:
            form, device = (state.dtype, state.shape), state.device
        specs.append(StateSpec(name, reduction_name, declared, form))
        states.append(state)
        reductions.append(reduction)
        devices.append(device)
    spec = MetricSpec(label, type(metric).__qualname__, tuple(specs))
    return Snapshot(spec, metric._update_count == 0, states, reductions, devices)  # type: ignore[arg-type]


def _reduction_name(reduction: Any) -> str:
    if reduction is dim_zero_sum or any(reduction is known for known in SUMS):
        return SUM
    if reduction is None:
        return "none"
    # The brackets keep a user's function that is named `sum` apart from torchmetrics' own.
    return getattr(reduction, "__qualname__", type(reduction).__qualname__) + "()"


def describe_unpacked(metric: Metric, label: str) -> Snapshot:
    """A part that sends no state, so that ranks still check that they all hold this metric."""
    kind = f"{type(metric).__qualname__} that synchronises itself"
    if metric._to_sync and _has_usual_sync(type(metric)):
        # torchmetrics makes a call for each tensor in a list, so unequal counts would hang.
        counts = [
            _count_gathers(metric, name)
            for name in sorted(metric._reductions)
            if isinstance(getattr(metric, name), list)
        ]
        kind += f" (sending {sum(counts)} listed tensors)" if counts else ""
    return Snapshot(MetricSpec(label, kind, ()), False, [], [], [])


def _count_gathers(metric: Metric, name: str) -> int:
    count = sum(isinstance(item, Tensor) for item in getattr(metric, name))
    if metric._reductions[name] is dim_zero_cat:
        return 1 if _VERSION >= (1, 4) else min(count, 1)
    return min(count, 1) if KNOWN_SYNCS[type(metric)._sync_dist] else count


def unsynced_compute(metric: Metric) -> dict[str, Any]:
    """Attributes under which `compute` uses the states as they stand, with no collective."""
    return {"_to_sync": False, "_computed": None, "_update_count": max(metric._update_count, 1)}


def forget_value(metric: Metric) -> None:
    """A cached value makes `compute` skip its collectives, which the other ranks then wait for."""
    vars(metric)["_computed"] = None


def count_updates(metric: Metric, count: int) -> None:
    """Note updates that were added to the states from outside."""
    vars(metric).update(_update_count=metric._update_count + count, _computed=None)


def state_devices(metric: Metric) -> set[torch.device]:
    return {getattr(metric, name).device for name in metric._defaults}


def enter_synced(metric: Metric, states: dict[str, Any]) -> None:
    """Leave the metric as its own `sync` would, so that `unsync` undoes it."""
    cache = {name: getattr(metric, name) for name in metric._defaults}
    vars(metric).update(states, _cache=cache, _is_synced=True)
