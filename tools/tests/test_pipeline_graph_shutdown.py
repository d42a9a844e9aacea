"""A job ends, however it ends, while a live CUDA graph has captured NCCL's collectives."""

import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist

import recsys_kernels
from recsys_pipeline import TrainPipeline
from recsys_sharding import ModelParallel2D
from recsys_tools.ranks import LocalGroup
from testkit import training as kit

live_pipelines = []


def destroy_the_world(_model):
    dist.destroy_process_group()


def abort_the_world(_model):
    dist.distributed_c10d._abort_process_group()


def destroy_the_sharding_group(model):
    dist.destroy_process_group(model.module.bags._env.sharding_pg)


def leave_the_groups_open(_model):
    pass


def raise_an_error(_model):
    raise RuntimeError("the job fails")


def train_and_end(end, group, rank):
    group.join(rank)
    device = torch.device("cuda", torch.cuda.current_device())
    module = kit.Model()
    plan, sharders = kit.make_plan(module, 2, device), kit.make_sharders()
    model = ModelParallel2D(
        module, device=device, sharding_group_size=2, plan=plan, sharders=sharders
    )
    recsys_kernels.accelerate(model)
    pipeline = TrainPipeline(model, kit.dense_optimizer(model), device, cuda_graphs=True)
    live_pipelines.append(pipeline)
    list(pipeline.train(kit.make_batches(6)))
    assert (pipeline.report().lookups_in_graph, pipeline.report().outside_graph) == (True, {})
    dist.barrier()
    torch.cuda.synchronize()
    (group.folder / f"{rank}.trained").touch()
    end(model)


@pytest.mark.gpu
def test_no_ending_hangs(tmp_path):
    sizes = dict.fromkeys(
        [destroy_the_world, abort_the_world, leave_the_groups_open, raise_an_error], 2
    )
    sizes[destroy_the_sharding_group] = 4
    context = multiprocessing.get_context("spawn")
    ranks = {}
    for end, size in sizes.items():
        (folder := tmp_path / end.__name__).mkdir()
        group = LocalGroup(size, "cuda", folder, dict(os.environ), None)
        for rank in range(size):
            process = context.Process(target=train_and_end, args=(end, group, rank))
            ranks[end.__name__, rank] = process
    deadline = time.monotonic() + 150
    try:
        for process in ranks.values():  # All jobs at once, since each is slow to start.
            process.start()
        for process in ranks.values():
            process.join(max(deadline - time.monotonic(), 0))
        statuses = {key: process.exitcode for key, process in ranks.items()}
    finally:
        for process in ranks.values():
            if process.is_alive():
                process.kill()
    assert len(list(tmp_path.glob("*/*.trained"))) == len(ranks), statuses
    assert statuses == {(name, rank): int(name == "raise_an_error") for name, rank in ranks}
