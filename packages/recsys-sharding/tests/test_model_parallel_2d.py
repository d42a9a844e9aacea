import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel, comm, sharding_plan
from torchrec.distributed.types import ShardingStrategy

from recsys_sharding import ModelParallel2D
from testkit.ranks import Ranks

from . import kit
from . import table_kit as tk
from .reference import Reference

ROWWISE = "exact_row_wise_adagrad"


def matches_reference(kind, groups, optimizer=ROWWISE, options=(), plan=()):
    options = dict(options)
    model = kit.build(kind, len(groups[0]), optimizer, plan, **options)
    assert isinstance(model, DistributedModelParallel)
    assert model.device_mesh.mesh.tolist() == groups
    tables = model.plan.plan["bags"]
    reference = Reference(
        kit.whole_tensors(model.state_dict()),
        groups,
        optimizer,
        column_shards=len({s.shard_offsets[1] for s in tables["columns"].sharding_spec.shards}),
        data_parallel=[name for name in tables if tables[name].sharding_type == "data_parallel"],
    )
    dense = kit.dense_optimizer(model)
    for step in range(1, 5):
        expected = reference.step(step, options.get("fully_sharded", False))
        loss = kit.train_step(model, dense, step)
        assert loss == pytest.approx(expected[dist.get_rank()], rel=1e-3, abs=1e-5)
        due = step % options.get("sync_every", 1) == 0
        assert (model.maybe_sync() is not None) == due
        if due:
            reference.sync()
    torch.testing.assert_close(
        kit.whole_state(model), reference.whole_state(), rtol=1e-3, atol=1e-4
    )


STRIDED, CONSECUTIVE = [[0, 2], [1, 3]], [[0, 1], [2, 3]]
ACROSS_HOSTS = {"use_inter_host_allreduce": True}
CASES = {
    "replicas within a host": (STRIDED,),
    "replicas across hosts": (CONSECUTIVE, "exact_adagrad", ACROSS_HOSTS | {"sync_every": 4}),
    "dense sync": (STRIDED, "exact_sgd", {"touched_rows": False, "sync_every": 2}),
    "fully sharded": (STRIDED, ROWWISE, {"fully_sharded": True, "sync_every": 2}),
    "planned": (STRIDED, ROWWISE, {}, None),
    "groups of one": ([[0], [1], [2], [3]], ROWWISE, {"sync_every": 2}),
    "one group": ([[0, 1, 2, 3]], ROWWISE, {"fully_sharded": True}),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_training_matches_a_single_process(ranks, case):
    ranks.run(matches_reference, *case)


def test_one_rank_is_a_world_too():
    with Ranks("cpu", 1) as alone:
        alone.run(matches_reference, [[0]], ROWWISE, {}, None)


@pytest.mark.gpu
def test_adam_matches_a_single_process(nccl):
    nccl.run(matches_reference, STRIDED, "adam", {"sync_every": 2})


def other_sharding_types(kind, groups, options):
    plan = {"tiny": sharding_plan.data_parallel(), "rows": sharding_plan.table_row_wise(0)}
    matches_reference(kind, groups, options=options, plan=plan)


@pytest.mark.parametrize("layout", [(STRIDED, {}), (CONSECUTIVE, ACROSS_HOSTS)])
def test_data_parallel_and_table_row_wise_tables(ranks, layout):
    ranks.run(other_sharding_types, *layout)


def host_groups(kind):
    def cached():
        return {name: value for name, value in vars(comm).items() if name.endswith("_2D")}

    plan = {"rows": sharding_plan.table_row_wise(0)}
    untouched = cached()
    with mock.patch.multiple(comm, **untouched):  # The stock model must not affect other tests.
        earlier = kit.build(kind, plan=plan, **ACROSS_HOSTS)
        assert cached() == untouched
        stock = kit.build_stock(kind, plan=plan, node_group_size=2)
        assert (of_stock := cached()) != untouched
        later = kit.build(kind, plan=plan, **ACROSS_HOSTS)
        for model, groups in ((earlier, CONSECUTIVE), (stock, STRIDED), (later, CONSECUTIVE)):
            with kit.Collectives() as seen:  # The first batch builds the input dists.
                model.module.bags(kit.make_batch(0, dist.get_rank())).values()
            own = next(group for group in groups if dist.get_rank() in group)
            assert {rank for call in seen.calls for rank in call.ranks} == set(own)
        assert cached() == of_stock

    # TorchRec reads the ranks per host again whenever it lists a grid table's parameters.
    grid = tk.shard(kind, tk.Tables(["grid"]), group=4, fused={"optimizer": ROWWISE})
    [lookup] = grid.module.tables._lookups
    assert list(dict(lookup.named_parameters_by_table())) == ["grid"]
    assert cached() == untouched


def test_models_of_different_layouts_keep_their_own_per_host_groups(gloo):
    gloo.run(host_groups)


def matches_stock(kind, fully_sharded, options):
    strategy = ShardingStrategy.FULLY_SHARDED if fully_sharded else ShardingStrategy.DEFAULT
    stock = kit.build_stock(kind, sharding_strategy=strategy, **options)
    ours = kit.build(kind, fully_sharded=fully_sharded, **options)
    assert ours.device_mesh.mesh.tolist() == stock.device_mesh.mesh.tolist()
    stock.module.head.load_state_dict(ours.module.head.state_dict())
    for theirs, mine in zip(kit.local_tensors(stock), kit.local_tensors(ours), strict=True):
        theirs.copy_(mine)
    losses = []
    for model in (stock, ours):
        dense = kit.dense_optimizer(model)
        for step in range(1, 5):
            losses.append(kit.train_step(model, dense, step))
            if step % 2 == 0:
                model.sync()
    assert losses[4:] == pytest.approx(losses[:4], rel=1e-5)
    torch.testing.assert_close(kit.flat(ours), kit.flat(stock), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("options", [{}, ACROSS_HOSTS])
def test_training_matches_stock(ranks, options):
    ranks.run(matches_stock, False, options)


@pytest.mark.gpu
def test_fully_sharded_training_matches_stock(nccl):
    nccl.run(matches_stock, True, {})


def starts_identical(kind):
    torch.manual_seed(dist.get_rank())
    module = kit.Model(weight_init_min=-1.0, weight_init_max=1.0)
    plan = kit.make_plan(module, 2, kind)
    before = copy.deepcopy(plan)
    model = ModelParallel2D(module, device=kit.my_device(kind), sharding_group_size=2, plan=plan)
    assert str(plan) == str(before) == str(model.plan)
    assert torch.equal(kit.flat(model), kit.dense_average(model))
    # Averaging two independent draws would have narrowed the spread to 0.41.
    spread = kit.whole_tensors(model.state_dict())[kit.weight_key("rows")].std()
    assert spread == pytest.approx(3**-0.5, rel=0.05)


def test_replicas_start_identical_and_the_plan_is_left_alone(ranks):
    ranks.run(starts_identical)
