"""Buffers the updates of TorchRec's additive metrics, and applies many batches at a time.

An update is dozens of tiny kernels for each metric and task, so its cost is in launching them.
Here a step only copies its inputs. The same kernels later run once for all buffered batches and
tasks, and their results are added to the states and windows in TorchRec's order.

The classes have slots because `RecMetric.get_memory_usage` follows every `__dict__` it can reach,
and would go round the cycle between a metric and its queue for ever.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec.metrics.rec_metric import RecMetric, RecMetricList

from recsys_metrics._exchange.transport import copy_async
from recsys_metrics._inputs import is_capturing
from recsys_metrics._torchmetrics.states import count_updates, state_devices
from recsys_metrics._torchrec.additive import Window, batch_sums, is_additive
from recsys_metrics._torchrec.flushing import call_before_use
from recsys_metrics._torchrec.internals import computations, task_names

_MAX_BATCHES = 32
# Predictions buffered, over all tasks. On a CPU, more would push the temporaries out of its cache.
_MAX_PREDICTIONS_ON_CPU = 2**17
_MAX_PREDICTIONS = 2**21


class _Kind(NamedTuple):
    """The properties of a batch that decide whether TorchRec accepts it, and its precision."""

    dtypes: tuple[torch.dtype, ...]
    device: torch.device
    autocast: bool


class _Batch(NamedTuple):
    kind: _Kind
    rows: int
    inputs: Sequence[Tensor]  # predictions, labels and weights, each of shape (tasks, rows)


class _WindowGroup(NamedTuple):
    """Windows that gain and drop batches together, and their rows among the batches' sums."""

    windows: list[Window]
    rows: list[int]
    sizes: list[int]


class Updater:
    """Replaces `RecMetricList.update` for one list of metrics."""

    __slots__ = ("_others", "_queues", "metrics")

    def __init__(self, metrics: list[nn.Module]) -> None:
        self.metrics = metrics
        alike, others = defaultdict(list), []
        for metric in metrics:
            if is_additive(metric) and metrics.count(metric) == 1:
                key = (task_names(metric), len(computations(metric)))
                alike[key].append(metric)
            else:
                others.append(metric)
        self._queues = [_Queue(tasks, members) for (tasks, _), members in alike.items()]
        self._others = RecMetricList(others)

    def update(self, **inputs: object) -> None:
        for queue in self._queues:
            queue.update(inputs)
        self._others.update(**inputs)


class _Queue:
    """The buffered batches for metrics that share their tasks and compute mode."""

    __slots__ = ("_accepted", "_batches", "_metrics", "_predictions", "_stock", "_tasks")

    def __init__(self, tasks: tuple[str, ...], metrics: list[RecMetric]) -> None:
        self._tasks = tasks
        self._metrics = metrics
        self._stock = RecMetricList(metrics)
        self._batches: list[_Batch] = []
        self._predictions = 0
        self._accepted: set[_Kind] = set()

    def update(self, inputs: dict[str, object]) -> None:
        columns = [self._column(inputs[role]) for role in ("predictions", "labels", "weights")]
        kind = _kind_of(columns)
        if kind is None or not self._can_buffer(kind):
            # TorchRec sees the first batch of each kind itself, so bad input fails at its update.
            self._stock.update(**inputs)
            if kind is not None:
                self._accepted.add(kind)
            return
        for metric in self._metrics:
            call_before_use(metric, self.flush)
        with torch.no_grad():
            if len(set(kind.dtypes)) == 1:
                copies = torch.stack(list(itertools.chain(*columns))).chunk(len(columns))
            else:
                copies = tuple(torch.stack(column) for column in columns)
        self._batches.append(_Batch(kind, len(columns[0][0]), copies))
        self._predictions += copies[0].numel()
        limit = _MAX_PREDICTIONS_ON_CPU if kind.device.type == "cpu" else _MAX_PREDICTIONS
        if len(self._batches) == _MAX_BATCHES or self._predictions >= limit:
            self.flush()

    def flush(self) -> None:
        if self._batches and not is_capturing(self._batches[0].kind.device):
            with torch.no_grad():
                self._apply(self._batches)

    def _column(self, by_task: object) -> list[Tensor]:
        if isinstance(by_task, Mapping) and all(task in by_task for task in self._tasks):
            return [by_task[task] for task in self._tasks]
        return []

    def _can_buffer(self, kind: _Kind) -> bool:
        if kind not in self._accepted or is_capturing(kind.device):
            return False
        if self._batches:
            return kind.device == self._batches[0].kind.device
        # A move or a loaded checkpoint may have left states elsewhere, for TorchRec to report.
        parts = itertools.chain.from_iterable(map(computations, self._metrics))
        return all(state_devices(part) == {kind.device} for part in parts)

    def _apply(self, batches: list[_Batch]) -> None:
        """Compute the batches' sums, and add them to the lifetime states and the windows."""
        runs = []
        sizes: dict[tuple[int, str], list[int]] = defaultdict(list)
        for (kind, _), alike in itertools.groupby(batches, key=lambda batch: batch[:2]):
            run = [batch.inputs for batch in alike]
            inputs = [torch.stack(column, dim=1) for column in zip(*run, strict=True)]
            sums = []
            with torch.autocast(kind.device.type, enabled=kind.autocast):
                for index, metric in enumerate(self._metrics):
                    for name, (values, size) in batch_sums(metric, *inputs).items():
                        sums.append(values.double())
                        sizes[index, name] += [size] * len(run)
            runs.append(torch.stack(sums))

        parts = [computations(metric) for metric in self._metrics]
        lifetimes: list[Tensor] = []
        groups: list[_WindowGroup] = []
        for (index, name), batch_sizes in sizes.items():
            for part in parts[index]:
                _join(groups, Window(part, name), batch_sizes, row=len(lifetimes))
                lifetimes.append(getattr(part, name))
        # One row for each state tensor, then one for each batch, then the tensor's own elements.
        terms = torch.cat(runs, dim=2).view(len(lifetimes), -1, len(batches)).transpose(1, 2)
        # Only now, so that running out of memory above loses no batch and none is added twice.
        self._batches, self._predictions = [], 0
        _add_in_order(lifetimes, terms)
        for group in groups:
            _advance(group, terms if len(groups) == 1 else _select(terms, 0, group.rows))
        for part in itertools.chain.from_iterable(parts):
            count_updates(part, len(batches))


