"""`compute_all` and `compute_all_async`, which sync many metrics together."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torchmetrics import Metric, MetricCollection

from recsys_metrics._evaluation import Entry, Evaluation, plain_entry


class PendingMetrics:
    """The result of an asynchronous compute. Any rank may read it, at any time or never."""

    def __init__(self, finish: Callable[[], dict[str, Any]], done: Callable[[], bool]) -> None:
        self._finish: Callable[[], dict[str, Any]] | None = finish
        self._done = done
        self._values: dict[str, Any] = {}

    def done(self) -> bool:
        """Whether `result` would return without waiting for another rank."""
        return self._done()

    def result(self) -> dict[str, Any]:
        """Wait for the other ranks' states, and return the values as of the compute's start.

        Call it on the thread that updates the metrics.
        """
        if self._finish is not None:
            self._values = self._finish()
            self._finish, self._done = None, lambda: True
        return self._values


def compute_all(
    metrics: Mapping[str, nn.Module],
    *,
    process_group: dist.ProcessGroup | None = None,
    local: bool = False,
) -> dict[str, Any]:
    """Return each metric's `compute()` under its name, with the states synchronised together.

    Every rank of the group must call it, with the same names, unless `local` is set.

    Args:
        metrics: torchmetrics metrics or collections, or TorchRec `RecMetric`s, by name.
        process_group: the group of the metrics that name none; by default, all ranks.
        local: compute from this rank's states, with no collective.

    Raises:
        MetricMismatchError: on every rank, if their metrics or the states' shapes differ.
    """
    entries = _entries(metrics)
    if local:
        return {name: entry.compute_local() for name, entry in entries.items()}
    values = Evaluation(list(entries.values()), process_group, blocking=True).values()
    return dict(zip(entries, values, strict=True))


def compute_all_async(
    metrics: Mapping[str, nn.Module], *, process_group: dist.ProcessGroup | None = None
) -> PendingMetrics:
    """Start `compute_all`, with the same arguments, and return without waiting for the values.

    Every rank of the group must call it. Later updates and resets do not change the result.
    """
    entries = _entries(metrics)
    evaluation = Evaluation(list(entries.values()), process_group, blocking=False)
    return PendingMetrics(
        lambda: dict(zip(entries, evaluation.values(), strict=True)), evaluation.done
    )


def _entries(metrics: Mapping[str, nn.Module]) -> dict[str, Entry]:
    if not hasattr(metrics, "items"):
        raise TypeError(f"expected a mapping of names to metrics, not a {type(metrics).__name__}")
    return {name: _entry_of(name, module) for name, module in metrics.items()}


def _entry_of(name: object, module: nn.Module) -> Entry:
    if isinstance(module, Metric | MetricCollection):
        return plain_entry(module, module, str(name))
    # A program that has a RecMetric has imported TorchRec; no other should have to.
    if "torchrec.metrics.rec_metric" in sys.modules:
        from torchrec.metrics.rec_metric import RecMetric

        from recsys_metrics._torchrec.entries import entry_to_compute

        if isinstance(module, RecMetric):
            return entry_to_compute(module, str(name))
    raise TypeError(
        f"{name!r} is a {type(module).__name__}, not a torchmetrics Metric or MetricCollection "
        "or a TorchRec RecMetric"
    )
