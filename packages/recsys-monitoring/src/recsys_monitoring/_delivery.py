"""One bounded queue and one thread per sink, so that no sink holds up training or another sink."""

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from types import BuiltinMethodType, MethodType
from typing import Any

from recsys_monitoring._event import Event, Report
from recsys_monitoring._sinks.base import BatchSink

_logger = logging.getLogger("recsys_monitoring")

_EXIT_SECONDS = 60.0
_EXIT_STALL_SECONDS = 10.0
_BATCH_EVENTS = 1024
# Waking a thread, and each call that it makes to the system, takes the interpreter lock from
# training. A rest after each delivery bounds that cost, however short the steps are.
_REST_SECONDS = 0.5


class Channel:
    """The queue in front of one sink. `put` never waits for the sink."""

    def __init__(self, sink: Callable[[Event], object]) -> None:
        self._sink = sink
        self._warned: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self._reports: deque[Report] = deque()
        # In events. One counts as delivered only after the sink has had it.
        self._accepted = self._delivered = 0
        self._awaited = 0  # The most that a flush has waited for.
        self._has_work = threading.Event()
        self._is_urgent = threading.Event()
        self._counting = threading.RLock()
        self._progress = threading.Condition(self._counting)
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is not None:
            return
        with self._starting:
            if self._thread is not None:
                return
            thread = threading.Thread(target=self._run, name="recsys-stats-sink", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:
                self._warn_once("has no thread, so its events wait: %r", error)
                return
            self._thread = thread
        if multiprocessing.parent_process() is not None:
            # A forked worker ends with `os._exit`, which skips `atexit` but not these.
            multiprocessing.util.Finalize(None, _flush_at_exit, exitpriority=0)

    def put(self, report: Report, queue_size: int) -> None:
        size = len(report.values)
        with self._counting:
            waiting = self._accepted - self._delivered
            room = max(queue_size - waiting, 0)
            if size > room:
                report = report._replace(
                    subjects=report.subjects[:room], values=report.values[:room]
                )
            if room:
                self._reports.append(report)
                self._accepted += len(report.values)
        if not self._has_work.is_set():
            self.start()
            self._has_work.set()
        # A rest must not be what fills the queue.
        if 4 * (waiting + size) >= queue_size and not self._is_urgent.is_set():
            self._is_urgent.set()
        if size > room:
            self._warn_of_overflow(queue_size)

    def wait(self, deadline: float, stall_seconds: float) -> int:
        """Wait for the events queued so far, and return how many of them are still waiting."""
        with self._progress:
            goal = self._awaited = self._accepted
            if self._delivered < goal:
                self._is_urgent.set()
            while self._delivered < goal:
                if not self._progress.wait(min(deadline - time.monotonic(), stall_seconds)):
                    break
            return max(goal - self._delivered, 0)

    def _run(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while self._reports:
                self._deliver_some()
            self._is_urgent.wait(_REST_SECONDS)
            self._is_urgent.clear()

    def _deliver_some(self) -> None:
        if not isinstance(self._sink, BatchSink):
            for event in self._reports.popleft().events():
                self._deliver(self._sink, event, 1)
            return
        reports, events = [], 0
        while self._reports and events < _BATCH_EVENTS:
            reports.append(self._reports.popleft())
            events += len(reports[-1].values)
        self._deliver(self._sink.write_reports, reports, events)

    def _deliver(self, take: Callable[[Any], object], delivery: object, events: int) -> None:
        try:
            take(delivery)
        except BaseException as error:  # Even a sink's `sys.exit()` must not end this thread.
            self._warn_once("failed, and loses events for as long as it fails: %r", error)
        self._delivered += events
        if self._delivered - events < self._awaited:
            with self._progress:
                self._progress.notify_all()

    def _warn_of_overflow(self, queue_size: int) -> None:
        problem = "is %d events behind, so new ones are dropped until it catches up"
        if self._is_first(problem):
            # The stuck sink may be a log handler, whose lock would then stop the training thread.
            thread = threading.Thread(target=self.warn, args=(problem, queue_size), daemon=True)
            with suppress(RuntimeError):
                thread.start()
                thread.join(0.05)

    def _warn_once(self, problem: str, detail: object) -> None:
        if self._is_first(problem):
            self.warn(problem, detail)

    def _is_first(self, problem: str) -> bool:
        first = problem not in self._warned
        self._warned.add(problem)
        return first

    def warn(self, problem: str, detail: object) -> None:
        # A collecting sink's repr may hold every event, and the log itself may be what fails.
        with suppress(Exception):
            name = getattr(self._sink, "__qualname__", type(self._sink).__name__)
            label = repr(self._sink) if isinstance(self._sink, BatchSink) else name
            _logger.warning(f"The statistics sink %s {problem}", label, detail)


_channels: dict[Hashable, Channel] = {}
before_flush: set[Callable[[], None]] = set()
_has_exited = False


def channel_for(sink: Callable[[Event], object]) -> Channel:
    """The process's one channel to `sink`, however many modules and copies report to it."""
    key = sink if isinstance(sink, BatchSink | MethodType | BuiltinMethodType) else id(sink)
    return _channels.get(key) or _channels.setdefault(key, Channel(sink))


def flush(channels: Iterable[Channel], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    for deliver in list(before_flush):
        deliver()
    return sum(channel.wait(deadline, threading.TIMEOUT_MAX) for channel in channels) == 0


def _flush_at_exit() -> None:
    global _has_exited
    if _has_exited:
        return
    _has_exited = True
    flush([], 0)
    deadline = time.monotonic() + _EXIT_SECONDS
    for channel in list(_channels.values()):
        if lost := channel.wait(deadline, _EXIT_STALL_SECONDS):
            channel.warn("did not take its last %d events before exit", lost)


def _reset_in_forked_child() -> None:
    # The parent delivers what it had queued, and its threads do not exist here.
    for channel in _channels.values():
        channel.reset()


atexit.register(_flush_at_exit)
os.register_at_fork(after_in_child=_reset_in_forked_child)
