"""`BinnedAUC` against scikit-learn."""

import copy
import io
import math
import pickle

import pytest
import torch
from sklearn.metrics import roc_auc_score

from recsys_metrics import BinnedAUC
from testkit.ranks import KINDS

ROWS = 50_000
SCORES = {
    "uniform": lambda: torch.rand(ROWS),
    "log-normal": lambda: 0.001 * torch.randn(ROWS).exp(),
    "narrow log-normal": lambda: 0.001 * (0.1 * torch.randn(ROWS)).exp(),
    "near one": lambda: 1 - 0.001 * torch.rand(ROWS),
    "logits": lambda: 3 * torch.randn(ROWS),
    "ties": lambda: torch.randint(5, (ROWS,)) / 4,
    "bfloat16": lambda: torch.rand(ROWS).bfloat16(),
}
OTHER_RANGES = {
    "huge": lambda: 1e6 * torch.rand(ROWS),
    "huge of both signs": lambda: 1e30 * torch.randn(ROWS),
    "tiny": lambda: 1e-30 * torch.rand(ROWS),
    "tiny logits": lambda: 1e-6 * torch.randn(ROWS),
    "negative": lambda: -5000 - torch.randn(ROWS),
    "nearly constant": lambda: 0.5 + 1e-6 * torch.randn(ROWS),
    "all magnitudes": lambda: (100 * torch.randn(ROWS, dtype=torch.float64)).exp(),
    "timestamps": lambda: 1_700_000_000_000 + torch.randint(10**5, (ROWS,)),
    "with outliers": lambda: torch.cat(
        [3e4 + torch.rand(ROWS - 3), torch.tensor([-1, 1e-9, 1e30])]
    ),
    "with zeros": lambda: (1e5 * torch.randn(ROWS)).relu(),
    "distant clusters": lambda: 100 + 400 * torch.randint(3, (ROWS,)) + 1e-3 * torch.randn(ROWS),
    "with a mask value": lambda: (5e3 + torch.randn(ROWS)).where(torch.rand(ROWS) < 0.8, 1e30),
    "huge ties": lambda: 1e4 * torch.randint(-2, 3, (ROWS,)),
}
EVERY_RANGE = SCORES | OTHER_RANGES


def cluster_beside_a_range(scale):
    """Scores and labels with an AUC of 0.625. The range wraps over the cluster's finer cells."""
    scores = [*range(2000, 302_000, 15), *[1e6, 1e6 + 1 / 16] * 10_000]
    return [float(scale * score) for score in scores], [0, 1] * 20_000


def auc_of(*columns, **options):
    metric = BinnedAUC(**options)
    metric.update(*map(torch.tensor, columns))
    return metric


@pytest.mark.parametrize("device", KINDS)
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", EVERY_RANGE)
@pytest.mark.filterwarnings("error")
def test_it_is_within_its_bound_of_scikit_learn(kind, weighted, device):
    torch.manual_seed(0)
    scores = EVERY_RANGE[kind]()
    labels = torch.rand(ROWS) < 0.2 * scores.argsort().argsort() / ROWS
    columns = [scores, labels, torch.rand(ROWS)][: 2 + weighted]
    metric = BinnedAUC().to(device)
    for batch in zip(*(column.to(device).split(7000) for column in columns), strict=True):
        metric.update(*batch)
    exact = roc_auc_score(labels, scores.double(), sample_weight=columns[2] if weighted else None)
    error = abs(metric.compute().item() - exact)
    assert error < 1e-4
    assert error <= metric.error_bound() + 1e-9
    assert metric.histogram.shape == (2, 65_536)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 0, 0]])
def test_ties_count_as_half(labels):
    assert auc_of([0.5] * 4, labels).compute() == 0.5


def test_infinite_scores_are_ranked_and_tie():
    scores = [-math.inf, -1e38, 0, 1e38, math.inf, math.inf]
    assert auc_of(scores, [0, 1, 0, 0, 1, 0]).compute() == pytest.approx(4.5 / 8)


def test_the_bound_is_reached_when_bins_hide_the_order():
    metric = auc_of(*cluster_beside_a_range(2.0**-21), report_error_bound=True)
    with pytest.warns(RuntimeWarning, match="off by 0.1"):
        found = metric.compute()
    assert found["auc"] + found["error_bound"] == pytest.approx(0.625, abs=1e-3)


