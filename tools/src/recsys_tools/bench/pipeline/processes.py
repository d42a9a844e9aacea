"""Runs each job in processes of its own: several warm up at once, and one is timed at a time.

Importing and compiling take far longer than timing, so jobs do them side by side. A job is a
generator that each of its ranks runs, and that this module resumes for each of three stages:

1. Import, and yield a `Memory`.
2. Warm up, beside as many other jobs as fit in that memory, and yield.
3. Measure while every other process waits, and yield the result.
"""

import contextlib
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from recsys_tools.errors import UserError
from recsys_tools.ranks import LocalGroup, killing_new_children, process_context

Key = TypeVar("Key")


class Memory(NamedTuple):
    """The bytes that all of a job's ranks will need, and the bytes that are free for them."""

    needed: int
    free: int


class Failure(NamedTuple):
    message: str


def run_jobs(
    stages: Callable[[Key], Iterator[object]],
    keys: Sequence[Key],
    *,
    ranks: int,
    device: str,
    at_once: int,
    timeout: float,
) -> Iterator[tuple[Key, list[Any] | Failure]]:
    """Run `stages(key)` for each key, and yield the key with its ranks' results or its failure.

    Args:
        stages: The generator function. It is pickled, and runs with the process group ready.
        keys: One for each job.
        ranks: The number of processes in each job.
        device: "cpu" for gloo, or "cuda" for NCCL.
        at_once: The most jobs whose processes exist at one time.
        timeout: The seconds after which a stage counts as hung, and its job is ended.
    """
    environment = dict(os.environ)
    if ranks > 1:  # A graph with collectives needs these queues, and CUDA reads this as it starts.
        environment.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    for start in range(0, len(keys), at_once):
        with tempfile.TemporaryDirectory() as folder, killing_new_children():
            waiting = []
            for key in keys[start : start + at_once]:
                store = Path(tempfile.mkdtemp(dir=folder))
                # So that what a job compiles is timed from cold.
                own = {"TORCHINDUCTOR_CACHE_DIR": str(store / "inductor")} | environment
                waiting.append(_Ranks(stages, key, LocalGroup(ranks, device, store, own, None)))
            _run_stage(waiting, timeout)
            while waiting:
                warm = _take_what_fits(waiting)
                _run_stage(warm, timeout)
                for job in warm:
                    _run_stage([job], timeout)
                    yield job.key, job.failure or job.answers
                _end(warm)  # Not earlier, since a process that exits disturbs the next one's times.


class _Ranks:
    """One job's processes, and what each of them yielded last."""

    def __init__(
        self, stages: Callable[[Any], Iterator[object]], key: Any, group: LocalGroup
    ) -> None:
        context = process_context(group.device)
        self.key = key
        self.answers: list[Any] = [None] * group.world_size
        self.failure: Failure | None = None
        self.pipes, self.processes = [], []
        for rank in range(group.world_size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_run_rank, args=(stages, key, group, rank, theirs))
            process.start()
            theirs.close()  # So that the process's death closes the pipe.
            self.pipes.append(ours)
            self.processes.append(process)

    def receive(self, rank: int) -> None:
        try:
            answer = self.pipes[rank].recv()
        except (EOFError, OSError):
            answer = Failure(f"rank {rank} died without a result; it may have run out of memory")
        if isinstance(answer, Failure):
            self.fail(answer)
        self.answers[rank] = answer

    def fail(self, failure: Failure) -> None:
        self.failure = failure
        _end([self])


def _run_rank(
    stages: Callable[[Any], Iterator[object]],
    key: object,
    group: LocalGroup,
    rank: int,
    pipe: Connection,
) -> None:
    """Run a stage for each message from the parent, which kills this process when it is done."""
    try:
        group.join(rank)
        answers = stages(key)
        while pipe.recv():
            pipe.send(next(answers))
    except BaseException as error:
        message = str(error) if isinstance(error, UserError) else traceback.format_exc()
        with contextlib.suppress(EOFError, OSError):
            pipe.send(Failure(message.strip()))
            pipe.recv()  # Exiting would make the other ranks fail too, and hide the cause.


def _run_stage(jobs: list[_Ranks], timeout: float) -> None:
    """Run the jobs' next stage side by side, until each has answered or failed."""
    busy = {
        pipe: (job, rank) for job in jobs if not job.failure for rank, pipe in enumerate(job.pipes)
    }
    for pipe in busy:
        with contextlib.suppress(OSError):  # `receive` reports a dead process.
            pipe.send(True)
    deadline = time.monotonic() + timeout
    while busy:
        ready = wait(list(busy), max(0, deadline - time.monotonic()))
        job, rank = busy.pop(next(pipe for pipe in busy if pipe in ready or not ready))
        if ready:
            job.receive(rank)
        else:
            job.fail(Failure(f"rank {rank} did not answer within {timeout:g} s; see --timeout"))
        busy = {pipe: owner for pipe, owner in busy.items() if not owner[0].failure}


def _take_what_fits(waiting: list[_Ranks]) -> list[_Ranks]:
    """Remove and return the first job, and the others that fit in memory beside it."""
    memory = {job: job.answers[0] for job in waiting if not job.failure}
    free = min((each.free for each in memory.values()), default=0)
    taken: list[_Ranks] = []
    for job in list(waiting):
        needed = memory[job].needed if job in memory else 0
        if needed <= free or not taken:
            free -= needed
            taken.append(job)
            waiting.remove(job)
    return taken


def _end(jobs: list[_Ranks]) -> None:
    processes = [process for job in jobs for process in job.processes]
    for process in processes:
        process.kill()
    for process in processes:
        process.join()
