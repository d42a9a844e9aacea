"""Start local ranks with torch's launcher, and join a process group.

A rank joins the same way whether `run_ranks` or torchrun started it: it reads torchrun's
environment variables. Only the store differs. Local ranks meet through a file, because torchrun's
TCP store listens on every network interface.
"""

import contextlib
import logging
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.context import ForkServerContext, SpawnContext
from multiprocessing.queues import SimpleQueue
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from recsys_tools.errors import UserError, naming_os_errors

if TYPE_CHECKING:  # Importing torch takes seconds, and `recsys --help` imports this module.
    from torch.distributed import Store
    from torch.multiprocessing.spawn import ProcessContext

Result = TypeVar("Result")

# NCCL refuses two ranks on one GPU unless they look like different hosts on a network.
_SHARED_GPU_ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_P2P_DISABLE": "1",
    "NCCL_SHM_DISABLE": "1",
}
_POLL_SECONDS = 0.05
# The peers of a killed rank fail too, and their failure may arrive just before news of its death.
_GRACE_SECONDS = 0.3
_EXIT_SECONDS = 10
_REPORTED_FAILURE = 70  # The exit status of a rank that has sent its exception to the launcher.
_MAX_MESSAGE_LENGTH = 12_000  # A message must fit the pipe, which is read after the rank exits.
_TEMPORARY_FOLDER_ERROR = "cannot write to TMPDIR"


class RankFailure(RuntimeError):
    """A rank raised an unexpected exception, or ran out of time."""


@dataclass(frozen=True)
class LocalGroup:
    """A process group on this host's loopback interface.

    Attributes:
        world_size: The number of ranks.
        device: "cpu" for gloo, or "cuda" for NCCL.
        folder: An empty temporary folder, for the store.
        environment: The ranks' environment. A fork server's own may be out of date.
        timeout: The timeout of collectives in seconds, or None for torch's default.
    """

    world_size: int
    device: str
    folder: Path
    environment: dict[str, str]
    timeout: float | None

    def join(self, rank: int) -> None:
        """Make this child process `rank` of the default process group. Collective."""
        threading.Thread(target=end_with_parent, daemon=True).start()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C the launcher ends its ranks.
        os.environ.clear()
        os.environ.update(self.environment, GLOO_SOCKET_IFNAME="lo")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
        os.environ.update(WORLD_SIZE=str(self.world_size), LOCAL_WORLD_SIZE=str(self.world_size))
        if self.device == "cpu":
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # As in the fork server.
        import torch
        import torch.distributed as dist
        from tqdm import tqdm

        # Compiling uses tqdm, whose own lock is a semaphore that a killed rank would leak.
        tqdm.set_lock(threading.RLock())
        torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // self.world_size))
        store = dist.FileStore(str(self.folder / "store"), self.world_size)
        _init_process_group(self.device, store, self.timeout)


def run_ranks(
    function: Callable[..., Result],
    world_size: int,
    *args: object,
    device: str = "cpu",
    timeout: float | None = 120.0,
) -> list[Result]:
    """Call `function(*args)` on new local ranks, and return the results in rank order.

    The first failure ends all ranks, and so does the end of this process.

    Args:
        function: Runs with the default process group ready. It is pickled, like its result.
        world_size: The number of ranks.
        args: The arguments of `function`, which are the same on every rank.
        device: "cpu" for gloo, or "cuda" for NCCL.
        timeout: The time limit of the call in seconds, or None for no limit.

    Raises:
        UserError: A rank raised one, or was killed.
        RankFailure: A rank raised any other exception, or the time ran out.
    """
    context = process_context(device)
    import torch.multiprocessing

    # It would log a warning for each rank that it ends.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    failures: SimpleQueue[Exception] = context.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder, killing_new_children():
        group = LocalGroup(world_size, device, Path(folder), dict(os.environ), timeout)
        # Large arguments would fill the pipe to a new rank, and the ranks would start one by one.
        with naming_os_errors(_TEMPORARY_FOLDER_ERROR):
            (group.folder / "call").write_bytes(pickle.dumps((function, args)))
        with _blocking_sigint():
            launched = torch.multiprocessing.start_processes(
                _run_rank,
                (group, failures),
                world_size,
                join=False,
                start_method=context.get_start_method(),
            )
        _wait_for_results(launched, group, failures)
        for process in launched.processes:  # They flush their buffered output as they exit.
            process.join(_EXIT_SECONDS)
        return [pickle.loads(_result_path(group, rank).read_bytes()) for rank in range(world_size)]


