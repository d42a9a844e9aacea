"""A TorchRec model with tables in host memory, through the pipeline, the syncs and checkpoints."""

import copy
import itertools
import os
import re
import sys
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import sharding_plan
from torchrec.optim import CombinedOptimizer

from recsys_kernels import TableBatchedEmbeddingBags, accelerate
from recsys_kernels._backend import MISSES
from recsys_kernels._triton.host.slots import Slots
from recsys_kernels._triton.host.tables import HostTables
from recsys_monitoring import StatsReporterConfig
from recsys_pipeline import TrainPipeline
from recsys_pipeline._common.tables import find_table_groups
from recsys_sharding import CheckpointManager, ReplicaSync, fused_params, load_checkpoint
from recsys_sharding._checkpoint.files import chains, shards
from testkit import training as kit
from testkit.host_tables import Stock, placing_tables
from testkit.interpreter import tune_interpreter
from testkit.ranks import KINDS, each_scenario, ranks_fixture, scenarios_in
from testkit.stock import stock_collection

from . import exact_kit as exact

WORLDS = [("cpu", 2), *(pytest.param(("cuda", size), marks=pytest.mark.gpu) for size in (1, 2))]
LOCATIONS = {"a": "MANAGED_CACHING", "b": "MANAGED_CACHING", "s": "MANAGED"}
KERNELS = {"MANAGED": "fused_uvm", "MANAGED_CACHING": "fused_uvm_caching", None: "fused"}


def build(setup, size=None, locations=LOCATIONS, cache_sets=1, fused=None, **options):
    """Table "a" shares its TBE with "c" on the device, where a group has one rank."""
    fused = fused_params(optimizer="exact_adagrad", **(fused or {}))
    on_gpu, last = setup.device.type == "cuda", (size or dist.get_world_size()) - 1
    kernels = {name: KERNELS[locations.get(name) if on_gpu else None] for name in "abs"}
    places = {name: sharding_plan.row_wise(compute_kernel=kernels[name]) for name in "bs"}
    places["a"] = sharding_plan.table_wise(last, compute_kernel=kernels["a"])
    fused |= {"cache_sets": cache_sets, "uvm_host_mapped": True}
    with placing_tables({} if on_gpu else locations):
        return exact.build(setup, size, places=places, fused=fused, **options)


def batches_for(setup, count, first=0):
    """Five times as many on a GPU as in the interpreter, which is slow."""
    return kit.make_batches(count * (1 if setup.device.type == "cpu" else 5), first, size=3)


def sharded_groups(model):
    return [group for group in find_table_groups(model) if not group.is_data_parallel]


def traffic(model):
    """Ids, misses and rows written back, of all tables."""
    hosts = [group.tbe._engine.host for group in sharded_groups(model)]
    return sum(host.traffic.sum(0) for host in hosts if host).tolist()


def check_the_pipeline_trains_and_evaluates_as_with_device_tables(setup):
    ours = build(setup, kind=exact.WithSequence)
    plain = build(setup, locations={}, kind=exact.WithSequence)
    pipeline, batches = exact.pipeline_of(ours, setup), batches_for(setup, 3)
    kit.assert_same(pipeline.train(batches), plain.train(batches))
    kit.assert_same(pipeline.evaluate(batches[:2]), plain.evaluate(batches[:2]))
    exact.assert_same_state(ours, plain)


def check_a_graph_replays_the_lookups_and_sees_writes_between_its_replays(setup):
    ours, plain = build(setup), build(setup, locations={})
    pipeline, batches = exact.pipeline_of(ours, setup), batches_for(setup, 6)
    outputs = pipeline.train(batches)
    kit.assert_same(itertools.islice(outputs, len(batches) - 1), plain.train(batches[:-1]))
    assert pipeline.report().lookups_in_graph
    for loop in (ours, plain):
        for shard in loop.model.state_dict()["bags.embedding_bags.b.weight"].local_shards():
            shard.tensor.mul_(0.5)
    kit.assert_same(outputs, plain.train(batches[-1:]))
    assert pipeline.report().lookups_in_graph
    exact.assert_same_state(ours, plain)


