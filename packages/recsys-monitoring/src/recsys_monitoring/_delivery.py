"""One bounded queue and one thread per sink, so that no sink delays training or another sink."""

import atexit
import functools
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
from typing import TypeVar

from recsys_monitoring._event import Report, Sink
from recsys_monitoring._sinks.base import BatchSink

_logger = logging.getLogger("recsys_monitoring")

_Payload = TypeVar("_Payload")

_EXIT_SECONDS = 60.0
_EXIT_STALL_SECONDS = 10.0  # At exit, a sink that takes no event for this long is abandoned.
_BATCH_EVENTS = 1024
# Waking a thread, and each system call that it makes, takes the interpreter lock from training.
# A pause after each delivery bounds that cost, however short the steps are.
_PAUSE_SECONDS = 0.5


class Channel:
    """The queue and the thread that serve one sink."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._warned: set[str] = set()
        self.reset()

    def reset(self) -> None:
        """Start again with an empty queue and no thread."""
        self._reports: deque[Report] = deque()
        # Counts of events. One is delivered only after the sink has returned.
        self._accepted = self._delivered = 0
        self._awaited = 0  # The highest count that a flush has waited for.
        self._has_work = threading.Event()
        self._is_urgent = threading.Event()
        self._counting = threading.RLock()
        self._progress = threading.Condition(self._counting)
        self._starting = threading.Lock()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Start the thread, unless it is running."""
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
        """Queue `report` without waiting. Drop the events that exceed `queue_size`."""
        size = len(report.values)
        with self._counting:
            waiting = self._accepted - self._delivered
            free = max(queue_size - waiting, 0)
            if size > free:
                report = report._replace(series=report.series[:free], values=report.values[:free])
            if free:
                self._reports.append(report)
                self._accepted += len(report.values)
        if not self._has_work.is_set():
            self.start()
            self._has_work.set()
        # End the thread's pause well before the queue is full.
        if 4 * (waiting + size) >= queue_size and not self._is_urgent.is_set():
            self._is_urgent.set()
        if size > free:
            self._warn_of_overflow(queue_size)

    def wait(self, deadline: float, stall_seconds: float) -> int:
        """Wait for the events queued so far, and return how many of them are still undelivered.

        Args:
            deadline: When to give up, on the clock of `time.monotonic`.
            stall_seconds: Also give up if the sink makes no progress for this long.
        """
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
            self._is_urgent.wait(_PAUSE_SECONDS)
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

    def _deliver(self, write: Callable[[_Payload], object], payload: _Payload, events: int) -> None:
        try:
            write(payload)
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
        """Log that the sink has `problem`, a format string for `detail`. Never raise."""
        # A collecting sink's repr may list every event, and the log itself may be what fails.
        with suppress(Exception):
            name = getattr(self._sink, "__qualname__", type(self._sink).__name__)
            label = repr(self._sink) if isinstance(self._sink, BatchSink) else name
            _logger.warning(f"The statistics sink %s {problem}", label, detail)


_channels: dict[Hashable, Channel] = {}
before_flush: set[Callable[[], None]] = set()
delayed: deque[Callable[[], None]] = deque()  # Each queues a report whose TBE has no name yet.
_has_exited = False


def channel_for(sink: Sink) -> Channel:
    """Return the process's one channel to `sink`, however many TBEs report to it."""
    _register_process_hooks()
    key = sink if isinstance(sink, BatchSink | MethodType | BuiltinMethodType) else id(sink)
    return _channels.get(key) or _channels.setdefault(key, Channel(sink))


def send_delayed() -> None:
    """Queue the reports in `delayed`, under the names that can be given now."""
    with suppress(IndexError):  # Another thread may be emptying it too.
        while delayed:
            delayed.popleft()()


def flush(channels: Iterable[Channel], timeout: float) -> bool:
    """Wait for the events so far to be delivered, and return False after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    for deliver in list(before_flush):
        deliver()
    send_delayed()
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
    delayed.clear()
    for channel in _channels.values():
        channel.reset()


@functools.cache
def _register_process_hooks() -> None:
    atexit.register(_flush_at_exit)
    os.register_at_fork(after_in_child=_reset_in_forked_child)
