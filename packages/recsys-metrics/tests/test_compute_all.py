"""`compute_all` on real ranks, against each metric's own `compute`."""

import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from torchmetrics.utilities.distributed import gather_all_tensors

from recsys_metrics import MetricMismatchError, compute_all, compute_all_async
from recsys_tools.bench.common.traffic import Traffic
from testkit.ranks import KINDS, Ranks, each_scenario

from .compare import assert_equal

RANKS = 3


class Holds(tm.Metric):
    """Its value is its one state, as reduced over the ranks."""

    full_state_update = False

    def __init__(self, value, reduction="sum", **options):
        super().__init__(**options)
        default = [] if isinstance(value, list) else torch.zeros_like(value)
        self.add_state("value", default, reduction)
        self.update(value)

    def update(self, value):
        self.value = value

    def compute(self):
        return self.value


def one(device, size=()):
    return Holds(torch.ones(size, device=device))


def product(stack):
    return stack.prod(0)


def counted(metrics, **options):
    """The values and their traffic, once the layout has been agreed."""
    compute_all(metrics, **options)
    with Traffic() as traffic:
        values = compute_all(metrics, **options)
    return values, traffic


def own_values(metrics):
    return {name: metric.compute() for name, metric in metrics.items()}


def any_dtype_and_reduction_takes_one_collective(device):
    torch.manual_seed(dist.get_rank())
    metrics = {}
    dtypes = [torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float32, torch.float64]
    for dtype, shape in zip(dtypes, [(3,), (), (2, 1, 3), (5,), (), (4, 2)], strict=True):
        for reduction in ["sum", "max", "min", "cat", None, product, "mean"]:
            if reduction != "mean" or dtype.is_floating_point:
                value = (
                    (4 * torch.rand(shape)).floor() if dtype is torch.bool else torch.rand(shape)
                )
                name = f"{dtype} {getattr(reduction, '__name__', reduction)}"
                metrics[name] = Holds((50 * value).to(device, dtype), reduction)
    metrics["strided"] = Holds(torch.rand(3, 4, device=device).t())
    metrics["empty"] = Holds(torch.ones(0, device=device))
    values, traffic = counted(metrics)
    expected = own_values(metrics)
    assert traffic.collectives == 1
    assert list(values) == list(metrics)
    assert_equal(values, expected)


def large_sums_are_reduced_and_counts_stay_exact(device):
    big = 2**60 + 1
    metrics = {
        "histogram": Holds(torch.full((100_000,), big + dist.get_rank(), device=device)),
        "count": Holds(torch.tensor(big, device=device)),
        "complex": Holds(torch.tensor(1 + 2j, device=device)),
    }
    values, traffic = counted(metrics)
    assert values["histogram"].unique().tolist() == [RANKS * big + sum(range(RANKS))]
    assert (values["count"].item(), values["complex"].item()) == (RANKS * big, RANKS * (1 + 2j))
    assert traffic.collectives == 2
    assert traffic.nbytes < 1.05 * metrics["histogram"].value.nbytes


def library_metrics_keep_their_values(device):
    def make(share_states):
        return {
            "collection": tm.MetricCollection(
                [tm.Precision("binary"), tm.Recall("binary"), tm.F1Score("binary")],
                compute_groups=share_states,
            ),
            "composed": 2 * tm.Accuracy("binary") - tm.MeanSquaredError(),
            "lists": tm.AUROC("binary"),
            "pearson": tm.PearsonCorrCoef(),
            "wrapper": tm.MinMaxMetric(tm.MeanAbsoluteError()),
            "own gather": tm.MeanSquaredError(
                dist_sync_fn=lambda *a, **k: gather_all_tensors(*a, **k)
            ),
            "never synced": tm.MeanSquaredError(sync_on_compute=False),
        }

    torch.manual_seed(dist.get_rank())
    # With shared states, torchmetrics 1.0 itself returns stale values from the second compute on.
    ours, stock = make(True), make(False)
    for _ in range(2):
        for _ in range(2):
            rows = 8 + dist.get_rank()
            scores, labels = torch.rand(rows, device=device), torch.arange(rows, device=device) % 2
            for name, metric in [*ours.items(), *stock.items()]:
                metric.to(device).update(scores, labels.float() if name == "pearson" else labels)
        assert_equal(compute_all(ours), own_values(stock))


def lists_may_be_uneven_or_empty(device):
    rank = dist.get_rank()
    pieces = [torch.full((rank + 1,), 10 * rank + i, device=device) for i in range(rank)]
    values, traffic = counted({"rows": Holds(pieces, "cat").to(device), "none": Holds([], "cat")})
    assert values["rows"].tolist() == [10, 10, 20, 20, 20, 21, 21, 21]
    assert values["none"] == []
    assert traffic.collectives == 2


def idle_ranks_take_part(device):
    # The first update widens this metric's states from scalars to vectors.
    metrics = {
        "widens": tm.ExplainedVariance("raw_values").to(device),
        "sum": tm.SumMetric().to(device),
    }
    alone = tm.ExplainedVariance("raw_values", sync_on_compute=False).to(device)
    torch.manual_seed(0)
    for step in range(3):
        scores, labels = torch.rand(2, 8, 3, device=device)
        alone.update(scores, labels)
        if dist.get_rank() == (1 if step == 0 else 0):
            metrics["widens"].update(scores, labels)
            metrics["sum"].update(1.0)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            values = compute_all_async(metrics).result() if step else compute_all(metrics)
        assert values["sum"] == step + 1
        torch.testing.assert_close(values["widens"], alone.compute())


