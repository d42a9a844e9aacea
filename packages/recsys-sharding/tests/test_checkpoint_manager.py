"""A run that a manager resumes equals an uninterrupted one, and retention keeps what it should."""

import os
import shutil
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler
from torchrec.distributed import sharding_plan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

from recsys_sharding import CheckpointManager, load_checkpoint, save_checkpoint
from recsys_sharding._checkpoint.files.paths import CheckpointPath

from . import kit


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


SCHEDULERS = {
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5),
    "sequential": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [
            lr_scheduler.LambdaLR(optimizer, lambda _: 0.3),
            lr_scheduler.CosineAnnealingLR(optimizer, 5),
        ],
        milestones=[3],
    ),
}


class Run:
    def __init__(self, model, path, schedule="exponential", **options):
        head = dict(model.module.head.named_parameters())
        dense = KeyedOptimizerWrapper(head, lambda params: torch.optim.Adam(params, lr=0.02))
        self.model, self.optimizer = model, CombinedOptimizer([model.fused_optimizer, dense])
        self.scheduler, self.position = SCHEDULERS[schedule](self.optimizer), Holder()
        objects = {"scheduler": self.scheduler, "position": self.position}
        self.manager = CheckpointManager(
            model, path, optimizer=self.optimizer, objects=objects, **options
        )

    def train(self, steps):
        losses = []
        for step in steps:
            losses.append(kit.train_step(self.model, self.optimizer, step))
            self.model.sync()
            self.scheduler.step()
            self.position.value = {dist.get_rank(): torch.tensor([step], device=self.model.device)}
        return losses


