"""What a `RecMetricModule` holds and returns besides its metrics."""

import copy
from typing import Any

import torch
from torchrec.metrics import metric_module
from torchrec.metrics.metric_module import RecMetricModule
from torchrec.metrics.throughput import ThroughputMetric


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


def batches_of(module: RecMetricModule, state_dict: dict[str, Any], prefix: str) -> int:
    """The batches that a saved throughput metric has seen, or 0 if there is none."""
    if (batches := state_dict.get(f"{prefix}throughput_metric.num_batch")) is not None:
        return int(batches)  # It is saved when the batch size has stages.
    examples = int(state_dict.get(f"{prefix}throughput_metric.total_examples", 0))
    return examples and examples // (module.batch_size * module.world_size)
