import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torchrec.distributed import sharding_plan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recsys_sharding import load_checkpoint, save_checkpoint

from . import kit


def everything(model, dense):
    moments = {
        f"dense.{index}.{key}": value.cpu().clone()
        for index, state in enumerate(dense.state.values())
        for key, value in state.items()
    }
    return kit.whole_state(model) | moments


def save(kind, path):
    model = kit.build(kind, sync_every=100)
    dense = kit.dense_optimizer(model, torch.optim.Adam)
    for step in (1, 2):
        kit.train_step(model, dense, step)
    with kit.logged_messages() as messages:
        kit.assert_sync_gives_dense_average(
            model, lambda: save_checkpoint(model, path, optimizer=dense)
        )
    assert ["syncs them first" in message for message in messages] == [True]
    saved = everything(model, dense)
    with pytest.raises(FileExistsError, match="holds a checkpoint"):
        save_checkpoint(model, path)
    return saved, kit.train_step(model, dense, 3), kit.train_step(model, dense, 4)


@pytest.fixture(scope="module")
def checkpoints():
    return {}


@pytest.fixture
def saved(ranks, checkpoints, tmp_path_factory):
    """The path of a checkpoint of unsynced replicas, its contents, and each rank's next losses."""
    if ranks.kind not in checkpoints:
        path = tmp_path_factory.mktemp("checkpoint")
        results = ranks.run(save, path)
        checkpoints[ranks.kind] = path, results[0][0], [result[1:] for result in results]
    return checkpoints[ranks.kind]


def load(kind, path, expected, target):
    model = {
        "the same": lambda: kit.build(kind, seed=9),
        "another group size": lambda: kit.build(kind, 1, seed=9, fully_sharded=True),
        "another layout": lambda: kit.build(kind, seed=9, use_inter_host_allreduce=True),
        "stock 1D": lambda: kit.build_1d(kind, seed=9),
        "stock 2D": lambda: kit.build_stock(kind, seed=9),
    }[target]()
    dense = kit.dense_optimizer(model, torch.optim.Adam)
    kit.train_step(model, dense, 7)
    load_checkpoint(model, path, optimizer=dense)
    torch.testing.assert_close(everything(model, dense), expected, rtol=0, atol=0)
    losses = kit.train_step(model, dense, 3), kit.train_step(model, dense, 4)
    if target != "stock 1D":
        kit.assert_sync_gives_dense_average(model)
    return losses


def test_training_resumes_exactly(ranks, saved):
    path, expected, losses = saved
    assert ranks.run(load, path, expected, "the same") == losses


@pytest.mark.parametrize("target", ["another group size", "another layout", "stock 1D", "stock 2D"])
def test_it_loads_under(ranks, saved, target):
    ranks.run(load, *saved[:2], target)


def test_it_loads_under_another_world_size_on_the_cpu(saved, three):
    three.run(load, *saved[:2], "another group size")


def refusals(kind, path, expected):
    model = kit.build(kind, plan={"column_shards": 4}, seed=9)
    before = kit.flat(model)
    with pytest.raises(ValueError, match=r"columns.*cannot be resharded.*weights_only=True"):
        load_checkpoint(model, path)
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        load_checkpoint(model, path / "missing")
    with pytest.raises(ValueError, match="disagree on weights_only"):
        load_checkpoint(model, path, weights_only=dist.get_rank() == 1)
    older_release = mock.patch("recsys_sharding._checkpoint.save_load.FORMAT", 0)
    with older_release, pytest.raises(ValueError, match="has format 1"):
        load_checkpoint(model, path)
    assert torch.equal(before, kit.flat(model))
    load_checkpoint(model, path, weights_only=True)
    for name, value in kit.whole_state(model).items():
        assert not value.any() if "momentum" in name else torch.equal(value, expected[name])

    with pytest.raises(ValueError, match=r"this model's optimizer keeps.*weights_only=True"):
        load_checkpoint(kit.build(kind, optimizer="exact_adagrad"), path)
    with pytest.raises(ValueError, match=r"has no 'bags\.embedding_bags\.t0"):
        load_checkpoint(kit.build_bags(kind, [8]), path)
    model = kit.build(kind)
    with pytest.raises(ValueError, match="saved with Adam, so it has no state for Adagrad"):
        load_checkpoint(model, path, optimizer=kit.dense_optimizer(model, torch.optim.Adagrad))


def test_a_mismatch_is_refused_and_the_error_suggests_weights_only(ranks, saved):
    ranks.run(refusals, *saved[:2])


def plain_dcp(kind, path):
    """Point-wise state moves to any plan, with torch.distributed.checkpoint alone."""

    def state(model):
        return {"optimizer": model.fused_optimizer.state_dict(), "model": model.state_dict()}

    model = kit.build(kind, optimizer="exact_adagrad")
    kit.train_step(model, kit.dense_optimizer(model), 1)
    kit.assert_sync_gives_dense_average(model, model.fused_optimizer.state_dict)
    dcp.save(state(model), checkpoint_id=path)
    plan = {"column_shards": 4, "whole": sharding_plan.row_wise(compute_kernel="fused")}
    other = kit.build(kind, optimizer="exact_adagrad", plan=plan, seed=9)
    dcp.load(state(other), checkpoint_id=path)
    torch.testing.assert_close(kit.whole_state(other), kit.whole_state(model), rtol=0, atol=0)
    kit.train_step(other, kit.dense_optimizer(other), 2)
    kit.assert_sync_gives_dense_average(other)


def test_torch_distributed_checkpoint_works_directly(ranks, tmp_path):
    ranks.run(plain_dcp, tmp_path)


def state_dicts(kind):
    model = kit.build(kind)
    dense = kit.dense_optimizer(model)
    kit.train_step(model, dense, 1)
    expected = kit.whole_state(model)
    key = kit.weight_key("rows")
    gathered = torch.empty(403, 8, device=model.device) if dist.get_rank() == 1 else None
    model.state_dict()[key].gather(1, gathered)
    assert gathered is None or torch.equal(gathered.cpu(), expected[key])

    weights, fused = copy.deepcopy((model.state_dict(), model.fused_optimizer.state_dict()))
    kit.train_step(model, dense, 2)
    model.load_state_dict(weights)
    model.fused_optimizer.load_state_dict(fused)
    torch.testing.assert_close(kit.whole_state(model), expected, rtol=0, atol=0)


def test_state_dicts_gather_copy_and_load_as_under_1d(ranks):
    ranks.run(state_dicts)


def resumes(kind, path, fused):
    def build(seed):
        model = kit.build(kind, optimizer=fused, seed=seed)
        named = dict(in_backward_optimizer_filter(model.named_parameters()))
        dense = KeyedOptimizerWrapper(named, lambda parameters: torch.optim.Adam(parameters))
        return model, CombinedOptimizer([model.fused_optimizer, dense])

    model, optimizer = build(0)
    for step in (1, 2):
        kit.train_step(model, optimizer, step)
    save_checkpoint(model, path, optimizer=optimizer)
    resumed, its_optimizer = build(9)
    load_checkpoint(resumed, path, optimizer=its_optimizer)
    for step in (3, 4):
        assert kit.train_step(resumed, its_optimizer, step) == kit.train_step(
            model, optimizer, step
        )
    assert torch.equal(kit.flat(resumed), kit.flat(model))


def test_a_combined_optimizer_resumes(gloo, tmp_path):
    gloo.run(resumes, tmp_path, "exact_sgd")


@pytest.mark.gpu
def test_fused_adam_resumes_with_its_step_count(nccl, tmp_path):
    nccl.run(resumes, tmp_path, "adam")
