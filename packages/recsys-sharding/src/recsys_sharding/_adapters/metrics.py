"""The internals of torchmetrics' and TorchRec's metrics. Finding them imports neither library."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

# Plain attributes that updates change, and that no state dict holds.
_COUNTERS = (
    *("_update_count", "_num_vals_seen", "_increment_called", "min_val", "max_val"),
    *("_num_samples", "trained_batches", "compute_count"),
)
_CORRELATION_STATES = ("mean_x", "mean_y", "var_x", "var_y", "corr_xy", "n_total")

States = dict[str, Any]  # What `add_state` declared: tensors, or lists of anything.
Reduction = Callable[[Tensor], Tensor]
Counters = dict[str, Any]  # Those of `_COUNTERS`: integers, flags and tensors.
# The batches in a TorchRec window, oldest first: their stacked sums, and their numbers of rows.
Window = tuple[Tensor, list[int]]


class MetricState(NamedTuple):
    """All that updates have changed in one module of a metric, on one rank."""

    states: States
    counters: Counters
    windows: dict[str, Window]  # By the name of the state that sums each.


def is_metric(module: object) -> bool:
    """Return whether `module` is a metric, or a collection of metrics."""
    packages = "torchmetrics.", "torchrec.metrics."
    is_theirs = any(kind.__module__.startswith(packages) for kind in type(module).__mro__)
    return is_theirs and isinstance(module, nn.Module)


class MetricView:
    """Access to one module of a metric, without its children.

    Attributes:
        module: a `torchmetrics.Metric`, or a collection or wrapper of either library.
        defaults: the initial value of each state. A collection has none.
        reductions: the `dist_reduce_fx` of each state.
    """

    def __init__(self, module: Any) -> None:
        self.module = module
        self.defaults: States = getattr(module, "_defaults", {})
        self.reductions: dict[str, Reduction | None] = getattr(module, "_reductions", {})
        self._window_buffers = getattr(module, "_batch_window_buffers", None) or {}

    @property
    def epochs(self) -> int:
        """How many copies of its metric a `MetricTracker` has made. Other metrics have 0."""
        return self.module.n_steps if hasattr(self.module, "_increment_called") else 0

    def add_epochs_up_to(self, count: int) -> None:
        """Have a `MetricTracker` make copies of its metric until it has `count`."""
        for _ in range(count - self.epochs):
            self.module.increment()

    def refresh_members(self) -> None:
        """Bring a `MetricCollection`'s members up to date. It updates one of each compute group."""
        if hasattr(self.module, "_compute_groups_create_state_ref"):
            self.module._compute_groups_create_state_ref()

    def local_states(self) -> States:
        """Return this rank's own states, even between `sync` and `unsync`."""
        if self.defaults and self.module._is_synced:
            return dict(self.module._cache)
        return {name: getattr(self.module, name) for name in self.defaults}

    def counters(self) -> Counters:
        """Return the attributes that updates change, but that are not states."""
        attributes = vars(self.module)
        return {n: attributes[n] for n in _COUNTERS if n in attributes and n not in self.defaults}

    def windows(self) -> dict[str, Window]:
        """Return a TorchRec metric's windows, except the empty ones."""
        return {
            name: (torch.stack(list(buffer._buffers)), list(buffer._used_sizes))
            for name, buffer in self._window_buffers.items()
            if buffer._buffers
        }

    def copy_to_device(self, name: str, saved: object) -> object:
        """Return a copy of a saved state, on the device where the metric keeps that state.

        It always copies, since members of a collection may have been saved with one shared tensor.
        """
        if isinstance(saved, list):
            device = self.module.device
            is_moved = device.type != "cpu" and not self.module.compute_on_cpu
            return [_copy(item, device if is_moved else None) for item in saved]
        current = getattr(self.module, name)
        return _copy(saved, current.device if isinstance(current, Tensor) else None)

    def finish_load(self, saved: MetricState) -> None:
        """Set what `load_state_dict` does not: non-persistent states, counters and windows."""
        if "_computed" in vars(self.module):  # Even a wrapper with no state caches its result.
            vars(self.module).update(_computed=None, _cache=None, _is_synced=False)
        for name, value in saved.states.items():
            if not self.module._persistent[name]:
                setattr(self.module, name, value)
        vars(self.module).update(saved.counters)
        for name, buffer in self._window_buffers.items():
            if name in saved.states:
                sums, sizes = saved.windows.get(name, (torch.empty(0), []))
                buffer._buffers.clear()
                buffer._buffers.extend(sums.to(saved.states[name].device, copy=True).unbind())
                buffer._used_sizes.clear()
                buffer._used_sizes.extend(sizes)
                buffer._window_used_size = sum(sizes)

    def concatenates(self, name: str) -> bool:
        """Return whether a state has `dist_reduce_fx="cat"`."""
        return getattr(self.reductions[name], "__name__", "") == "dim_zero_cat"

    def is_row_window(self, name: str) -> bool:
        """Return whether a state lists the latest rows along its last dimension, as AUC's do."""
        is_list = isinstance(self.defaults[name], list) and self.reductions[name] is not None
        is_torchrecs = hasattr(self.module, "_batch_window_buffers")
        return is_list and is_torchrecs and not self.concatenates(name)

    def merge_correlation_states(self, by_rank: list[States]) -> list[States]:
        """Merge the ranks' states of a Pearson correlation into one. Return others as they are.

        They have no `dist_reduce_fx`, since the metric merges them in `compute`.
        """
        names = _CORRELATION_STATES
        if self.defaults.keys() != {*names} or by_rank[0].keys() != {*names}:
            return by_rank
        from torchmetrics.regression.pearson import _final_aggregation

        if len(used := [states for states in by_rank if states["n_total"].any()]) < 2:
            return used or by_rank[:1]
        merged = _final_aggregation(*(torch.stack([s[name] for s in used]) for name in names))
        return [dict(zip(names, merged, strict=True))]


def find_metrics(root: nn.Module) -> Iterator[tuple[str, MetricView]]:
    """Yield `(path, view)` for each module of each metric in `root`, parents first."""
    modules = root.named_modules(remove_duplicate=False)
    return ((path, MetricView(module)) for path, module in modules if is_metric(module))


def rows_in_window(counters: Counters) -> int | None:
    """Return how many rows of a row window are real, if known. It may start with a placeholder."""
    return counters.get("_num_samples")


def resharded_counters(by_rank: list[Counters], window_rows: int | None) -> Counters:
    """Return the counters for a new rank, whose row window, if any, has `window_rows` rows."""
    counters = dict(by_rank[0])
    if "_update_count" in counters:
        counters["_update_count"] = max(saved.get("_update_count", 0) for saved in by_rank)
    if "_num_samples" in counters and window_rows is not None:
        counters["_num_samples"] = window_rows
    return counters


def _copy(value: object, device: torch.device | None) -> object:
    return value.to(device or value.device, copy=True) if isinstance(value, Tensor) else value
