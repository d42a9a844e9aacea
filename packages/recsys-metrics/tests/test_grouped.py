"""`GroupedAUC` and `GroupedNDCG` against scikit-learn, group by group."""

import copy
import functools
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from sklearn import metrics as sk
from torchmetrics import MetricCollection

from recsys_metrics import (
    GroupedAUC,
    GroupedNDCG,
    MetricMismatchError,
    compute_all,
    compute_all_async,
)
from recsys_tools.bench.common.traffic import Traffic
from testkit.ranks import KINDS, Ranks

IDS = torch.tensor([-(2**63), 2**63 - 1, -1, 0, 2**53, 2**53 + 1, *(n << 32 for n in range(1, 25))])


def make_metrics(device="cpu"):
    metrics = {"auc": GroupedAUC(), "macro": GroupedAUC("macro")}
    metrics |= {"ndcg": GroupedNDCG(), "ndcg@3": GroupedNDCG(3)}
    return {name: metric.to(device) for name, metric in metrics.items()}


def draw(seed, rows=240):
    """Scores with ties and signed zeros, and weights whose scale depends on the group."""
    rand = functools.partial(torch.rand, rows, generator=torch.Generator().manual_seed(seed))
    numbers = (rand() ** 2 * len(IDS)).long()
    scores = ((rand() - 0.5) * (4 if seed % 2 else 1e6)).round()
    weights = rand() * (rand() > 0.1) * 10.0 ** (numbers % 3 * 9 - 9)
    return scores, (rand() < 0.3).float(), IDS[numbers], weights


def expected(scores, labels, groups, weights):
    found = {name: [] for name in make_metrics()}
    for group in groups[weights > 0].unique():
        own = (groups == group) & (weights > 0)
        y, s, w = (each[own].double().numpy() for each in (labels, scores, weights))
        if len(set(y)) == 2:
            auc = sk.roc_auc_score(y > 0, s, sample_weight=w)
            found["auc"].append((auc, w.sum()))
            found["macro"].append((auc, 1))
        for name, k in (("ndcg", None), ("ndcg@3", 3)):
            ndcg = sk.ndcg_score([y], [s], k=k) if len(y) > 1 else float(y[0] > 0)
            found[name].append((ndcg, w.mean()))
    means = {
        name: sum(value * weight for value, weight in pairs) / sum(weight for _, weight in pairs)
        for name, pairs in found.items()
    }
    return pytest.approx(means, abs=1e-12)


def feed(metrics, rows, device="cpu", size=50):
    for batch in zip(*(column.to(device).split(size) for column in rows), strict=True):
        for metric in metrics.values():
            metric.update(*batch)


def floats(values):
    return {name: float(value) for name, value in values.items()}


@pytest.mark.parametrize("device", KINDS)
@pytest.mark.parametrize("seed", range(4))
def test_groups_that_span_batches_equal_scikit_learn(seed, device):
    metrics, rows = make_metrics(device), draw(seed)
    rows[3].copy_(rows[3] > 0 if seed == 3 else rows[3])
    feed(metrics, rows, device)
    assert floats(compute_all(metrics)) == expected(*rows)


def test_graded_labels_and_float64_scores():
    scores = torch.tensor([1, 1 + 1e-15, 1 + 2e-15, -torch.inf, 1], dtype=torch.float64)
    labels, metric = torch.tensor([3, 0, 2, 5, 1]), GroupedNDCG(4)
    value = metric(scores[:, None], labels, torch.zeros(5, dtype=torch.int32))
    assert float(value) == pytest.approx(sk.ndcg_score([labels], [scores.clamp(min=0)], k=4))


def test_a_fraction_splits_its_row_between_the_classes():
    (split := GroupedAUC()).update(
        torch.arange(3.0), torch.tensor([0.25, 1, 0]), torch.ones(3).int()
    )
    weights = [0.75, 0.25, 1, 1]
    assert split.compute() == pytest.approx(
        sk.roc_auc_score([0, 1, 1, 0], [0, 0, 1, 2], sample_weight=weights)
    )


