"""What a RecMetric is made of."""

from types import SimpleNamespace
from typing import Any

from torch import nn
from torchmetrics import Metric
from torchrec.metrics.metrics_config import RecTaskInfo
from torchrec.metrics.rec_metric import RecMetric, RecMetricComputation


def namespace(metric: RecMetric) -> str:
    return str(metric._namespace.value)


def task_names(metric: RecMetric) -> tuple[str, ...]:
    return tuple(task.name for task in metric._tasks)


def computations(metric: RecMetric) -> list[RecMetricComputation]:
    """The metric's computations as they stand: no deferred update is applied."""
    return list(metric._metrics_computations._modules.values())


def reports_here(metric: RecMetric) -> bool:
    return all(c._my_rank == 0 or c._compute_on_all_ranks for c in computations(metric))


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
