"""Ranking formulas in which tied scores count as they would on average over all their orders."""

import torch
from torch import Tensor


def _span(ordered: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Count the `ordered` that are below each value, and those that are below or equal."""
    return torch.searchsorted(ordered, values), torch.searchsorted(ordered, values, right=True)


def _nan_lowest(scores: Tensor) -> Tensor:
    return scores.masked_fill(scores.isnan(), -torch.inf).contiguous()


def auc(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The area under the ROC curve of vectors: 0.5 with one class, and NaN with a NaN score."""
    if not len(scores):
        return scores.new_full((), 0.5)
    ordered, order = (-_nan_lowest(scores)).sort()
    # Tied rows share one point of the curve, that of the last of them.
    last = torch.searchsorted(ordered, ordered, right=True) - 1
    false = (weights * (1 - labels))[order].cumsum(0)[last]
    true = (weights * labels)[order].cumsum(0)[last]
    from_origin = (true[0] / true[-1]) * (false[0] / false[-1]) / 2
    area = from_origin + torch.trapezoid(true, false) / false[-1] / true[-1]
    area = area.masked_fill((false[-1] == 0) | (true[-1] == 0), 0.5)
    return area.masked_fill((scores.isnan() & (weights != 0)).any(), torch.nan)


def pair_weights(scores: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weight of the correctly ordered positive-negative pairs, and that of all such pairs.

    Rows are paired along the last dimension.
    """
    ordered, order = _nan_lowest(scores).sort()
    positives, negatives = ((weights * each).gather(-1, order) for each in (labels, 1 - labels))
    below, through = _span(ordered, ordered)
    sums = torch.nn.functional.pad(negatives.cumsum(-1), (1, 0))
    beaten = (sums.gather(-1, below) + sums.gather(-1, through)) / 2
    return (positives * beaten).sum(-1), positives.sum(-1) * negatives.sum(-1)


def equal_pairs(*columns: Tensor) -> int:
    """Count the pairs of rows that are equal in every column."""
    runs = torch.zeros_like(columns[0], dtype=torch.int64)
    for column in columns:
        runs = runs * len(column) + column.unique(return_inverse=True)[1]
    counts = runs.unique(return_counts=True)[1]
    return int((counts * (counts - 1)).sum()) // 2


def position_ranges(scores: Tensor, sessions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the positions `[first, end)` that each row and its ties take in their session.

    The best score comes first. All tensors are `[tasks, rows]`.
    """

    def ranks(values: Tensor) -> Tensor:
        return torch.searchsorted(values.sort().values, values)

    starts = ranks(sessions.contiguous())
    keys = starts * scores.shape[-1] + ranks(-_nan_lowest(scores.double()))
    first, end = _span(keys.sort().values, keys)
    return first - starts, end - starts


def share_of_top(k: int, first: Tensor, end: Tensor) -> Tensor:
    """The chance that a row with these positions is among its session's best `k`."""
    return ((k - first).double() / (end - first)).clamp(0, 1)


def discounts(k: int, first: Tensor, end: Tensor) -> Tensor:
    """The mean of DCG's discounts over each row's positions. Those from `k` on are zero."""
    position = torch.arange(first.shape[-1], dtype=torch.float64, device=first.device)
    sums = torch.nn.functional.pad(((position < k) / (position + 2).log2()).cumsum(0), (1, 0))
    return (sums[end] - sums[first]) / (end - first)
