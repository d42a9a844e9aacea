"""`add_metric` counts rows by their weights, against scikit-learn."""

import pytest
import torch
import torchmetrics as tm
from sklearn import metrics as sk
from torchmetrics.classification import BinaryAccuracy, BinaryAUROC, BinaryF1Score

from recsys_metrics import BinnedAUC, GroupedAUC, PackedMetricModule
from recsys_metrics._torchmetrics.weights import _ROW_WISE
from testkit.ranks import KINDS

from .kit import make_batch, make_module

WEIGHTS = {
    "ones": torch.ones_like,
    "padded": lambda weights: (weights > 1).float(),
    "whole": lambda weights: (3 * weights - 1.5).floor(),
    "fractions": lambda weights: weights * (weights > 0.7),
}


class SquaredError(tm.MeanMetric):
    def update(self, scores, labels, sample_weight):
        super().update(((scores - labels) ** 2).nan_to_num(), sample_weight)


def of_decisions(score):
    return lambda labels, scores, **weights: score(labels, scores > 0.5, **weights)


METRICS = {
    tm.MeanAbsoluteError: sk.mean_absolute_error,
    tm.R2Score: sk.r2_score,
    SquaredError: sk.mean_squared_error,
    BinaryAccuracy: of_decisions(sk.accuracy_score),
    BinaryF1Score: of_decisions(sk.f1_score),
    BinaryAUROC: sk.roc_auc_score,
}


def value_and_rows(metric, weigh, device="cpu", **options):
    """Rows of no weight hold nonsense, and are left out of those returned."""
    module, batches = make_module(PackedMetricModule, [], device=device), []
    module.add_metric("added", metric, **options)
    for step, rows in enumerate([16, 1, 0, 30]):
        batch = make_batch(step, rows=rows)
        scores, labels, weights = batch["score0"], batch["label0"], weigh(batch["weight0"])
        batches.append(torch.stack([labels, scores, weights])[:, weights != 0])
        batch["score0"] = scores.masked_fill(weights == 0, torch.nan)
        batch.update(label0=labels.long().masked_fill(weights == 0, -1), weight0=weights)
        if rows or type(metric) in _ROW_WISE:
            module.update({name: tensor.to(device) for name, tensor in batch.items()})
    return module.compute()["added-t0|lifetime_added"].item(), torch.cat(batches, 1)


@pytest.mark.parametrize("device", KINDS)
@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("kind", METRICS)
def test_rows_count_by_their_weights(kind, weights, device):
    if (kind, weights) == (BinaryAUROC, "fractions"):
        with pytest.raises(ValueError, match=r"only whole weights.*weighted=False"):
            value_and_rows(kind(), WEIGHTS[weights], device)
        return
    value, (labels, scores, weights) = value_and_rows(kind(), WEIGHTS[weights], device)
    assert value == pytest.approx(METRICS[kind](labels, scores, sample_weight=weights), rel=1e-5)


@pytest.mark.parametrize("kind", _ROW_WISE)
def test_a_whole_weight_is_like_a_repeated_row(kind):
    value, (labels, scores, weights) = value_and_rows(kind(), WEIGHTS["whole"])
    repeated = (each.repeat_interleave(weights.long()) for each in (scores, labels))
    assert value == pytest.approx(kind()(*repeated).item(), rel=1e-5)


@pytest.mark.parametrize("kind", [BinaryAUROC, BinnedAUC])
def test_unweighted_rows_count_once_unless_they_are_padding(kind):
    value, (labels, scores, _) = value_and_rows(kind(), WEIGHTS["fractions"], weighted=False)
    assert value == pytest.approx(sk.roc_auc_score(labels, scores))


def test_negative_weights_are_refused():
    with pytest.raises(ValueError, match="finite and not negative"):
        value_and_rows(BinaryAccuracy(), torch.neg)


def test_a_grouped_metric_gets_its_groups_from_the_models_output():
    module, batches = make_module(PackedMetricModule, ["ne"]), [*map(make_batch, range(3))]
    module.add_metric("by_key", GroupedAUC("macro"))
    module.add_metric("by_session", GroupedAUC("macro"), groups="session_id")
    for batch in batches:
        module.update(batch)
    rows, values = {name: torch.cat([b[name] for b in batches]) for name in batch}, module.compute()
    for name, key in (("by_key", "grouping_keys"), ("by_session", "session_id")):
        aucs = [
            sk.roc_auc_score(
                rows["label0"][own], rows["score0"][own], sample_weight=rows["weight0"][own]
            )
            for own in rows[key].unique()[:, None] == rows[key]
        ]
        assert values[f"{name}-t0|lifetime_{name}"] == pytest.approx(sum(aucs) / len(aucs))
    with pytest.raises(ValueError, match="BinnedAUC takes no groups"):
        module.add_metric("other", BinnedAUC(), groups="session_id")
