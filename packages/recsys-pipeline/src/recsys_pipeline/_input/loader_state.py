"""Making a loader's `state_dict()` stand at the first batch that was not used.

The loader's state is saved after each read. While a read waits to be used, an instance attribute
that hides the loader's `state_dict` answers with the state after the last one that was.
"""

import contextlib
import functools
import io
import pickle
import threading
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from recsys_pipeline._compat import data_loader

# Set during a read, in which one loader may ask another for its state.
_wants_live_state = ContextVar("wants_live_state", default=False)


class _Patch:
    """An instance attribute that hides a method. It does not keep the instance alive."""

    def __init__(self, owner: Any, name: str) -> None:
        hidden = vars(owner).get(name)
        self._hidden: Any = hidden._hidden if isinstance(hidden, _Patch) else hidden
        self._name, self.owner = name, weakref.ref(owner)
        vars(owner)[name] = self

    def original(self) -> functools.partial[Any]:
        if self._hidden is not None:
            return functools.partial(self._hidden)
        owner = self.owner()
        return functools.partial(getattr(type(owner), self._name), owner)

    def __reduce__(self) -> Any:
        """A pickle or a deep copy of the instance gets the method itself."""
        method = self.original()
        return functools.partial, (method.func, *method.args)


class _Counted(_Patch):
    calls = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.calls += 1
        return self.original()(*args, **kwargs)


def count_rewinds(iterator: Any) -> int | None:
    """A number that each rewind raises, or None if the iterator is not torch's or torchdata's."""
    if not (names := data_loader.rewinding_methods(iterator)):
        return None
    for name in names:
        if not isinstance(vars(iterator).get(name), _Counted):
            _Counted(iterator, name)
    return sum(vars(iterator)[name].calls for name in names)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's own pickle is slow, and differs between equal tensors."""
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot hold it
                return torch.from_numpy, (value.clone().numpy(),)
        return NotImplemented


class _Snapshot:
    """A loader's state at one moment."""

    def __init__(self, patch: "_StateDict") -> None:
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
            self._state = file
        return self._state.getvalue()

    def still_holds(self, patch: "_StateDict") -> bool:
        """Whether nobody has rewound, loaded or read the loader since."""
        if self.rewinds is not None:
            return self.rewinds == count_rewinds(patch.owner())
        now = _Snapshot(patch).pickled()
        # A state that holds the time, say, differs even from itself, and so proves nothing.
        return now == self.pickled() or now != _Snapshot(patch).pickled()


class _StateDict(_Patch):
    def __init__(self, loader: Any, states: "LoaderStates") -> None:
        super().__init__(loader, "state_dict")
        self.states = states

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or _wants_live_state.get():
            return self.live_state(*args, **kwargs)
        return self.states.state_of(self)

    def live_state(self, *args: Any, **kwargs: Any) -> Any:
        state = self.original()(*args, **kwargs)
        if isinstance(state, dict) and "state_dict" in state:  # It may be made from `vars(self)`.
            return {key: value for key, value in state.items() if value is not self}
        return state


class LoaderStates:
    """The states of the loaders behind one iterator. One thread may read while another uses."""

    def __init__(self) -> None:
        self._loaders: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self._used: dict[Any, _Snapshot] = {}
        self._latest = self._used
        self._is_reading = self.has_failed = False
        self._lock = threading.RLock()

    def __bool__(self) -> bool:
        return bool(self._loaders)

    def add(self, loader: Any) -> None:
        if hasattr(loader, "__dict__") and hasattr(loader, "__weakref__"):
            self._loaders[data_loader.identity(loader)] = loader

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        with self._lock:
            self._is_reading = True
        token = _wants_live_state.set(True)
        try:
            yield
        finally:
            _wants_live_state.reset(token)
            self._is_reading = False

    def note(self, is_needed: bool) -> Callable[[], None]:
        """Save the states if that `is_needed`. Call the result once the last read is used."""
        snapshots = {}
        for key, loader in self._loaders.items():
            patch = vars(loader).get("state_dict")
            is_ours = isinstance(patch, _StateDict)
            if is_needed and data_loader.has_started(loader) is not False:
                if not is_ours or patch.states is not self:
                    patch = _StateDict(loader, self)
                try:
                    snapshots[key] = _Snapshot(patch)
                except Exception:  # That is for whoever asks for the state to hear of.
                    self.has_failed = True
            elif is_ours:
                patch.states = self
        self._latest = snapshots
        return functools.partial(setattr, self, "_used", snapshots)

    def state_of(self, patch: _StateDict) -> Any:
        key = data_loader.identity(loader := patch.owner())
        with self._lock:
            if key not in self._latest:
                return patch.live_state()
            if not self._is_reading:
                if self._used is self._latest:
                    return patch.live_state()
                if self._loaders.get(key) is not loader or not self._latest[key].still_holds(patch):
                    return patch.live_state()
            if key not in self._used:
                raise RuntimeError(
                    f"batches were read ahead from this {type(loader).__name__} before its state"
                    " could be saved; pass the loader itself, not a wrapper that starts it later"
                )
            return pickle.loads(self._used[key].pickled())