def resumes(kind, path, schedule):
    first = Run(kit.build(kind), path, schedule, keep=2, background=schedule == "sequential")
    assert first.manager.restore() is None
    first.manager.save(0)
    for step in (1, 2):
        first.train([step])
        first.manager.save(step)
    expected = first.train([3, 4, 5])
    first.manager.wait()
    assert sorted(os.listdir(path)) == ["step-000000001", "step-000000002"]
    # Here the ranks have other parameter groups.
    moved = {"narrow": sharding_plan.table_wise(1, compute_kernel="fused")}
    resumed = Run(kit.build(kind, plan=moved, seed=9), path, schedule)
    assert resumed.manager.restore() == 2
    (position,) = resumed.position.value.pop(dist.get_rank())
    assert (position, position.device) == (2, resumed.model.device)
    assert resumed.train([3, 4, 5]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_a_run_resumes_under_another_plan_with_its_scheduler(ranks, tmp_path, schedule):
    ranks.run(resumes, tmp_path, schedule)


def in_the_background(kind, path):
    model, may_write, mkdir = kit.build(kind), threading.Event(), CheckpointPath.mkdir
    manager, saved = CheckpointManager(model, path, background=True), kit.whole_state(model)
    with mock.patch.object(
        CheckpointPath, "mkdir", lambda self: may_write.wait(60) and mkdir(self)
    ):
        manager.save(1)
        kit.train_step(model, kit.dense_optimizer(model), 1)
        assert not os.listdir(path)
        dist.barrier()
        may_write.set()
        assert manager.restore() == 1
    torch.testing.assert_close(kit.whole_state(model), saved, rtol=0, atol=0)


def test_training_during_a_background_save_does_not_change_the_checkpoint(ranks, tmp_path):
    ranks.run(in_the_background, tmp_path)


def objects_on_three_ranks(kind, path):
    objects = {"same": Holder(), "own": Holder(), "later": Holder(), "loader": Holder()}
    objects["loader"].sampler = torch.utils.data.DistributedSampler(range(12))
    with kit.logged_messages() as messages:
        assert CheckpointManager(kit.build_bags(kind, [8]), path, objects=objects).restore() == 7
    return {name: str(holder.value) for name, holder in objects.items()}, messages


def objects_on_four_ranks(kind, path):
    objects = {"same": Holder([torch.ones(2), "a"]), "own": Holder(dist.get_rank() // 3)}
    objects["loader"] = Holder(2)
    CheckpointManager(kit.build_bags(kind, [8]), path, objects=objects).save(np.int64(7))


def test_on_another_number_of_ranks_only_state_that_all_shared_is_restored(gloo, three, tmp_path):
    gloo.run(objects_on_four_ranks, tmp_path)
    (values, messages), (others, _), _ = three.run(objects_on_three_ranks, tmp_path)
    left = dict.fromkeys(("own", "later", "loader"), "None")
    assert values == others == {"same": "[tensor([1., 1.]), 'a']", **left}
    assert messages == [
        "'later' is left as it is: the checkpoint has no state for it.",
        "'loader' is left as it is: each of 4 ranks saved its own state, and now there are 3.",
        "'own' is left as it is: each of 4 ranks saved its own state, and now there are 3.",
    ]


def beside_plain_checkpoints(kind, path):
    model = kit.build_bags(kind, [8])
    save_checkpoint(model, path / "1000")
    manager = CheckpointManager(model, path, keep=1)
    assert manager.restore() == 1000
    manager.save(1001)
    (path / "step-000001001/notes.txt").touch()
    manager.save(1002)
    assert sorted(os.listdir(path)) == ["1000", "step-000001001", "step-000001002"]
    assert os.listdir(path / "step-000001001") == ["notes.txt"]
    assert load_checkpoint(model, path).step == 1002
    assert load_checkpoint(model, path / "step-000001002").step == 1002


def test_it_reads_plain_checkpoints_and_removes_only_its_own_files(gloo, tmp_path):
    (path := tmp_path / "a [1]::b*").mkdir()
    gloo.run(beside_plain_checkpoints, path)


def beside_other_folders(kind, path):
    model, run = kit.build_bags(kind, [8]), path / "run"
    CheckpointManager(model, path / "archive").save(3)
    for name in ("step-1", "step-000000002"):
        save_checkpoint(model, run / name)
    if dist.get_rank() == 0:
        (run / "step-000000003").symlink_to(path / "archive/step-000000003")
        shutil.copytree(path / "archive/step-000000003", run / "step-000000000")
    dist.barrier()
    before = set(path.rglob("*"))
    manager = CheckpointManager(model, run, keep=1)
    assert manager.restore() == 3
    if dist.get_rank() == 0:
        (path / "archive/step-000000003/__0_0.distcp").write_bytes(b"")
    assert manager.restore() == 2
    with pytest.raises(ValueError, match="is a link"):
        manager.save(3)
    for step in (4, 5):
        manager.save(step)
    assert {file for file in path.rglob("*") if "step-000000005" not in file.parts} == before


def test_it_changes_no_folder_that_it_did_not_write(gloo, tmp_path):
    gloo.run(beside_other_folders, tmp_path)


def refusals(kind, path):
    model, is_odd = kit.build(kind), dist.get_rank() == 1
    for options, message in [
        ({"keep": 0}, "keep must be at least 1"),
        ({"objects": {"a": 1}}, "'a' needs state_dict"),
        ({"objects": {"a": kit.dense_optimizer(model)}}, "'a' is an optimizer"),
        ({"objects": {"a": Holder()} if is_odd else {}}, "disagree on the objects"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            CheckpointManager(model, path, **options)
    holder = Holder(np.ones(1) if is_odd else 1)
    manager = CheckpointManager(model, path, objects={"loader": holder})
    with pytest.raises(ValueError, match=r"'loader' holds .*numpy\.ndarray"):
        manager.save(5)
    holder.value = None
    manager.save(5)
    for step, message in [
        (5, "has a checkpoint of step 5"),
        (4, "of step 5"),
        (6 + is_odd, "disagree"),
    ]:
        with pytest.raises(ValueError, match=message):
            manager.save(step)
    assert os.listdir(path) == ["step-000000005"]


def test_arguments_that_would_lose_state_are_refused_on_every_rank(gloo, tmp_path):
    gloo.run(refusals, tmp_path)
