"""`compute_all`, and its form that does not block."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.distributed as dist

from recsys_metrics import _torchmetrics
from recsys_metrics._entries import Entry, detached, entry_of, overridden
from recsys_metrics._layout import MetricMismatchError
from recsys_metrics._sync import Sync


class PendingMetrics:
    """Values whose states are on their way. Any rank may read them, at any time, or never."""

    def __init__(self, finish: Callable[[], Any], done: Callable[[], bool]) -> None:
        self._finish: Callable[[], Any] | None = finish
        self._done = done
        self._values: Any = None

    def done(self) -> bool:
        """Whether `result` would return without waiting for another rank."""
        return self._done()

    def result(self) -> Any:
        """The values as they were at the start. Call it on the thread that updates the metrics."""
        if self._finish is not None:
            self._values = self._finish()
            self._finish, self._done = None, lambda: True
        return self._values


def compute_all(
    metrics: Mapping[str, Any],
    *,
    process_group: dist.ProcessGroup | None = None,
    local: bool = False,
) -> dict[str, Any]:
    """Return each metric's `compute()` under its name, with the states synchronised together.

    Every rank of the group must call it, with the same names. With `local`, the values cover this
    rank alone and nothing is sent.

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
    values = Evaluation(list(entries.values()), process_group, listen=True).values()
    return dict(zip(entries, values, strict=True))


def compute_all_async(
    metrics: Mapping[str, Any], *, process_group: dist.ProcessGroup | None = None
) -> PendingMetrics:
    """Start `compute_all`. Later updates and resets do not reach the result."""
    entries = _entries(metrics)
    evaluation = Evaluation(list(entries.values()), process_group, listen=False)
    return PendingMetrics(
        lambda: dict(zip(entries, evaluation.values(), strict=True)), evaluation.done
    )


def _entries(metrics: Mapping[str, Any]) -> dict[str, Entry]:
    if not hasattr(metrics, "items"):
        raise TypeError(f"expected a mapping of names to metrics, not a {type(metrics).__name__}")
    return {name: entry_of(name, module) for name, module in metrics.items()}


class Evaluation:
    """The values of some entries, as of the moment this is made."""

    def __init__(
        self, entries: Sequence[Entry], group: dist.ProcessGroup | None, *, listen: bool
    ) -> None:
        self._entries = entries
        self._ready: dict[Entry, Any] = {}
        self._sync: Sync | None = None
        distributed = _torchmetrics.is_distributed()
        packed = [entry for entry in entries if distributed and entry.packable]
        self._overrides = {entry: entry.prepare() for entry in packed}
        self._unsynced = {}
        members = []
        for entry in entries:
            for label, metric in entry.members.items():
                _torchmetrics.forget_value(metric)
                self._unsynced[label] = _torchmetrics.unsynced_compute(metric)
                members.append((label, metric, entry.packable))

        unpacked = [entry for entry in entries if entry not in self._overrides]
        if distributed:
            self._sync = Sync(members, group, listen=listen or bool(unpacked))
            if unpacked:
                try:
                    self._sync.check()
                except MetricMismatchError:
                    return  # `values` raises it
        # These run collectives of their own: now, and in the same order on every rank.
        for entry in sorted(unpacked, key=lambda entry: list(entry.members)):
            self._ready[entry] = _compute_unpacked(entry, group)

    def done(self) -> bool:
        return self._sync is None or self._sync.done()

    def values(self) -> list[Any]:
        states = self._sync.finish() if self._sync else {}
        for entry, overrides in self._overrides.items():
            synced = [
                (metric, states[label] | self._unsynced[label])
                for label, metric in entry.members.items()
            ]
            with overridden([*synced, *overrides]):
                self._ready[entry] = entry.compute()
        return [self._ready[entry] for entry in self._entries]


def _compute_unpacked(entry: Entry, group: dist.ProcessGroup | None) -> Any:
    members = entry.members.values()
    with overridden(
        (metric, {"process_group": metric.process_group or group}) for metric in members
    ):
        value = detached(entry.compute())
    for metric in members:
        _torchmetrics.forget_value(metric)
    return value
