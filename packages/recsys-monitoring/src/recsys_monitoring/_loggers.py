"""Loggers that emit once per call site, and helpers for log messages. None of it needs torch."""

import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

_LOGGING_SOURCE = logging.Logger.log.__code__.co_filename
_MB = 1 << 20
_GB = 1 << 30


class _OneTimeLogger(logging.Logger):
    """A view of `logging.getLogger(name)` that emits only the first call from each call site.

    The two share one `__dict__`, so levels, handlers and filters set on either apply to both,
    while the plain logger still emits every call.
    """

    __slots__ = ("_emitted", "_rank0_only")

    def __init__(self, name: str | None, rank0_only: bool) -> None:
        self.__dict__ = logging.getLogger(name).__dict__
        self._rank0_only = rank0_only
        self._emitted: dict[tuple[str, int], object] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return _get_logger, (self.name, self._rank0_only)

    def getChild(self, suffix: str) -> "_OneTimeLogger":
        return _get_logger(logging.getLogger(self.name).getChild(suffix).name, self._rank0_only)

    # Every logging method arrives here after its level check and before a record is built.
    def _log(  # type: ignore[override]
        self,
        level: int,
        msg: object,
        args: tuple[object, ...] | Mapping[str, object],
        stacklevel: int = 1,
        **options: Any,
    ) -> None:
        site = _call_site(stacklevel)
        if site in self._emitted or (self._rank0_only and current_rank() != 0):
            return
        # `setdefault` is atomic, so one of several racing threads wins without a lock.
        claim = object()
        if self._has_handler_for(level) and self._emitted.setdefault(site, claim) is claim:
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
    """Return the file and line that the record will name, found as `logging` finds them."""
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
    """Return a logger that emits each call site (a file and line) once per process.

    It shares its level, handlers and filters with `logging.getLogger(name)`.
    """
    return _get_logger(name, rank0_only=False)


def one_time_rank0_logger(name: str | None = None) -> logging.Logger:
    """Return a logger like `one_time_logger(name)` that is silent on every rank except 0.

    The rank is read at each call: from the default process group, or else from `RANK`.
    """
    return _get_logger(name, rank0_only=True)


def current_rank() -> int:
    """Return the rank in the default process group, or else `RANK`, or else 0."""
    distributed = sys.modules.get("torch.distributed")
    # The name is missing from builds without distributed support, and while torch is importing.
    is_initialized = getattr(distributed, "is_initialized", None)
    if distributed is not None and is_initialized is not None and is_initialized():
        return distributed.get_rank()
    try:
        return int(os.environ.get("RANK", "0"))
    except ValueError:
        return 0


class LazyStr:
    """A log message or argument that calls `function(*args, **kwargs)` only when formatted."""

    __slots__ = ("_args", "_function", "_kwargs")

    def __init__(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> None:
        if not callable(function):
            raise TypeError(f"LazyStr takes a function that returns the text, not {function!r}")
        self._function = function
        self._args = args
        self._kwargs = kwargs

    def __str__(self) -> str:
        return str(self._function(*self._args, **self._kwargs))

    def __repr__(self) -> str:
        return str(self)

    def __format__(self, format_spec: str) -> str:
        return format(str(self), format_spec)


def format_size(nbytes: float) -> str:
    """Format a byte count in MB or GB, which are 2**20 and 2**30 bytes as in TorchRec's planner."""
    if round(abs(nbytes) / _MB, 2) < 1024:
        return f"{nbytes / _MB:.2f} MB"
    return f"{nbytes / _GB:.2f} GB"
