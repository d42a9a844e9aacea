"""What a run measures at its end, over all ranks: the test scores and the usage of its tables."""

import itertools
import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torchmetrics import Metric
from torchrec.distributed import DistributedModelParallel

from recsys_metrics import BinnedAUC, compute_all
from recsys_tools.errors import UserError
from recsys_tools.train.model import COLLECTION_PATH, table_sizes
from recsys_tools.train.record import RunRecord, TableUsage

_BATCHES_PER_UPDATE = 32  # An update launches the same kernels for any number of rows.


class _Totals(Metric):
    """The weighted sums of the log loss, the score, the label and 1, in float64."""

    full_state_update = False
    sums: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(4, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, logits: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor) -> None:
        losses = torch.nn.functional.softplus(logits) - labels * logits
        terms = torch.stack([losses, logits.sigmoid(), labels, torch.ones_like(labels)])
        self.sums += (terms * weights).sum(dim=1)

    def compute(self) -> torch.Tensor:
        return self.sums


def compute_scores(outputs: Iterable[torch.Tensor], device: torch.device) -> dict[str, float]:
    """Return the AUC, log loss, normalized entropy, calibration and number of rows. Collective.

    Args:
        outputs: This rank's model outputs, each `[3, batch]`: logits, labels and weights. Filler
            rows have weight 0 and do not count. All other rows count equally.
        device: The device of the outputs.
    """
    auc, totals = BinnedAUC().to(device), _Totals().to(device)
    outputs = iter(outputs)
    while batches := list(itertools.islice(outputs, _BATCHES_PER_UPDATE)):
        logits, labels, weights = torch.cat(batches, 1).double()
        is_real = (weights > 0).double()
        auc.update(logits.sigmoid(), labels, is_real)
        totals.update(logits, labels, is_real)
    values = compute_all({"auc": auc, "totals": totals})
    loss, score, positives, rows = values["totals"].tolist()
    require_finite(loss)
    rate = positives / rows
    entropy = -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate))
    return {
        "auc": float(values["auc"]),
        "log_loss": loss / rows,
        "normalized_entropy": loss / rows / entropy,
        "calibration": score / positives,
        "test_rows": round(rows),
    }


def table_usage(record: RunRecord, model: DistributedModelParallel) -> dict[str, TableUsage]:
    """Return the usage of the table of each id column of `record`, by column. Collective."""
    states, schema = model.fused_optimizer.state_dict()["state"], record.schema
    sizes = list(table_sizes(record).items())[len(schema.binned) :][: len(schema.sparse)]
    # One extra element, so that a model without id columns has something to reduce.
    trained = torch.zeros(len(sizes) + 1, dtype=torch.int64, device=model.device)
    for index, (table, _) in enumerate(sizes):
        for sums in states.get(f"{COLLECTION_PATH}.embedding_bags.{table}.weight", {}).values():
            for shard in sums.local_shards():  # Adagrad's sum is 0 until a row is trained.
                trained[index] = shard.tensor.count_nonzero()
    dist.all_reduce(trained, dist.ReduceOp.MAX)
    usage, parent_usage = {}, record.parent.tables if record.parent else {}
    for column, (_, rows), count in zip(schema.sparse, sizes, trained.tolist(), strict=False):
        before = parent_usage.get(column, TableUsage(rows=rows, full=0, ids=0))
        # Linear counting: each new id leaves a given row unused with probability 1 - 1 / rows.
        unused, was_unused = (max(1 - full, 0.5 / rows) for full in (count / rows, before["full"]))
        new_ids = max(round(rows * math.log(was_unused / unused)), 0)
        usage[column] = TableUsage(rows=rows, full=count / rows, ids=before["ids"] + new_ids)
    return usage


def require_finite(loss: float) -> None:
    """Raise `UserError` if `loss` shows that training has diverged."""
    if not math.isfinite(loss):
        raise UserError(
            "training diverged: the loss is not finite; "
            "lower --learning-rate or --embedding-learning-rate"
        )
