"""The area under the ROC curve, from histograms of the scores."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric

from recsys_metrics import _multiscale as multiscale
from recsys_metrics._common.patching import overriding
from recsys_metrics._evaluation import Entry, Sync
from recsys_metrics._inputs import flatten
from recsys_metrics._torchmetrics.states import is_default_gather

_MIN_BINS, _MAX_BINS = 64, 2**24


@functools.lru_cache(maxsize=16)
def _edges(num_bins: int, device: torch.device) -> Tensor:
    """The bins' inner edges. Saved histograms depend on them: a change needs a new `_version`.

    Seven eighths are evenly spaced in log-odds from 1e-6 to 1 - 1e-6, which treats scores near
    0.001 like those near 0.5. The others cover both tails, and scores outside [0, 1].
    """
    spaced = functools.partial(torch.linspace, dtype=torch.float64, device="cpu")
    tail, outside = num_bins // 64, 3 * num_bins // 64
    middle = num_bins - 1 - 2 * (tail + outside)
    log_odds = [
        spaced(-88, -14, tail + 1)[:-1],
        spaced(-14, 14, middle),
        spaced(14, 30, tail + 1)[1:],
    ]
    negative, above_one = -(10 ** spaced(3, -3, outside)), 10 ** spaced(0, 3, outside)
    return torch.cat([negative, torch.cat(log_odds).sigmoid(), above_one]).to(device)


def _area(shares: Tensor, misplaced: float = 0.0) -> tuple[float, float]:
    """Return the AUC and its error bound, from each class's share of rows in ordered bins."""
    negatives, positives = shares
    # Only pairs within one bin have an unknown order. Counting half is off by at most half.
    bound = (positives * negatives).sum() / 2
    auc = ((positives * negatives.cumsum(0)).sum() - bound).clamp(0, 1)
    return float(auc), float(bound) + misplaced


def _checksum(histogram: Tensor) -> Tensor:
    bits = histogram.flatten().view(torch.int64) % (2**31 - 1)
    return (bits * torch.arange(1, len(bits) + 1, device=bits.device)).sum()


