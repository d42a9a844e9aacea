"""All that this package reads or writes of TorchRec's private parts, and how its versions differ."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torchrec.metrics import auc, rauc, segmented_ne
from torchrec.metrics.rec_metric import RecMetric, RecMetricComputation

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
        computations = list(metric._metrics_computations)
        tasks = [task.name for task in metric._tasks]
        if len(computations) != len(tasks):
            tasks = [",".join(tasks)] * len(computations)
        members, packable = {}, True
        for label, computation in zip(numbered(tasks), computations, strict=True):
            found, found_packable = _torchmetrics.find_metrics(computation, f"{name}/{label}")
            members.update(found)
            packable &= found_packable
        super().__init__(metric, members, packable)

    def prepare(self) -> Overrides:
        self.flush()
        # What `compute` does before the sync happens here, and must not happen again after it.
        overrides: Overrides = [
            (self.module, {"_check_fused_update": _do_nothing, "enable_pt2_compile": False})
        ]
        for computation in self.members.values():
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


def numbered(names: Sequence[str]) -> list[str]:
    """`names`, with a number after each repeated one."""
    counters: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    return [name if (n := next(counters[name])) == 1 else f"{name}#{n}" for name in names]


def namespace(metric: RecMetric) -> str:
    return str(metric._namespace.value)
