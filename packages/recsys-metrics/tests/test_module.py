"""`PackedMetricModule` on real ranks, beside TorchRec's own module."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics as tm
from sklearn.metrics import average_precision_score, roc_auc_score
from torchrec.metrics.metric_module import RecMetricModule, StateMetric
from torchrec.metrics.metrics_config import ThroughputDef

from recsys_metrics import BinnedAUC, MetricMismatchError, PackedMetricModule, compute_all
from recsys_metrics._exchange import transport
from recsys_tools.bench.common.traffic import Traffic
from testkit.ranks import KINDS, Ranks, each_scenario

from .kit import (
    NINE,
    assert_same,
    feed,
    make_batch,
    make_module,
    make_pair,
)


def nine_metrics_on_eight_tasks_take_one_collective(device):
    ours, stock = pair = make_pair(NINE, 8, device=device)
    feed(pair, range(2), 8, device=device)
    ours.compute()
    feed(pair, range(2, 6), 8, device=device)
    with Traffic() as traffic:
        values = ours.compute()
    assert_same(values, stock.compute(), device)
    assert traffic.collectives == 1
    assert len(values) == (160 if dist.get_rank() == 0 else 0)


def idle_ranks_take_part(device):
    """Only rank 0 updates. For stock, which would hang, the others add weightless batches."""
    ours, stock = make_pair(["ne", "mse", "auc"], 2, device=device, compute_on_all_ranks=True)
    for step in range(2):
        batch = make_batch(step, 2, device=device)
        if dist.get_rank() == 0:
            ours.update(batch)
        else:
            batch.update({key: 0 * batch[key] for key in ("weight0", "weight1")})
        stock.update(batch)
        expected = dict(stock.compute())
        torch.testing.assert_close(dict(ours.compute()), expected)
        torch.testing.assert_close(dict(ours.async_compute().result()), expected)


def differences_are_named_on_every_rank(device):
    rank = dist.get_rank()
    for name, metrics, tasks in [("ctr", ["ne", "ctr"], 1), ("ne", [], 1), ("ne", ["ne"], 2)]:
        options = (metrics, tasks) if rank else (["ne"], 1)
        with pytest.raises(MetricMismatchError, match=f"'{name}/t0"):
            make_module(PackedMetricModule, *options, device=device).compute()
    module = make_module(PackedMetricModule, ["ne"], device=device)
    module.compute()
    if rank:
        module.add_metric("late", BinnedAUC())
    with pytest.raises(MetricMismatchError, match="'late-t0' exists on rank 1"):
        module.compute()


class LearningRate(StateMetric):
    def __init__(self):
        self.rate = torch.tensor(0.5)

    def get_metrics(self):
        return {"rate": self.rate}


def a_started_compute_keeps_the_values_of_its_start(device):
    throughput = ThroughputDef(warmup_steps=1000)
    for names in (["ne", "ctr"], ["ne", "auc"]):
        ours, stock = pair = make_pair(names, 2, device=device, throughput_metric=throughput)
        for module in pair:
            module.state_metrics = {"optimizer": LearningRate()}
        for steps in (range(3), range(3, 5)):
            feed(pair, steps, 2, device=device)
            pending, expected = ours.async_compute(), stock.compute()
            expected = type(expected)({key: expected[key].clone() for key in expected})
            feed(pair, [9], 2, device=device)
            for module in pair:
                module.state_metrics["optimizer"].rate /= 2
                module.reset()
            assert_same(pending.result(), expected, device)


def a_started_compute_with_auc_does_not_wait_for_late_ranks(device):
    ours, stock = pair = make_pair(["ne", "auc", "rauc"], device=device)
    store = dist.distributed_c10d._get_default_store()
    for step in range(3):  # the windows fill at different rates, and then overflow
        feed(pair, [step], device=device, rows=10 + 7 * dist.get_rank())
        if step and dist.get_rank():
            store.wait([f"started {step}"])
        with Traffic() as traffic:
            pending = ours.async_compute()
        store.set(f"started {step}", "yes")
        assert_same(pending.result(), stock.compute(), device)
    assert traffic.collectives == 1


def synced_states_and_checkpoints_equal_stocks(device):
    ours, stock = pair = make_pair(["ne", "calibration", "auc"], 2, device=device)
    feed(pair, range(4), 2, device=device)
    assert_same(*(module.get_pre_compute_states() for module in pair), device)
    for call in ("sync", "unsync"):
        for module in pair:
            getattr(module, call)()
        assert_same(ours.state_dict(), stock.state_dict(), device)
    saved = [module.state_dict() for module in pair]
    feed(pair, range(4, 7), 2, device=device)
    ours.load_state_dict(saved[1])
    stock.load_state_dict(saved[0])
    feed(pair, range(7, 9), 2, device=device)
    assert_same(ours.compute(), stock.compute(), device)


def groups_and_ties_span_the_ranks(device):
    """Rank 2 has no rows, and the others' windows overflow."""
    names = {name: {f"grouped_{name}": True} for name in ("auc", "auprc")}
    module = make_module(PackedMetricModule, names, device=device, compute_on_all_ranks=True)
    batches = []
    for step in range(4):
        batch = make_batch(step, device=device)
        batch["score0"] = (4 * batch["score0"]).floor() / 4
        if dist.get_rank() < 2:
            module.update(batch)
        batches.append([batch[key] for key in ("label0", "score0", "weight0", "grouping_keys")])
        if step not in (0, 3):
            continue
        rows = [None] * 3
        dist.all_gather_object(rows, torch.cat([torch.stack(b) for b in batches[-3:]], 1).cpu())
        labels, scores, weights, keys = torch.cat(rows[:2], 1)
        values = module.compute()
        for name, exact in (("auc", roc_auc_score), ("auprc", average_precision_score)):
            parts = [slice(None), keys == 0, keys == 1]
            whole, *groups = (exact(labels[p], scores[p], sample_weight=weights[p]) for p in parts)
            found = [values[f"{name}-t0|window_{kind}{name}"].item() for kind in ("", "grouped_")]
            assert found == pytest.approx([whole, sum(groups) / 2], abs=1e-6)


