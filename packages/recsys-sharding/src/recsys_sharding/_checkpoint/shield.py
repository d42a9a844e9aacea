"""Runs a save in a thread, where an exception from a signal handler cannot interrupt it.

Python runs signal handlers in the main thread only. An exception there, between two collectives,
would leave this rank out of step with the others.
"""

import _thread
import contextvars
import threading
from collections.abc import Callable

import torch

Release = Callable[[], None]


class _Event:
    """Like `threading.Event`, but an exception during `wait` cannot leave `set` blocked."""

    def __init__(self) -> None:
        self.is_set, self._lock = False, threading.Lock()
        self._lock.acquire()

    def set(self) -> None:
        if not self.is_set:
            self.is_set = True
            self._lock.release()

    def wait(self) -> None:
        while not self.is_set:  # A signal handler that also waits may take the lock first.
            self._lock.acquire(timeout=0.1)


def run_shielded(work: Callable[[Release], object]) -> bool:
    """Run `work(release)` in a thread, and wait until it ends or calls `release()`.

    The thread has the caller's CUDA stream, gradient mode and context variables. Python waits for
    it at exit. If an exception such as `KeyboardInterrupt` interrupts the caller's wait, it is
    raised once `work` has ended, released or not.

    Returns:
        Whether `work` called `release`. If so it may still be running, and must handle its own
        errors. If not, its error is raised here.
    """
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    context, start_once = contextvars.copy_context(), threading.Lock()
    may_return, ended = _Event(), _Event()
    errors: list[BaseException] = []
    is_released = False

    def release() -> None:
        nonlocal is_released
        is_released = True
        may_return.set()

    def run() -> None:
        try:
            if stream is not None:
                torch.cuda.set_device(stream.device)
                torch.cuda.set_stream(stream)
            with torch.inference_mode(is_inference), torch.set_grad_enabled(has_grad):
                context.run(work, release)
        except BaseException as error:
            errors.append(error)
        finally:
            ended.set()
            may_return.set()

    def start() -> None:
        if start_once.acquire(blocking=False):
            try:
                threading.Thread(target=run, name="checkpoint", daemon=False).start()
            except RuntimeError:  # The system has no more threads.
                run()

    interruption, has_started = None, False
    while True:
        try:
            if not has_started:
                # An exception can interrupt `Thread.start` halfway, but not this single call.
                _thread.start_new_thread(start, ())
                has_started = True
            (may_return if interruption is None else ended).wait()
            break
        except BaseException as error:
            if interruption is not None and not has_started and start_once.acquire(blocking=False):
                raise  # No thread can be started.
            interruption = interruption or error
    if interruption is not None:
        raise interruption
    if errors and not is_released:
        raise errors.pop()
    return is_released
