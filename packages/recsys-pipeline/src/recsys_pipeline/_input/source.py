"""Each iterator keeps the batches that were read ahead from it, so none reaches another's step."""

import contextlib
import logging
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch

from recsys_pipeline._compat import (
    data_loader,
)
from recsys_pipeline._input.loader import DataLoadingThread
from recsys_pipeline._input.rewind import RewindWatch, may_rewind
from recsys_pipeline._input.transfer import Transfer
from recsys_pipeline._streams import Staged

_logger = logging.getLogger("recsys_pipeline")

# What one `next` gave. StopIteration marks the end.
Item = Staged | Exception


class Source:
    """An iterator, preceded by whatever was read from it and not used."""

    def __init__(self, iterator: Iterator[Any], length: int | None = None) -> None:
        self.iterator = iterator
        self.held: deque[Item] = deque()
        self.is_feeding = False  # If so, a feed has more of its batches than `held` does.
        self.watch: RewindWatch | None = None
        self._unread = length

    def take(self, transfer: Transfer) -> Item:
        """The next batch, or the exception to raise when its turn comes."""
        if self.held:
            return self.held.popleft()
        try:
            if type(self.iterator).__next__ is DataLoadingThread.__next__:
                return self.iterator._next_staged()  # type: ignore[attr-defined]
            transfer.finish_reading()
            with contextlib.nullcontext() if self.watch is None else self.watch.reading():
                batch = next(self.iterator)
        except StopIteration:
            return StopIteration()  # without the traceback, whose frames hold the iterator
        except Exception as error:
            return error
        if self._unread is not None:
            self._unread -= 1
        try:
            return transfer.stage(batch)
        except StopIteration:
            return RuntimeError("batch.to raised StopIteration")
        except Exception as error:
            return error

    def count_remaining(self) -> tuple[int, bool]:
        """How many batches are left at least, and whether that is all of them."""
        held = sum(isinstance(item, Staged) for item in self.held)
        if self.held and isinstance(self.held[-1], StopIteration):
            return held, True
        unread = self._unread
        if unread is None and (position := data_loader.loader_position(self.iterator)) is not None:
            length = _length(self.iterator)
            unread = None if length is None else length - position
        elif unread is None and hasattr(self.iterator, "__length_hint__"):
            with contextlib.suppress(TypeError):  # `itertools.repeat` has no end
                unread = int(self.iterator.__length_hint__())
        return (held, False) if unread is None or unread < 0 else (held + unread, True)

    def remaining(self, device: torch.device) -> Iterator[Any]:
        while self.held:
            item = self.held.popleft()
            if isinstance(item, StopIteration):
                return
            if isinstance(item, Exception):
                raise item
            if device.type == "cuda":
                item.hand_to(torch.cuda.current_stream(device))
            yield item.batch
        with contextlib.suppress(StopIteration):
            while True:
                yield next(self.iterator)  # a `for` would call `__iter__`, which may rewind it


def _length(batches: Any) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # a DataLoader over an IterableDataset
        return None


class Sources:
    """The sources of the iterators that callers hold, and so may pass again."""

    def __init__(self) -> None:
        self._by_id: dict[int, Source] = {}
        self._warned_of: set[type] = set()

    def of_iterator(self, iterator: Iterator[Any]) -> Source:
        source = self._by_id.get(id(iterator))
        if source is None or (source.watch and source.watch.was_rewound()):
            if not hasattr(iterator, "__next__"):
                raise TypeError(
                    f"expected an iterator, not a {type(iterator).__name__}: call iter() on it"
                    " once, or pass it to train() or evaluate()"
                )
            source = self._by_id[id(iterator)] = Source(iterator)
            source.watch = RewindWatch(iterator) if may_rewind(iterator) else None
        elif source.watch and (source.held or source.is_feeding) and source.watch.is_blind():
            self._warn_of_rewinds(type(iterator))
        return source

    def of_iterable(self, batches: Iterable[Any]) -> Source:
        watch = known.watch if (known := self._by_id.get(id(batches))) else None
        before = watch.place() if watch else None
        iterator = iter(batches)
        if iterator is not batches:
            return Source(iterator, _length(batches))
        if watch and watch.was_rewound(since=before):
            del self._by_id[id(batches)]
        return self.of_iterator(iterator)

    def _warn_of_rewinds(self, kind: type) -> None:
        if kind not in self._warned_of:
            self._warned_of.add(kind)
            _logger.warning(
                "A %s is its own iterator, and does not show whether it has been rewound. The"
                " batches read ahead from it run first. If it rewinds, pass a new"
                " `(batch for batch in loader)` for each pass.",
                kind.__name__,
            )

    def drop_abandoned(self) -> None:
        """Free the batches, and any worker processes, of iterators that only we hold.

        Weak references would do, but a list's iterator does not take one.
        """
        control = Source(iter([None]))
        only_ours = sys.getrefcount(control.iterator)
        for key, source in list(self._by_id.items()):
            if sys.getrefcount(source.iterator) <= only_ours + (source.watch is not None):
                del self._by_id[key]

    def clear(self) -> None:
        self._by_id.clear()
