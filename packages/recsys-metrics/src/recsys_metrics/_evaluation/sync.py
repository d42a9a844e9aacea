"""The states of many metrics, on their way through one exchange for each process group."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from recsys_metrics._evaluation.entries import Entry
from recsys_metrics._exchange.exchange import Exchange
from recsys_metrics._torchmetrics.lifecycle import require_unsynced
from recsys_metrics._torchmetrics.snapshot import Snapshot, describe_unpacked, take_snapshot


class Sync:
    """Starts when made. Only the states of packable entries travel.

    `group` serves the metrics that name none, and a rank that has no metrics.
    """

    def __init__(
        self,
        entries: Iterable[Entry],
        group: dist.ProcessGroup | None,
        *,
        listen: bool,
    ) -> None:
        default = dist.group.WORLD if group is None else group
        parts: dict[Any, list[Snapshot]] = defaultdict(list)
        labels = set()
        members = [(*member, entry) for entry in entries for member in entry.members.items()]
        for label, metric, entry in sorted(members, key=lambda member: member[0]):
            if label in labels:
                raise ValueError(f"two metrics are both named {label!r}")
            labels.add(label)
            require_unsynced(metric, label)
            if entry.packable:
                part = take_snapshot(metric, label, entry.rules, pad_lists=not listen)
            else:
                part = describe_unpacked(metric, label, entry.rules)
            parts[metric.process_group or default].append(part)
        self._parts = parts or {default: []}
        for key, snapshots in self._parts.items():
            if not isinstance(key, dist.ProcessGroup):
                owner = repr(snapshots[0].spec.label) if snapshots else "these metrics"
                raise ValueError(f"rank {dist.get_rank()} is not in the process group of {owner}")
        self._exchanges = [
            Exchange(
                key,
                tuple(part.spec for part in snapshots),
                {part.spec.label for part in snapshots if part.idle},
                [state for part in snapshots for state in part.states],
                [reduction for part in snapshots for reduction in part.reductions],
                [device for part in snapshots for device in part.devices],
                listen=listen,
            )
            for key, snapshots in self._parts.items()
        ]

    def done(self) -> bool:
        return all(exchange.done() for exchange in self._exchanges)

    def check(self) -> None:
        for exchange in self._exchanges:
            exchange.check()

    def finish(self) -> dict[str, dict[str, Any]]:
        """The reduced states, by label and name."""
        states = {}
        for snapshots, exchange in zip(self._parts.values(), self._exchanges, strict=True):
            reduced = iter(exchange.finish())
            for part in snapshots:
                states[part.spec.label] = {state.name: next(reduced) for state in part.spec.states}
        return states
