"""One bounded queue and one thread per sink, so that no sink holds up training or another sink."""

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from types import BuiltinMethodType, MethodType

from recsys_monitoring._event import Event
from recsys_monitoring._sinks.base import BatchSink

_logger = logging.getLogger("recsys_monitoring")

_EXIT_SECONDS = 60.0
_EXIT_STALL_SECONDS = 10.0
_BATCH_EVENTS = 1024
# Waking a thread, and each call that it makes to the system, takes the interpreter lock from
# training. A rest after each delivery bounds that cost, however short the steps are.
_REST_SECONDS = 0.5


class Channel:
    """The queue in front of one sink. `put` takes no lock unless the thread is asleep."""

    def __init__(self, sink: Callable[[Event], object]) -> None:
        self._sink = sink
        self._warned: set[str] = set()
        self.reset()

    def reset(self) -> None:
        # An event leaves the queue only after the sink has had it, so empty means flushed.
        self._events: deque[Event] = deque()
        self._delivered = 0
        self._has_work = threading.Event()
        self._is_urgent = threading.Event()
        self._progress = threading.Condition()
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

    def put(self, events: Sequence[Event], queue_size: int) -> None:
        room = max(queue_size - len(self._events), 0)
        self._events.extend(events[:room])
        if not self._has_work.is_set():
            self.start()
            self._has_work.set()
        # A rest must not be what fills the queue.
        if 4 * len(self._events) >= queue_size and not self._is_urgent.is_set():
            self._is_urgent.set()
        if len(events) > room:
            self._warn_of_overflow(queue_size)

    def wait(self, deadline: float, stall_seconds: float) -> int:
        """Wait for the events queued so far, and return how many of them are still waiting."""
        with self._progress:
            goal = self._delivered + len(self._events)
            if self._events:
                self._is_urgent.set()
            while self._delivered < goal:
                if not self._progress.wait(min(deadline - time.monotonic(), stall_seconds)):
                    break
            return max(goal - self._delivered, 0)

    def _run(self) -> None:
        while self._has_work.wait():
            self._has_work.clear()
            while self._events:
                self._deliver_some()
            self._is_urgent.wait(_REST_SECONDS)
            self._is_urgent.clear()

    def _deliver_some(self) -> None:
        count = min(len(self._events), _BATCH_EVENTS) if isinstance(self._sink, BatchSink) else 1
        try:
            if isinstance(self._sink, BatchSink):
                self._sink.write(list(islice(self._events.copy(), count)))
            else:
                self._sink(self._events[0])
        except BaseException as error:  # Even a sink's `sys.exit()` must not end this thread.
            self._warn_once("failed, and loses events for as long as it fails: %r", error)
        with self._progress:
            for _ in range(count):
                self._events.popleft()
            self._delivered += count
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
