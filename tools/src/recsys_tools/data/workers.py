"""Doing work on other cores: in processes where it is mostly Python, and otherwise in a thread."""

import contextlib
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
from typing import Any, TypeVar

import numpy as np

from recsys_tools.data.spool import temporary_file, writing
from recsys_tools.errors import UserError
from recsys_tools.ranks import end_with_parent

Item = TypeVar("Item")
Work = TypeVar("Work")

# Each takes about 100 MB, and disks seldom keep up with more.
_MOST_WORKERS = 64
_END = object()


def cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, and each new one then costs its page faults.
    Once it has freed one of some size, up to 32 MiB, it keeps all smaller ones for reuse."""
    np.empty(31 << 20, np.uint8)


@contextlib.contextmanager
def processes(count: int) -> Iterator[ProcessPoolExecutor]:
    """Forked at once, which takes no imports. They are killed at the end, whatever they do."""
    others = set(multiprocessing.active_children())
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker)
    try:
        pool.submit(int).result()
        yield pool
    except BrokenExecutor:
        raise UserError(
            "a process that read the files died; it may have run out of memory"
        ) from None
    finally:
        for process in set(multiprocessing.active_children()) - others:
            process.kill()
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def submit_through_file(pool: Executor, function: Callable[..., Work], *args: Any) -> Future[Work]:
    """`pool.submit` for megabytes of arguments, which its one pipe would pass on slowly."""
    with contextlib.ExitStack() as stack, writing(""):
        path = stack.enter_context(temporary_file())
        Path(path).write_bytes(pickle.dumps(args))
        future = pool.submit(_call_from_file, function, path)
        closing = stack.pop_all()
    future.add_done_callback(lambda _: closing.close())
    return future


def _call_from_file(function: Callable[..., Work], path: str) -> Work:
    return function(*pickle.loads(Path(path).read_bytes()))


def started_ahead(
    start: Callable[[Item], Work], items: Iterable[Item], depth: int
) -> Iterator[tuple[Item, Work]]:
    """Each item with its work, begun `depth` items early. An error in `items` waits its turn."""
    pending: deque[tuple[Item, Work]] = deque()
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
    """The same items, each made in a thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as thread:
        coming: Future[Any] = thread.submit(next, items, _END)
        while (item := coming.result()) is not _END:
            coming = thread.submit(next, items, _END)
            yield item
