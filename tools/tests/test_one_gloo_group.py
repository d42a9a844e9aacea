"""The pipeline, checkpoint managers and `recsys train` share one gloo group."""

from unittest import mock

import torch
import torch.distributed as dist

from recsys_pipeline import TrainPipeline, _agreement
from recsys_sharding import CheckpointManager, ModelParallel2D
from recsys_tools.train.launch import _make_all_gather
from testkit import training
from testkit.ranks import run_once


def train_and_save(kind, folder):
    module, device, backend = training.Model(), torch.device(kind), dist.ProcessGroupGloo
    plan, sharders = training.make_plan(module, 2, device), training.make_sharders()
    model = ModelParallel2D(
        module, device=device, sharding_group_size=2, plan=plan, sharders=sharders
    )
    optimizer, groups = training.dense_optimizer(model), dist.get_pg_count()
    with mock.patch.object(backend, "__init__", counted(backend.__init__)):
        assert _make_all_gather([0, 1, 2, 3])(dist.get_rank()) == [0, 1, 2, 3]
        managers = [CheckpointManager(model, folder / name, background=True) for name in "ab"]
        pipeline = TrainPipeline(model, optimizer, device)
        for step, _ in enumerate(pipeline.train(training.make_batches(6))):
            managers[step % 2].save(step)  # Its thread's collectives overlap the next steps'.
        assert [manager.restore() for manager in managers] == [4, 5]
        assert backend.__init__.calls == 1
    assert sorted(ranks.size for ranks in _agreement._agreements.values()) == [2, 4]
    assert dist.get_pg_count() == groups


def counted(function):
    def wrapper(*args):
        wrapper.calls += 1
        return function(*args)

    wrapper.calls = 0
    return wrapper


def test_a_2d_job_with_background_saves_opens_one(tmp_path):
    run_once("cpu", 4, train_and_save, tmp_path)
