"""Which metrics an exchange can sync in place of their own collectives."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.metric import CompositionalMetric
from torchmetrics.utilities.data import dim_zero_sum
from torchmetrics.utilities.distributed import gather_all_tensors
from torchmetrics.wrappers import ClasswiseWrapper, MultioutputWrapper, MultitaskWrapper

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
    """What an exchange knows of a family of metrics: torchmetrics' own, or TorchRec's."""

    # Versions of `_sync_dist` that an exchange reproduces, with how each first joins a list state.
    syncs: Mapping[Callable[..., None], Join | None]
    # The reductions that add up the ranks' states.
    sums: tuple[Callable[..., Tensor], ...]
    # Classes whose joined list states stay within some length, and how to ask a metric for it.
    row_limits: Mapping[type, Callable[[Any], int | None]]

    def reproduces_sync(self, kind: type[Metric]) -> bool:
        return _inherits_sync_methods(kind) and _sync_of(kind) in self.syncs

    def join_of(self, kind: type[Metric]) -> Join | None:
        return self.syncs[_sync_of(kind)]


PLAIN_RULES = Rules({Metric._sync_dist: None}, (dim_zero_sum,), {})


def _sync_of(kind: type[Metric]) -> Callable[..., None]:
    """A metric of ours names its `_sync_dist` as `_sync_by_exchange`: it gives the usual states."""
    is_ours = kind._sync_dist is getattr(kind, "_sync_by_exchange", None)
    return Metric._sync_dist if is_ours else kind._sync_dist


@functools.lru_cache(maxsize=1024)
def _inherits_sync_methods(kind: type[Metric]) -> bool:
    return all(getattr(kind, name) is getattr(Metric, name) for name in _SYNC_METHODS)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def find_metrics(module: nn.Module, label: str, rules: Rules) -> tuple[dict[str, Metric], bool]:
    """The metrics with states in `module`, by label, and whether all of them can be packed."""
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


def is_default_gather(dist_sync_fn: Any) -> bool:
    return dist_sync_fn is None or dist_sync_fn is gather_all_tensors


def _is_state(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(item, Tensor) for item in value)
    return isinstance(value, Tensor)


def side_by_side(metrics: list[Any], rules: Rules) -> Any:
    """A copy of the first metric, in which each state has one element from every metric.

    None unless all of them are packable, in one group, and have states of shape (1,).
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
