"""The queue of reports whose results the GPU has not finished yet.

The process has one queue, so that a report outlives its module. Training steps poll it, because a
polling thread's CUDA calls would break a graph capture elsewhere in the process.
"""

import atexit
import functools
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

_TIMEOUT_SECONDS = 10.0


class PendingReport(NamedTuple):
    """A function to call once the GPU has reached the event `ready`."""

    ready: torch.Event
    report: Callable[[], None]
    on_failure: Callable[[Exception], None]


pending: deque[PendingReport] = deque()
_delivering = threading.Lock()
_inherited: list[PendingReport] = []


def enqueue(report: PendingReport) -> None:
    """Queue a report for a later step, a flush or the process's exit to deliver."""
    _register_process_hooks()
    pending.append(report)


def deliver_ready() -> None:
    """Deliver the reports that are ready, in order, and wait for nothing."""
    _deliver(wait=False)


def deliver_all() -> None:
    """Wait for every report and deliver it. If the GPU is stuck, drop them with a warning."""
    _deliver(wait=True)


def _deliver(*, wait: bool) -> None:
    if not _delivering.acquire(blocking=wait):
        return
    try:
        while pending and (wait or pending[0].ready.query()):
            ready, report, on_failure = pending.popleft()
            try:
                if wait:
                    _wait_for(ready)
                report()
            except Exception as error:
                on_failure(error)
    finally:
        _delivering.release()


def _wait_for(event: torch.Event) -> None:
    # A stream stuck behind a dead peer's collective must not keep the process from exiting.
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not event.query():
        if time.monotonic() > deadline:
            pending.clear()
            raise TimeoutError(f"the device did not finish a step within {_TIMEOUT_SECONDS} s")
        time.sleep(0.001)


@functools.cache
def _register_process_hooks() -> None:
    """Register the hooks once, and only in a process that reports statistics from a GPU."""
    atexit.register(deliver_all)  # No later step would deliver the last step's reports.
    os.register_at_fork(after_in_child=_forget_in_forked_child)


def _forget_in_forked_child() -> None:
    global _delivering
    _delivering = threading.Lock()
    # Querying or freeing the parent's events would call CUDA, which a forked child must not do.
    _inherited.extend(pending)
    pending.clear()
