"""How good the scores of the test rows are, over all ranks."""

import itertools
import math
from collections.abc import Iterable

import torch
from torchmetrics import Metric

from recsys_metrics import BinnedAUC, compute_all
from recsys_tools.errors import UserError

_BATCHES_AT_ONCE = 32  # An update takes as many launches however many rows it has.


class _Means(Metric):
    """The mean log loss, score and label, summed in float64."""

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


def measure(outputs: Iterable[torch.Tensor], device: torch.device) -> dict[str, float]:
    """Each output has a row of logits, one of labels and one of weights."""
    auc, means = BinnedAUC().to(device), _Means().to(device)
    outputs = iter(outputs)
    while several := list(itertools.islice(outputs, _BATCHES_AT_ONCE)):
        logits, labels, weights = torch.cat(several, 1).double()
        is_row = (weights > 0).double()
        auc.update(logits.sigmoid(), labels, is_row)
        means.update(logits, labels, is_row)
    values = compute_all({"auc": auc, "means": means})
    loss, score, positives, rows = values["means"].tolist()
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


def require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise UserError(
            "training diverged: the loss is not finite; "
            "lower --learning-rate or --embedding-learning-rate"
        )