def check_the_pipeline_fetches_a_step_early_while_it_accumulates(setup):
    ours, plain = build(setup, cache_sets=8), build(setup, locations={})
    batches, refill, late = batches_for(setup, 4), Slots.refill, []
    pipeline = exact.pipeline_of(ours, kit.Setup(setup.device), accumulate=2)

    def count_late_rows(slots, request, ids, is_prefetch):
        # Only this TBE's, since another's prefetch may be running on its own stream.
        misses = slots._directory.traffic[:, MISSES]
        before = int(misses.sum())
        refill(slots, request, ids, is_prefetch)
        late.append(0 if is_prefetch else int(misses.sum()) - before)

    with mock.patch.object(Slots, "refill", count_late_rows):
        outputs = pipeline.train(batches)
        next(outputs)
        first_misses = sum(late)
        with mock.patch.object(HostTables, "flush", side_effect=AssertionError("a step flushed")):
            list(outputs)
    assert sum(late) == first_misses < traffic(ours.model)[MISSES]
    plain.train(exact.in_groups(batches, 2))
    exact.assert_same_state(ours, plain)


def check_the_optimizer_alone_saves_and_loads_its_cached_state(setup):
    ours, plain = build(setup, cache_sets=8), build(setup, locations={})
    first, second = kit.make_batches(2, size=3)
    for loop in (ours, plain):
        optimizer = CombinedOptimizer([loop.model.fused_optimizer])
        loop.train([first])
        saved = copy.deepcopy(optimizer.state_dict())
        loop.train([second])
        optimizer.load_state_dict(saved)
        loop.model.module.bags.embedding_bags["b"].weight.requires_grad_(False)
        loop.train([first])
    exact.assert_same_state(ours, plain)


def check_writes_through_views_that_torchrec_made_reach_the_cache(setup):
    ours, plain = build(setup, cache_sets=8), build(setup, locations={})
    batches, losses = kit.make_batches(1, size=3), []
    for loop in (ours, plain):
        weight = loop.model.module.bags.embedding_bags["b"].weight
        (shard,) = loop.model.state_dict()["bags.embedding_bags.b.weight"].local_shards()
        states = loop.model.fused_optimizer.state_dict()["state"]
        (sums,) = states["bags.embedding_bags.b.weight"]["b.momentum1"].local_shards()
        alone = dist.new_subgroups(1)[0]
        loop.train(batches)
        sums.tensor.zero_()
        loop.train(batches)
        (state,) = weight._in_backward_optimizers[0].state.values()  # The table's own optimizer.
        state["b.momentum1"].local_shards()[0].tensor.mul_(2)
        loop.train(batches)
        weight.data.mul_(0.5)
        loop.train(batches)
        dist.scatter(shard.tensor, [shard.tensor + 1], dist.get_rank(), alone)
        losses.append(loop.evaluate(batches))
    kit.assert_same(*losses)
    exact.assert_same_state(ours, plain)


@mock.patch.object(shards, "TRACKED_BYTES", 0)
@mock.patch.object(chains, "MAX_SHARE", 1000)
def check_a_checkpoint_saves_the_cached_rows_and_a_load_replaces_them(setup):
    ours, plain = build(setup, cache_sets=8), build(setup, locations={})
    first, second = kit.make_batches(2, size=3)
    with tempfile.TemporaryDirectory() as own_folder:
        folder = [own_folder]
        dist.broadcast_object_list(folder)
        manager = CheckpointManager(ours.model, *folder, optimizer=ours.optimizer, incremental=True)
        manager.save(0)
        ours.train([first])
        manager.save(1)
        assert os.path.exists(f"{folder[0]}/step-000000001/.incremental")
        ours.train([second])
        load_checkpoint(ours.model, folder[0], optimizer=ours.optimizer)
        dist.barrier()
    ours.train([second])
    plain.train([first, second])
    exact.assert_same_state(ours, plain)


def check_both_replica_syncs_leave_the_cache_warm(setup):
    locations = {"a": "MANAGED", "b": "MANAGED_CACHING"}
    for average in ("weights", "gradients"):
        ours = build(setup, 1, locations, cache_sets=4, average=average)
        plain = build(setup, 1, {}, average=average)
        batches = batches_for(setup, 2)
        list(exact.pipeline_of(ours, setup).train(batches))
        plain.train(batches, after_step=plain.model.maybe_sync)
        for loop in (ours, plain):
            loop.train(batches[:1])
            assert loop.model.sync().dense_tables == 0
            loop.model.sync(dense=True)
        (cached,) = (g.tbe for g in sharded_groups(ours.model) if g.table_names == ["b"])
        cached._engine.host.traffic.zero_()
        ours.evaluate(batches[:1])
        ids = len(batches[0].ids["b"].values())
        assert cached._engine.host.traffic.tolist() == [[ids, 0, 0]]
        exact.assert_same_state(ours, plain)


