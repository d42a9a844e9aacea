"""Adapts TorchRec's RecMetrics to an `Evaluation`, with the rules by which their states sync."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.metrics import auc, rauc, segmented_ne
from torchrec.metrics.metrics_config import RecComputeMode
from torchrec.metrics.metrics_namespace import compose_metric_key
from torchrec.metrics.rec_metric import RecMetric, RecMetricComputation

from recsys_metrics._evaluation import Entry, Overrides
from recsys_metrics._torchmetrics.states import PLAIN_RULES, Rules, find_metrics, fuse
from recsys_metrics._torchrec.additive import is_additive
from recsys_metrics._torchrec.flushing import do_nothing
from recsys_metrics._torchrec.internals import computations, task_names
from recsys_metrics._torchrec.ties import fix_ties_in_compute

_join_batches = functools.partial(torch.cat, dim=-1)

# The rows of all ranks and tasks up to which a window is worth sending before it is full.
_MAX_PADDED_ROWS = 2**24


def _window_rows(computation: RecMetricComputation) -> int | None:
    """Return the rows to pad a window to, or None if it is better sent as a list."""
    ranks = dist.get_world_size(computation.process_group)
    small = computation._window_size * computation._n_tasks * ranks <= _MAX_PADDED_ROWS
    grouped = auc.GROUPING_KEYS in computation._defaults
    return computation._window_size if small and not grouped else None


RULES = Rules(
    syncs={
        **PLAIN_RULES.syncs,
        RecMetricComputation._sync_dist: None,
        auc.AUCMetricComputation._sync_dist: _join_batches,
        rauc.RAUCMetricComputation._sync_dist: _join_batches,
    },
    sums=(*PLAIN_RULES.sums, segmented_ne._state_reduction_sum),
    row_limits={auc.AUCMetricComputation: _window_rows, rauc.RAUCMetricComputation: _window_rows},
)


class RecEntry(Entry):
    """A RecMetric, which keeps its states in one computation for each task or one for all."""

    def __init__(self, metric: RecMetric, name: str) -> None:
        fix_ties_in_compute(metric)
        self._metric = metric
        parts = list(metric._metrics_computations)
        tasks = list(task_names(metric))
        if len(parts) != len(tasks):
            tasks = [",".join(tasks)] * len(parts)
        members, packable = {}, True
        for label, computation in zip(numbered(tasks), parts, strict=True):
            found, found_packable = find_metrics(computation, f"{name}/{label}", RULES)
            members.update(found)
            packable &= found_packable
        super().__init__(metric, members, packable, RULES)

    def prepare(self) -> Overrides:
        self.flush()
        # What `compute` does before the sync happens here, and must not happen again after it.
        overrides: Overrides = [
            (self._metric, {"_check_fused_update": do_nothing, "enable_pt2_compile": False}),
            (self._metric._metrics_computations, {"flush": do_nothing}),
        ]
        for computation in computations(self._metric):
            computation.pre_compute()
            values: dict[str, object] = {"pre_compute": do_nothing}
            if self._metric._should_validate_update:
                # TorchRec masks values by this rank's own flag, which it reads after unsyncing.
                values["has_valid_update"] = computation.has_valid_update.clone()
            overrides.append((computation, values))
        return overrides

    def flush(self) -> None:
        self._metric._check_fused_update(force=True)

    def compute_local(self) -> dict[str, Tensor]:
        return self._metric.local_compute()


class _AllTasksEntry(Entry):
    """An additive RecMetric with a computation for each task, sent and computed as if fused.

    Its formulas work element by element, so the values are the same for a fraction of the calls.
    """

    def __init__(self, metric: RecMetric, name: str, joined: RecMetricComputation) -> None:
        label = f"{name}/{','.join(task_names(metric))}"
        super().__init__(metric, {label: joined}, packable=True, rules=RULES)
        self._metric, self._joined = metric, joined

    def compute(self) -> dict[str, Tensor]:
        reports = type(self._joined).compute(self._joined)
        columns = [report.value.split(1) for report in reports]
        space, values = self._metric._namespace, {}
        for index, task in enumerate(task_names(self._metric)):
            for report, column in zip(reports, columns, strict=True):
                key = _key(space, task, report.name, report.metric_prefix.value, report.description)
                values[key] = column[index]
        return values

    def compute_local(self) -> dict[str, Tensor]:
        return self._metric.local_compute()


_key = functools.lru_cache(maxsize=2**14)(compose_metric_key)


def entry_to_compute(metric: RecMetric, name: str) -> Entry:
    """Return the fastest entry for the metric's values. It may have copies of the states."""
    parts = list(metric._metrics_computations)
    if (
        metric._compute_mode is RecComputeMode.UNFUSED_TASKS_COMPUTATION
        and is_additive(metric)
        and "compute" not in vars(metric)
        # With this option, one task without labels changes the values of all that are fused.
        and not any(vars(part).get("_allow_missing_label_with_zero_weight") for part in parts)
        and (joined := fuse(parts, RULES)) is not None
    ):
        return _AllTasksEntry(metric, name, joined)
    return RecEntry(metric, name)


def numbered(names: Sequence[str]) -> list[str]:
    """Return `names`, with a number after each repeated one."""
    counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    return [name if (n := next(counters[name])) == 1 else f"{name}#{n}" for name in names]
