"""Lets a `RecMetricModule` feed a torchmetrics metric from one task's outputs."""

import functools
import inspect
from collections.abc import Mapping

from torch import Tensor
from torchmetrics import Metric
from torchrec.metrics.metrics_config import RecTaskInfo

from recsys_metrics._evaluation import Entry, plain_entry
from recsys_metrics._torchmetrics.states import is_synced
from recsys_metrics._torchmetrics.weights import allow_fractions, update_weighted
from recsys_metrics._torchrec.internals import CheckpointedAsRecMetric

_WEIGHT_PARAMETERS = ("weights", "weight", "sample_weights", "sample_weight")
_TORCHRECS_GROUPS = "grouping_keys"  # The model's output that its grouped AUC reads.


class TaskMetric(CheckpointedAsRecMetric):
    """Gives a torchmetrics metric the interface of a RecMetric."""

    _weighted = True
    _groups: str | None = None

    def __init__(
        self,
        name: str,
        task: RecTaskInfo,
        metric: Metric,
        reports_here: bool,
        weighted: bool,
        groups: str | None,
    ) -> None:
        self.label = f"{name}-{task.name}"
        super().__init__(self.label, task, metric)
        self._name = name
        self._task = task.name
        self._reports_here = reports_here
        self._weighted = weighted
        if self._weight_parameter and "groups" in inspect.signature(metric.update).parameters:
            self._groups = groups or _TORCHRECS_GROUPS
        elif groups is not None:
            raise ValueError(f"{type(metric).__name__} takes no groups, or no weights beside them")
        self._allow_fractions()

    @functools.cached_property
    def _weight_parameter(self) -> str | None:
        further = list(inspect.signature(self.metric.update).parameters)[2:]
        return next((name for name in _WEIGHT_PARAMETERS if name in further), None)

    def _allow_fractions(self) -> None:
        """Make summed states float64. A load may restore integers, so each use calls this."""
        if not self._weight_parameter:
            allow_fractions(self.metric)

    def entry(self) -> Entry:
        self._allow_fractions()
        return plain_entry(self, self.metric, self.label)

    def update(
        self,
        *,
        predictions: Mapping[str, Tensor],
        labels: Mapping[str, Tensor],
        weights: Mapping[str, Tensor] | None,
        required_inputs: Mapping[str, Tensor] | None = None,
        **unused: object,
    ) -> None:
        task, metric = self._task, self.metric
        if task not in predictions:
            return
        rows = predictions[task].detach(), labels[task]
        groups = {"groups": (required_inputs or {})[self._groups]} if self._groups else {}
        if not weights:
            return metric.update(*rows, **groups)
        of_rows = weights[task] if self._weighted else (weights[task] != 0).float()
        if self._weight_parameter:
            metric.update(*rows, **groups, **{self._weight_parameter: of_rows})
        else:
            self._allow_fractions()
            update_weighted(metric, *rows, of_rows)

    def compute(self) -> dict[str, object]:
        values = self._keyed(self.metric.compute(), "lifetime_")
        return values if self._reports_here else {}

    def local_compute(self) -> dict[str, object]:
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
        return {self._groups} if self._groups else set()

    def _keyed(self, value: object, prefix: str) -> dict[str, object]:
        values = value if isinstance(value, Mapping) else {self._name: value}
        return {f"{self.label}|{prefix}{name}": item for name, item in values.items()}
