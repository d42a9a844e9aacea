"""Running work on other cores: in processes where it is mostly Python, and otherwise in threads."""

import contextlib
import itertools
import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from pathlib import Path
from typing import TypeVar

import numpy as np

from recsys_tools.data.spool import explaining_write_errors, temporary_file
from recsys_tools.errors import UserError
from recsys_tools.ranks import end_with_parent, killing_new_children

Item = TypeVar("Item")
Result = TypeVar("Result")

# Each takes about 100 MB, and disks seldom keep up with more.
_MOST_WORKERS = 64


def cores() -> int:
    """Return how many worker processes to use at most."""
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def keep_freed_memory() -> None:
    """Make glibc reuse large blocks of memory instead of giving them back to the system.

    Each new block would cost page faults. Once glibc has freed a block of some size, up to 32 MiB,
    it keeps all smaller ones for reuse.
    """
    np.empty(31 << 20, np.uint8)


@contextlib.contextmanager
def processes(count: int) -> Iterator[ProcessPoolExecutor]:
    """Yield a pool of `count` processes, and kill them when the block ends.

    They are forked on entry, so they need no imports. Raises `UserError` if one of them dies.
    """
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker)
    try:
        with killing_new_children():
            pool.submit(int).result()  # The first task forks them all.
            yield pool
    except BrokenExecutor:
        raise UserError(
            "a process that read the files died; it may have run out of memory"
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def submit_through_file(
    pool: Executor, function: Callable[..., Result], *args: object
) -> Future[Result]:
    """Do `pool.submit(function, *args)`, passing the arguments through a temporary file.

    The pool's single pipe is slow for megabytes of arguments.
    """
    with contextlib.ExitStack() as stack, explaining_write_errors(""):
        path = stack.enter_context(temporary_file())
        Path(path).write_bytes(pickle.dumps(args))
        future = pool.submit(_call_from_file, function, path)
        closing = stack.pop_all()
    future.add_done_callback(lambda _: closing.close())
    return future


def _call_from_file(function: Callable[..., Result], path: str) -> Result:
    return function(*pickle.loads(Path(path).read_bytes()))


def started_ahead(
    start: Callable[[Item], Result], items: Iterable[Item], depth: int
) -> Iterator[tuple[Item, Result]]:
    """Yield each item with `start(item)`, which is called `depth` items early.

    A `UserError` from `items` is raised only after the earlier items have been yielded.
    """
    pending: deque[tuple[Item, Result]] = deque()
    try:
        for item in items:
            pending.append((item, start(item)))
            if len(pending) > depth:
                yield pending.popleft()
    except UserError:
        yield from pending
        raise
    yield from pending


def prefetched(items: Iterator[Item]) -> Iterator[Item]:
    """Yield the same items, each computed in a thread while the previous one is in use."""

    def next_or_nothing() -> list[Item]:
        return list(itertools.islice(items, 1))

    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next_or_nothing)
        while ready := coming.result():
            coming = thread.submit(next_or_nothing)
            yield ready[0]
