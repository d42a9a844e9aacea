"""Run one function on several local ranks, for commands, benchmarks and tests."""

import contextlib
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Future, ProcessPoolExecutor, wait
from datetime import timedelta
from multiprocessing.process import BaseProcess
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
# The peers of a rank that is killed fail too, and may be heard of a moment before it is.
_SECONDS_TO_NOTICE_A_DEATH = 0.3
_SECONDS_TO_EXIT = 10


class RankFailure(RuntimeError):
    """A rank raised, died or ran out of time."""

    def __init__(self, message: str, user_error: str | None = None) -> None:
        super().__init__(message)
        self.user_error = user_error  # One line for the user, unless the fault is a bug.


class LocalRanks:
    """Processes with a default process group on loopback: gloo for "cpu", NCCL for "cuda".

    Each is the one worker of its own executor, which carries its calls and notices its death.
    """

    def __init__(self, world_size: int, device: str, timeout: float | None) -> None:
        self.processes: list[BaseProcess] = []
        self._timeout = timeout
        self._folder = tempfile.TemporaryDirectory()
        context = process_context(device)
        self._executors = [ProcessPoolExecutor(1, context) for _ in range(world_size)]
        setup = (world_size, device, f"{self._folder.name}/store", dict(os.environ), timeout)
        try:
            joined = []
            for rank, executor in enumerate(self._executors):
                others = set(multiprocessing.active_children())
                joined.append(executor.submit(_call, pickle.dumps((_join_group, (rank, *setup)))))
                self.processes += set(multiprocessing.active_children()) - others
            self._collect(joined)
        except BaseException:
            self.kill()
            raise

    def submit(self, function: Callable[..., Any], *args: Any) -> list[Future[bytes]]:
        """Start `function(*args)` on every rank."""
        call = pickle.dumps((function, args))
        return [executor.submit(_call, call) for executor in self._executors]

    def run(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        """Each rank's result of `function(*args)`, or a `RankFailure` as soon as one fails."""
        return self._collect(self.submit(function, *args))

    def finish(self) -> None:
        """Let the ranks exit by themselves, so that they flush what they have buffered."""
        wait(self.submit(_leave_group), _SECONDS_TO_EXIT)
        for executor in self._executors:
            executor.shutdown(wait=False)
        for process in self.processes:
            process.join(_SECONDS_TO_EXIT)

    def kill(self) -> None:
        for process in self.processes:
            process.kill()
        for executor in self._executors:
            executor.shutdown()
        self._folder.cleanup()

    def _collect(self, calls: list[Future[bytes]]) -> list[Any]:
        done, waiting = wait(calls, self._timeout, FIRST_EXCEPTION)
        if failures := [error for call in calls if call in done and (error := call.exception())]:
            wait(waiting, _SECONDS_TO_NOTICE_A_DEATH)
            for rank, call in enumerate(calls):
                if call.done() and isinstance(call.exception(), BrokenExecutor):
                    died = f"rank {rank} died without a result"
                    raise RankFailure(died, f"{died}; it may have run out of memory")
            raise failures[0] from None
        if waiting:
            stuck = [rank for rank, call in enumerate(calls) if call in waiting]
            raise RankFailure(f"ranks {stuck} did not finish within {self._timeout} s")
        return [pickle.loads(call.result()) for call in calls]


def run_ranks(
    function: Callable[..., Result],
    world_size: int,
    *args: Any,
    device: str = "cpu",
    timeout: float | None = 120.0,
) -> list[Result]:
    """Call `function(*args)` on new `LocalRanks` and return each one's result.

    The first failure, or `timeout` seconds, ends them all.
    """
    ranks = LocalRanks(world_size, device, timeout)
    try:
        results = ranks.run(function, *args)
        ranks.finish()
        return results
    finally:
        ranks.kill()


@contextlib.contextmanager
def passing_on_user_errors() -> Iterator[None]:
    """Raise a rank's failure as a `UserError`, unless it is a bug."""
    try:
        yield
    except RankFailure as failure:
        if failure.user_error:
            raise UserError(failure.user_error) from None
        raise


def process_context(device: str) -> Any:
    if device != "cpu":
        return multiprocessing.get_context("spawn")
    # Importing TorchRec takes seconds, so ranks fork from a server that did it once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["recsys_tools.preload"])
    return context


def backend_for(device: str) -> str:
    return "nccl" if device == "cuda" else "gloo"


def choose_gpu(rank: int, local_rank: int, local_ranks: int, world_size: int) -> None:
    """Set this rank's current device. On one host, ranks may outnumber the GPUs."""
    import torch

    if torch.cuda.device_count() < local_ranks == world_size:
        os.environ.update(_SHARED_GPU_ENVIRONMENT, NCCL_HOSTID=f"rank{rank}")
    torch.cuda.set_device(local_rank % torch.cuda.device_count())


def end_with_parent() -> None:
    """A child must not go on working, or writing, after `kill -9` of its launcher."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


def _call(call: bytes) -> bytes:
    """Plain pickles go in and out, since an executor's would put tensors in shared memory."""
    try:
        function, args = pickle.loads(call)
        return pickle.dumps(function(*args))
    except BaseException as error:
        message = f"rank {os.environ['RANK']} failed:\n{traceback.format_exc()}"
        raise RankFailure(message, str(error) if isinstance(error, UserError) else None) from None


def _join_group(
    rank: int,
    world_size: int,
    device: str,
    store_path: str,
    environment: dict[str, str],
    timeout: float | None,
) -> None:
    threading.Thread(target=end_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the launcher ends its ranks.
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # As in the server that it forked from.
    import torch
    import torch.distributed as dist

    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // world_size))
    if device == "cuda":
        choose_gpu(rank, rank, world_size, world_size)
    dist.init_process_group(
        backend_for(device),
        store=dist.FileStore(store_path, world_size),
        rank=rank,
        world_size=world_size,
        timeout=None if timeout is None else timedelta(seconds=timeout),
    )


def _leave_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()