def process_context(device: str) -> SpawnContext | ForkServerContext:
    """Return the multiprocessing context that starts ranks for `device`."""
    if device != "cpu":
        return multiprocessing.get_context("spawn")
    # Importing TorchRec takes seconds, so CPU ranks fork from a server that imports it once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["recsys_tools.preload"])
    multiprocessing.forkserver.ensure_running()  # It imports while the caller does.
    return context


@contextlib.contextmanager
def killing_new_children() -> Iterator[None]:
    """When the block ends, kill the child processes that it started and that are still alive."""
    earlier = set(multiprocessing.active_children())
    try:
        yield
    finally:
        children = set(multiprocessing.active_children()) - earlier
        for child in children:
            child.kill()
        for child in children:
            child.join()


def end_with_parent() -> None:
    """Wait for the parent process to end, then kill this one. Run it in a daemon thread.

    torch's launcher asks Linux for a signal instead. That misses a rank started by a fork server,
    since the server is its real parent and lives as long as any rank does.
    """
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def _blocking_sigint() -> Iterator[None]:
    """New ranks inherit the mask, so Ctrl-C during their imports prints no tracebacks."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _run_rank(rank: int, group: LocalGroup, failures: "SimpleQueue[Exception]") -> None:
    import torch.distributed as dist

    try:
        group.join(rank)
        function, args = pickle.loads((group.folder / "call").read_bytes())
        result, partial = pickle.dumps(function(*args)), group.folder / f"partial-{rank}"
        with naming_os_errors(_TEMPORARY_FOLDER_ERROR):
            partial.write_bytes(result)
            partial.rename(_result_path(group, rank))
    except BaseException as error:
        # Not through a file, since the error may be that the disk is full.
        if isinstance(error, UserError):
            failures.put(UserError(str(error)[:_MAX_MESSAGE_LENGTH]))
        else:
            trace = traceback.format_exc()[-_MAX_MESSAGE_LENGTH:]
            failures.put(RankFailure(f"rank {rank} failed:\n{trace}"))
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(_REPORTED_FAILURE)  # A normal exit can wait for peers that are in a collective.
    while _unfinished_ranks(group):  # They may still need this rank's connections.
        time.sleep(_POLL_SECONDS)
    if dist.is_initialized():
        dist.destroy_process_group()


def _wait_for_results(
    launched: "ProcessContext", group: LocalGroup, failures: "SimpleQueue[Exception]"
) -> None:
    """Wait until every rank has a result. Otherwise raise the root cause, not a peer's error."""
    from torch.multiprocessing.spawn import ProcessException

    started, first_to_fail = time.monotonic(), None
    while True:
        try:
            launched.join(_POLL_SECONDS, _GRACE_SECONDS)
        except ProcessException as error:  # torch has ended the other ranks.
            first_to_fail = error.error_index
        statuses = [process.exitcode for process in launched.processes]
        if not (unfinished := _unfinished_ranks(group)):
            return
        if first_to_fail is not None or 0 in statuses:
            break
        if group.timeout is not None and time.monotonic() - started > group.timeout:
            raise RankFailure(f"ranks {unfinished} did not finish within {group.timeout} s")
    failure = None if failures.empty() else failures.get()  # The first that any rank sent.
    # A dead rank makes its peers raise, so it is the cause unless a rank refused the user's input.
    # SIGTERM is how torch ends the peers, so it counts as a death only in the first rank to fail.
    not_deaths = (None, _REPORTED_FAILURE, -signal.SIGTERM)
    dead = [rank for rank, status in enumerate(statuses) if status not in not_deaths]
    if first_to_fail is not None and (statuses[first_to_fail] == -signal.SIGTERM or not failure):
        dead = [first_to_fail]
    if isinstance(failure, UserError) or (failure and not dead):
        raise failure
    raise UserError(f"rank {dead[0]} died without a result; it may have run out of memory")


