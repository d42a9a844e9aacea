"""All that this package uses of TorchRec's private parts, and its version differences."""

import copy
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchmetrics import Metric
from torchrec.metrics import auc, metric_module, rauc, segmented_ne
from torchrec.metrics.metric_module import RecMetricModule
from torchrec.metrics.metrics_config import RecComputeMode, RecTaskInfo
from torchrec.metrics.metrics_namespace import compose_metric_key
from torchrec.metrics.rec_metric import RecMetric, RecMetricComputation, WindowBuffer
from torchrec.metrics.throughput import ThroughputMetric

from recsys_metrics import _torchmetrics
from recsys_metrics._entries import Entry, Overrides

_join_batches = functools.partial(torch.cat, dim=-1)
_torchmetrics.KNOWN_SYNCS.update(
    {
        RecMetricComputation._sync_dist: None,
        auc.AUCMetricComputation._sync_dist: _join_batches,
        rauc.RAUCMetricComputation._sync_dist: _join_batches,
    }
)
_torchmetrics.SUMS.add(segmented_ne._state_reduction_sum)

# The rows of all ranks and tasks up to which a window is worth sending before it is full.
_MAX_PADDED_ROWS = 2**24


def _window_rows(computation: RecMetricComputation) -> int | None:
    ranks = dist.get_world_size(computation.process_group)
    small = computation._window_size * computation._n_tasks * ranks <= _MAX_PADDED_ROWS
    grouped = auc.GROUPING_KEYS in computation._defaults
    return computation._window_size if small and not grouped else None


_torchmetrics.ROW_LIMITS.update(
    dict.fromkeys([auc.AUCMetricComputation, rauc.RAUCMetricComputation], _window_rows)
)

# Metrics whose update adds sums over the last dimension to its states and their windows, and does
# nothing else. The last four are newer than TorchRec 1.6.
_ADDITIVE_MODULES = frozenset(
    f"torchrec.metrics.{name}"
    for name in (
        *("accuracy", "average", "cali_free_ne", "calibration", "calibration_with_recalibration"),
        *("ctr", "mae", "mse", "ne", "ne_positive", "ne_with_recalibration", "nmse", "precision"),
        *("recall", "unweighted_ne", "weighted_avg"),
        *("num_missing_labels", "num_positive_samples", "sum_weights", "weighted_sum_predictions"),
    )
)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


class RecEntry(Entry):
    """A RecMetric, which keeps its states in one computation for each task or one for all."""

    def __init__(self, metric: RecMetric, name: str) -> None:
        parts = list(metric._metrics_computations)
        tasks = list(task_names(metric))
        if len(parts) != len(tasks):
            tasks = [",".join(tasks)] * len(parts)
        members, packable = {}, True
        for label, computation in zip(numbered(tasks), parts, strict=True):
            found, found_packable = _torchmetrics.find_metrics(computation, f"{name}/{label}")
            members.update(found)
            packable &= found_packable
        super().__init__(metric, members, packable)

    def prepare(self) -> Overrides:
        self.flush()
        # What `compute` does before the sync happens here, and must not happen again after it.
        overrides: Overrides = [
            (self.module, {"_check_fused_update": _do_nothing, "enable_pt2_compile": False}),
            (self.module._metrics_computations, {"flush": _do_nothing}),
        ]
        for computation in computations(self.module):
            computation.pre_compute()
            values: dict[str, Any] = {"pre_compute": _do_nothing}
            if self.module._should_validate_update:
                # TorchRec masks values by this rank's own flag, which it reads after unsyncing.
                values["has_valid_update"] = computation.has_valid_update.clone()
            overrides.append((computation, values))
        return overrides

    def flush(self) -> None:
        self.module._check_fused_update(force=True)

    def compute_local(self) -> Any:
        return self.module.local_compute()


