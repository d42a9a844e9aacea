"""Loggers that emit once per call site."""

import logging
import sys
from typing import Any

from recsys_monitoring._rank import current_rank

_LOGGING_SOURCE = logging.Logger.log.__code__.co_filename


class _OneTimeLogger(logging.Logger):
    """A second face of `logging.getLogger(name)` that drops a call site's repeats.

    The two share one `__dict__`, so levels, handlers and filters set on either apply to both,
    while code that uses the plain logger still has every call emitted.
    """

    __slots__ = ("_rank0_only", "_spent")

    def __init__(self, name: str | None, rank0_only: bool) -> None:
        self.__dict__ = logging.getLogger(name).__dict__
        self._rank0_only = rank0_only
        self._spent: dict[tuple[str, int], object] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _get_logger, (self.name, self._rank0_only)

    def getChild(self, suffix: str) -> "_OneTimeLogger":
        return _get_logger(logging.getLogger(self.name).getChild(suffix).name, self._rank0_only)

    # Every logging method arrives here after its level check and before a record is built.
    def _log(  # type: ignore[override]
        self, level: int, msg: object, args: Any, stacklevel: int = 1, **options: Any
    ) -> None:
        site = _call_site(stacklevel)
        if site in self._spent or (self._rank0_only and current_rank() != 0):
            return
        # `setdefault` is atomic, so one of several racing threads wins without a lock.
        claim = object()
        if self._has_handler_for(level) and self._spent.setdefault(site, claim) is claim:
            super()._log(level, msg, args, stacklevel=stacklevel + 1, **options)

    def _has_handler_for(self, level: int) -> bool:
        handlers: list[logging.Handler] = []
        logger: logging.Logger | None = self
        while logger is not None:
            handlers += logger.handlers
            logger = logger.parent if logger.propagate else None
        if not handlers and logging.lastResort is not None:
            handlers = [logging.lastResort]
        return any(level >= handler.level for handler in handlers)


def _call_site(stacklevel: int) -> tuple[str, int]:
    """The file and line that the record will name."""
    frame = sys._getframe(2)
    while stacklevel > 0 and (caller := frame.f_back) is not None:
        frame = caller
        if frame.f_code.co_filename != _LOGGING_SOURCE:
            stacklevel -= 1
    return frame.f_code.co_filename, frame.f_lineno


_loggers: dict[tuple[str, bool], _OneTimeLogger] = {}


def _get_logger(name: str | None, rank0_only: bool) -> _OneTimeLogger:
    key = (name or "root", rank0_only)
    return _loggers.get(key) or _loggers.setdefault(key, _OneTimeLogger(name, rank0_only))


def one_time_logger(name: str | None = None) -> logging.Logger:
    """The logger `name`, emitting each call site (a file and line) once per process."""
    return _get_logger(name, rank0_only=False)


def one_time_rank0_logger(name: str | None = None) -> logging.Logger:
    """Like `one_time_logger`, but silent on every rank except 0.

    The rank is read at each call: from the default process group, or else from `RANK`.
    """
    return _get_logger(name, rank0_only=True)
