"""Each iterator keeps the batches that were read ahead from it, so none reaches another's step."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch

from recsys_pipeline._compat import data_loader
from recsys_pipeline._input.loader import DataLoadingThread
from recsys_pipeline._input.reader import Read, Reader
from recsys_pipeline._input.transfer import Transfer
from recsys_pipeline._streams import Staged


class Source:
    """An iterator, preceded by whatever was read from it and not used."""

    def __init__(self, iterator: Iterator[Any], iterable: Iterable[Any] | None = None) -> None:
        self.reader = Reader(iterator, iterable)
        self.held: deque[Read] = deque()
        self._is_thread = type(iterator).__next__ is DataLoadingThread.__next__
        self._unread = _length(iterable)

    @property
    def may_read_ahead(self) -> bool:
        return self._is_thread or self.reader.may_read_ahead

    def start(self, is_only_rank: bool) -> None:
        """Begin a feed. What is held is dropped if the iterator may have been rewound."""
        if self._is_thread:
            return
        if self.reader.was_rewound() or not self.reader.shows_rewinds:
            self.held.clear()
        if not self.held:
            self.reader.start(uses_each_read=is_only_rank)

    def take(self, transfer: Transfer) -> Read:
        if self.held:
            return self.held.popleft()
        if self._is_thread:
            return self.reader.iterator._next_read()  # type: ignore[attr-defined]
        transfer.finish_reading()
        if self._unread is not None:
            self._unread -= 1
        return self.reader.read(transfer.stage)

    def count_remaining(self) -> tuple[int, bool]:
        """How many batches are left at least, and whether that is all of them."""
        held = sum(isinstance(read.item, Staged) for read in self.held)
        if self.held and isinstance(self.held[-1].item, StopIteration):
            return held, True
        unread, iterator = self._unread, self.reader.iterator
        if unread is None and (position := data_loader.loader_position(iterator)) is not None:
            length = _length(iterator)
            unread = None if length is None else length - position
        elif unread is None and hasattr(iterator, "__length_hint__"):
            with contextlib.suppress(TypeError):  # `itertools.repeat` has no end
                unread = int(iterator.__length_hint__())
        return (held, False) if unread is None or unread < 0 else (held + unread, True)

    def remaining(self, device: torch.device) -> Iterator[Any]:
        if self.reader.was_rewound():
            self.held.clear()
        with contextlib.suppress(StopIteration):
            while self.held:
                yield self.held.popleft().use(device)
            while True:
                yield next(self.reader.iterator)  # a `for` calls `__iter__`, which may rewind it


def _length(batches: Any) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over an IterableDataset
        return None


class Sources:
    """The sources of the iterators that callers hold, and so may pass again."""

    def __init__(self) -> None:
        self._by_id: dict[int, Source] = {}

    def of_iterator(self, iterator: Iterator[Any]) -> Source:
        if id(iterator) not in self._by_id:
            if not hasattr(iterator, "__next__"):
                raise TypeError(
                    f"expected an iterator, not a {type(iterator).__name__}: call iter() on it"
                    " once, or pass it to train() or evaluate()"
                )
            self._by_id[id(iterator)] = Source(iterator)
        return self._by_id[id(iterator)]

    def of_iterable(self, batches: Iterable[Any]) -> Source:
        iterator = iter(batches)
        if iterator is batches:
            return self.of_iterator(iterator)
        source = Source(iterator, batches)
        # A node refers to its loader, so `drop_abandoned` could never free it.
        if data_loader.is_node(iterator) or not source.reader.shows_rewinds:
            return source
        known = self._by_id.get(id(iterator))  # A loader may hand out one iterator every time.
        if known is None or known.reader.was_rewound():
            self._by_id[id(iterator)] = source
        return self._by_id[id(iterator)]

    def drop_abandoned(self) -> None:
        """Free the batches, and any worker processes, of iterators that only we hold.

        Weak references would do, but a list's iterator does not take one.
        """
        control = Source(iter([None]))
        only_ours = sys.getrefcount(control.reader.iterator)
        for key, source in list(self._by_id.items()):
            if sys.getrefcount(source.reader.iterator) <= only_ours:
                self._by_id.pop(key, None)

    def clear(self) -> None:
        self._by_id.clear()
