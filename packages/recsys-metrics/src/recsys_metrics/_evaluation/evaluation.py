"""Computes entries' values from the states of all ranks."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from recsys_metrics._common.patching import overriding
from recsys_metrics._evaluation.entries import Entry, detached
from recsys_metrics._evaluation.sync import Sync
from recsys_metrics._exchange.layout import MetricMismatchError
from recsys_metrics._torchmetrics.lifecycle import forget_value, unsynced_compute
from recsys_metrics._torchmetrics.packing import is_distributed


class Evaluation:
    """The values of some entries, as of the moment this is made."""

    def __init__(
        self, entries: Sequence[Entry], group: dist.ProcessGroup | None, *, listen: bool
    ) -> None:
        self._entries = entries
        self._ready: dict[Entry, Any] = {}
        self._sync: Sync | None = None
        distributed = is_distributed()
        packed = [entry for entry in entries if distributed and entry.packable]
        self._overrides = {entry: entry.prepare() for entry in packed}
        self._unsynced = {}
        for entry in entries:
            for label, metric in entry.members.items():
                forget_value(metric)
                self._unsynced[label] = unsynced_compute(metric)

        unpacked = [entry for entry in entries if entry not in self._overrides]
        if distributed:
            self._sync = Sync(entries, group, listen=listen or bool(unpacked))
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
            with overriding([*synced, *overrides]):
                self._ready[entry] = entry.compute()
        return [self._ready[entry] for entry in self._entries]


def _compute_unpacked(entry: Entry, group: dist.ProcessGroup | None) -> Any:
    members = entry.members.values()
    with overriding(
        (metric, {"process_group": metric.process_group or group}) for metric in members
    ):
        value = detached(entry.compute())
    for metric in members:
        forget_value(metric)
    return value