def check_a_dmp_collection_averages_cached_rows_by_either_sync(setup):
    def start(locations):
        module, sharders = exact.Model(), kit.make_sharders()
        options = {"plan": kit.make_plan(module, 1, setup.device), "sharders": sharders}
        with placing_tables(locations, cache_sets=2):
            model = stock_collection(module, device=setup.device, sharding_group_size=1, **options)
        accelerate(model)
        return kit.PlainLoop(model, kit.dense_optimizer(model), setup.device)

    ours, plain = start({"b": "MANAGED_CACHING"}), start({})
    ours.model.load_state_dict(plain.model.state_dict())
    batches = kit.make_batches(1, size=3)
    for sync in (ours.model.sync, ReplicaSync(ours.model).sync):
        ours.train(batches, after_step=sync)
        plain.train(batches, after_step=plain.model.sync)
        kit.assert_same(ours.evaluate(batches), plain.evaluate(batches))
    with mock.patch.object(HostTables, "flush", side_effect=AssertionError("a sync flushed")):
        ours.train(batches, after_step=sync)


def prepare_rank(kind):
    tune_interpreter()


ranks = ranks_fixture(WORLDS, prepare=prepare_rank)


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(kit.run_scenario, scenario, {"cuda_graphs": True})


@pytest.mark.parametrize("device", KINDS)
def test_monitoring_reports_each_tables_hit_rate_and_bytes(device):
    events, names = [], ["columns", "columns", "small"]
    config = StatsReporterConfig(2, [events.append])
    options = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "stats_reporter_config": config}
    with placing_tables({"columns": "MANAGED_CACHING"}, cache_sets=1):  # 16 slots.
        module = Stock([(99, 8), (99, 4), (9, 4)], table_names=names, device=device, **options)
    accelerate(module)
    for rows in ([0, 1, 2, 2], [0, 1, 3, 4], [5, 6, 7, 8], [9, 9, 9, 9]):
        indices, offsets = torch.tensor(rows * 2, device=device), torch.tensor([0, 4, 8, 8])
        module(indices, offsets.to(device)).sum().backward()
    assert config.flush()
    of_traffic = [event for event in events if re.search("hit_rate|fetched|written", event.name)]
    found = {(e.step, e.name, e.unit, *e.tables): e.value for e in of_traffic}
    # Four rows were evicted, each 4 or 8 wide.
    assert 4 * 4 * 8 <= found.pop((4, "tbe.written_back_bytes", "bytes", "columns")) <= 4 * 8 * 8
    assert found == {
        (2, "tbe.cache_hit_rate", "ratio", "columns"): 3 / 8,
        (2, "tbe.fetched_bytes", "bytes", "columns"): 5 * 12 * 8,
        (2, "tbe.written_back_bytes", "bytes", "columns"): 0,
        (4, "tbe.cache_hit_rate", "ratio", "columns"): 3 / 8,
        (4, "tbe.fetched_bytes", "bytes", "columns"): 5 * 12 * 8,
    }


class Bare(torch.nn.Module):
    def __init__(self, location):
        super().__init__()
        self.tables = TableBatchedEmbeddingBags([(500, 4, location, "cuda")], cache_sets=1)
        self.scale = torch.nn.Parameter(torch.ones(4, device="cuda"))

    def forward(self, ids):
        offsets = torch.arange(len(ids) + 1, device=ids.device)
        loss = (self.tables(ids, offsets) * self.scale - 1).square().sum()
        return loss, loss.detach()


@pytest.mark.gpu
def test_the_pipeline_trains_a_bare_module_with_cuda_graphs():
    batches, results = list(torch.randint(60, (20, 16), generator=torch.manual_seed(0))), []
    for model in (Bare("managed_caching"), Bare("device")):
        optimizer = torch.optim.SGD([model.scale], 0.01)
        losses = list(TrainPipeline(model, optimizer, "cuda", cuda_graphs=True).train(batches))
        results.append((losses, model.tables.split_embedding_weights()))
    torch.testing.assert_close(*results)
