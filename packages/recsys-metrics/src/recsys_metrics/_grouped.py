"""The AUC and NDCG of each group of rows, such as a user's, wherever and whenever its rows came.

An update only stores its rows. A sync sends each group's rows to one rank, which reduces them to a
few sums, and adds up those sums over the ranks.
"""

import warnings
import zlib
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from recsys_metrics import _ranking as ranking
from recsys_metrics._exchange import transport
from recsys_metrics._exchange.layout import mismatch
from recsys_metrics._inputs import flatten, is_capturing

# A stored row is three int64: its group, its score as a float64, and two float32 for its label and
# weight. Integers survive a module's casts, and one tensor takes one collective.
_GROUP, _SCORE, _LABEL_AND_WEIGHT = range(_WORDS := 3)
_GOLDEN = -0x61C8864680B583EB  # 2**64 over the golden ratio, as an int64.


class _GroupedMetric(Metric):
    """The weighted mean over groups of a value that a subclass computes for each."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    _version = 1
    _highest_label: float
    _no_groups: str

    rows: list[Tensor]
    # While it is synced: all ranks' weighted sum of values, sum of weights, and invalid rows.
    totals: Tensor

    def __init__(self, **kwargs: Any) -> None:
        # With a cached value, a rank that saw no new rows would leave the others waiting.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        self.add_state("rows", [], "cat", persistent=True)
        self.add_state("totals", torch.zeros(3, dtype=torch.float64), "sum", persistent=True)

    def update(
        self, predictions: Tensor, labels: Tensor, groups: Tensor, weights: Tensor | None = None
    ) -> None:
        """Store rows, with no collective and without waiting on the device.

        Args:
            predictions: any scores but NaN, of any shape.
            labels: one for each score.
            groups: an integer for each score, such as a user's id. Any int64 will do.
            weights: finite and not negative, one for each score. Rows of weight zero are ignored.
        """
        device = self.totals.device
        given = {"predictions": predictions, "labels": labels, "groups": groups}
        given |= {} if weights is None else {"weights": weights}
        flat = {
            name: flatten(self, device, name, each, predictions) for name, each in given.items()
        }
        if groups.is_floating_point():
            raise TypeError(f"groups must be integers, since {groups.dtype} would merge large ids")
        if is_capturing(device):
            raise RuntimeError(
                f"a CUDA graph cannot replay {type(self).__name__}'s update, which keeps its rows; "
                "update it outside the graph"
            )
        rows = torch.empty(predictions.numel(), _WORDS, dtype=torch.int64, device=device)
        own_groups, scores, own_labels, own_weights = _columns(rows)
        own_groups.copy_(flat["groups"])
        scores.copy_(flat["predictions"])
        own_labels.copy_(flat["labels"])
        own_weights[:] = flat.get("weights", 1)
        self.rows.append(rows)

    def compute(self) -> Tensor:
        """Return the mean over all groups. It is NaN, with a warning, if there is none."""
        totals = self.totals.double() + self._totals_of(self._own_rows())
        _, weight, invalid = totals.tolist()
        if invalid or not weight:
            cause = (
                f"{invalid:.0f} rows had a NaN score, a label outside "
                f"[0, {self._highest_label:g}], or a negative or non-finite weight"
            )
            message = f"{type(self).__name__} is NaN: {cause if invalid else self._no_groups}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return totals.new_full((), torch.nan)
        return totals[0] / totals[1]

    def _by_group(
        self, groups: Tensor, scores: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each group's value and weight, from valid float64 rows of positive weight."""
        raise NotImplementedError

    def _own_rows(self) -> Tensor:
        device = self.totals.device
        none = torch.empty(0, _WORDS, dtype=torch.int64, device=device)
        return torch.cat([none, *(rows.to(device) for rows in self.rows)])

    def _totals_of(self, rows: Tensor) -> Tensor:
        _, scores, labels, weights = _columns(rows)
        has_label = (labels >= 0) & (labels <= self._highest_label) & labels.isfinite()
        counts = ~scores.isnan() & has_label & (weights > 0) & weights.isfinite()
        totals = torch.zeros(3, dtype=torch.float64, device=rows.device)
        totals[2] = (~counts & (weights != 0)).sum()
        if len(rows := rows if counts.all() else rows[counts]):
            groups, scores, labels, weights = _columns(rows)
            values, shares = self._by_group(groups, scores, labels.double(), weights.double())
            totals[0], totals[1] = (values * shares).sum(), shares.sum()
        return totals

    def _sync_dist(self, dist_sync_fn: object = None, process_group: Any = None) -> None:
        """Replace the rows with all ranks' totals, in three collectives."""
        group = process_group or self.process_group or dist.group.WORLD
        assert isinstance(group, dist.ProcessGroup)
        own_device = self.totals.device
        types, rows = transport.device_types(group), self._own_rows()
        device = transport.pick_device(
            own_device.type if own_device.type in types else types[0], [own_device]
        )
        if group.size() > 1:
            rows = self._exchange(rows, group, device).to(own_device)
        totals = (self.totals.double() + self._totals_of(rows)).to(device)
        for work in transport.start_sum(totals, group):
            work.wait()
        self.rows, self.totals = [], totals.to(own_device)

    def _exchange(self, rows: Tensor, group: dist.ProcessGroup, device: torch.device) -> Tensor:
        """Return all ranks' rows of the groups that hash to this rank, on `device`."""
        hashes = (rows[:, _GROUP] ^ rows[:, _GROUP] >> 32) * _GOLDEN >> 32 & 0xFFFFFFFF
        owners = (hashes * group.size() >> 32).int()
        counts = owners.bincount(minlength=group.size())
        options = torch.full_like(counts, zlib.crc32(self.extra_repr().encode()))
        sent = torch.stack([counts, options], 1).to(device)
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        sizes, all_options = received.T.tolist()
        if len(set(all_options)) > 1:
            own = f"{type(self).__name__}({self.extra_repr()}) on rank {dist.get_rank()}"
            raise mismatch([f"{own} has other options than on another rank"])
        rows, own_rows = (
            rows[owners.argsort(stable=True)].to(device),
            sent.new_empty(sum(sizes), _WORDS),
        )
        dist.all_to_all_single(own_rows, rows, sizes, counts.tolist(), group=group)
        return own_rows


