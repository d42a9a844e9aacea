"""Distributed metrics for TorchRec and torchmetrics that sync their states in one collective."""

from typing import TYPE_CHECKING, Any

from recsys_metrics._auc import BinnedAUC
from recsys_metrics._compute import PendingMetrics, compute_all, compute_all_async
from recsys_metrics._exchange.layout import MetricMismatchError
from recsys_metrics._grouped import GroupedAUC, GroupedNDCG

if TYPE_CHECKING:
    from recsys_metrics._module import PackedMetricModule as PackedMetricModule

# PackedMetricModule is public too. It is left out so that `import *` works without TorchRec.
__all__ = [
    "BinnedAUC",
    "GroupedAUC",
    "GroupedNDCG",
    "MetricMismatchError",
    "PendingMetrics",
    "compute_all",
    "compute_all_async",
]


def __getattr__(name: str) -> Any:
    if name != "PackedMetricModule":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from recsys_metrics._module import PackedMetricModule
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "torchrec":
            raise
        raise ImportError(
            "PackedMetricModule needs TorchRec: install recsys-metrics with its `torchrec` extra"
        ) from error
    return PackedMetricModule
