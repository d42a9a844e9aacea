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
    position = torch.arange(k, dtype=torch.float64, device=first.device)
    sums = torch.nn.functional.pad((position + 2).log2().reciprocal().cumsum(0), (1, 0))
    return (sums[end.clamp(max=k)] - sums[first.clamp(max=k)]) / (end - first)


class Ties:
    """Rows in order of their group, and then from the best float64 score down. A *tie* is all of a
    group's rows that have one score.

    Attributes:
        groups: The number of each tie's group, from 0 on.
        sizes: The rows of each tie.
    """

    def __init__(self, groups: Tensor, scores: Tensor) -> None:
        # Integers in the order of the scores, which a CPU sorts several times as fast.
        bits = (0 - scores).view(torch.int64)
        keys = bits ^ (bits >> 63 & torch.iinfo(torch.int64).max)
        by_score = keys.argsort(stable=True)
        groups, by_group = groups[by_score].sort(stable=True)
        self._order = by_score[by_group]
        keys, first = keys[self._order], groups.new_ones(1, dtype=torch.bool)
        starts_group = torch.cat([first, groups[1:] != groups[:-1]])
        starts_tie = torch.cat([first, keys[1:] != keys[:-1]]) | starts_group
        starts = starts_tie.nonzero().view(-1)
        self._ties, self.sizes = (
            starts_tie.cumsum(0) - 1,
            starts.diff(append=starts.new_tensor([len(keys)])),
        )
        self._first_ties = starts_group[starts].nonzero().view(-1)
        self.groups = starts_group[starts].cumsum(0) - 1

    def sum_rows(self, values: Tensor) -> Tensor:
        """Add up a value of each row, in their given order, to one of each tie."""
        return values.new_zeros(len(self.sizes)).index_add_(0, self._ties, values[self._order])

    def sum_ties(self, values: Tensor) -> Tensor:
        """Add up a value of each tie to one of each group."""
        return values.new_zeros(len(self._first_ties)).index_add_(0, self.groups, values)

    def running_sums(self, values: Tensor) -> Tensor:
        """Return, for each tie, the sum of its value and those of its group's better ties."""
        sums = values.cumsum(0)
        return sums - (sums - values)[self._first_ties][self.groups]