@pytest.mark.parametrize("device", KINDS)
@pytest.mark.parametrize(
    ("start", "spacing"),
    [(1500, 1), (-9000, 1), (1e300, 1e298), (1.7e12, 1), (0, 1e-60), (-1e-4, 1e-7), (0.6, 1e-15)],
)
def test_close_scores_are_told_apart_after_a_load_too(start, spacing, device):
    scores = start + spacing * torch.arange(100, dtype=torch.float64, device=device)
    metric, loaded = BinnedAUC().to(device), BinnedAUC().to(device)
    metric.update(scores, scores > scores.median())
    torch.save(torch.nn.Sequential(metric).state_dict(), file := io.BytesIO())
    torch.nn.Sequential(loaded).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert [metric.compute().item(), loaded.compute().item()] == pytest.approx([1, 1])


def test_a_state_dict_that_is_filled_in_place_gives_its_own_value_or_none():
    """As torch.distributed.checkpoint loads it, which keeps no metadata."""

    def filled(scores):
        metric = auc_of([3000.0, 2000.0], [0, 1])
        state = metric.state_dict()
        state.update(auc_of(scores, [0, 1], [1, 1]).state_dict())
        metric.load_state_dict(state)
        return metric

    assert filled([0.1, 0.9]).compute() == 1
    with pytest.warns(RuntimeWarning, match="off by 0.5"):
        assert filled([0.5, 0.5]).compute() == 0.5
    with pytest.warns(RuntimeWarning, match="without its metadata"):
        assert filled([-3000.0, -2000.0]).compute().isnan()


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        (([0.1, 0.9, math.nan], [0, 1, 1]), "1 rows had a NaN"),
        (cluster_beside_a_range(1), "narrow clusters"),
        (([0.1, 0.9, 0.5], [0, 1, -1]), "a label outside"),
        (([0.1, 0.9, 0.5], [0, 1, 2], [1, 1, 1]), "a label outside"),
        (([0.1, 0.9, 0.5], [0, 1, math.nan]), "a label outside"),
        (([0.1, 0.9, 0.5], [0, 1, 1], [1, 1, -1]), "weight"),
        (([0.1, 0.9, 0.5], [0, 1, 0], [1, 1, math.inf]), "weight"),
        (([0.1, 0.9], [1, 1]), "only one class"),
        (([0.1, 0.9], [0, 1], [0, 1]), "only one class"),
        (([], []), "no rows"),
    ],
)
def test_no_plausible_number_comes_of_bad_rows(columns, cause):
    metric = auc_of(*columns)
    for read in (metric.compute, metric.error_bound):
        with pytest.warns(RuntimeWarning, match=cause):
            assert read().isnan()


def test_padding_of_weight_zero_is_ignored():
    assert auc_of([0.1, 0.9, math.nan], [0, 1, -1], [1, 1, 0]).compute() == 1


def test_bad_arguments_are_refused():
    with pytest.raises(
        ValueError, match=r"labels have shape \[3\], but predictions have shape \[2\]"
    ):
        auc_of([0.1, 0.9], [0, 1, 1])
    with pytest.raises(TypeError, match="predictions must be a tensor, not a list"):
        BinnedAUC().update([0.1], torch.ones(1))
    with pytest.raises(ValueError, match="num_bins must be an integer from 64"):
        BinnedAUC(10**12)


def test_a_call_gives_the_batchs_value_and_keeps_the_total():
    metric = auc_of([0.1, 0.9], [0, 1])
    assert metric(torch.tensor([[0.4], [0.6]]), torch.tensor([1, 0])) == 0
    assert metric.compute() == 0.75


def test_state_survives_casts_copies_and_checkpoints():
    metric = auc_of([0.1, 0.4, 0.6, 0.9], [0, 1, 0, 1], [2**30 + 1, 1, 1, 1])
    expected, loaded = metric.compute(), BinnedAUC()
    torch.nn.Sequential(metric).to(torch.bfloat16)
    loaded.load_state_dict(metric.state_dict())
    for twin in (metric, loaded, copy.deepcopy(metric), pickle.loads(pickle.dumps(metric))):
        assert twin.compute() == expected
    with pytest.raises(ValueError, match="BinnedAUC of 128 bins needs"):
        BinnedAUC(128).load_state_dict(metric.state_dict())


def test_the_keys_are_those_that_older_checkpoints_have():
    metric, loaded = auc_of([0.1, 0.9], [0, 1]), BinnedAUC()
    metric.persistent(True)
    state = metric.state_dict()
    assert list(state) == ["histogram", "invalid_rows"]
    loaded.load_state_dict(state | {"fingerprints": state["histogram"]})
    assert loaded.compute() == 1


def test_the_bins_of_saved_histograms_never_move():
    scores = [-1.0, 0.0, 0.001, 0.5001, 0.999, 2.0]
    bins = auc_of(scores, [0] * 6).state_dict()["histogram"][0].nonzero().flatten()
    assert bins.tolist() == [1536, 3072, 18623, 32768, 46912, 62772]
