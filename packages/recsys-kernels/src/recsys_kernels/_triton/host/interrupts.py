"""Keeps host tables right when an exception or a signal handler interrupts a call on them.

Python runs a signal handler between any two statements. The handler may raise, or it may save a
checkpoint and return, so that the interrupted call goes on. Two things make both safe:

- A refill or a write-back takes several launches, between which a slot may contain another row
  than the directory says. So they are recorded first, as a `LaunchList` that anyone can finish.
- Whoever finds a call interrupted finishes its list, writes every changed row back and empties
  the cache (`CallGuard`). No result depends on which rows are cached, so the interrupted call can
  go on from any statement. The only cost is a cold cache.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton.host.streams import Streams
from recsys_kernels._triton.language import Pointer, Scalar
from recsys_kernels._triton.launch import launch

_Result = TypeVar("_Result")
# A ticket is a launch's position in its list, from 1, and below these bits the attempt's number.
_ATTEMPT_BITS = tl.constexpr(24)


class Launch(NamedTuple):
    """The arguments of a `launch` to come, except for its kernel's `progress` and `ticket`."""

    kernel: triton.JITFunction
    grid: tuple[int, int]
    arguments: tuple[object, ...]
    constants: tuple[Hashable, ...] = ()
    warps: int = 4

    def run(self, progress: Tensor | None = None, ticket: int = 0) -> None:
        kernel, grid, arguments, constants, warps = self
        launch(kernel, grid, (*arguments, progress, ticket), constants, warps)


class LaunchList:
    """Launches that take effect once each and in order, however often `run` is called.

    The host cannot tell whether a launch was made just before an interruption, so the device keeps
    the progress: every kernel starts with `is_repeat`.
    """

    def __init__(self, progress: Tensor, launches: Sequence[Launch]) -> None:
        """`progress` is one int32 on the device, and is zero."""
        self._progress, self._launches = progress, launches
        self._attempts = itertools.count(1)

    def run(self) -> None:
        """Launch the list from its start, on a stream that follows those of earlier attempts."""
        attempt = next(self._attempts)
        for position, step in enumerate(self._launches, 1):
            step.run(self._progress, position << _ATTEMPT_BITS.value | attempt)


@triton.jit
def is_repeat(progress: Pointer, ticket: Scalar) -> Scalar:
    """Return whether another attempt has already made this launch, and else record it as made.

    `progress` is the ticket of the last launch that took effect. A program that finds its own
    ticket there belongs to that launch, so all programs agree without an atomic.
    """
    last = tl.load(progress)
    position, last_position = ticket >> _ATTEMPT_BITS, last >> _ATTEMPT_BITS
    tl.store(progress, ticket, last_position < position)
    return (last_position >= position) & (last != ticket)


class CallGuard:
    """Runs the calls on one module's host tables one at a time, and notices interrupted ones."""

    def __init__(self, streams: Streams) -> None:
        self._streams = streams
        # Both are taken only by `with`, in which no signal can come between locking and unlocking.
        self._lock = threading.RLock()  # Any thread may read a view, which flushes.
        self._in_call = threading.Lock()  # Whoever has `_lock` and finds this locked is a handler.
        self._is_unfinished = False  # A call has begun, and has neither ended nor been repaired.
        self._was_interrupted = False  # A handler has emptied the cache during this call.

    def run(
        self,
        work: Callable[[], _Result],
        uncached_work: Callable[[], _Result],
        evict_all: Callable[[], None],
    ) -> _Result:
        """Run one call, and return its result.

        Args:
            work: The call.
            uncached_work: What replaces `work` in a signal handler that has interrupted another
                call. It finds the cache empty, and must leave it so.
            evict_all: Finishes any `LaunchList`, writes changed rows back and empties the cache.
                It must be safe to repeat after an interruption of its own.
        """
        with self._lock:
            if self._in_call.locked():
                return self._run_in_handler(uncached_work, evict_all)
            self._was_interrupted = False
            with self._in_call:
                if self._is_unfinished:
                    self._repair(evict_all)
                # A capture runs nothing, so it cannot leave anything half done.
                self._is_unfinished = not self._streams.is_capturing
                try:
                    result = work()
                    if self._was_interrupted:  # `work` may have gone on to fill the cache.
                        self._repair(evict_all)
                except BaseException:
                    # Repair now, since a replay of the user's own graph makes no call that could.
                    # If that fails too, the next call tries again and raises the reason.
                    if self._is_unfinished:
                        with contextlib.suppress(Exception):
                            self._repair(evict_all)
                            self._is_unfinished = False
                    raise
                self._is_unfinished = False
                return result

    def is_flushed_by_handler(self) -> bool:
        """Return whether this thread can skip a flush, because a signal handler on the main thread
        has emptied the cache. It must skip it: the handler may wait for this thread, while the
        interrupted call keeps the lock."""
        if not (self._was_interrupted and self._in_call.locked()):
            return False
        if threading.current_thread() is threading.main_thread():
            return False
        with self._streams.joined():
            return True

    def _repair(self, evict_all: Callable[[], None]) -> None:
        with self._streams.joined():
            evict_all()

    def _run_in_handler(
        self, uncached_work: Callable[[], _Result], evict_all: Callable[[], None]
    ) -> _Result:
        with self._streams.joined():
            try:
                evict_all()
            except BaseException:  # The handler may catch it, and let the interrupted call go on.
                with contextlib.suppress(Exception):
                    evict_all()
                raise
            result = uncached_work()
        self._was_interrupted = True
        return result