def test_rows_are_copied_and_survive_casts_copies_and_state_dicts():
    metrics, rows = make_metrics(), draw(0)
    collection, wanted = MetricCollection(metrics), expected(*rows)
    for batch in zip(*(column.split(100) for column in rows), strict=True):
        collection.update(*batch)
    for column in rows:
        column.zero_()
    torch.save(collection.state_dict(), saved := io.BytesIO())
    (loaded := MetricCollection(make_metrics())).load_state_dict(
        torch.load(io.BytesIO(saved.getvalue()))
    )
    cast = torch.nn.Sequential(copy.deepcopy(collection)).to(torch.bfloat16)[0]
    for each in (collection, loaded, cast):
        assert floats(compute_all(dict(each.items()))) == wanted


@pytest.mark.parametrize(
    ("column", "value"), [(0, torch.nan), (1, -1), (1, torch.inf), (3, -1), (3, torch.inf)]
)
def test_an_invalid_row_gives_nan_and_says_why_unless_it_has_no_weight(column, value):
    rows = draw(1)
    wanted, ignored = expected(*rows), rows[3] == 0
    if column != 3:
        rows[column][ignored] = value
    feed(metrics := make_metrics(), rows)
    assert floats(compute_all(metrics)) == wanted
    rows[column][(~ignored).nonzero()[:2]] = value
    feed(metrics, rows)
    for metric in metrics.values():
        with pytest.warns(RuntimeWarning, match="2 rows had a NaN score"):
            assert metric.compute().isnan()


def test_what_cannot_be_scored_says_why():
    (metric := GroupedAUC()).update(torch.rand(2), torch.tensor([0, 1]), torch.tensor([5, 6]))
    with pytest.warns(RuntimeWarning, match="no group has both classes"):
        assert metric.compute().isnan()
    with pytest.raises(TypeError, match="groups must be integers"):
        metric.update(*torch.rand(3, 2))
    with pytest.raises(ValueError, match=r"groups have shape \[3\]"):
        metric.update(*torch.rand(2, 2), torch.arange(3))
    for make, option in ((GroupedAUC, "rows"), (GroupedNDCG, 0)):
        with pytest.raises(ValueError, match="must be"):
            make(option)


@pytest.mark.gpu
def test_an_update_does_not_wait_and_is_not_captured():
    metric, rows = GroupedAUC().cuda(), [column.cuda() for column in draw(0)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(*rows)
        metric.update(*rows[:3])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with (
        pytest.raises(RuntimeError, match="outside the graph"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        metric.update(*rows)


def on_uneven_ranks(device):
    warnings.filterwarnings("ignore", "The ``compute`` method")
    rank, rows, metrics = dist.get_rank(), draw(1, 900), make_metrics(device)
    own = [column[[slice(700), slice(0), slice(700, None)][rank]] for column in rows]
    with Traffic() as traffic:
        feed(metrics if rank != 1 else {}, own, device, size=50 + rank)
    assert traffic.collectives == 0
    with Traffic() as traffic:
        metrics["auc"].compute()
    assert traffic.collectives == 3
    assert traffic.nbytes < 0.6 * 24 * 900
    pending = compute_all_async(metrics)
    feed(metrics if rank == 1 else {}, more := draw(2), device)
    assert floats(pending.result()) == expected(*rows)
    assert floats(compute_all(metrics)) == expected(*map(torch.cat, zip(rows, more, strict=True)))
    assert floats(compute_all(metrics, local=True)) == expected(*(more if rank == 1 else own))
    with pytest.raises(MetricMismatchError, match="has other options"):
        compute_all({"ndcg": GroupedNDCG(1 + (rank == 2)).to(device)})
    pair = dist.new_group([0, 2])
    if rank != 1:
        assert floats(compute_all(metrics, process_group=pair)) == expected(*rows)


@pytest.mark.parametrize("kind", KINDS)
def test_groups_that_span_uneven_and_idle_ranks(kind):
    with Ranks(kind, 3) as ranks:
        ranks.run(on_uneven_ranks)
