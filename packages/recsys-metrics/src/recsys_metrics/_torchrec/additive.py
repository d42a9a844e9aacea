"""The metrics that only add up sums, and their updates for many batches at once."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrec.metrics.rec_metric import RecMetric, RecMetricComputation

from recsys_metrics._torchrec.rec_metric import computations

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
