"""Keeping a loader's `state_dict()` at the last batch that was used, despite reading ahead.

The loader's state is saved after each read, and its `state_dict` is replaced on the instance. While
any read waits to be used, the replacement returns the state saved after the last used one.
"""

import contextlib
import functools
import io
import pickle
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar

import torch

from recsys_pipeline._compat import data_loader

# Set during a read, in which one loader may ask another for its state.
_wants_live_state = ContextVar("wants_live_state", default=False)


class _Patch:
    """An instance attribute that replaces a method. It does not keep the instance alive."""

    def __init__(self, owner: object, name: str) -> None:
        hidden = vars(owner).get(name)
        self._hidden: Callable[..., object] | None = (
            hidden._hidden if isinstance(hidden, _Patch) else hidden
        )
        self._name, self.owner = name, weakref.ref(owner)
        vars(owner)[name] = self

    def original(self) -> functools.partial[object]:
        """Return the replaced method, bound to the instance."""
        if self._hidden is not None:
            return functools.partial(self._hidden)
        owner = self.owner()
        return functools.partial(getattr(type(owner), self._name), owner)

    def __reduce__(self) -> tuple[object, ...]:
        """Give a pickle or a deep copy of the instance the original method."""
        method = self.original()
        return functools.partial, (method.func, *method.args)


class _CountingPatch(_Patch):
    calls = 0

    def __call__(self, *args: object, **kwargs: object) -> object:
        self.calls += 1
        return self.original()(*args, **kwargs)


def count_rewinds(iterator: object) -> int | None:
    """Return the number of rewinds since the first call, or None if they cannot be counted."""
    if not (names := data_loader.rewinding_methods(iterator)):
        return None
    for name in names:
        if not isinstance(vars(iterator).get(name), _CountingPatch):
            _CountingPatch(iterator, name)
    return sum(vars(iterator)[name].calls for name in names)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> tuple[Callable[..., object], tuple[object]]:
        """Pickle a tensor as an array. Its own pickle is slow, and varies for equal values."""
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy may not support it.
                return torch.from_numpy, (value.clone().numpy(),)
        return NotImplemented


class _Snapshot:
    """A loader's state at one moment."""

    def __init__(self, patch: "_StateDictPatch") -> None:
        loader, token = patch.owner(), _wants_live_state.set(True)
        try:
            self._state = patch.live_state()
        finally:
            _wants_live_state.reset(token)
        self.rewinds = count_rewinds(loader)
        # torchdata never changes a state that came from workers, and it may be large.
        if not data_loader.has_workers(loader):
            self.pickled()

    def pickled(self) -> bytes:
        if not isinstance(state := self._state, io.BytesIO):
            _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(state)
            self._state = state = file
        return state.getvalue()

    def is_current(self, patch: "_StateDictPatch") -> bool:
        """Return whether nobody has rewound, loaded or read the loader since this snapshot."""
        if self.rewinds is not None:
            return self.rewinds == count_rewinds(patch.owner())
        now = _Snapshot(patch).pickled()
        # A state that contains the time, say, differs even from itself, and so proves nothing.
        return now == self.pickled() or now != _Snapshot(patch).pickled()


class _StateDictPatch(_Patch):
    def __init__(self, loader: object, states: "LoaderStates") -> None:
        super().__init__(loader, "state_dict")
        self.states = states

    def __call__(self, *args: object, **kwargs: object) -> object:
        if args or kwargs or _wants_live_state.get():
            return self.live_state(*args, **kwargs)
        return self.states.state_of(self)

    def live_state(self, *args: object, **kwargs: object) -> object:
        """Return the loader's real state, which is after the latest read."""
        state = self.original()(*args, **kwargs)
        if isinstance(state, dict) and "state_dict" in state:  # It may be made from `vars(self)`.
            return {key: value for key, value in state.items() if value is not self}
        return state


class LoaderStates:
    """The saved states of the loaders behind one iterator.

    One thread may read batches while another uses them and asks for the state.
    """

    def __init__(self) -> None:
        self._loaders: weakref.WeakValueDictionary[Hashable, object] = weakref.WeakValueDictionary()
        self._used: dict[Hashable, _Snapshot] = {}  # After the last read that was used.
        self._latest = self._used  # After the latest read.
        self._is_reading = self.has_failed = False
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._loaders)

    def add(self, loader: object) -> None:
        """Track `loader`, unless it takes no new attributes or weak references."""
        if hasattr(loader, "__dict__") and hasattr(loader, "__weakref__"):
            self._loaders[data_loader.identity(loader)] = loader

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Wrap a `next` and the `save` after it."""
        with self._lock:
            self._is_reading = True
        token = _wants_live_state.set(True)
        try:
            yield
        finally:
            _wants_live_state.reset(token)
            self._is_reading = False

    def save(self, is_needed: bool) -> Callable[[], None]:
        """Save the states if `is_needed`. Call the returned function once this read is used."""
        snapshots = {}
        for key, loader in self._loaders.items():
            patch = vars(loader).get("state_dict")
            if is_needed and data_loader.has_started(loader) is not False:
                if not isinstance(patch, _StateDictPatch) or patch.states is not self:
                    patch = _StateDictPatch(loader, self)
                try:
                    snapshots[key] = _Snapshot(patch)
                except Exception:  # It is raised again for whoever asks for the state.
                    self.has_failed = True
            elif isinstance(patch, _StateDictPatch):
                patch.states = self
        self._latest = snapshots
        return functools.partial(setattr, self, "_used", snapshots)

    def state_of(self, patch: _StateDictPatch) -> object:
        """Return the loader's state after the last used read."""
        key = data_loader.identity(loader := patch.owner())
        with self._lock:
            if key not in self._latest:
                return patch.live_state()
            if not self._is_reading:
                if self._used is self._latest:
                    return patch.live_state()
                if self._loaders.get(key) is not loader or not self._latest[key].is_current(patch):
                    return patch.live_state()
            if key not in self._used:
                raise RuntimeError(
                    f"batches were read ahead from this {type(loader).__name__} before its state"
                    " could be saved; pass the loader itself, not a wrapper that starts it later"
                )
            return pickle.loads(self._used[key].pickled())