def ranks_compute_together_whichever_of_them_loaded(device):
    rank = dist.get_rank()

    def due(module):
        return [
            step
            for step in range(8)
            if feed([module], [0], device=device) or module.should_compute()
        ]

    def loaded(count, module=None):
        saved = make_module(PackedMetricModule, ["ne"], device=device)
        saved.trained_batches = count or 0
        module = module or make_module(
            PackedMetricModule, ["ne"], device=device, compute_interval_steps=4
        )
        if count:
            module.load_state_dict(saved.state_dict())
        return module

    assert due(module := loaded(1)) == [2, 6]
    by_hand = loaded(None if rank else 2)
    by_hand.trained_batches = 2
    assert due(by_hand) == [1, 5]
    with mock.patch.object(transport, "_PATIENCE_SECONDS", 0.05):
        assert due(loaded(None if rank else 1)) == [3, 7]
        assert due(loaded(1 + rank)) == [3, 7]
        assert due(loaded(3 if rank == 1 else None, module)) == [2, 6]


def weights_may_be_whole_on_some_ranks_only(device):
    module = make_module(PackedMetricModule, [], device=device)
    module.add_metric("right", tm.classification.BinaryAccuracy())
    weight, score = [(1.0, 0.9), (0.5, 0.1), (0.0, 0.9)][dist.get_rank()]
    batch = torch.tensor([[score] * 2, [1.0] * 2, [weight] * 2], device=device)
    module.update(dict(zip(("score0", "label0", "weight0"), batch, strict=True)))
    assert module.compute()["right-t0|lifetime_right"].item() == pytest.approx(2 / 3)


def unusual_options_keep_stocks_values(device):
    lenient = {"allow_missing_label_with_zero_weight": True}
    for names, options in [
        ({"ne_positive": lenient, "ne": lenient, "mse": None}, {}),
        (["ne", "auc"], {"fused_update_limit": 2}),
        (["ne", "auc"], {"should_validate_update": True, "compute_on_all_ranks": True}),
    ]:
        ours, stock = pair = make_pair(names, 2, device=device, **options)
        for step in range(3):
            for module in pair:
                batch = make_batch(step, 2, device=device)
                batch["weight1"] *= (dist.get_rank() == 1) * ("should_validate_update" in options)
                module.update(batch)
        assert_same(ours.compute(), stock.compute(), device)


def torchrec_metrics_work_in_compute_all(device):
    pair = [make_module(RecMetricModule, ["ne", "auc"], 2, device=device) for _ in range(2)]
    feed(pair, range(2), 2, device=device)
    ours, stock = (dict(zip("ab", m.rec_metrics.rec_metrics, strict=True)) for m in pair)
    assert_same(compute_all(ours), {name: stock[name].compute() for name in stock}, device)
    expected = {name: stock[name].local_compute() for name in stock}
    assert_same(compute_all(ours, local=True), expected, device)


