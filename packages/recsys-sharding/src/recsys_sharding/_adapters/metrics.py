"""The insides of torchmetrics' and TorchRec's metrics, neither of which is imported for this."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

# Plain attributes that updates change, and that no state dict holds.
_COUNTERS = (
    *("_update_count", "_num_vals_seen", "_increment_called", "min_val", "max_val"),
    *("_num_samples", "trained_batches", "compute_count"),
)
_MOMENTS = ("mean_x", "mean_y", "var_x", "var_y", "corr_xy", "n_total")
Queue = tuple[Tensor, list[int]]  # A window's batches from the oldest on: their sums and rows.


def is_metric(module: object) -> bool:
    """Whether it is a metric or a collection of metrics."""
    packages = "torchmetrics.", "torchrec.metrics."
    is_theirs = any(kind.__module__.startswith(packages) for kind in type(module).__mro__)
    return is_theirs and isinstance(module, nn.Module)


class MetricView:
    """One module of a metric, without its children."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.defaults: dict[str, Any] = getattr(module, "_defaults", {})
        self.reductions: dict[str, Any] = getattr(module, "_reductions", {})
        self._windows: dict[str, Any] = getattr(module, "_batch_window_buffers", None) or {}

    def refresh_members(self) -> None:
        """A `MetricCollection` updates only one of the members that have equal states."""
        if hasattr(self.module, "_compute_groups_create_state_ref"):
            self.module._compute_groups_create_state_ref()

    def local_states(self) -> dict[str, Any]:
        """This rank's own, even between `sync` and `unsync`."""
        if self.defaults and self.module._is_synced:
            return dict(self.module._cache)
        return {name: getattr(self.module, name) for name in self.defaults}

    def counters(self) -> dict[str, Any]:
        attributes = vars(self.module)
        return {n: attributes[n] for n in _COUNTERS if n in attributes and n not in self.defaults}

    def queues(self) -> dict[str, Queue]:
        return {
            name: (torch.stack(list(window._buffers)), list(window._used_sizes))
            for name, window in self._windows.items()
            if window._buffers
        }

    def placed(self, name: str, saved: Any) -> Any:
        """A copy of a saved state on the metric's device. Members may have shared the original."""
        if isinstance(saved, list):
            device = self.module.device
            is_moved = device.type != "cpu" and not self.module.compute_on_cpu
            return [_copy(item, device if is_moved else None) for item in saved]
        current = getattr(self.module, name)
        return _copy(saved, current.device if isinstance(current, Tensor) else None)

    def finish_load(self, states: Mapping[str, Any], counters: Any, queues: Any) -> None:
        """Set what `load_state_dict` does not."""
        if "_computed" in vars(self.module):  # One with no state of its own caches its value too.
            vars(self.module).update(_computed=None, _cache=None, _is_synced=False)
        for name, value in states.items():
            if not self.module._persistent[name]:
                setattr(self.module, name, value)
        vars(self.module).update(counters)
        for name, window in self._windows.items():
            if name in states:
                sums, sizes = queues.get(name, (torch.empty(0), []))
                window._buffers.clear()
                window._buffers.extend(sums.to(states[name].device, copy=True).unbind())
                window._used_sizes.clear()
                window._used_sizes.extend(sizes)
                window._window_used_size = sum(sizes)

    def concatenates(self, name: str) -> bool:
        return getattr(self.reductions[name], "__name__", "") == "dim_zero_cat"

    def keeps_last_rows(self, name: str) -> bool:
        """Whether it is a list like those of TorchRec's AUC, with rows along the last dimension."""
        is_list = isinstance(self.defaults[name], list) and self.reductions[name] is not None
        is_torchrecs = hasattr(self.module, "_batch_window_buffers")
        return is_list and is_torchrecs and not self.concatenates(name)

    def merged_moments(self, states: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Several ranks' states of a correlation as one rank's. Its `compute` alone merges them."""
        if self.defaults.keys() != {*_MOMENTS} or states[0].keys() != {*_MOMENTS}:
            return states
        from torchmetrics.regression.pearson import _final_aggregation

        if len(used := [each for each in states if each["n_total"].any()]) < 2:
            return used or states[:1]
        merged = _final_aggregation(*(torch.stack([s[name] for s in used]) for name in _MOMENTS))
        return [dict(zip(_MOMENTS, merged, strict=True))]

    @property
    def epochs(self) -> int:
        """The copies of its metric that a `MetricTracker` has made. Setting it adds copies."""
        return self.module.n_steps if hasattr(self.module, "_increment_called") else 0

    @epochs.setter
    def epochs(self, count: int) -> None:
        for _ in range(count - self.epochs):
            self.module.increment()


def rows_in_window(counters: Mapping[str, Any]) -> int | None:
    """An AUC's lists may start with a placeholder, which this count leaves out."""
    return counters.get("_num_samples")


def shared_counters(saved: list[dict[str, Any]], rows: int | None) -> dict[str, Any]:
    """The counters of a rank that takes `rows` of all ranks' window."""
    counters = dict(saved[0])
    if "_update_count" in counters:
        counters["_update_count"] = max(each.get("_update_count", 0) for each in saved)
    if "_num_samples" in counters and rows is not None:
        counters["_num_samples"] = rows
    return counters


def views(module: nn.Module) -> Iterator[tuple[str, MetricView]]:
    every = module.named_modules(remove_duplicate=False)
    return ((path, MetricView(each)) for path, each in every if is_metric(each))


def _copy(value: Any, device: torch.device | None) -> Any:
    return value.to(device or value.device, copy=True) if isinstance(value, Tensor) else value
