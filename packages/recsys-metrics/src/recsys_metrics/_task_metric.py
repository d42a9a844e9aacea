"""A torchmetrics metric in the place of a RecMetric, fed from one task's outputs."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torchmetrics import Metric
from torchrec.metrics.metrics_config import RecTaskInfo

from recsys_metrics._evaluation.entries import Entry, plain_entry
from recsys_metrics._torchmetrics.lifecycle import is_synced
from recsys_metrics._torchrec.rec_metric import CheckpointedAsRecMetric


class TaskMetric(CheckpointedAsRecMetric):
    def __init__(self, name: str, task: RecTaskInfo, metric: Metric, reports_here: bool) -> None:
        self.label = f"{name}-{task.name}"
        super().__init__(self.label, task, metric)
        self._name = name
        self._task = task.name
        self._reports_here = reports_here
        self._takes_weights = "weights" in inspect.signature(metric.update).parameters

    def entry(self) -> Entry:
        return plain_entry(self, self.metric, self.label)

    def update(
        self,
        *,
        predictions: Mapping[str, Tensor],
        labels: Mapping[str, Tensor],
        weights: Mapping[str, Tensor] | None,
        **unused: Any,
    ) -> None:
        task = self._task
        if task in predictions:
            extra = {"weights": weights[task]} if self._takes_weights and weights else {}
            self.metric.update(predictions[task].detach(), labels[task], **extra)

    def compute(self) -> dict[str, Any]:
        values = self._keyed(self.metric.compute(), "lifetime_")
        return values if self._reports_here else {}

    def local_compute(self) -> dict[str, Any]:
        entry = plain_entry(self.metric, self.metric, self.label)
        return self._keyed(entry.compute_local(), "local_lifetime_")

    def sync(self) -> None:
        self.metric.sync()

    def unsync(self) -> None:
        if is_synced(self.metric):
            self.metric.unsync()

    def reset(self) -> None:
        self.metric.reset()

    def get_required_inputs(self) -> set[str]:
        return set()

    def _keyed(self, value: Any, prefix: str) -> dict[str, Any]:
        values = value if isinstance(value, Mapping) else {self._name: value}
        return {f"{self.label}|{prefix}{name}": item for name, item in values.items()}