class _AllTasksEntry(Entry):
    """An additive RecMetric with a computation for each task, sent and computed as if fused.

    Its formulas work element by element, so the values are the same for a fraction of the calls.
    """

    def __init__(self, metric: RecMetric, name: str, joined: RecMetricComputation) -> None:
        super().__init__(metric, {f"{name}/{','.join(task_names(metric))}": joined}, packable=True)
        self._joined = joined

    def compute(self) -> dict[str, Tensor]:
        reports = type(self._joined).compute(self._joined)
        columns = [report.value.split(1) for report in reports]
        space, values = self.module._namespace, {}
        for index, task in enumerate(task_names(self.module)):
            for report, column in zip(reports, columns, strict=True):
                key = _key(space, task, report.name, report.metric_prefix.value, report.description)
                values[key] = column[index]
        return values

    def compute_local(self) -> Any:
        return self.module.local_compute()


_key = functools.lru_cache(maxsize=2**14)(compose_metric_key)


def entry_to_compute(metric: RecMetric, name: str) -> Entry:
    """The quickest entry that gives the metric's values. It may hold copies of the states."""
    parts = list(metric._metrics_computations)
    if (
        metric._compute_mode is RecComputeMode.UNFUSED_TASKS_COMPUTATION
        and is_additive(metric)
        and "compute" not in vars(metric)
        # With this option, one task without labels changes the values of all that are fused.
        and not any(vars(part).get("_allow_missing_label_with_zero_weight") for part in parts)
        and (joined := _torchmetrics.side_by_side(parts)) is not None
    ):
        return _AllTasksEntry(metric, name, joined)
    return RecEntry(metric, name)


def numbered(names: Sequence[str]) -> list[str]:
    """`names`, with a number after each repeated one."""
    counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    return [name if (n := next(counters[name])) == 1 else f"{name}#{n}" for name in names]


def namespace(metric: RecMetric) -> str:
    return str(metric._namespace.value)


def task_names(metric: RecMetric) -> tuple[str, ...]:
    return tuple(task.name for task in metric._tasks)


def computations(metric: RecMetric) -> list[RecMetricComputation]:
    """The metric's computations as they stand: no deferred update is applied."""
    return list(metric._metrics_computations._modules.values())


def reports_here(metric: RecMetric) -> bool:
    return all(c._my_rank == 0 or c._compute_on_all_ranks for c in computations(metric))


def device_of(module: RecMetricModule) -> torch.device:
    return module._compute_interval_steps.device


def as_result(values: dict[str, Any]) -> Any:
    """What `RecMetricModule.compute` returns: a dict in TorchRec 1.6, a wrapper of it later."""
    return getattr(metric_module, "DeferrableMetrics", dict)(values)


def frozen_throughput(metric: ThroughputMetric) -> ThroughputMetric:
    """A copy to compute later, as computing it waits on the device."""
    frozen = copy.copy(metric)
    frozen._buffers = {name: buffer.clone() for name, buffer in metric._buffers.items()}
    frozen._window_time_lapse_buffer = copy.copy(metric._window_time_lapse_buffer)
    frozen._batch_size_stages = copy.copy(metric._batch_size_stages)
    return frozen


class CheckpointedAsRecMetric(nn.Module):
    """What `get_pre_compute_states` and `load_pre_compute_states` read of a RecMetric."""

    def __init__(self, name: str, task: RecTaskInfo, metric: Metric) -> None:
        super().__init__()
        self._namespace = SimpleNamespace(value=name)
        self._tasks = [task]
        self._metrics_computations = nn.ModuleList([metric])

    @property
    def metric(self) -> Any:
        return self._metrics_computations[0]


class _FlushingList(nn.ModuleList):
    """Every method of a RecMetric reaches its states through this list, so none sees them stale."""

    flush: Callable[[], None] = staticmethod(_do_nothing)

    def __iter__(self) -> Iterator[nn.Module]:
        self.flush()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.flush()
        return super().__getitem__(index)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        self.flush()
        return super().named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.flush()
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.flush()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.flush()
        return super()._apply(*args, **kwargs)


def call_before_use(metric: RecMetric, flush: Callable[[], None]) -> None:
    """Have `flush` called before anything reads, replaces or updates the metric's states."""
    if getattr(metric._metrics_computations, "flush", None) != flush:
        flushing = _FlushingList(list(metric._metrics_computations))
        flushing.flush = flush
        metric._metrics_computations = flushing


