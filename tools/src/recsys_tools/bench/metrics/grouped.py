"""Times the per-user metrics: beside TorchRec's grouped AUC, and at a size that it cannot reach."""

import statistics
from dataclasses import dataclass

import torch
from torch import Tensor
from torchmetrics import Metric
from torchrec.metrics.auc import AUCMetric
from torchrec.metrics.metrics_config import DefaultTaskInfo

from recsys_metrics import GroupedAUC, GroupedNDCG
from recsys_tools.bench.common.timing import milliseconds
from recsys_tools.bench.metrics.settings import Settings
from recsys_tools.errors import UserError

_ROWS_PER_USER, _BATCH_ROWS = 10, 10_000
_ROWS_FOR_STOCK = 20_000  # Its time grows with the rows times the users.


@dataclass(frozen=True)
class GroupedTimes:
    """The milliseconds of one `compute()` on one rank."""

    rows: int
    users: int
    auc_ms: float
    ndcg_ms: float
    stock_auc_ms: float | None


def measure_grouped(settings: Settings) -> list[GroupedTimes]:
    sizes = sorted({min(_ROWS_FOR_STOCK, settings.grouped_rows), settings.grouped_rows})
    return [_measure(rows, settings) for rows in sizes]


def _measure(rows: int, settings: Settings) -> GroupedTimes:
    def time(metric: Metric | AUCMetric) -> float:
        return statistics.median(milliseconds(metric.compute) for _ in range(settings.repeats))

    columns, device = _draw(rows, settings.device), settings.device
    auc, ndcg = GroupedAUC("macro").to(device), GroupedNDCG(10).to(device)
    for batch in zip(*(column.split(_BATCH_ROWS) for column in columns), strict=True):
        auc.update(*batch)
        ndcg.update(*batch)
    value, stock_ms = float(auc.compute()), None
    if rows <= _ROWS_FOR_STOCK:
        stock = AUCMetric(1, 0, rows, [DefaultTaskInfo], window_size=rows, grouped_auc=True)
        scores, labels, users, weights = columns
        stock.to(device).update(
            predictions={DefaultTaskInfo.name: scores},
            labels={DefaultTaskInfo.name: labels},
            weights={DefaultTaskInfo.name: weights},
            required_inputs={"grouping_keys": users},
        )
        values: list[Tensor] = []
        stock_ms = milliseconds(lambda: values.extend(stock.compute().values()))
        if abs(float(values[-1]) - value) > 1e-4:
            raise UserError(f"the grouped AUC is {value}, and TorchRec's {float(values[-1])}")
    return GroupedTimes(rows, rows // _ROWS_PER_USER, time(auc), time(ndcg), stock_ms)


def _draw(rows: int, device: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Draw rows in which each user has both classes, since TorchRec counts any other as 0.5."""
    generator = torch.Generator(device).manual_seed(0)
    scores, draws, weights = torch.rand(3, rows, generator=generator, device=device)
    turns = torch.randperm(rows, generator=generator, device=device)
    users = rows // _ROWS_PER_USER
    labels = torch.where(turns < 2 * users, turns < users, draws < scores).float()
    return scores, labels, turns % users * 2_654_435_761, weights + 0.5
