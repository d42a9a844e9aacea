"""Computes metrics' values from the states of all ranks.

An `Entry` is one thing that a user asks a value of. A `Sync` exchanges the states of many entries
at once, and an `Evaluation` computes their values from the result.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from recsys_metrics._common.patching import overriding
from recsys_metrics._exchange.exchange import Exchange
from recsys_metrics._exchange.layout import MetricMismatchError
from recsys_metrics._exchange.packing import State
from recsys_metrics._torchmetrics.states import (
    PLAIN_RULES,
    Rules,
    Snapshot,
    describe_unpacked,
    find_metrics,
    forget_value,
    is_distributed,
    require_unsynced,
    take_snapshot,
    unsynced_compute,
)

Value = TypeVar("Value")
Overrides = list[tuple[object, dict[str, object]]]


class Entry:
    """One value that a user asks for, from a torchmetrics metric, a collection or a RecMetric.

    Args:
        module: whose `compute` gives the value.
        members: the metrics in it that have states, by a label that is the same on every rank.
        packable: whether one exchange can sync all of them.
        rules: how their family of metrics syncs.
    """

    def __init__(
        self,
        module: Any,
        members: dict[str, Metric],
        packable: bool,
        rules: Rules = PLAIN_RULES,
    ) -> None:
        self.module = module
        self.members = members
        self.packable = packable
        self.rules = rules

    def flush(self) -> None:
        """Apply any buffered updates."""

    def prepare(self) -> Overrides:
        """Get the states ready to send, and return attributes to override during `compute`."""
        return []

    def compute(self) -> object:
        return self.module.compute()

    def compute_local(self) -> object:
        """Return the value from this rank's states, with no collective."""
        members = self.members.values()
        with overriding((metric, unsynced_compute(metric)) for metric in members):
            return cloned(self.module.compute())


def plain_entry(module: Any, metric: nn.Module, label: str) -> Entry:
    """Make the entry of `module`, whose states are in the torchmetrics `metric` or collection."""
    return Entry(module, *find_metrics(metric, label, PLAIN_RULES))


def cloned(value: Value) -> Value:
    """Copy the tensors in `value`. A metric may return its own state, which updates change."""
    return tree_map_only(Tensor, Tensor.clone, value)


class Sync:
    """An exchange of the entries' states in each of their process groups. It starts when made.

    Only the states of packable entries are sent. `group` serves the metrics that name none, and a
    rank that has no metrics. `blocking` is as for `Exchange`.
    """

    def __init__(
        self,
        entries: Iterable[Entry],
        group: dist.ProcessGroup | None,
        *,
        blocking: bool,
    ) -> None:
        default = dist.group.WORLD if group is None else group
        by_group: dict[dist.ProcessGroup | None, list[Snapshot]] = defaultdict(list)
        labels = set()
        members = [(*member, entry) for entry in entries for member in entry.members.items()]
        for label, metric, entry in sorted(members, key=lambda member: member[0]):
            if label in labels:
                raise ValueError(f"two metrics are both named {label!r}")
            labels.add(label)
            require_unsynced(metric, label)
            if entry.packable:
                snapshot = take_snapshot(metric, label, entry.rules, pad_lists=not blocking)
            else:
                snapshot = describe_unpacked(metric, label, entry.rules)
            by_group[metric.process_group or default].append(snapshot)
        self._snapshots: dict[dist.ProcessGroup, list[Snapshot]] = {}
        for key, snapshots in (by_group or {default: []}).items():
            if not isinstance(key, dist.ProcessGroup):
                owner = repr(snapshots[0].spec.label) if snapshots else "these metrics"
                raise ValueError(f"rank {dist.get_rank()} is not in the process group of {owner}")
            self._snapshots[key] = snapshots
        self._exchanges = [
            Exchange(
                key,
                tuple(snapshot.spec for snapshot in snapshots),
                {snapshot.spec.label for snapshot in snapshots if snapshot.idle},
                [state for snapshot in snapshots for state in snapshot.states],
                [reduction for snapshot in snapshots for reduction in snapshot.reductions],
                [device for snapshot in snapshots for device in snapshot.devices],
                blocking=blocking,
            )
            for key, snapshots in self._snapshots.items()
        ]

    def done(self) -> bool:
        return all(exchange.done() for exchange in self._exchanges)

    def check(self) -> None:
        """Raise `MetricMismatchError` if the ranks' metrics differ."""
        for exchange in self._exchanges:
            exchange.check()

    def finish(self) -> dict[str, dict[str, State]]:
        """Wait, and return the reduced states by label and name."""
        states = {}
        for snapshots, exchange in zip(self._snapshots.values(), self._exchanges, strict=True):
            reduced = iter(exchange.finish())
            for snapshot in snapshots:
                states[snapshot.spec.label] = {
                    state.name: next(reduced) for state in snapshot.spec.states
                }
        return states


class Evaluation:
    """Starts to sync the entries when made. Its values are those of that moment."""

    def __init__(
        self, entries: Sequence[Entry], group: dist.ProcessGroup | None, *, blocking: bool
    ) -> None:
        self._entries = entries
        self._ready: dict[Entry, object] = {}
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
            self._sync = Sync(entries, group, blocking=blocking or bool(unpacked))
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

    def values(self) -> list[object]:
        """Wait for the sync, and compute each entry's value."""
        states = self._sync.finish() if self._sync else {}
        for entry, overrides in self._overrides.items():
            synced = [
                (metric, states[label] | self._unsynced[label])
                for label, metric in entry.members.items()
            ]
            with overriding([*synced, *overrides]):
                self._ready[entry] = entry.compute()
        return [self._ready[entry] for entry in self._entries]


def _compute_unpacked(entry: Entry, group: dist.ProcessGroup | None) -> object:
    """Compute an entry that syncs itself, in `group` unless it names its own."""
    members = entry.members.values()
    with overriding(
        (metric, {"process_group": metric.process_group or group}) for metric in members
    ):
        value = cloned(entry.compute())
    for metric in members:
        forget_value(metric)
    return value