def auc_of_all_pairs(labels, scores, weights):
    pairs = torch.outer(weights * labels, weights * (1 - labels)).double()
    return float((pairs * ((scores[:, None] - scores).sign() + 1) / 2).sum() / pairs.sum())


def binned_auc_covers_all_ranks(device):
    def make():
        module = make_module(PackedMetricModule, ["ne"], 2, device=device)
        module.add_metric("binned", BinnedAUC(report_error_bound=True), task="t1")
        return module

    module, resumed, alone = make(), make(), BinnedAUC().to(device)
    batches = [make_batch(step, 2, device=device) for step in range(5)]
    for batch in batches:
        module.update(batch)
        alone.update(batch["score1"], batch["label1"], batch["weight1"])
    resumed.load_state_dict(module.state_dict())
    columns = [torch.cat([b[key] for b in batches]) for key in ("label1", "score1", "weight1")]
    rows = [None] * dist.get_world_size()
    dist.all_gather_object(rows, torch.stack(columns).cpu())
    exact = auc_of_all_pairs(*torch.cat(rows, dim=1))
    values, auc, bound = resumed.compute(), alone.compute(), alone.error_bound()
    assert abs(auc - exact) <= bound + 1e-6 < 1e-3
    large = BinnedAUC().to(device)
    large.update(1e6 + 1e3 * columns[1].double(), columns[0], columns[2])
    assert large.compute().item() == pytest.approx(exact, abs=1e-3)
    if dist.get_rank() == 0:
        assert values["binned-t1|lifetime_auc"].item() == pytest.approx(auc.item())
        assert values["binned-t1|lifetime_error_bound"].item() == pytest.approx(bound.item())
        local = module.local_compute()["binned-t1|local_lifetime_auc"].item()
        assert local == pytest.approx(auc_of_all_pairs(*rows[0]), abs=1e-3)
    else:
        assert not list(values)


def ranks_with_different_clocks_agree_on_the_interval(device):
    limits = {"min_compute_interval": 1000.0, "max_compute_interval": 3000.0}
    module = make_module(PackedMetricModule, ["ne"], device=device, **limits)
    module.compute()
    module.last_compute_time = time.time() - (500 if dist.get_rank() else 2000)
    module.compute()
    assert module.compute_interval_steps == pytest.approx(100 * 2000 / 500, abs=10)


def a_subgroup_leaves_other_ranks_alone(device):
    group = dist.new_group([1, 2])
    if dist.get_rank():
        pair = make_pair(["ne", "ctr", "auc"], 2, device=device, group=group)
        feed(pair, range(4), 2, device=device)
        assert_same(*(module.compute() for module in pair), device)


SCENARIOS = [
    differences_are_named_on_every_rank,
    idle_ranks_take_part,
    a_started_compute_keeps_the_values_of_its_start,
    a_started_compute_with_auc_does_not_wait_for_late_ranks,
    synced_states_and_checkpoints_equal_stocks,
    groups_and_ties_span_the_ranks,
    ranks_compute_together_whichever_of_them_loaded,
    weights_may_be_whole_on_some_ranks_only,
    unusual_options_keep_stocks_values,
    torchrec_metrics_work_in_compute_all,
    binned_auc_covers_all_ranks,
    ranks_with_different_clocks_agree_on_the_interval,
    a_subgroup_leaves_other_ranks_alone,
    nine_metrics_on_eight_tasks_take_one_collective,
]


@pytest.fixture(scope="module", params=KINDS)
def ranks(request):
    with Ranks(request.param, 3) as ranks:
        yield ranks


@each_scenario(SCENARIOS)
def test_on_ranks(ranks, scenario):
    ranks.run(scenario)


def test_bad_additions_are_refused():
    module, added = make_module(PackedMetricModule, ["ne"], 2), BinnedAUC(64)
    module.add_metric("binned", added, "t0")
    for arguments, message in [
        (("x", BinnedAUC(64)), r"task must be one of \['t0', 't1'\], not None"),
        (("x", BinnedAUC, "t0"), "not a torchmetrics Metric"),
        (("x", added, "t1"), "already added as 'binned-t0'"),
        (("binned", BinnedAUC(64), "t0"), "already has a metric named 'binned'"),
        (("ne", BinnedAUC(64), "t0"), "one of the module's TorchRec metrics"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            module.add_metric(*arguments)
    assert len(module.rec_metrics) == 2
