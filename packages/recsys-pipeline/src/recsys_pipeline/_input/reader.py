"""Calling `next` on the caller's iterator, and deciding whether that may be done ahead of time.

Reading ahead is safe only if we would notice that the iterator was rewound. Generators and Python's
built-in iterators cannot be rewound, and torch's and torchdata's are rewound by methods whose calls
we count. Any other iterator is read on demand: each batch at the start of its own step.
"""

import functools
import gc
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from recsys_pipeline import _batch
from recsys_pipeline._batch import StagedBatch
from recsys_pipeline._compat import data_loader
from recsys_pipeline._input.loader_state import LoaderStates, count_rewinds

# A longer list or tuple is taken for data, and is not searched for loaders.
_MOST_LOADERS = 16
_PY_TPFLAGS_HEAPTYPE = 1 << 9


class Read(NamedTuple):
    """The result of one `next`: a batch, or the exception to raise when its turn comes."""

    item: StagedBatch | BaseException
    mark_used: Callable[[], None]  # Moves the loaders' `state_dict()` past this read.

    def use(self, device: torch.device) -> Any:
        """Return the batch, ready for the current stream, or raise the exception."""
        self.mark_used()
        if isinstance(self.item, BaseException):
            raise self.item
        if device.type == "cuda":
            self.item.use_on(torch.cuda.current_stream(device))
        return self.item.batch


class Reader:
    """Reads one iterator, and tracks the stateful loaders behind it: those with a `state_dict`.

    Each method is given the iterator again. A reader does not refer to it, so that keeping
    `unused` for an iterator does not keep that iterator's worker processes alive.

    Args:
        iterator: The iterator.
        iterable: The loader that it was made from, if that is known.
    """

    def __init__(self, iterator: Iterator[object], iterable: object = None) -> None:
        self.unused: deque[Read] = deque()  # Read ahead by a loop that ended before using them.
        self._is_builtin = _is_builtin(type(iterator))
        self._rewinds = count_rewinds(iterator)
        # Whether the loader's next pass goes on from wherever this pass's reads have left it.
        self._loader_continues = self._is_builtin and _keeps_another_iterator(iterable, iterator)
        self._has_unstarted_loader = False
        self._states = LoaderStates()
        self._always_saves_states = True
        if not hasattr(iterator, "state_dict"):
            self._find_loaders(iterable)
        if isinstance(iterator, types.GeneratorType) and iterator is not iterable:
            # A wrapper's `__iter__` generator refers to its loader only after its first batch.
            for _, part in _batch.attributes(iterable):
                cls: type = type(part)
                if _is_stateful(cls):
                    self._find_loaders(part)

    @property
    def detects_rewinds(self) -> bool:
        return self._is_builtin or self._rewinds is not None

    @property
    def may_read_ahead(self) -> bool:
        lacks_state = self._has_unstarted_loader or self._states.has_failed
        return self.detects_rewinds and not self._loader_continues and not lacks_state

    def was_rewound(self, iterator: Iterator[object]) -> bool:
        """Return whether a rewind was detected since `start` or the last read."""
        return self._rewinds is not None and self._rewinds != count_rewinds(iterator)

    def start(self, iterator: Iterator[object], uses_each_read: bool = False) -> None:
        """Begin at the iterator's current position, with no read waiting to be used.

        With `uses_each_read`, a batch read on demand is always used at once, so no state is saved.
        """
        self._always_saves_states = not uses_each_read
        self._save_states(iterator)()

    def read(self, iterator: Iterator[object], stage: Callable[[object], StagedBatch]) -> Read:
        """Read a batch and pass it to `stage`. An exception from either is returned, not raised."""
        item: StagedBatch | BaseException
        with self._states.reading():
            try:
                batch = next(iterator)
            except (
                StopIteration
            ):  # A new one is returned, since a traceback refers to the iterator.
                return Read(StopIteration(), self._save_states(iterator))
            except Exception as error:
                return Read(error, self._save_states(iterator))
            mark_used = self._save_states(iterator)
        try:
            item = stage(batch)
        except StopIteration as error:  # It must not be mistaken for the end of the data.
            item = RuntimeError("batch.to raised StopIteration")
            item.__cause__ = error
        except Exception as error:
            item = error
        return Read(item, mark_used)

    def _save_states(self, iterator: Iterator[object]) -> Callable[[], None]:
        self._find_loaders(iterator)  # A generator may have moved on to another loader.
        mark_used = self._states.save(self._always_saves_states or self.may_read_ahead)
        if self._rewinds is not None:  # A torchdata node resets itself when it is first used.
            self._rewinds = count_rewinds(iterator)
        return mark_used

    def _find_loaders(self, root: object) -> None:
        if isinstance(root, types.GeneratorType) and root.__name__ == "__iter__":
            parts = _referents(root)
            self._loader_continues |= any(_keeps_another_iterator(part, root) for part in parts)
        found = _loaders_behind(root)
        if any(isinstance(part, Reader) and part._states for part in found):
            # A wrapped `DataLoadingThread` tracks the states, and counts what it gave as used.
            self._loader_continues, self._states = True, LoaderStates()
            return
        self._has_unstarted_loader = False
        for loader in found:
            if _is_stateful(loader.__class__):
                started = data_loader.has_started(loader)
                self._loader_continues |= started is None
                self._has_unstarted_loader |= started is False
                self._states.add(loader)


