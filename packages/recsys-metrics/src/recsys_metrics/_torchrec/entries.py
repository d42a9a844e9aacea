"""RecMetrics as entries of an evaluation."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor
from torchrec.metrics.metrics_config import RecComputeMode
from torchrec.metrics.metrics_namespace import compose_metric_key
from torchrec.metrics.rec_metric import RecMetric, RecMetricComputation

from recsys_metrics._evaluation.entries import Entry, Overrides
from recsys_metrics._torchmetrics.packing import find_metrics, side_by_side
from recsys_metrics._torchrec.additive import is_additive
from recsys_metrics._torchrec.flushing import do_nothing
from recsys_metrics._torchrec.rec_metric import computations, task_names
from recsys_metrics._torchrec.rules import RULES
from recsys_metrics._torchrec.ties import correct_values


class RecEntry(Entry):
    """A RecMetric, which keeps its states in one computation for each task or one for all."""

    def __init__(self, metric: RecMetric, name: str) -> None:
        correct_values(metric)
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
            (self.module, {"_check_fused_update": do_nothing, "enable_pt2_compile": False}),
            (self.module._metrics_computations, {"flush": do_nothing}),
        ]
        for computation in computations(self.module):
            computation.pre_compute()
            values: dict[str, Any] = {"pre_compute": do_nothing}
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
        label = f"{name}/{','.join(task_names(metric))}"
        super().__init__(metric, {label: joined}, packable=True, rules=RULES)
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
        and (joined := side_by_side(parts, RULES)) is not None
    ):
        return _AllTasksEntry(metric, name, joined)
    return RecEntry(metric, name)


def numbered(names: Sequence[str]) -> list[str]:
    """`names`, with a number after each repeated one."""
    counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    return [name if (n := next(counters[name])) == 1 else f"{name}#{n}" for name in names]