def _kind_of(columns: list[list[Tensor]]) -> _Kind | None:
    """Return None unless every task's predictions, labels and weights are matching vectors."""
    if not all(columns):
        return None
    shape, device = columns[0][0].shape, columns[0][0].device
    alike = all(
        tensor.shape == shape and tensor.device == device and tensor.dtype == column[0].dtype
        for column in columns
        for tensor in column
    )
    if not alike or len(shape) != 1 or not shape[0] or device.type not in ("cpu", "cuda"):
        return None
    dtypes = tuple(column[0].dtype for column in columns)
    return _Kind(dtypes, device, torch.is_autocast_enabled(device.type))


def _add_in_order(states: list[Tensor], terms: Tensor) -> None:
    """Add `terms[i, 0]`, `terms[i, 1]`, ... to `states[i]`, rounding as separate additions do."""
    totals = torch.cat([torch.stack(states)[:, None], terms], dim=1).cumsum(1)[:, -1]
    torch._foreach_copy_(states, totals.contiguous().unbind())


def _select(tensor: Tensor, dim: int, indices: list[int]) -> Tensor:
    return tensor.index_select(dim, copy_async(torch.tensor(indices, device="cpu"), tensor.device))


def _join(groups: list[_WindowGroup], window: Window, sizes: list[int], row: int) -> None:
    """Add `window` to the group that moves as it does, or to a new one."""
    for group in groups:
        if sizes == group.sizes and window.moves_like(group.windows[0]):
            group.windows.append(window)
            group.rows.append(row)
            return
    groups.append(_WindowGroup([window], [row], sizes))


def _advance(group: _WindowGroup, terms: Tensor) -> None:
    """Move the windows past new batches, whose sums are `terms`."""
    windows, _, sizes = group
    steps = windows[0].steps(sizes)
    old_dropped = min(steps.count(False), len(windows[0]))
    new_dropped = steps.count(False) - old_dropped
    kept_sums, kept_sizes = terms[:, new_dropped:].flatten(0, 1).unbind(), sizes[new_dropped:]
    old, kept = [], len(kept_sizes)
    for i, window in enumerate(windows):
        old += window.pop(old_dropped)
        window.push(kept_sums[i * kept : (i + 1) * kept], kept_sizes)
    if not all(steps):
        queued = [torch.stack(old).view(len(windows), -1, terms.shape[2])] if old else []
        signed = torch.cat([terms, -torch.cat([*queued, terms], dim=1)], dim=1)
        additions, drops = itertools.count(), itertools.count(len(sizes))
        terms = _select(signed, 1, [next(additions if adds else drops) for adds in steps])
    _add_in_order([window.state for window in windows], terms)