def _loaders_behind(root: Any) -> list[Any]:
    """Return the stateful loaders and the other `Reader`s that `root` is or reads from."""
    found, pending, seen = [], [root], {id(root)}
    while pending:
        part = pending.pop()
        is_stateful = _is_stateful(part.__class__)
        if is_stateful or isinstance(part, Reader):
            found.append(part)
        if data_loader.rewinding_methods(part) and (is_stateful or data_loader.has_workers(part)):
            continue  # Its state covers its parts, or only the workers' copies of them advance.
        for referent in _referents(part):
            cls: type = type(referent)  # Not `__class__`, which would run a proxy's code.
            if _may_lead_to_loader(cls) and id(referent) not in seen:
                seen.add(id(referent))
                pending.append(referent)
    return found


def _referents(owner: object) -> list[object]:
    """Return what a generator, a wrapper such as `map`, or a user's iterator may read from."""
    if isinstance(owner, (list, tuple)):
        items = owner if len(owner) <= _MOST_LOADERS else ()
        return [item for item in items if not isinstance(item, (list, tuple))]
    if isinstance(owner, types.FunctionType):
        return list(owner.__closure__ or ())
    if _is_builtin(type(owner)):
        # Python has no other way to ask `map`, `islice` or a generator what it wraps. A loader
        # that we missed would be checkpointed two batches ahead, and would skip them on resuming.
        return gc.get_referents(owner)
    return [part for _, part in _batch.attributes(owner)] if hasattr(owner, "__next__") else []


def _keeps_another_iterator(loader: object, iterator: Iterator[object]) -> bool:
    """Return whether `loader` may spread one stream over several passes, a few batches in each."""
    if not hasattr(type(loader), "__iter__") or hasattr(type(loader), "__next__"):
        return False
    parts = (part for _, part in _batch.attributes(loader) if part is not iterator)
    return any(hasattr(type(part), "__next__") for part in parts)


def _is_builtin(cls: type) -> bool:
    if cls.__module__ == "builtins":  # An extension's class that names no module says this too.
        return not cls.__flags__ & _PY_TPFLAGS_HEAPTYPE
    return cls.__module__ == "itertools"


@functools.lru_cache(maxsize=1024)
def _is_stateful(cls: type) -> bool:
    is_data = hasattr(cls, "__iter__") or hasattr(cls, "__next__")
    return is_data and callable(getattr(cls, "state_dict", None)) and not issubclass(cls, nn.Module)


@functools.lru_cache(maxsize=1024)
def _may_lead_to_loader(cls: type) -> bool:
    links = (Reader, list, tuple, types.CellType, types.FunctionType, types.MethodType)
    return cls in links or hasattr(cls, "__next__") or _is_stateful(cls)
