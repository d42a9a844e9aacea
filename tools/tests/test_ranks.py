"""Local ranks return their results, or end together with one error that names the cause."""

import contextlib
import multiprocessing
import os
import resource
import select
import signal
import tempfile
import time

import pytest
import torch
import torch.distributed as dist

from recsys_tools import ranks
from recsys_tools.errors import UserError
from recsys_tools.ranks import RankFailure, process_context, run_ranks


def sum_of_ranks(scale):
    total = torch.tensor(dist.get_rank() * scale)
    dist.all_reduce(total)
    return dist.get_rank(), total


def misbehave(how):
    """Rank 1 fails while rank 0 waits for it, so that rank 0 fails too."""
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "raise":
            raise ValueError("planted")
        if how == "refuse":
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # As on a full disk.
            raise UserError("fix the file")
        if how == "exit":
            os._exit(0)
        os.kill(os.getpid(), how)
    dist.barrier()


def test_results_come_back_in_rank_order():
    assert run_ranks(sum_of_ranks, 3, 10) == [(0, 30), (1, 30), (2, 30)]


@pytest.mark.parametrize(
    ("how", "kind", "message"),
    [
        ("raise", RankFailure, "(?s)^rank 1 failed:\nTraceback.*planted"),
        ("refuse", UserError, "^fix the file$"),
        ("exit", UserError, "^rank 1 died"),
        (signal.SIGKILL, UserError, "^rank 1 died"),
        (signal.SIGTERM, UserError, "^rank 1 died"),
    ],
)
def test_one_failure_ends_every_rank_and_is_named_as_the_cause(how, kind, message):
    earlier = set(multiprocessing.active_children())
    with pytest.raises(kind, match=message):
        run_ranks(misbehave, 2, how)
    assert set(multiprocessing.active_children()) <= earlier


def test_stuck_ranks_end_at_the_timeout():
    with pytest.raises(RankFailure, match=r"did not finish|timeout|[Tt]imed out"):
        run_ranks(time.sleep, 2, 60, timeout=0.3)


def keep_open(fifo):
    with open(fifo, "wb", buffering=0) as file:
        file.write(b".")
        time.sleep(60)


def launcher(fifo):
    """It forks its ranks, since a fork server of its own would take seconds to start."""
    ranks.process_context = lambda _: multiprocessing.get_context("fork")
    tempfile.tempdir = str(fifo.parent)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    with contextlib.suppress(KeyboardInterrupt):
        run_ranks(keep_open, 2, fifo)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_rank_outlives_its_launcher(how, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    process = process_context("cpu").Process(target=launcher, args=(fifo,))
    process.start()
    with open(fifo, "rb", buffering=0) as file:
        assert file.read(1) + file.read(1) == b".."
        os.kill(process.pid, how)
        assert select.select([file], [], [], 30)[0], "a rank still has the pipe open"
    process.join()
