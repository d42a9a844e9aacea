"""Weighted updates of metrics that take no weights."""

from collections.abc import Iterator
from typing import Any

import torch
import torchmetrics
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_sum

from recsys_metrics._common.patching import overriding
from recsys_metrics._torchmetrics.states import count_updates

_MOST_REPEATS = 1000
# Their updates never read a value on the host, so `vmap` can give each row's terms.
_ROW_WISE = (
    torchmetrics.ExplainedVariance,
    torchmetrics.MeanAbsoluteError,
    torchmetrics.MeanAbsolutePercentageError,
    torchmetrics.MeanSquaredError,
    torchmetrics.MeanSquaredLogError,
    torchmetrics.R2Score,
    torchmetrics.SymmetricMeanAbsolutePercentageError,
    torchmetrics.WeightedMeanAbsolutePercentageError,
)


def allow_fractions(metric: Metric) -> None:
    """Make a summing metric's states float64. Ranks must agree on that, whatever their weights."""
    holders: list[dict[str, Any]] = [metric._defaults, vars(metric)]
    for name in metric._defaults if _only_sums(metric) else ():
        for states in holders:
            states[name] = states[name].to(torch.promote_types(states[name].dtype, torch.float64))


def update_weighted(metric: Metric, scores: Tensor, labels: Tensor, weights: Tensor) -> None:
    """Count each row as often as its weight says, after `allow_fractions(metric)`."""
    rows = [
        each.reshape(weights.numel(), *each.shape[weights.dim() :]) for each in (scores, labels)
    ]
    weights = weights.detach().flatten().float()
    if type(metric) in _ROW_WISE:
        terms = torch.vmap(lambda *row: _terms(metric, *row))(*(each[:, None] for each in rows))
        for name, term in terms.items():
            term = term.movedim(0, -1)
            _add(metric, name, (term * weights).masked_fill(weights == 0, 0).sum(-1))
        return count_updates(metric, 1)
    are_ones, are_valid, are_integers = (
        torch.stack([weights == 1, weights - weights + weights >= 0, weights.frac() == 0])
        .all(1)
        .tolist()
    )
    if are_ones:
        metric.update(scores, labels)
    elif not are_valid:
        raise ValueError(f"the weights of {type(metric).__name__} must be finite and not negative")
    elif _only_sums(metric):
        for factor, chosen in _layers(weights):
            for name, term in _terms(metric, *(each[chosen] for each in rows)).items():
                _add(metric, name, factor * term)
            count_updates(metric, 1)
    elif not are_integers or weights.max() > _MOST_REPEATS:
        raise ValueError(
            f"{type(metric).__name__} takes no weights and its states are not sums, so only whole "
            f"weights up to {_MOST_REPEATS} can be applied, by repeating rows. Use a metric that "
            "takes weights, such as BinnedAUC, or pass weighted=False to add_metric"
        )
    elif weights.any():
        metric.update(*(each.repeat_interleave(weights.long(), 0) for each in rows))


def _only_sums(metric: Metric) -> bool:
    is_wrapper = sum(isinstance(module, Metric) for module in metric.modules()) > 1
    return not is_wrapper and all(
        metric._reductions[name] is dim_zero_sum and isinstance(default, Tensor)
        for name, default in metric._defaults.items()
    )


def _terms(metric: Metric, scores: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return what an update would add to each state."""
    # Made from the scores, so that under `vmap` each row has its own.
    zeros = {
        name: scores.new_zeros(default.shape, dtype=default.dtype)  # type: ignore[union-attr]
        for name, default in metric._defaults.items()
    }
    with overriding([(metric, zeros)]):
        type(metric).update(metric, scores, labels)
        return {name: getattr(metric, name) for name in zeros}


def _add(metric: Metric, name: str, term: Tensor) -> None:
    """Add `term` to a state: in place, as a CUDA graph needs, unless its shape grows."""
    state = getattr(metric, name)
    setattr(metric, name, state.add_(term) if state.shape == term.shape else state + term)


def _layers(weights: Tensor) -> Iterator[tuple[float, Tensor]]:
    """Yield factors and masks whose products sum to `weights`. Each halves the largest left."""
    while largest := float(weights.max()):
        chosen = weights >= largest / 2
        factor = float(weights[chosen].min())
        yield factor, chosen
        weights = weights - factor * chosen
