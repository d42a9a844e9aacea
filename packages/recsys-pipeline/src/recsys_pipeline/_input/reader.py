"""Calling `next` on a caller's iterator, and whether that may be done ahead of time.

Reading ahead is safe only if we would learn that the iterator was rewound. Python's own iterators
and generators cannot be, and torch's and torchdata's are rewound by methods that we can wrap.
"""

import functools
import gc
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from recsys_pipeline import _batch
from recsys_pipeline._compat import data_loader
from recsys_pipeline._input.loader_state import LoaderStates, count_rewinds
from recsys_pipeline._streams import Staged

# A longer list or tuple holds data, not loaders.
_MOST_LOADERS = 16
_HEAP_TYPE = 1 << 9


class Read(NamedTuple):
    """What one `next` gave: a batch, or the exception to raise when its turn comes."""

    item: Staged | BaseException
    mark_used: Callable[[], None]

    def use(self, device: torch.device) -> Any:
        """Return the batch, ready for the current stream, or raise the exception."""
        self.mark_used()
        if isinstance(self.item, BaseException):
            raise self.item
        if device.type == "cuda":
            self.item.hand_to(torch.cuda.current_stream(device))
        return self.item.batch


class Reader:
    """An iterator, and the loaders behind it that have a `state_dict`."""

    def __init__(self, iterator: Iterator[Any], iterable: Any = None) -> None:
        self.iterator = iterator
        self._is_pythons = _is_pythons(type(iterator))
        self._rewinds = count_rewinds(iterator)
        # Whether a loader's next pass may go on from wherever this one's reads have left it.
        self._has_own_place = self._is_pythons and _keeps_another_iterator(iterable, iterator)
        self._has_unstarted = False
        self._states = LoaderStates()
        self._keeps_states = True
        if not hasattr(iterator, "state_dict"):
            self._find_loaders(iterable)
        if isinstance(iterator, types.GeneratorType) and iterator is not iterable:
            # A wrapper's `__iter__` shows its loader only once it has read from it.
            for _, part in _batch.attributes(iterable):
                if _is_stateful(type(part)):  # type: ignore[arg-type]
                    self._find_loaders(part)

    @property
    def shows_rewinds(self) -> bool:
        return self._is_pythons or self._rewinds is not None

    @property
    def may_read_ahead(self) -> bool:
        lacks_state = self._has_unstarted or self._states.has_failed
        return self.shows_rewinds and not self._has_own_place and not lacks_state

    def was_rewound(self) -> bool:
        """Since `start` or the last read, if it `shows_rewinds`."""
        return self._rewinds is not None and self._rewinds != count_rewinds(self.iterator)

    def start(self, uses_each_read: bool = False) -> None:
        """Begin from where the iterator stands, with no read waiting to be used.

        With `uses_each_read`, a batch that is not read ahead is used at once, and needs no state.
        """
        self._keeps_states = not uses_each_read
        self._note_state()()

    def read(self, stage: Callable[[Any], Staged]) -> Read:
        item: Staged | BaseException
        with self._states.reading():
            try:
                batch = next(self.iterator)
            except StopIteration:
                return Read(StopIteration(), self._note_state())  # A traceback holds the iterator.
            except Exception as error:
                return Read(error, self._note_state())
            mark_used = self._note_state()
        try:
            item = stage(batch)
        except StopIteration as error:  # It must not pass for the end of the data.
            item = RuntimeError("batch.to raised StopIteration")
            item.__cause__ = error
        except Exception as error:
            item = error
        return Read(item, mark_used)

    def _note_state(self) -> Callable[[], None]:
        self._find_loaders(self.iterator)  # A generator may have come to another loader.
        mark_used = self._states.note(self._keeps_states or self.may_read_ahead)
        if self._rewinds is not None:  # A node resets itself when it is first used.
            self._rewinds = count_rewinds(self.iterator)
        return mark_used

    def _find_loaders(self, root: Any) -> None:
        if isinstance(root, types.GeneratorType) and root.__name__ == "__iter__":
            self._has_own_place |= any(_keeps_another_iterator(e, root) for e in _parts_of(root))
        found = _loaders_behind(root)
        if any(isinstance(each, Reader) and each._states for each in found):
            # A wrapped `DataLoadingThread` keeps the states, and takes a batch given for used.
            self._has_own_place, self._states = True, LoaderStates()
            return
        self._has_unstarted = False
        for loader in found:
            if _is_stateful(loader.__class__):
                started = data_loader.has_started(loader)
                self._has_own_place |= started is None
                self._has_unstarted |= started is False
                self._states.add(loader)


def _loaders_behind(root: Any) -> list[Any]:
    """The stateful loaders and the other `Reader`s that `root` is, or reads from."""
    found, pending, seen = [], [root], {id(root)}
    while pending:
        part = pending.pop()
        is_stateful = _is_stateful(part.__class__)
        if is_stateful or isinstance(part, Reader):
            found.append(part)
        if data_loader.rewinding_methods(part) and (is_stateful or data_loader.has_workers(part)):
            continue  # Its own state covers its parts, or they are copies that never move.
        for each in _parts_of(part):
            cls: type = type(each)  # A proxy's `__class__` would run its code.
            if _may_lead_to_loader(cls) and id(each) not in seen:
                seen.add(id(each))
                pending.append(each)
    return found


def _keeps_another_iterator(loader: Any, iterator: Iterator[Any]) -> bool:
    """Whether `loader` may deal out one stream over several passes, so many batches in each."""
    if not hasattr(type(loader), "__iter__") or hasattr(type(loader), "__next__"):
        return False
    parts = (part for _, part in _batch.attributes(loader) if part is not iterator)
    return any(hasattr(type(part), "__next__") for part in parts)


def _is_pythons(cls: type) -> bool:
    if cls.__module__ == "builtins":  # So say the classes of extensions that name no module.
        return not cls.__flags__ & _HEAP_TYPE
    return cls.__module__ == "itertools"


@functools.lru_cache(maxsize=1024)
def _is_stateful(cls: type) -> bool:
    is_data = hasattr(cls, "__iter__") or hasattr(cls, "__next__")
    return is_data and callable(getattr(cls, "state_dict", None)) and not issubclass(cls, nn.Module)


@functools.lru_cache(maxsize=1024)
def _may_lead_to_loader(cls: type) -> bool:
    holders = (Reader, list, tuple, types.CellType, types.FunctionType, types.MethodType)
    return cls in holders or hasattr(cls, "__next__") or _is_stateful(cls)


def _parts_of(holder: Any) -> list[Any]:
    """What a generator, a wrapper such as `map`, or an iterator of the user's reads from."""
    if isinstance(holder, (list, tuple)):
        few = holder if len(holder) <= _MOST_LOADERS else ()
        return [each for each in few if not isinstance(each, (list, tuple))]
    if isinstance(holder, types.FunctionType):
        return list(holder.__closure__ or ())
    if _is_pythons(type(holder)):
        return gc.get_referents(holder)
    return [part for _, part in _batch.attributes(holder)] if hasattr(holder, "__next__") else []
