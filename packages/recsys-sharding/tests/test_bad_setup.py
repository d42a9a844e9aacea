import contextlib
import os
import signal
import time
from concurrent.futures import BrokenExecutor, wait
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints

from recsys_sharding import ModelParallel2D
from testkit.ranks import Ranks

from . import kit


def refused(kind):
    odd = dist.get_rank() == 2

    def check(message, module=None, error=ValueError, **options):
        options = {"device": kit.my_device(kind), "sharding_group_size": 2} | options
        with pytest.raises(error, match=message):
            ModelParallel2D(module or kit.Model(), **options)

    def plan(size=2, **overrides):
        return kit.make_plan(kit.Model(), size, kind, **overrides)

    check(r"3 does not divide the world size 4; choose from \[1, 2, 4\]", sharding_group_size=3)
    check("3 does not divide", sharding_group_size=3 if odd else 2)
    check("positive integer, not 0", sharding_group_size=0)
    check("sync_every must be a positive integer", sync_every=0.5)
    check("must be a CPU or a CUDA device", device="meta")
    check(
        "has no backend for device cpu" if kind == "cuda" else "CUDA device|no backend",
        device="cpu" if kind == "cuda" else "cuda:99",
    )
    check(r"hook\(group, tensors\)", error=TypeError, all_reduce_hook=lambda tensors: None)

    check("plan for one sharding group", plan=plan(4))
    check("over 1 ranks", plan=plan(1))
    check("must be a ShardingPlan", error=TypeError, plan=plan().plan)
    resized = kit.POOLED | {"whole": (999, 8, ["a", "b"])}
    check(r"takes table 'whole' to be \[301, 8\]", kit.Model(resized), plan=plan())

    def pooling(factor):
        return {"rows": ParameterConstraints(pooling_factors=[factor])}

    check("pass them or plan, not both", plan=plan(), batch_size=8)
    check("pass them or plan, not both", plan=plan(), constraints=pooling(1))
    check("batch_size must be a positive integer", batch_size=0)
    check("constraints name table 'rowz'", constraints={"rowz": ParameterConstraints()})
    check("to ParameterConstraints", error=TypeError, constraints={"rows": "row_wise"})
    check("disagree on batch_size", batch_size=8 + odd)
    check("disagree on the constraints for table 'rows'", constraints=pooling(1 + odd))

    check("disagree on sharding_group_size.*rank 2 has 4", sharding_group_size=4 if odd else 2)
    check("disagree on fully_sharded", fully_sharded=odd)
    check("disagree on sync_every", sync_every=1 + odd)
    check("disagree on whether a plan is given", plan=plan() if odd else None)
    check("disagree on the plan for table 'columns'", plan=plan(column_shards=4 if odd else 2))
    check("disagree on parameter .*whole", kit.Model(resized) if odd else None)
    check("disagree on the fused_params", sharders=kit.make_sharders(weight_decay=odd / 10))

    # FBGEMM itself refuses these only on the ranks that hold the table.
    narrow = kit.Model(kit.POOLED | {"narrow": (9, 6, ["d"])})
    check("multiple of 4", narrow, plan=kit.make_plan(narrow, 2, kind))
    misspelt = EmbeddingBagCollectionSharder(fused_params={"learning_rat": 1})
    check("FBGEMM refuses.*learning_rat", sharders=[misspelt])
    if kind == "cpu":
        check("not supported in CPU mode", sharders=kit.make_sharders("adam"))
    unfused = plan(tiny=sharding_plan.table_wise(1, compute_kernel="dense"))
    check("needs compute_kernel='fused', but table 'tiny'", plan=unfused, fully_sharded=True)

    model = kit.build(kind)
    check("sharded already", model.module)
    kit.train_step(model, kit.dense_optimizer(model), 1)
    kit.assert_sync_gives_dense_average(model)


def test_bad_setups_raise_on_every_rank_and_leave_the_world_usable(ranks):
    ranks.run(refused)


def test_a_process_group_is_needed():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ModelParallel2D(torch.nn.Linear(1, 1), device="cpu", sharding_group_size=1)


def lose_a_rank(kind, how, timeout):
    dist.barrier()  # so that a slow start does not count against the timeout
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))
    model = kit.build(kind)
    dense = kit.dense_optimizer(model)
    for step in range(3):
        kit.train_step(model, dense, step)
        if step == 1 and dist.get_rank() == 3:
            os.kill(os.getpid(), how)
        model.sync()


@pytest.mark.parametrize(
    ("kind", "signals"),
    [
        ("cpu", [signal.SIGKILL, signal.SIGSTOP]),
        pytest.param("cuda", [signal.SIGKILL], marks=pytest.mark.gpu),
    ],
    ids=["cpu", "cuda"],
)
def test_a_lost_rank_ends_the_others_with_an_error(kind, signals, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "500")
    with contextlib.ExitStack() as stack:  # A world for each signal, so their timeouts overlap.
        worlds = [stack.enter_context(Ranks(kind, 4)) for _ in signals]
        processes = [ranks.processes for ranks in worlds]
        calls = [r.submit(lose_a_rank, how, 8) for r, how in zip(worlds, signals, strict=True)]
        for world_calls, world_processes in zip(calls, processes, strict=True):
            for call, process in zip(world_calls[:3], world_processes, strict=False):
                assert_ends_with_an_error(call, process)


def assert_ends_with_an_error(call, process):
    assert wait([call], 100).done, "a rank hangs"
    if isinstance(call.exception(), BrokenExecutor):  # NCCL's watchdog aborts the process
        while process.exitcode is None:  # its executor's thread collects the status
            time.sleep(0.05)
        assert process.exitcode == -signal.SIGABRT
    else:
        error = str(call.exception())
        assert "in lose_a_rank\n    model = " not in error
        assert "in lose_a_rank" in error
