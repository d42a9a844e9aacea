"""Replaces the methods of TorchRec's ranking metrics that go wrong when scores tie.

TorchRec leaves tied rows in the order in which they came, or counts them all as ranked first, so a
constant score can look perfect. Without ties, the replacements give its values.

Pickled metrics name the functions in `_OF_VALUES` and `_OF_UPDATES`.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torchrec.metrics import auc, auprc, gauc, ndcg, precision_session, rauc, recall_session
from torchrec.metrics.metrics_namespace import MetricName, MetricPrefix
from torchrec.metrics.rec_metric import MetricComputationReport, RecMetric, RecMetricComputation

from recsys_metrics import _ranking as ranking
from recsys_metrics._common.patching import overriding
from recsys_metrics._torchrec.internals import computations

Formula = Callable[[Tensor, Tensor, Tensor], Tensor]  # of one task's scores, labels and weights
Reports = list[MetricComputationReport]


def fix_ties_in_compute(metric: RecMetric) -> None:
    """Patch `metric` if it keeps its rows and ranks them in `compute`, as the AUC does."""
    _replace(metric, _OF_VALUES)


def fix_ties(metrics: Iterable[RecMetric]) -> None:
    """Patch the metrics that rank their rows in `compute`, or in `update` as NDCG does."""
    for metric in metrics:
        _replace(metric, _OF_VALUES + _OF_UPDATES)


def _replace(
    metric: RecMetric, replacements: list[tuple[type, str, Callable[..., object]]]
) -> None:
    for computation in computations(metric):
        for kind, name, ours in replacements:
            if issubclass(type(computation), kind) and getattr(type(computation), name) is getattr(
                kind, name
            ):
                method = functools.partial(ours, computation)
                vars(computation)[name] = (
                    computation._wrap_update(method) if name == "update" else method
                )


def _window(computation: RecMetricComputation) -> list[Tensor]:
    return [
        torch.cat(state, -1)
        for state in (computation.predictions, computation.labels, computation.weights)
    ]


def _report(name: MetricName, formula: Formula, window: list[Tensor]) -> MetricComputationReport:
    values = torch.stack([formula(*of_task) for of_task in zip(*window, strict=True)])
    return MetricComputationReport(name, MetricPrefix.WINDOW, values)


def _grouped_report(
    name: MetricName, formula: Formula, computation: RecMetricComputation
) -> Reports:
    """Report the mean over the groups that have any weight, if the metric has groups."""
    if auc.GROUPING_KEYS not in computation._defaults:
        return []
    (keys,) = computation.grouping_keys

    def mean(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        groups = (keys == key for key in keys[weights != 0].unique())
        values = [formula(scores[rows], labels[rows], weights[rows]) for rows in groups]
        values = values or [formula(scores, labels, weights)]
        return sum(values[1:], values[0]) / len(values)

    return [_report(name, mean, _window(computation))]


def _drop_first_key(computation: RecMetricComputation) -> None:
    """Drop the key of TorchRec's placeholder row, which it leaves to shift all other keys."""
    keys = vars(computation).get(auc.GROUPING_KEYS)
    if keys and len(keys[0]) == 1 + sum(batch.shape[-1] for batch in computation.predictions):
        keys[0] = keys[0][1:]


def _compute_auc(computation: RecMetricComputation) -> Reports:
    scores, labels, weights = _window(computation)
    labels = (labels >= 0.039).float() if computation._apply_bin else labels  # TorchRec's threshold
    return [
        _report(MetricName.AUC, ranking.auc, [scores, labels, weights]),
        *_grouped_report(MetricName.GROUPED_AUC, ranking.auc, computation),
    ]


