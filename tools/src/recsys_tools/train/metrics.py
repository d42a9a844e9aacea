"""What a run measures at its end, over all ranks: the test scores and the usage of its tables."""

import itertools
import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torchmetrics import Metric
from torchrec.distributed import DistributedModelParallel

from recsys_metrics import BinnedAUC, GroupedAUC, GroupedNDCG, compute_all
from recsys_tools.data.ids import MISSING_ID
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError
from recsys_tools.train.model import COLLECTION_PATH
from recsys_tools.train.record import RunRecord, TableUsage
from recsys_tools.train.tables import Table, tables_of
from recsys_tools.train.targets import split_output

_BATCHES_PER_UPDATE = 32  # An update launches the same kernels for any number of rows.
NDCG_ROWS = 10

Scores = dict[str, Any]  # By the keys of the JSON output.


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


def compute_scores(outputs: Iterable[torch.Tensor], schema: Schema, device: torch.device) -> Scores:
    """Return the first label's scores, and with several labels those of each. Collective.

    Args:
        outputs: What the model gave on this rank, in evaluation.
        schema: Has the labels, and says whether rows have groups.
        device: The device of the outputs.
    """
    by_label = [_make_metrics(schema.group is not None, device) for _ in schema.labels]
    outputs = iter(outputs)
    while batches := list(itertools.islice(outputs, _BATCHES_PER_UPDATE)):
        all_logits, (all_labels, weights, groups) = split_output(torch.cat(batches), len(by_label))
        for metrics, logits, labels in zip(by_label, all_logits.T, all_labels.T, strict=True):
            metrics["auc"].update(logits.sigmoid(), labels, weights)
            metrics["totals"].update(logits, labels, weights)
            for name in metrics.keys() - {"auc", "totals"}:
                metrics[name].update(logits, labels, groups, weights * (groups != MISSING_ID))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Grouped.* is NaN")  # The output says so itself.
        scores = [_scores_of(compute_all(metrics)) for metrics in by_label]
    each = {"labels": dict(zip(map(str, schema.labels), scores, strict=True))}
    return scores[0] | (each if len(scores) > 1 else {})


def _make_metrics(has_groups: bool, device: torch.device) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {"auc": BinnedAUC(), "totals": _Totals()}
    if has_groups:
        metrics |= {"group_auc": GroupedAUC(), "group_ndcg": GroupedNDCG(NDCG_ROWS)}
    return {name: metric.to(device) for name, metric in metrics.items()}


def _scores_of(values: dict[str, torch.Tensor]) -> Scores:
    loss, score, positives, weight = values.pop("totals").tolist()
    require_finite(loss)
    rate = positives / weight
    entropy = -(rate * math.log(rate) + (1 - rate) * math.log1p(-rate))
    return {
        "auc": float(values.pop("auc")),
        "log_loss": loss / weight,
        "normalized_entropy": loss / weight / entropy,
        "calibration": score / positives,
    } | {name: None if value.isnan() else float(value) for name, value in values.items()}


def table_usage(record: RunRecord, model: DistributedModelParallel) -> dict[str, TableUsage]:
    """Return the usage of each of `record`'s tables of ids, by its columns. Collective."""
    tables = [table for table in tables_of(record) if table.has_ids]
    usage, parent_usage = {}, record.parent.tables if record.parent else {}
    for table, count in zip(tables, _rows_in_use(tables, model), strict=True):
        rows, ids = table.rows, count
        if not table.is_dynamic:
            before = parent_usage.get(table.columns, TableUsage(rows=rows, full=0, ids=0))
            # Linear counting: each new id leaves a given row unused with probability 1 - 1 / rows.
            unused, was_unused = (
                max(1 - full, 0.5 / rows) for full in (count / rows, before["full"])
            )
            ids = before["ids"] + max(round(rows * math.log(was_unused / unused)), 0)
        usage[table.columns] = TableUsage(rows=rows, full=count / rows, ids=ids)
    return usage


def _rows_in_use(tables: Sequence[Table], model: DistributedModelParallel) -> list[int]:
    weights, states = model.state_dict(), model.fused_optimizer.state_dict()["state"]
    # One extra element, so that a model without id columns has something to reduce.
    counts = torch.zeros(len(tables) + 1, dtype=torch.int64, device=model.device)
    for index, table in enumerate(tables):
        path = f"{COLLECTION_PATH}.embedding_bags.{table.name}"
        if table.is_dynamic:
            ids = weights.get(f"{path}.dynamic_ids.rows_0_{table.rows}.column_0.ids")
            counts[index] = 0 if ids is None else (ids != -1).sum()
            continue
        for sums in states.get(f"{path}.weight", {}).values():
            for shard in sums.local_shards():  # Adagrad's sum is 0 until a row is trained.
                counts[index] = shard.tensor.count_nonzero()
    dist.all_reduce(counts, dist.ReduceOp.MAX)
    return counts.tolist()[:-1]


def require_finite(loss: float) -> None:
    """Raise `UserError` if `loss` shows that training has diverged."""
    if not math.isfinite(loss):
        raise UserError(
            "training diverged: the loss is not finite; "
            "lower --learning-rate or --embedding-learning-rate"
        )
