"""Reads the private parts of a `RecMetric` and of a `RecMetricModule`."""

import copy
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn
from torchmetrics import Metric
from torchrec.metrics import metric_module
from torchrec.metrics.metric_module import RecMetricModule
from torchrec.metrics.metrics_config import RecTaskInfo
from torchrec.metrics.rec_metric import RecMetric, RecMetricComputation
from torchrec.metrics.throughput import ThroughputMetric


def namespace(metric: RecMetric) -> str:
    return str(metric._namespace.value)


def task_names(metric: RecMetric) -> tuple[str, ...]:
    return tuple(task.name for task in metric._tasks)


def computations(metric: RecMetric) -> list[RecMetricComputation]:
    """Return the metric's computations, without applying buffered updates."""
    return list(metric._metrics_computations._modules.values())


def reports_here(metric: RecMetric) -> bool:
    """Whether `compute` gives the metric's values on this rank."""
    return all(c._my_rank == 0 or c._compute_on_all_ranks for c in computations(metric))


class CheckpointedAsRecMetric(nn.Module):
    """Has what TorchRec's `get_` and `load_pre_compute_states` read of a RecMetric."""

    def __init__(self, name: str, task: RecTaskInfo, metric: Metric) -> None:
        super().__init__()
        self._namespace = SimpleNamespace(value=name)
        self._tasks = [task]
        self._metrics_computations = nn.ModuleList([metric])

    @property
    def metric(self) -> Metric:
        return cast(Metric, self._metrics_computations[0])


def device_of(module: RecMetricModule) -> torch.device:
    return module._compute_interval_steps.device


def as_result(values: dict[str, Any]) -> dict[str, Any]:
    """Wrap `values` as `RecMetricModule.compute` does after TorchRec 1.6."""
    return getattr(metric_module, "DeferrableMetrics", dict)(values)


def frozen_throughput(metric: ThroughputMetric) -> ThroughputMetric:
    """Copy the metric to compute it later, since computing it waits for the device."""
    frozen = copy.copy(metric)
    frozen._buffers = {name: buffer.clone() for name, buffer in metric._buffers.items()}
    frozen._window_time_lapse_buffer = copy.copy(metric._window_time_lapse_buffer)
    frozen._batch_size_stages = copy.copy(metric._batch_size_stages)
    return frozen


def batches_of(module: RecMetricModule, state_dict: dict[str, torch.Tensor], prefix: str) -> int:
    """Return the batches that a saved throughput metric has seen, or 0 if there is none."""
    if (batches := state_dict.get(f"{prefix}throughput_metric.num_batch")) is not None:
        return int(batches)  # It is saved when the batch size has stages.
    examples = int(state_dict.get(f"{prefix}throughput_metric.total_examples", 0))
    return examples and examples // (module.batch_size * module.world_size)