def _rauc(scores: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the unweighted share of pairs that are not reversed, with a tie as one half."""
    scores, labels = scores[weights != 0], labels[weights != 0]
    if len(scores) < 2:
        return torch.tensor(0.5)
    undecided = ranking.equal_pairs(scores) - ranking.equal_pairs(scores, labels)
    value = rauc._compute_rauc_helper(scores, labels, None)
    value -= undecided / math.comb(len(scores), 2) / 2
    return value.masked_fill(scores.isnan().any().cpu(), torch.nan)


def _compute_rauc(computation: RecMetricComputation) -> Reports:
    return [
        _report(MetricName.RAUC, _rauc, _window(computation)),
        *_grouped_report(MetricName.GROUPED_RAUC, _rauc, computation),
    ]


def _compute_auprc(computation: RecMetricComputation) -> Reports:
    """Compute as TorchRec, but without making a group of other ranks' placeholder rows."""
    with overriding([(computation, {"_grouped_auprc": False})]):
        reports = type(computation)._compute(computation)
    return reports + _grouped_report(
        MetricName.GROUPED_AUPRC, auprc._compute_auprc_helper, computation
    )


def _add(computation: RecMetricComputation, rows: int, **sums: Tensor) -> None:
    for name, value in sums.items():
        getattr(computation, name).add_(value)
        computation._aggregate_window_state(name, value, rows)


@torch.compiler.disable
def _update_gauc(
    computation: RecMetricComputation,
    *,
    predictions: Tensor,
    labels: Tensor,
    weights: Tensor,
    **others: Any,
) -> None:
    lengths, rows = others["num_candidates"], predictions.shape[-1]
    longest = int(lengths.max())
    columns = predictions, labels, weights
    sessions = (gauc.to_3d(each.T, lengths, longest).permute(2, 0, 1) for each in columns)
    right, pairs = ranking.pair_weights(*sessions)
    _add(
        computation,
        rows,
        auc_sum=(right / (pairs + 1e-10)).sum(-1),
        num_samples=(pairs > 0).sum(-1),
    )


@torch.compiler.disable
def _update_ndcg(
    computation: RecMetricComputation,
    *,
    predictions: Tensor,
    labels: Tensor,
    weights: Tensor,
    **others: Any,
) -> None:
    def update_as_torchrec() -> None:
        # It flips a negative task's rows in place, which the other metrics would then see.
        copies = {"predictions": predictions.clone(), "labels": labels.clone()}
        type(computation).update(computation, weights=weights, **copies, **others)

    sessions = others.get(ndcg.REQUIRED_INPUTS, {}).get(computation._session_key)
    if sessions is None or sessions.shape != predictions.shape:
        return update_as_torchrec()  # It refuses them.
    scores, gains = predictions.double(), labels.double()
    if computation._is_negative_task_mask is not None:
        is_negative = torch.tensor(computation._is_negative_task_mask, device=scores.device)[
            :, None
        ]
        scores, gains = (torch.where(is_negative, 1 - each, each) for each in (scores, gains))
    if computation._scale_by_weights_tensor:
        scores, gains = weights * scores, weights * gains
    first, end = ranking.position_ranges(scores, sessions)
    if (end - first == 1).all():
        return update_as_torchrec()

    _, session, lengths = sessions[0].unique(return_inverse=True, return_counts=True)
    zeros, rows = scores.new_zeros(len(scores), len(lengths)), scores.shape[-1]
    gains = gains.exp2() - 1 if computation._exponential_gain else gains
    k = rows if computation._k == -1 else min(computation._k, rows)
    found, ideal = (
        zeros.index_add(1, session, gains * ranking.discounts(k, *positions))
        for positions in ((first, end), ranking.position_ranges(gains, sessions))
    )
    values = found / ideal.masked_fill(ideal == 0, 1e-6)
    values = 1 - values if computation._report_ndcg_as_decreasing_curve else values
    if not computation._scale_by_weights_tensor:
        values *= zeros.scatter_reduce(1, session.expand_as(scores), weights.double(), "amax")
    counts = (lengths > computation._remove_single_length_sessions).expand_as(values)
    _add(computation, rows, sum_ndcg=(values * counts).sum(-1), num_sessions=counts.sum(-1))


def _chosen_and_relevant(
    computation: RecMetricComputation, scores: Tensor, labels: Tensor, sessions: Tensor
) -> tuple[Tensor, Tensor]:
    if computation.run_ranking_of_labels:
        labels = (ranking.position_ranges(labels, sessions)[0] < computation.top_threshold).double()
    return ranking.share_of_top(
        computation.top_threshold, *ranking.position_ranges(scores, sessions)
    ), labels


def _recall_states(
    computation: RecMetricComputation,
    labels: Tensor,
    predictions: Tensor,
    weights: Tensor,
    session: Tensor,
) -> dict[str, Tensor]:
    chosen, relevant = _chosen_and_relevant(computation, predictions, labels, session)
    return {
        recall_session.NUM_TRUE_POS: (weights * relevant * chosen).sum(-1),
        recall_session.NUM_FALSE_NEGATIVE: (weights * relevant * (1 - chosen)).sum(-1),
    }


def _precision_states(
    computation: RecMetricComputation,
    labels: Tensor,
    predictions: Tensor,
    weights: Tensor,
    session: Tensor,
) -> dict[str, Tensor]:
    chosen, relevant = _chosen_and_relevant(computation, predictions, labels, session)
    return {
        precision_session.NUM_TRUE_POS: (weights * relevant * chosen).sum(-1),
        precision_session.NUM_FALSE_POS: (weights * (1 - relevant) * chosen).sum(-1),
    }


_OF_VALUES: list[tuple[type, str, Callable[..., object]]] = [
    (auc.AUCMetricComputation, "_compute", _compute_auc),
    (auc.AUCMetricComputation, "pre_compute", _drop_first_key),
    (rauc.RAUCMetricComputation, "_compute", _compute_rauc),
    (rauc.RAUCMetricComputation, "pre_compute", _drop_first_key),
    (auprc.AUPRCMetricComputation, "_compute", _compute_auprc),
]
_OF_UPDATES: list[tuple[type, str, Callable[..., object]]] = [
    (gauc.GAUCMetricComputation, "update", _update_gauc),
    (ndcg.NDCGComputation, "update", _update_ndcg),
    (recall_session.RecallSessionMetricComputation, "get_recall_states", _recall_states),
    (
        precision_session.PrecisionSessionMetricComputation,
        "get_precision_states",
        _precision_states,
    ),
]
