"""Each iterator keeps the batches that were read ahead from it, so none reaches another's step."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from typing import Any

import torch

from recsys_pipeline._compat import (
    data_loader,
)
from recsys_pipeline._input.loader import DataLoadingThread
from recsys_pipeline._input.transfer import Transfer
from recsys_pipeline._streams import Staged

# What one `next` gave. StopIteration marks the end.
Item = Staged | Exception


class Source:
    """An iterator, preceded by whatever was read from it and not used."""

    def __init__(self, iterator: Iterator[Any], length: int | None = None) -> None:
        self.iterator = iterator
        self.held: deque[Item] = deque()
        self._unread = length
        self._position = data_loader.loader_position(iterator)

    def take(self, transfer: Transfer) -> Item:
        """The next batch, or the exception to raise when its turn comes."""
        if self.held:
            return self.held.popleft()
        try:
            if type(self.iterator).__next__ is DataLoadingThread.__next__:
                return self.iterator._next_staged()  # type: ignore[attr-defined]
            transfer.finish_reading()
            batch = next(self.iterator)
        except StopIteration:
            return StopIteration()  # without the traceback, whose frames hold the iterator
        except Exception as error:
            return error
        finally:
            self._position = data_loader.loader_position(self.iterator)
        if self._unread is not None:
            self._unread -= 1
        try:
            return transfer.stage(batch)
        except StopIteration:
            return RuntimeError("batch.to raised StopIteration")
        except Exception as error:
            return error

    def was_rewound(self) -> bool:
        """`iter(loader)` resets and returns the same iterator when its workers are persistent."""
        position = data_loader.loader_position(self.iterator)
        return position is not None and self._position is not None and position < self._position

    def count_remaining(self) -> tuple[int, bool]:
        """How many batches are left at least, and whether that is all of them."""
        held = sum(isinstance(item, Staged) for item in self.held)
        if self.held and isinstance(self.held[-1], StopIteration):
            return held, True
        unread = self._unread
        if unread is None and self._position is not None:
            length = _length(self.iterator)
            unread = None if length is None else length - self._position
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
        for batch in self.iterator:  # noqa: UP028 - `yield from` would close the caller's generator
            yield batch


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
        source = self._by_id.get(id(iterator))
        if source is None or source.was_rewound():
            if not hasattr(iterator, "__next__"):
                raise TypeError(
                    f"expected an iterator, not a {type(iterator).__name__}: call iter() on it"
                    " once, or pass it to train() or evaluate()"
                )
            source = self._by_id[id(iterator)] = Source(iterator)
        return source

    def of_iterable(self, batches: Iterable[Any]) -> Source:
        iterator = iter(batches)
        if iterator is batches:
            return self.of_iterator(iterator)
        return Source(iterator, _length(batches))

    def drop_abandoned(self) -> None:
        """Free the batches, and any worker processes, of iterators that only we hold.

        Weak references would do, but a list's iterator does not take one.
        """
        control = Source(iter([None]))
        only_ours = sys.getrefcount(control.iterator)
        for key, source in list(self._by_id.items()):
            if sys.getrefcount(source.iterator) <= only_ours:
                del self._by_id[key]

    def clear(self) -> None:
        self._by_id.clear()
