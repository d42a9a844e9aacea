"""The kernels' Lightning page runs on two ranks, and trains as a plain loop on FBGEMM does."""

import copy
import os
from unittest import mock

import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from recsys_kernels import accelerate
from testkit import ROOT
from testkit.ranks import run_once

from .markdown_examples import code_blocks
from .test_kernels_torchrec import local_tensors

PAGE = ROOT / "packages/recsys-kernels/docs/lightning.md"


def train_without_lightning(page, initial_state, epochs=1, accumulate=1):
    task = page["ClickTask"]()
    task.model = DistributedModelParallel(page["ClickModel"](), device=torch.device("cpu"))
    task.model.load_state_dict(initial_state)
    optimizer, batches = task.configure_optimizers(), list(page["batches"]) * epochs
    for start in range(0, len(batches), accumulate):
        parts = [
            (ids.values(), ids.lengths(), clicks) for ids, clicks in batches[start:][:accumulate]
        ]
        values, lengths, clicks = map(torch.cat, zip(*parts, strict=True))
        optimizer.zero_grad()
        task.model(KeyedJaggedTensor(["item"], values, lengths=lengths), clicks).backward()
        optimizer.step()
    return local_tensors(task.model.state_dict())


def run_page(_kind, folder):
    def remember_and_accelerate(model):
        initial_states.append(copy.deepcopy(model.state_dict()))
        reports.append(accelerate(model))

    os.chdir(folder)
    # With these, Lightning takes the ranks for torchrun's and starts none of its own.
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # Unused: the group exists.
    page, initial_states, reports = {}, [], []
    with mock.patch("recsys_kernels.accelerate", remember_and_accelerate):
        exec("\n".join(code_blocks(PAGE, "python")), page)

    assert page["task"].trainer.world_size == dist.get_world_size()
    for name, initial_state, options in (
        ("task", initial_states[0], {}),
        ("accumulating", initial_states[1], {"accumulate": 4}),
        ("resumed", initial_states[2], {"epochs": 2}),
    ):
        expected = train_without_lightning(page, initial_state, **options)
        actual = local_tensors(page[name].model.state_dict())
        torch.testing.assert_close(
            actual, expected, rtol=1e-4, atol=1e-5, msg=f"{name}: {{}}".format
        )
    return {table for report in reports for table in report.switched}


def test_training_accumulating_and_resuming_match_a_plain_loop(tmp_path):
    assert set.union(*run_once("cpu", 2, run_page, tmp_path)) == {"item"}