class GroupedAUC(_GroupedMetric):
    """The mean of each group's area under the ROC curve, over all updates and ranks.

    Ties count as one half. Groups with only one class are left out. Labels are in [0, 1], and a
    fraction splits its row between the classes.

    Args:
        average: "weighted" weighs each group by its rows, which count by their weights. "macro"
            weighs all groups equally.
        kwargs: as for `torchmetrics.Metric`.
    """

    _highest_label, _no_groups = 1, "no group has both classes"

    def __init__(self, average: Literal["weighted", "macro"] = "weighted", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if average not in ("weighted", "macro"):
            raise ValueError(f"average must be 'weighted' or 'macro', not {average!r}")
        self.average = average

    def extra_repr(self) -> str:
        return f"average={self.average!r}"

    def _by_group(
        self, groups: Tensor, scores: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        ties = ranking.Ties(groups, scores)
        positives, negatives = (
            ties.sum_rows(weights * labels),
            ties.sum_rows(weights * (1 - labels)),
        )
        all_positives, all_negatives = ties.sum_ties(positives), ties.sum_ties(negatives)
        has_both = (all_positives > 0) & (all_negatives > 0)
        # As shares of their group's, so that one group's large weights cost the next no digits.
        negatives = negatives / all_negatives.where(has_both, torch.inf)[ties.groups]
        beaten = 1 - ties.running_sums(negatives) + negatives / 2
        areas = ties.sum_ties(positives * beaten) / all_positives.where(has_both, torch.inf)
        return areas, has_both * (
            all_positives + all_negatives if self.average == "weighted" else 1
        )


class GroupedNDCG(_GroupedMetric):
    """The mean of each group's normalised discounted cumulative gain, over all updates and ranks.

    A label is its row's gain. Tied rows share their positions. A group with no gain counts as 0, as
    in scikit-learn. Each group weighs as much as its mean row.

    Args:
        k: how many of a group's best rows count, or None for all.
        kwargs: as for `torchmetrics.Metric`.
    """

    _highest_label, _no_groups = torch.inf, "it has seen no rows"

    def __init__(self, k: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if k is not None and (isinstance(k, bool) or not isinstance(k, int) or k < 1):
            raise ValueError(f"k must be a positive integer or None, not {k!r}")
        self.k = k

    def extra_repr(self) -> str:
        return f"k={self.k}"

    def _by_group(
        self, groups: Tensor, scores: Tensor, labels: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        def gains(ties: ranking.Ties) -> Tensor:
            ends = ties.running_sums(ties.sizes)
            top = min(self.k or len(scores), len(scores))
            return ties.sum_ties(
                ties.sum_rows(labels) * ranking.discounts(top, ends - ties.sizes, ends)
            )

        ties = ranking.Ties(groups, scores)
        best = gains(ranking.Ties(groups, labels))
        shares = ties.sum_ties(ties.sum_rows(weights)) / ties.sum_ties(ties.sizes)
        return gains(ties) / best.where(best > 0, torch.inf), shares


def _columns(rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return views of the rows' groups, scores, labels and weights."""
    labels, weights = rows.view(torch.float32)[:, 2 * _LABEL_AND_WEIGHT :].T
    return rows[:, _GROUP], rows.view(torch.float64)[:, _SCORE], labels, weights
