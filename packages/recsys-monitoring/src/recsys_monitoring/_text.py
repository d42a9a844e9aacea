"""Helpers for the text of log messages."""

from collections.abc import Callable
from typing import Any

_MB = 1 << 20
_GB = 1 << 30


class LazyStr:
    """A log message or argument that calls `function(*args, **kwargs)` only when formatted."""

    __slots__ = ("_args", "_function", "_kwargs")

    def __init__(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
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
    """A byte count in MB or GB, which are 2**20 and 2**30 bytes as in TorchRec's planner."""
    if round(abs(nbytes) / _MB, 2) < 1024:
        return f"{nbytes / _MB:.2f} MB"
    return f"{nbytes / _GB:.2f} GB"