class BinnedAUC(Metric):
    """Area under the ROC curve over all updates, in constant memory. Ties count as one half.

    Scores may have any range. The value is NaN, with a warning, if only one class was seen or any
    row was invalid. It also warns if the bins hide the order of many different scores.

    Args:
        num_bins: the resolution. The state takes about 60 bytes a bin.
        report_error_bound: make `compute` return `{"auc": ..., "error_bound": ...}`.
        kwargs: as for `torchmetrics.Metric`.
    """

    is_differentiable = False
    higher_is_better = True
    full_state_update = False
    _version = 1

    histogram: Tensor  # the weight of negatives (row 0) and positives (row 1) in each bin
    levels: Tensor  # the same at every scale, for scores that the bins do not tell apart
    invalid_rows: Tensor

    def __init__(
        self, num_bins: int = 65_536, *, report_error_bound: bool = False, **kwargs: Any
    ) -> None:
        # With a cached value, a rank that saw no new rows would leave the others waiting.
        super().__init__(**{"compute_with_cache": False, **kwargs})
        if not isinstance(num_bins, int) or not _MIN_BINS <= num_bins <= _MAX_BINS:
            raise ValueError(
                f"num_bins must be an integer from {_MIN_BINS} to {_MAX_BINS}, not {num_bins!r}"
            )
        self.num_bins = num_bins
        self.report_error_bound = report_error_bound
        histogram = torch.zeros(2, num_bins, dtype=torch.float64)
        self.add_state("histogram", histogram, "sum", persistent=True)
        self.add_state("invalid_rows", torch.tensor(0), "sum", persistent=True)
        self._add_levels()

    def _add_levels(self) -> None:
        # Not persistent: stored checkpoints lack the key, and DCP would refuse to load them.
        levels = multiscale.make_levels(self.num_bins).to(self.histogram.device)
        self.add_state("levels", levels, "sum")

    def persistent(self, mode: bool = False) -> None:
        super().persistent(mode)
        self._persistent["levels"] = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "levels" not in state:
            for names in (vars(self), self._defaults, self._persistent, self._reductions):
                names.pop("fingerprints", None)
            self._add_levels()

    def update(self, predictions: Tensor, labels: Tensor, weights: Tensor | None = None) -> None:
        """Add rows, without waiting on the device. Rows of weight zero are ignored.

        Args:
            predictions: any scores but NaN, of any shape.
            labels: in [0, 1], one for each score. A fraction splits its row between the classes.
            weights: finite and not negative, one for each score. By default, ones.
        """
        scores = self._flatten("predictions", predictions, predictions)
        positive = self._flatten("labels", labels, predictions)
        if weights is None:
            mass = torch.stack([1 - positive, positive])
        else:
            weights = self._flatten("weights", weights, predictions)
            positive = positive * weights
            mass = torch.stack([weights - positive, positive])
        valid = (mass.amin(0) >= 0) & (scores == scores)  # Bad labels or weights spoil a mass.
        self.invalid_rows += (~valid if weights is None else ~valid & (weights != 0)).sum()
        bins = torch.bucketize(scores, _edges(self.num_bins, scores.device), right=True)
        self.histogram.index_add_(1, bins, mass.masked_fill_(~valid, 0))
        multiscale.add(self.levels, scores, mass)

    def compute(self) -> Any:
        """Return the AUC, or with `report_error_bound` a dict of it and its bound. Collective."""
        auc, bound, hidden = self._estimate()
        if hidden > min(max(512 / self.num_bins, 0.005), 0.05):
            warnings.warn(
                "BinnedAUC's bins cannot tell many of these scores apart, so unless they are "
                f"ties, the AUC may be off by {hidden:.2g}. Raise num_bins",
                RuntimeWarning,
                stacklevel=2,
            )
        return {"auc": auc, "error_bound": bound} if self.report_error_bound else auc

    def error_bound(self) -> Tensor:
        """Return how far the exact AUC can be from `compute()`. Every rank must call it."""
        with self.sync_context(dist_sync_fn=self.dist_sync_fn, should_sync=self.sync_on_compute):
            return self._estimate()[1]

    def _flatten(self, name: str, values: Tensor, predictions: Tensor) -> Tensor:
        flat = flatten(self, self.histogram.device, name, values, predictions)
        return flat.double().contiguous()

    def _estimate(self) -> tuple[Tensor, Tensor, float]:
        """Return the AUC, its error bound, and the part of that bound which ties do not explain."""
        histogram = self.histogram.cpu()
        totals = histogram.sum(1, keepdim=True)
        if invalid := int(self.invalid_rows):
            return self._no_estimate(
                f"{invalid} rows had a NaN score, a label outside [0, 1], or a negative or "
                "non-finite weight"
            )
        if not totals.all():
            return self._no_estimate(
                f"it has seen {'only one class' if totals.any() else 'no rows'}"
            )
        shares = histogram / totals
        auc, bound = _area(shares)
        hidden = bound
        if bound > min(64 / self.num_bins, 1e-3):
            levels = self.levels.cpu() / totals[:, None]
            # They lack the rows of a state that was loaded without them.
            if ((levels[:, 0].sum(1) - 1).abs() < 1e-9).all():
                by_level = [_area(*level) for level in multiscale.unwrapped(levels)]
                coarse, unknown = by_level[0]
                right, wrong = multiscale.ordered_pairs(levels)
                clustered = coarse + (right - wrong) / 2, max(unknown - (right + wrong) / 2, 0.0)
                auc, bound = min(
                    (auc, bound), *by_level, clustered, key=lambda estimate: estimate[1]
                )
                hidden = bound - float(multiscale.tied_share(levels)) / 2
        if min(hidden, _area(shares[:, [0, -1]])[1]) > 0.05:
            return self._no_estimate(
                "the order of many scores beyond ±1,000 is lost. They lie in narrow clusters far "
                "apart, or came from a state dict without its metadata: bring them nearer to zero"
            )
        return self.histogram.new_tensor(auc), self.histogram.new_tensor(bound), hidden

    def _no_estimate(self, cause: str) -> tuple[Tensor, Tensor, float]:
        warnings.warn(f"BinnedAUC is NaN: {cause}", RuntimeWarning, stacklevel=3)
        return self.histogram.new_tensor(torch.nan), self.histogram.new_tensor(torch.nan), 0.0

    def _sync_dist(
        self, dist_sync_fn: Any = None, process_group: dist.ProcessGroup | None = None
    ) -> None:
        """All-reduce the histograms, which torchmetrics would gather from every rank."""
        if not is_default_gather(dist_sync_fn):
            return super()._sync_dist(dist_sync_fn, process_group)
        label = type(self).__name__
        with overriding([(self, {"process_group": process_group or self.process_group})]):
            states = Sync([Entry(self, {label: self}, packable=True)], None, blocking=True).finish()
        vars(self).update(states[label])

    # This lets a shared exchange replace it, but not a subclass's own `_sync_dist`.
    _sync_by_exchange = _sync_dist

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> torch.nn.Module:
        """Follow moves between devices but not casts: half-precision counts stop growing."""
        device = fn(torch.zeros(1, device=self.histogram.device)).device
        _edges(self.num_bins, device)  # copied now, so that no update waits for it
        return super()._apply(lambda tensor: tensor.to(device), *args, **kwargs)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._persistent["histogram"] and hasattr(destination, "_metadata"):
            metadata = destination._metadata.setdefault(prefix[:-1], {})
            metadata.update(levels=self.levels.clone(), checksum=_checksum(self.histogram))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any
    ) -> None:
        if local_metadata.get("version", self._version) > self._version:
            raise ValueError("this BinnedAUC state was saved by a newer recsys-metrics")
        # A state that was stored by 0.1.0 may have this key.
        state_dict.pop(prefix + "fingerprints", None)
        # torchmetrics would adopt the saved tensors as they are: any shape, any device, no copy.
        for name in ("histogram", "invalid_rows"):
            state, saved = getattr(self, name), state_dict.get(prefix + name)
            if saved is None:
                continue
            if saved.shape != state.shape:
                raise ValueError(
                    f"{prefix + name} was saved with shape {list(saved.shape)}, but this "
                    f"BinnedAUC of {self.num_bins} bins needs {list(state.shape)}"
                )
            state_dict[prefix + name] = saved.to(state, copy=True)
        if (histogram := state_dict.get(prefix + "histogram")) is not None:
            # torch.distributed.checkpoint fills the tensors, and leaves this metric's own metadata.
            belongs = int(_checksum(histogram)) == int(local_metadata.get("checksum", 0)) != 0
            levels = local_metadata["levels"] if belongs else torch.zeros_like(self.levels)
            self.levels = levels.to(self.levels, copy=True)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)
