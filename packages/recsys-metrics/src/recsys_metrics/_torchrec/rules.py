"""How TorchRec's metrics sync their states, so that an exchange can do the same."""

import functools

import torch
import torch.distributed as dist
from torchrec.metrics import auc, rauc, segmented_ne
from torchrec.metrics.rec_metric import RecMetricComputation

from recsys_metrics._torchmetrics.packing import PLAIN_RULES, Rules

_join_batches = functools.partial(torch.cat, dim=-1)

# The rows of all ranks and tasks up to which a window is worth sending before it is full.
_MAX_PADDED_ROWS = 2**24


def _window_rows(computation: RecMetricComputation) -> int | None:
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
