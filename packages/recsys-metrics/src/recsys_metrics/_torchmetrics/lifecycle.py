"""What a metric remembers besides its states: its updates, its value, and whether it is synced."""

from typing import Any

import torch
from torchmetrics import Metric
from torchmetrics.utilities.exceptions import TorchMetricsUserError


def is_synced(metric: Metric) -> bool:
    return metric._is_synced


def require_unsynced(metric: Metric, label: str) -> None:
    if is_synced(metric):
        raise TorchMetricsUserError(f"{label!r} has already been synced: call unsync() first")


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