def is_additive(metric: nn.Module) -> bool:
    """Whether the updates of many batches can be computed at once, by `batch_sums`."""
    return (
        type(metric).__module__ in _ADDITIVE_MODULES
        and all(type(c).__module__ in _ADDITIVE_MODULES for c in computations(metric))
        and not metric._should_validate_update
        and not metric._fused_update_limit
        and not metric.enable_pt2_compile
    )


class _Recorder:
    """Stands in for a computation during its `update`, and keeps what it would have added."""

    def __init__(self, computation: RecMetricComputation) -> None:
        self._computation = computation
        self.sums: dict[str, tuple[Tensor, int]] = {}

    def __getattr__(self, name: str) -> Any:
        return self if name in self._computation._defaults else getattr(self._computation, name)

    def __iadd__(self, value: Tensor) -> "_Recorder":
        return self

    def _aggregate_window_state(self, name: str, state: Tensor, num_samples: int) -> None:
        self.sums[name] = (state, num_samples)


def batch_sums(
    metric: RecMetric, predictions: Tensor, labels: Tensor, weights: Tensor
) -> dict[str, tuple[Tensor, int]]:
    """Run TorchRec's own formulas on inputs of shape (tasks, batches, rows).

    Returns, for each state, its sums of shape (tasks, batches) and a batch's size in the window.
    """
    first, *others = computations(metric)
    tasks, batches, rows = predictions.shape
    # The first and last dimensions are those of one update: TorchRec sizes windows by either.
    shape = (tasks // (1 + len(others)), -1, rows)
    if predictions.dtype == torch.float64:
        predictions = predictions.clone()  # NE would clamp them in place
    recorder = _Recorder(first)
    type(first).update(
        recorder,
        predictions=predictions.view(shape),
        labels=labels.view(shape),
        weights=weights.view(shape),
    )
    return {name: (sums.view(tasks, batches), n) for name, (sums, n) in recorder.sums.items()}


def _oversized_batch_stays() -> bool:
    """After TorchRec 1.6, a window keeps its newest batch even if that alone is too large."""
    window = WindowBuffer(max_size=1, max_buffer_count=2)
    add = getattr(window, "_aggregate_state_impl", window.aggregate_state)
    add(torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu"), 2)
    return bool(window.buffers)


_MIN_WINDOW_BATCHES = int(_oversized_batch_stays())


class Window:
    """A window state: the sum of a queue of batches' sums."""

    __slots__ = ("_buffer", "state")

    def __init__(self, computation: RecMetricComputation, state_name: str) -> None:
        name = computation.get_window_state_name(state_name)
        self.state: Tensor = getattr(computation, name)
        self._buffer: WindowBuffer = computation._batch_window_buffers[name]

    def moves_like(self, other: "Window") -> bool:
        """Whether the two would drop batches at the same points."""
        ours, theirs = self._buffer, other._buffer
        return (
            ours._max_size == theirs._max_size
            and ours._max_buffer_count == theirs._max_buffer_count
            and ours._used_sizes == theirs._used_sizes
        )

    def steps(self, new_sizes: Sequence[int]) -> list[bool]:
        """The order in which TorchRec would add the next batch (True) and drop the oldest."""
        buffer = self._buffer
        sizes, rows, steps = buffer._used_sizes.copy(), buffer._window_used_size, []
        for size in new_sizes:
            if len(sizes) == buffer._max_buffer_count:
                rows -= sizes.popleft()
                steps.append(False)
            sizes.append(size)
            rows += size
            steps.append(True)
            while rows > buffer._max_size and len(sizes) > _MIN_WINDOW_BATCHES:
                rows -= sizes.popleft()
                steps.append(False)
        return steps

    def __len__(self) -> int:
        return len(self._buffer._buffers)

    def pop(self, count: int) -> list[Tensor]:
        """Take the oldest batches' sums from the queue. The caller updates the state."""
        buffer, oldest = self._buffer, []
        for _ in range(count):
            oldest.append(buffer._buffers.popleft())
            buffer._window_used_size -= buffer._used_sizes.popleft()
        return oldest

    def push(self, sums: Sequence[Tensor], sizes: Sequence[int]) -> None:
        buffer = self._buffer
        buffer._buffers.extend(sums)
        buffer._used_sizes.extend(sizes)
        buffer._window_used_size += sum(sizes)
