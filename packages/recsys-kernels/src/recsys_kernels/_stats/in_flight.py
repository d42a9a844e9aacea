"""Reports that wait for the device. Those of all modules are here, so none is lost with its module.

Steps poll them, because a watching thread's CUDA calls would break a graph capture elsewhere in
the process.
"""

import atexit
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import torch

_TIMEOUT_SECONDS = 10.0


class Pending(NamedTuple):
    ready: torch.Event
    report: Callable[[], None]
    on_failure: Callable[[Exception], None]


pending: deque[Pending] = deque()
_delivering = threading.Lock()
_inherited: list[Pending] = []


def deliver_ready() -> None:
    _deliver(wait=False)


def deliver_all() -> None:
    _deliver(wait=True)


def _deliver(*, wait: bool) -> None:
    if not _delivering.acquire(blocking=wait):
        return
    try:
        while pending and (wait or pending[0].ready.query()):
            ready, report, on_failure = pending.popleft()
            try:
                if wait:
                    _await(ready)
                report()
            except Exception as error:
                on_failure(error)
    finally:
        _delivering.release()


def _await(event: torch.Event) -> None:
    # A stream stuck behind a dead peer's collective must not keep the process from exiting.
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not event.query():
        if time.monotonic() > deadline:
            pending.clear()
            raise TimeoutError(f"the device did not finish a step within {_TIMEOUT_SECONDS} s")
        time.sleep(0.001)


def _forget_in_forked_child() -> None:
    global _delivering
    _delivering = threading.Lock()
    # Freeing the parent's events would call CUDA, which a forked child must not.
    _inherited.extend(pending)
    pending.clear()


atexit.register(deliver_all)
os.register_at_fork(after_in_child=_forget_in_forked_child)