def differences_are_named_on_every_rank(device):
    is_odd_one = dist.get_rank() == 1
    usual = {"a": one(device), "b": one(device, 4)}
    oddities = [
        ("extra", {**usual, "extra": one(device, 100_000)}),
        ("b", {"a": usual["a"]}),
        ("a", {}),
        ("b", {**usual, "b": one(device, 5)}),
        ("b", {**usual, "b": Holds(torch.ones(4, device=device).int())}),
        ("b", {**usual, "b": Holds(torch.ones(4, device=device), "max")}),
        ("b", {**usual, "b": Holds([torch.ones(4, device=device)], "cat")}),
        ("b", {**usual, "b": Holds(torch.ones(4, device=device), sync_on_compute=False)}),
    ]
    for compute in (compute_all, lambda metrics: compute_all_async(metrics).result()):
        for name, odd in oddities:  # the first before any layout is agreed, the others after
            with pytest.raises(MetricMismatchError, match=f"'{name}'"):
                compute(odd if is_odd_one else usual)
            assert compute(usual)["b"].tolist() == [RANKS] * 4
    reordered = dict(reversed(usual.items())) if is_odd_one else usual
    assert compute_all(reordered)["a"] == RANKS


def ranks_that_pick_different_known_sets_are_told(device):
    train, test = {"train": one(device)}, {"test": one(device, 50_000)}
    for metrics in (train, test) * 3:
        compute_all(metrics)
    with Traffic() as traffic:
        assert compute_all(train)["train"] == RANKS
    assert traffic.collectives == 1
    for compute in (compute_all, lambda metrics: compute_all_async(metrics).result()):
        with pytest.raises(MetricMismatchError, match="'train'"):
            compute(train if dist.get_rank() else test)


def a_started_sync_does_not_wait_for_late_ranks(device):
    metrics, store = {"sum": one(device)}, dist.distributed_c10d._get_default_store()
    compute_all(metrics)
    # To load a kernel at its first use, CUDA waits for those that are running, a collective too.
    metrics["sum"].value += 0
    for started in [compute_all_async(metrics) for _ in range(2)]:
        started.result()
    if dist.get_rank():
        store.wait(["started"])
    first = compute_all_async(metrics)
    metrics["sum"].value += 1
    second = compute_all_async(metrics)
    metrics["sum"].value += 1
    was_done = first.done()
    if dist.get_rank() == 0:
        store.set("started", "yes")
        assert (second.result(), first.result()) == ({"sum": 2 * RANKS}, {"sum": RANKS})
        assert (was_done, first.done()) == (False, True)
    assert compute_all(metrics) == {"sum": 3 * RANKS}  # though the other ranks read neither


def local_values_need_no_other_rank(device):
    metrics = {"sum": one(device)}
    if dist.get_rank() == 1:
        values, traffic = counted(metrics, local=True)
        metrics["sum"].value += 1
        assert (values, traffic.collectives) == ({"sum": 1}, 0)
    assert compute_all(metrics) == {"sum": RANKS + 1}


def subgroups_leave_other_ranks_alone(device):
    pair = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="rank 0 is not in the process group of 'sum'"):
            compute_all({"sum": one(device)}, process_group=pair)
        assert compute_all({"all": one(device)}) == {"all": RANKS}
        return
    assert compute_all({"sum": one(device)}, process_group=pair) == {"sum": 2}
    metrics = {"all": one(device), "pair": Holds(torch.ones((), device=device), process_group=pair)}
    assert compute_all(metrics) == {"all": RANKS, "pair": 2}


SCENARIOS = [
    differences_are_named_on_every_rank,
    any_dtype_and_reduction_takes_one_collective,
    large_sums_are_reduced_and_counts_stay_exact,
    library_metrics_keep_their_values,
    lists_may_be_uneven_or_empty,
    idle_ranks_take_part,
    ranks_that_pick_different_known_sets_are_told,
    a_started_sync_does_not_wait_for_late_ranks,
    local_values_need_no_other_rank,
    subgroups_leave_other_ranks_alone,
]


@pytest.fixture(scope="module", params=KINDS)
def ranks(request):
    with Ranks(request.param, RANKS) as ranks:
        yield ranks


@each_scenario(SCENARIOS)
def test_on_ranks(ranks, scenario):
    ranks.run(scenario)


def test_without_a_process_group():
    metrics = {"sum": one("cpu")}
    values, pending = compute_all(metrics), compute_all_async(metrics)
    metrics["sum"].value += 1
    assert pending.done()
    assert values == pending.result() == {"sum": 1}


def test_what_is_no_metric_is_refused():
    with pytest.raises(TypeError, match="a mapping of names to metrics, not a list"):
        compute_all([one("cpu")])
    with pytest.raises(TypeError, match="'loss' is a float"):
        compute_all({"loss": 0.3})


def test_only_the_module_needs_torchrec():
    script = """
import sys
sys.modules["torchrec"] = None
from recsys_metrics import *
assert compute_all({"auc": BinnedAUC()})["auc"].isnan()
from recsys_metrics import PackedMetricModule
"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=200
    )
    assert "ImportError: PackedMetricModule needs TorchRec" in result.stderr