def _result_path(group: LocalGroup, rank: int) -> Path:
    return group.folder / f"result-{rank}"


def _unfinished_ranks(group: LocalGroup) -> list[int]:
    return [rank for rank in range(group.world_size) if not _result_path(group, rank).exists()]


@contextlib.contextmanager
def single_rank_group(device: str) -> Iterator[None]:
    """Make this process the only rank of the default process group, until the block ends."""
    import torch
    import torch.distributed as dist

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if device == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(0)
    dist.init_process_group(_backend(device), store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def under_torchrun() -> bool:
    """Return whether torchrun started this process."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR"))


def torchrun_world_size(ranks: int | None) -> int:
    """Return torchrun's number of ranks. Raise if `ranks`, the value of `--ranks`, differs."""
    if ranks not in (None, started := int(os.environ["WORLD_SIZE"])):
        raise UserError(f"torchrun has started {started} rank(s) already; leave out --ranks")
    return started


@contextlib.contextmanager
def torchrun_group(device: str) -> Iterator["Store"]:
    """Join the ranks that torchrun started in the default process group. Collective.

    Yields a store whose keys survive when torchrun restarts the ranks.
    """
    import torch.distributed as dist

    store, _, world_size = next(dist.rendezvous("env://"))
    store = dist.PrefixStore("recsys", store)
    # The keys of an earlier attempt are still there, with the addresses of ranks that are dead.
    attempt = _agree_on_attempt(store, world_size)
    _init_process_group(device, dist.PrefixStore(f"attempt {attempt}", store))
    yield store
    # Not after an error: this can wait for the other ranks, which torchrun ends once we exit.
    dist.destroy_process_group()


def _agree_on_attempt(store: "Store", world_size: int) -> int:
    """Return a number that all living ranks agree on, and that no earlier ranks had.

    TORCHELASTIC_RESTART_COUNT will not do: each host counts its own failures, and none counts a
    restart for a host that joins. So the number is that of all arrivals so far. Each waiting rank
    confirms it whenever it grows, and a rank that died while it waited confirms no more.
    """
    timeout = store.timeout  # type: ignore[attr-defined]  # torch's stubs omit it.
    deadline = time.monotonic() + timeout.total_seconds()
    attempt, is_new = store.add("arrivals", 1), True
    while (present := store.add(f"confirmed {attempt}", int(is_new))) < world_size:
        if time.monotonic() > deadline:
            raise UserError(
                f"only {present} of {world_size} ranks have started; see the other hosts"
            )
        time.sleep(2 * _POLL_SECONDS)
        latest = store.add("arrivals", 0)
        attempt, is_new = latest, latest != attempt
    return attempt


def _init_process_group(device: str, store: "Store", timeout: float | None = None) -> None:
    """Select this rank's GPU and join the default group, as torchrun's variables describe it."""
    import torch
    import torch.distributed as dist

    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if device == "cuda":
        local_rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if gpus < int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)) == world_size:
            os.environ.update(_SHARED_GPU_ENVIRONMENT, NCCL_HOSTID=f"rank{rank}")
        torch.cuda.set_device(local_rank % gpus)
    dist.init_process_group(
        _backend(device),
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=None if timeout is None else timedelta(seconds=timeout),
    )


def _backend(device: str) -> str:
    return "nccl" if device == "cuda" else "gloo"
