"""TorchRec's ranking metrics on tied scores, against scikit-learn and plain loops."""

import copy
import dataclasses
import itertools
import math

import pytest
import torch
from sklearn.metrics import average_precision_score, ndcg_score, roc_auc_score
from torchrec.metrics.gauc import GAUCMetric
from torchrec.metrics.metric_module import RecMetricModule
from torchrec.metrics.ndcg import NDCGMetric
from torchrec.metrics.rec_metric import RecMetricList

from recsys_metrics import PackedMetricModule, compute_all
from testkit.ranks import KINDS

from .kit import ROWS, make_batch, make_module, make_tasks

SESSIONS = [slice(start, start + 4) for start in range(0, ROWS, 4)]


def each_case(test):
    return pytest.mark.parametrize("device", KINDS)(pytest.mark.parametrize("values", [1, 3])(test))


def tied_batch(values):
    """Its scores take that many values, and each session's positives come first."""
    batch = make_batch(0)
    batch["score0"] = (values * batch["score0"]).floor() / values
    batch["label0"] = torch.tensor([1.0, 1, 0, 0, 1, 0, 0, 0] * 2)
    return batch, (batch[key] for key in ("label0", "score0", "weight0"))


def window_values(module, batch, device="cpu", **inputs):
    module.update({name: tensor.to(device) for name, tensor in batch.items()}, **inputs)
    values = module.local_compute().items()
    return {key.partition("window_")[2]: value.item() for key, value in values if "window" in key}


def module_of(metric, tasks, device):
    return PackedMetricModule(ROWS, 1, tasks, RecMetricList([metric])).to(device)


def value_of(name, batch, device="cpu", **arguments):
    module = make_module(PackedMetricModule, {name: arguments}, device=device)
    return window_values(module, batch, device)[name]


@each_case
def test_auc_and_auprc(device, values):
    batch, (labels, scores, weights) = tied_batch(values)
    for name, exact in (("auc", roc_auc_score), ("auprc", average_precision_score)):
        expected = exact(labels, scores, sample_weight=weights)
        assert value_of(name, batch, device) == pytest.approx(expected, abs=1e-6)


def test_compute_all_corrects_a_metric_of_torchrec():
    module = make_module(RecMetricModule, ["auc"])
    module.update(tied_batch(1)[0])
    assert compute_all({"a": module.rec_metrics[0]})["a"]["auc-t0|window_auc"] == 0.5


@pytest.mark.parametrize("name", ["auc", "rauc"])
def test_nan_scores_have_no_auc_unless_they_are_padding(name):
    batch, (_, scores, weights) = tied_batch(3)
    weights[5] = 0
    expected = value_of(name, batch)
    scores[5] = torch.nan
    assert value_of(name, batch) == pytest.approx(expected)
    weights[5] = 1
    assert math.isnan(value_of(name, batch))


@each_case
def test_rauc(device, values):
    batch, (labels, scores, _) = tied_batch(values)
    labels += torch.arange(ROWS) % 3
    pairs = list(itertools.combinations(zip(labels.tolist(), scores.tolist(), strict=True), 2))
    right = [1 if a == b else 0.5 if x == y else (a < b) == (x < y) for (a, x), (b, y) in pairs]
    assert value_of("rauc", batch, device) == pytest.approx(sum(right) / len(pairs))


@each_case
def test_gauc_also_in_a_copy(device, values):
    batch, (labels, scores, weights) = tied_batch(values)
    lengths, tasks = [4, 3, 1, 8], make_tasks(1)
    module = module_of(GAUCMetric(1, 0, ROWS, tasks), tasks, device)
    sessions = zip(*(each.split(lengths) for each in (labels, scores, weights)), strict=True)
    areas = [roc_auc_score(y, x, sample_weight=w) for y, x, w in sessions if len(y) > 1]
    candidates = torch.tensor(lengths, device=device)
    for _ in range(2):
        found = window_values(module, batch, device, num_candidates=candidates)
        assert found == pytest.approx({"gauc": sum(areas) / 3, "gauc_num_samples": 3})
        module = copy.deepcopy(module)
        module.reset()


@each_case
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"k": 2, "exponential_gain": True, "report_ndcg_as_decreasing_curve": False},
        {"k": 100, "is_negative_task_mask": [True], "remove_single_length_sessions": True},
        {"scale_by_weights_tensor": True},
    ],
)
def test_ndcg(options, device, values):
    batch, (labels, scores, weights) = tied_batch(values)
    labels[::4] = 0.5
    if options.get("remove_single_length_sessions"):
        batch["session_id"][-4:] += torch.arange(4)
    tasks = [
        dataclasses.replace(make_tasks(1)[0], is_negative_task="is_negative_task_mask" in options)
    ]
    module = module_of(NDCGMetric(1, 0, ROWS, tasks, **options), tasks, device)
    found = window_values(module, batch, device)["ndcg"]
    if options.get("is_negative_task_mask"):
        labels, scores = 1 - labels, 1 - scores
    if options.get("scale_by_weights_tensor"):
        labels, scores, weights = labels * weights, scores * weights, torch.ones(ROWS)
    gains, expected = 2**labels - 1 if options.get("exponential_gain") else labels, []
    for rows in SESSIONS[: 4 - options.get("remove_single_length_sessions", 0)]:
        value = ndcg_score(gains[None, rows], scores[None, rows], k=options.get("k"))
        value = 1 - value if options.get("report_ndcg_as_decreasing_curve", True) else value
        expected.append(value * weights[rows].max().item())
    assert found == pytest.approx(sum(expected) / len(expected))


@each_case
def test_the_best_of_a_session_is_shared_by_its_ties(device, values):
    batch, (labels, scores, weights) = tied_batch(values)
    best = [(scores[rows] == scores[rows].max()).float() for rows in SESSIONS]
    chosen = weights * torch.cat([each / each.sum() for each in best])
    found = [value_of(f"{name}_session_level", batch, device) for name in ("recall", "precision")]
    expected = chosen @ labels / torch.stack([weights @ labels, chosen.sum()])
    assert found == pytest.approx(expected.tolist())
