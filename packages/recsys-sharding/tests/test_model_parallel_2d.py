import copy

import pytest
import sharding_kit as kit
import torch
import torch.distributed as dist
from sharding_reference import Reference
from torchrec.distributed import DistributedModelParallel, sharding_plan

from recsys_sharding import ModelParallel2D
from recsys_tools.ranks import run_ranks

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
    for step in range(1, 7):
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
CASES = {
    "replicas within a host": (STRIDED,),
    "replicas across hosts": (CONSECUTIVE, ROWWISE, {"use_inter_host_allreduce": True}),
    "every third step": (STRIDED, "exact_adagrad", {"sync_every": 3}),
    "dense sync": (STRIDED, "exact_sgd", {"touched_rows": False, "sync_every": 2}),
    "fully sharded": (STRIDED, ROWWISE, {"fully_sharded": True, "sync_every": 2}),
    "planned": (STRIDED, ROWWISE, {}, None),
    "groups of one": ([[0], [1], [2], [3]], ROWWISE, {"sync_every": 2}),
    "one group": ([[0, 1, 2, 3]], ROWWISE, {"fully_sharded": True}),
    "one rank": ([[0]], ROWWISE, {}, None),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_training_matches_a_single_process(case):
    run_ranks(matches_reference, sum(map(len, case[0])), "cpu", *case)


def other_sharding_types(kind):
    plan = {"tiny": sharding_plan.data_parallel(), "rows": sharding_plan.table_row_wise(0)}
    matches_reference(kind, STRIDED, plan=plan)
    matches_reference(kind, CONSECUTIVE, options={"use_inter_host_allreduce": True}, plan=plan)


def test_data_parallel_and_table_row_wise_tables():
    run_ranks(other_sharding_types, 4, "cpu")


def starts_identical(kind):
    torch.manual_seed(dist.get_rank())
    module = kit.Model(weight_init_min=-1.0, weight_init_max=1.0)
    plan = kit.make_plan(module, 2, kind)
    before = copy.deepcopy(plan)
    model = ModelParallel2D(module, device=kit.my_device(kind), sharding_group_size=2, plan=plan)
    assert str(plan) == str(before) == str(model.plan)
    for tensor, average in zip(kit.local_tensors(model), kit.dense_average(model), strict=True):
        assert torch.equal(tensor.double(), average)
    # Averaging two independent draws would have narrowed the spread to 0.41.
    spread = kit.whole_tensors(model.state_dict())[kit.weight_key("rows")].std()
    assert spread == pytest.approx(3**-0.5, rel=0.05)


def test_replicas_start_identical_and_the_plan_is_left_alone():
    run_ranks(starts_identical, 4, "cpu")


@pytest.mark.gpu
def test_training_on_nccl_matches_a_single_process():
    checks = [(matches_reference, *case) for name, case in CASES.items() if name != "one rank"]
    checks += [(matches_reference, STRIDED, "adam", {"sync_every": 2})]
    checks += [(starts_identical,), (other_sharding_types,)]
    run_ranks(kit.run_all, 4, "cuda", checks, device="cuda")
