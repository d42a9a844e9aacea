"""Holds back Ctrl-C, and the signals on which jobs save a checkpoint, while rows change places."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

_HELD = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM


@contextlib.contextmanager
def signals_held() -> Iterator[None]:
    """Their Python handlers run when it ends. A mask would not do: another thread would take the
    signal, and Python would run the handler here all the same."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: dict[int, FrameType | None] = {}
    handlers = {int(number): each for number in _HELD if callable(each := signal.getsignal(number))}
    try:
        for number in handlers:
            signal.signal(number, arrived.__setitem__)
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        with contextlib.ExitStack() as calls:  # All run, also if one raises.
            for number, frame in reversed(arrived.items()):
                calls.callback(handlers[number], number, frame)
