"""Statistics keep their names and steps across a restart."""

import io
import itertools

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from recsys_kernels import TableBatchedEmbeddingBags, accelerate
from recsys_kernels._common.contracts import NamingReporter
from recsys_monitoring import StatsReporterConfig, set_statistics_step
from recsys_sharding import ModelParallel2D, fused_params, load_checkpoint, save_checkpoint
from recsys_sharding._common.contracts import CountsSteps
from testkit.ranks import run_once

from .test_monitoring_end_to_end import DEVICES, make_module, train

ID_COUNTS = ("tbe.ids", "tbe.fwd_input_count")  # From our kernels, and from FBGEMM's.


class Run:
    def __init__(self):
        self.events = []
        self.stats = StatsReporterConfig(3, [self.events.append])

    def points(self):
        """The module, tables and step of each reported count of ids."""
        assert self.stats.flush()
        counts = [e for e in self.events if e.name in ID_COUNTS]
        return sorted((event.module, *event.tables, event.step) for event in counts)


class Twins(torch.nn.Module):
    """Two collections, whose tables have the same name."""

    def __init__(self):
        super().__init__()
        tables = [EmbeddingBagConfig(20, 4, "t", feature_names=["f"])]
        self.left = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.right = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = torch.nn.Linear(4, 1)

    def forward(self, ids):
        return self.head(self.left(ids).values() + self.right(ids).values()).sum()


def shard(run, owners, two_d=False):
    module = Twins()
    params = fused_params(optimizer="exact_sgd", stats_reporter_config=run.stats)
    sharder = EmbeddingBagCollectionSharder(params)
    size = 1 if two_d else 2
    plan = {}
    for path, owner in zip(("left", "right"), owners, strict=True):
        tables = {"t": sharding_plan.table_wise(owner, compute_kernel="fused")}
        plan[path] = sharding_plan.construct_module_sharding_plan(
            getattr(module, path), tables, sharder, size, size, "cpu"
        )
    options = {"device": torch.device("cpu"), "plan": ShardingPlan(plan), "sharders": [sharder]}
    if two_d:
        return ModelParallel2D(module, sharding_group_size=1, **options)
    return DistributedModelParallel(module, **options)


def step(model, steps):
    for _ in range(steps):
        model(KeyedJaggedTensor(["f"], torch.tensor([1]), lengths=torch.tensor([1]))).backward()


def restarts(_kind, path):
    rank = dist.get_rank()
    accelerate(model := shard(first := Run(), (0, 0)))
    step(model, 4)
    save_checkpoint(model, path)
    assert first.points() == ([] if rank else [("left", "t", 3), ("right", "t", 3)])

    accelerate(model := shard(other_plan := Run(), (1, 0)))
    step(model, 2)
    load_checkpoint(model, path)
    step(model, 2)
    assert other_plan.points() == [("left" if rank else "right", "t", 6)]

    model = shard(replicas := Run(), (0, 0), two_d=True)
    load_checkpoint(model, path, weights_only=True)
    accelerate(model)
    step(model, 2)
    assert replicas.points() == [("left", "t", 6), ("right", "t", 6)]

    model = shard(on_fbgemm := Run(), (0, 0))
    load_checkpoint(model, path)
    step(model, 2)
    set_statistics_step(model, 29)
    step(model, 1)
    expected = [(name, "t", at) for name in ("tbe", "tbe#2") for at in (6, 30)]
    assert on_fbgemm.points() == ([] if rank else expected)


def test_a_sharded_models_statistics_continue_under_any_plan_and_kernel(tmp_path):
    run_once("cpu", 2, restarts, tmp_path)


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_dict_carries_the_step_and_no_other_key(device):
    first, second = Run(), Run()
    old, new = (
        torch.nn.ModuleList(make_module(device, run.stats) for _ in range(2))
        for run in (first, second)
    )
    train(old[0], device, 4)
    train(old[1], device, 7)
    assert old[0].state_dict().keys() == make_module(device, None).state_dict().keys()
    torch.save(old.state_dict(), file := io.BytesIO())
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for module in new:
        train(module, device, 2)
    users = [point for point in first.points() + second.points() if point[1] == "user"]
    assert [at for name, _, at in users if name == "tbe"] == [3, 6]
    assert [at for name, _, at in users if name == "tbe#2"] == [3, 6, 9]


def make_stock(stats):
    spec = (10, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)
    return SplitTableBatchedEmbeddingBagsCodegen([spec], stats_reporter_config=stats)


def make_accelerated(stats):
    accelerate(module := make_stock(stats))
    return module


def make_bare(stats):
    return TableBatchedEmbeddingBags([(10, 4)], stats_reporter_config=stats, device="cpu")


@pytest.mark.parametrize("make", [make_stock, make_accelerated, make_bare])
def test_each_module_meets_the_contract_that_checkpoints_use(make):
    run = Run()
    module = make(run.stats)
    assert isinstance(module, CountsSteps)
    assert isinstance(make(None), CountsSteps)
    assert isinstance(run.stats.create_reporter(), NamingReporter)
    for start in (30, 1):  # Also backwards, as when a run returns to a checkpoint.
        module.step = start
        for _ in range(4):
            module(torch.tensor([1]), torch.tensor([0, 1]))
        assert module.step == start + 4
    assert [(name, at) for name, *_, at in run.points()] == [("tbe", 3), ("tbe", 33)]


@pytest.mark.parametrize(
    "makers", list(itertools.permutations([make_stock, make_accelerated, make_bare]))
)
def test_modules_of_any_kind_are_numbered_in_the_order_of_construction(makers):
    run = Run()
    modules = [make(run.stats) for make in makers]
    for ids, module in list(enumerate(modules, 1))[::-1] * 3:
        module(torch.ones(ids, dtype=torch.int64), torch.tensor([0, ids]))
    assert run.stats.flush()
    counts = {(e.value, e.module) for e in run.events if e.name in ID_COUNTS}
    assert counts == {(1, "tbe"), (2, "tbe#2"), (3, "tbe#3")}


def test_the_counter_that_graphs_use_follows_a_new_step():
    run = Run()
    module = make_bare(run.stats)
    counter = module.step_counter()
    set_statistics_step(module, 100)
    assert (counter.reports_within(1), counter.reports_within(2)) == (False, True)
    counter.count_replayed_step()
    with counter.uncounted():
        counter.count_replayed_step()
    assert module.step == 101
    with pytest.raises(ValueError, match="must not be negative"):
        set_statistics_step(module, -1)
