"""Noticing that an iterator was rewound, so that what was read ahead from it is out of date.

A loader that is its own iterator rewinds in `__iter__` or `reset`, and tells nobody. What shows is
its place: its counters, lengths and files' positions, and its inner iterators. It was rewound if
one of the first went against the way that reading moves it, or one of the last was replaced.
"""

import contextlib
import io
from collections import deque
from collections.abc import Iterator
from numbers import Integral
from typing import Any, NamedTuple

from recsys_pipeline import _batch
from recsys_pipeline._compat import data_loader

# Deep enough for `loader.reader.cursor.row`.
_DEPTH = 3
_MOST_ATTRIBUTES = 256
_BACKGROUND_MODULES = ("_queue", "_thread", "concurrent", "multiprocessing", "queue", "threading")


class Place(NamedTuple):
    """Where an iterator stands. Keys are paths of attribute names."""

    numbers: dict[str, int]
    iterators: dict[str, Any]
    is_steady: bool  # False if a thread of its own may change these at any time.


def may_rewind(iterator: Any) -> bool:
    """Whether it has a `reset`, or an `__iter__` that does more than `return self`."""
    code = getattr(getattr(type(iterator), "__iter__", None), "__code__", None)
    is_loaders = data_loader.loader_position(iterator) is not None  # reset if workers persist
    return is_loaders or hasattr(type(iterator), "reset") or bool(code and code.co_names)


class RewindWatch:
    """Follows one iterator's place."""

    def __init__(self, iterator: Iterator[Any]) -> None:
        self._iterator = iterator
        self._directions: dict[str, int] = {}
        self._last = self.place()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        before = self.place().numbers
        try:
            yield
        finally:
            self._last = self.place()
            for path, number in self._last.numbers.items():
                if step := number - before.get(path, number):
                    self._directions.setdefault(path, step)

    def was_rewound(self, since: Place | None = None) -> bool:
        """Since a place noted a moment ago, or since the last read if only reads move it."""
        if since is None and not self._last.is_steady:
            return False
        then, now = since or self._last, self.place()
        if any(now.iterators.get(path, old) is not old for path, old in then.iterators.items()):
            return True
        return any(
            (now.numbers.get(path, old) - old) * self._directions.get(path, 0) < 0
            for path, old in then.numbers.items()
        )

    def is_blind(self) -> bool:
        """Whether a rewind could go unseen."""
        return not (self._last.is_steady and (self._directions or self._last.iterators))

    def place(self) -> Place:
        numbers, iterators, is_steady = {}, {}, True
        pending = deque([("", self._iterator, 0)])
        for _ in range(_MOST_ATTRIBUTES):
            if not pending:
                break
            path, value, depth = pending.popleft()
            if depth and hasattr(type(value), "__next__"):
                iterators[path] = value
            if (number := _number_of(value)) is not None:
                numbers[path] = number
            elif type(value).__module__.partition(".")[0] in _BACKGROUND_MODULES:
                is_steady = False
            elif depth < _DEPTH:
                pending += [(f"{path}.{name}", part, depth + 1) for name, part in _parts_of(value)]
        return Place(numbers, iterators, is_steady)


def _number_of(value: Any) -> int | None:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, (list, deque)):
        return len(value)
    if isinstance(value, io.IOBase):
        file = getattr(value, "buffer", value)  # a text file does not tell while it is iterated
        return file.tell() if not file.closed and file.seekable() else None
    return data_loader.loader_position(value)


def _parts_of(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return list(value.items()) if len(value) < _MOST_ATTRIBUTES else []
    # Classes, modules and loggers say nothing of a place, and lead to the whole program.
    if isinstance(value, type) or type(value).__module__ in ("builtins", "logging"):
        return []
    return _batch.attributes(value)
