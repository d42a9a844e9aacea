"""Run one function on several local ranks, for commands, benchmarks and tests."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from recsys_tools.errors import UserError

Result = TypeVar("Result")

# NCCL refuses two ranks on one GPU unless they look like different hosts on a network.
_SHARED_GPU_ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
}


class RankFailure(RuntimeError):
    """A rank raised, died or ran out of time."""

    def __init__(self, message: str, user_error: str | None = None) -> None:
        super().__init__(message)
        self.user_error = user_error  # One line for the user, unless the fault is a bug.


def run_ranks(
    function: Callable[..., Result],
    world_size: int,
    *args: Any,
    device: str = "cpu",
    timeout: float | None = 120.0,
) -> list[Result]:
    """Call `function(*args)` in `world_size` processes and return each one's result.

    Each process has a default process group on loopback: gloo for "cpu", NCCL for "cuda", with
    its current device set. The first failure, or `timeout` seconds, ends them all.
    """
    context = process_context(device)
    call = pickle.dumps((function, args))
    with tempfile.TemporaryDirectory() as folder:
        processes, pipes = [], []
        try:
            for rank in range(world_size):
                receiver, sender = context.Pipe(duplex=False)
                setup = (rank, world_size, device, f"{folder}/store", dict(os.environ), timeout)
                process = context.Process(target=_run_rank, args=(call, sender, *setup))
                process.start()
                sender.close()
                processes.append(process)
                pipes.append(receiver)
            results = _collect(pipes, timeout)
            for process in processes:
                process.join(10)
            return results
        finally:
            for process in processes:
                process.kill()
                process.join()


@contextlib.contextmanager
def passing_on_user_errors() -> Iterator[None]:
    """Raise a rank's failure as a `UserError`, unless it is a bug."""
    try:
        yield
    except RankFailure as failure:
        if failure.user_error:
            raise UserError(failure.user_error) from None
        raise


def under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def torchrun_world_size(ranks: int | None) -> int:
    """The number of ranks that torchrun started, which `--ranks` must not contradict."""
    if ranks not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise UserError(f"torchrun has started {started} rank(s) already; leave out --ranks")
    return started


def process_context(device: str) -> Any:
    if device != "cpu":
        return multiprocessing.get_context("spawn")
    # Importing TorchRec takes seconds, so ranks fork from a server that did it once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["recsys_tools.preload"])
    return context


def choose_gpu(rank: int, local_rank: int, local_ranks: int, world_size: int) -> None:
    """Set this rank's current device. On one host, ranks may outnumber the GPUs."""
    import torch

    if torch.cuda.device_count() < local_ranks == world_size:
        os.environ.update(_SHARED_GPU_ENVIRONMENT, NCCL_HOSTID=f"rank{rank}")
    torch.cuda.set_device(local_rank % torch.cuda.device_count())


def _end_with_parent() -> None:
    """A rank must not go on training, or writing, after `kill -9` of its launcher."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


def _collect(pipes: list[Connection], timeout: float | None) -> list[Any]:
    deadline = None if timeout is None else time.monotonic() + timeout
    results: dict[int, Any] = {}
    while waiting := [rank for rank in range(len(pipes)) if rank not in results]:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        ready = wait([pipes[rank] for rank in waiting], left)
        if not ready:
            raise RankFailure(f"ranks {waiting} did not finish within {timeout} s")
        for rank in (rank for rank in waiting if pipes[rank] in ready):
            try:
                succeeded, results[rank] = pickle.loads(pipes[rank].recv_bytes())
            except EOFError:
                died = f"rank {rank} died without a result"
                raise RankFailure(died, f"{died}; it may have run out of memory") from None
            if not succeeded:
                trace, user_error = results[rank]
                raise RankFailure(f"rank {rank} failed:\n{trace}", user_error)
    return [results[rank] for rank in range(len(pipes))]


def _run_rank(
    call: bytes,
    pipe: Connection,
    rank: int,
    world_size: int,
    device: str,
    store_path: str,
    environment: dict[str, str],
    timeout: float | None,
) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the launcher ends its ranks.
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # As in the server that it forked from.
    try:
        import torch
        import torch.distributed as dist

        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // world_size))
        if device == "cuda":
            choose_gpu(rank, rank, world_size, world_size)
        dist.init_process_group(
            "nccl" if device == "cuda" else "gloo",
            store=dist.FileStore(store_path, world_size),
            rank=rank,
            world_size=world_size,
            timeout=None if timeout is None else timedelta(seconds=timeout),
        )
        function, args = pickle.loads(call)
        pipe.send_bytes(pickle.dumps((True, function(*args))))
    except BaseException as error:
        user_error = str(error) if isinstance(error, UserError) else None
        pipe.send_bytes(pickle.dumps((False, (traceback.format_exc(), user_error))))
        return
    if dist.is_initialized():
        dist.destroy_process_group()
