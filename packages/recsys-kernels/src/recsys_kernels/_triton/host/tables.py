"""A module's tables in host memory: when their rows come to the device, and when they go back.

Cached rows stay until others need their slots. Uncached ones are staged afresh for each forward,
and written back after each update, so their home is always current.

A prefetch runs on a stream of its own, beside the last forward and its backward alone. It leaves
that forward's rows in their slots. If any of them got none, the forward has taken every slot, and
so the prefetch moves nothing. Either way the two share no row.

After a flush anything may write to home, so the slots' rows are reloaded before their next use.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from recsys_kernels._backend import TRAFFIC, Storage
from recsys_kernels._geometry import Geometry, Location
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TO_SLOTS, UNIT_BYTES, Tables
from recsys_kernels._triton.host import transfer
from recsys_kernels._triton.host.demand import Ids, want_ids, want_keys
from recsys_kernels._triton.host.side_stream import SideStream
from recsys_kernels._triton.host.signals import signals_held
from recsys_kernels._triton.host.slots import GROUP, Arrays, Slots, Want, slot_bytes
from recsys_kernels._triton.plan import Plan

_STAGED, _CACHED = Location.HOST, Location.CACHED
_NO_CONTEXT = contextlib.nullcontext()
_UNSEEN_WRITE = (
    "A table in host memory was written to through a view made before accelerate(), while its "
    "cache held newer rows, which would overwrite the write. Take views after accelerate(), or "
    "call the model's state_dict() before such a write. To go on now, the module's "
    "reset_cache_states() keeps the write, and drops the updates that only the cache holds."
)


class HostTables:
    def __init__(self, geometry: Geometry, plan: Plan, device: torch.device) -> None:
        self._geometry, self._plan = geometry, plan
        self.places = torch.full((plan.no_key,), -1, dtype=torch.int32, device=device)
        self.memories = self.places.new_zeros(len(Location) + TO_SLOTS.value, 4, dtype=torch.int64)
        self.traffic = self.memories.new_zeros(len(geometry.rows), TRAFFIC)
        self._records: dict[Location, Tensor] = {}
        for location in (_STAGED, _CACHED):
            if tables := set(geometry.tables_in(location)):
                features = [f for f, table in enumerate(geometry.feature_tables) if table in tables]
                self._records[location] = plan.all_features.records[features]
        self._slots: dict[Location, Slots] = {}
        self._side = SideStream(device)
        self._storage: Storage | None = None
        self._homes: Arrays = ()
        self._addresses: list[int] = []
        self._versions: list[int] = []
        self._last_forward: Tensor | None = None  # Its scalars, until anything but its backward.
        self._has_changed_rows = False  # In the cache.
        self._is_stale = False  # From a flush to the reload.
        self._lock = threading.RLock()  # Any thread may read a view, which flushes.

    def begin_forward(self, storage: Storage, scalars: Tensor, ids: Ids) -> None:
        with self._reloaded(storage):
            self._admit(functools.partial(self._wanting, ids), ids.shape.ids)
            self._last_forward = scalars

    @contextlib.contextmanager
    def backward(self, storage: Storage, scalars: Tensor, writes: bool) -> Iterator[None]:
        with signals_held(), self._lock:
            last = self._last_forward
            is_safe = last is not None and last.data_ptr() == scalars.data_ptr()
            with _NO_CONTEXT if is_safe and self._knows(storage) else self._reloaded(storage):
                yield
                if writes:
                    self._after_update()

    @contextlib.contextmanager
    def step(self, storage: Storage, keys: Tensor) -> Iterator[None]:
        """A deferred update of these keys, whose rows may have left or never have come."""

        def wanting(location: Location) -> Want:
            return functools.partial(want_keys, keys, location)

        with self._reloaded(storage):
            self._admit(wanting, len(keys))
            yield
            self._after_update()

    def prefetch(self, storage: Storage, ids: Ids) -> None:
        """Only a hint: a forward fetches whatever it still lacks."""
        if _CACHED in self._slots and self._knows(storage) and self._side.is_usable:
            self._slots[_CACHED].require_whole()
            if self._is_stale:  # Home may still be written to.
                return
            inputs = (each for each in ids if isinstance(each, Tensor))
            with signals_held(), self._lock, self._side.running(inputs):
                want = self._wanting(ids, _CACHED, is_ahead=True)
                self._slots[_CACHED].admit(want, ids.shape.ids, is_ahead=True)

    def before_replay(self, storage: Storage) -> None:
        """Do what the forward and backward in a CUDA graph would have done on the host."""
        with self._reloaded(storage) if self._is_stale else self._alone(storage):
            self._has_changed_rows = True
            # ROCm's graphs cannot record a fence.
            self._side.hears_of_replays = torch.version.hip is None

    def flush(self, storage: Storage, may_be_written: bool) -> None:
        with self._alone(storage):
            self._write_back(self._homes)
            if may_be_written:
                self._mark_stale()

    def reset(self, storage: Storage) -> None:
        """Empty the slots. An array that was written to without a flush keeps what is at home."""
        with self._alone(storage, keeps_writes=True):
            self._empty(self._homes)
            self._mark_stale()

    def copy_rows(
        self, storage: Storage, array: int, keys: Tensor, values: Tensor, writes: bool
    ) -> None:
        with self._reloaded(storage):
            if _STAGED in self._slots:
                self._slots[_STAGED].vacate()
            tables = tables_of(self._plan, storage, self, None, None)
            transfer.copy_rows(self._plan, tables, array, keys, values, writes)
            self._has_changed_rows |= writes

    def note_update(self) -> None:
        """Tell those who watch the tables' versions of a write, which our own slots know of."""
        torch.autograd.graph.increment_version(self._homes[0])  # type: ignore[arg-type]
        self._versions[0] += 1

    def _wanting(self, ids: Ids, location: Location, is_ahead: bool = False) -> Want:
        return functools.partial(want_ids, self._records[location], ids, is_ahead)

    def _admit(self, wanting: Callable[[Location], Want], ids: int) -> None:
        if _STAGED in self._slots:
            self._slots[_STAGED].vacate()
            self._grow_staging(ids)
        for location, slots in self._slots.items():
            slots.admit(wanting(location), ids, is_ahead=False)

    def _after_update(self) -> None:
        self._has_changed_rows = True
        if _STAGED in self._slots:
            self._slots[_STAGED].write_back(self._homes)

    def _write_back(self, homes: Arrays) -> None:
        if _CACHED in self._slots and (self._has_changed_rows or self._side.was_captured):
            self._slots[_CACHED].write_back(homes)
        self._has_changed_rows = False

    def _empty(self, homes: Arrays) -> None:
        self._write_back(homes)
        for slots in self._slots.values():
            slots.vacate()

    def _mark_stale(self) -> None:
        self._is_stale = True
        for slots in self._slots.values():
            slots.mark_stale()

    @contextlib.contextmanager
    def _reloaded(self, storage: Storage) -> Iterator[None]:
        """Work inside it has the slots to itself, and they hold nothing that home has replaced."""
        with self._alone(storage):
            # A graph must hold a reload, which does nothing unless a flush came before its replay.
            if self._is_stale or self._side.was_captured:
                for slots in self._slots.values():
                    slots.reload()
                self._is_stale = False
            yield

    @contextlib.contextmanager
    def _alone(self, storage: Storage, keeps_writes: bool = False) -> Iterator[None]:
        """Wait for prefetches, and empty the slots if the tables have moved or been written to."""
        for slots in self._slots.values():
            slots.require_whole()
        with signals_held(), self._lock, self._side.excluded():
            self._last_forward = None
            if not self._knows(storage):
                self._follow(storage, keeps_writes)
            yield

    def _knows(self, storage: Storage) -> bool:
        return _addresses(storage) == self._addresses and _versions(storage) == self._versions

    def _follow(self, storage: Storage, keeps_writes: bool) -> None:
        """The tables are new, have moved, or have been written to by torch."""
        has_moved = _addresses(storage) != self._addresses
        # The reload that follows a flush brings in any write.
        if (known := self._storage) is not None and (has_moved or not self._is_stale):
            homes, versions = self._homes, _versions(known)
            if keeps_writes:
                changes = zip(homes, versions, self._versions, strict=True)
                homes = [home if now == before else None for home, now, before in changes]
            elif versions != self._versions and self._has_changed_rows and _CACHED in self._slots:
                raise RuntimeError(_UNSEEN_WRITE)
            self._empty(homes)
        if has_moved:
            assert storage.host is not None
            self._storage, self._homes = storage, storage.host.arrays
            cache = storage.host.cache.detach().view(-1).view(torch.uint8)
            for location in self._records:
                self._make_slots(location, cache if location == _CACHED else cache[:0])
        self._addresses, self._versions = _addresses(storage), _versions(storage)

    def _grow_staging(self, ids: int) -> None:
        """The host cannot know how many rows the ids read, so there is room for one each."""
        staging = self._slots[_STAGED]
        each = slot_bytes(self._homes, staging.line)
        most = min(tiles.STAGING_BYTES // each - GROUP, staging.rows)
        if staging.count < min(ids, most) and not self._side.was_captured:
            size = (min(ids + ids // 8, most) + GROUP) * each
            self._make_slots(_STAGED, self.places.new_empty(size, dtype=torch.uint8))

    @torch.inference_mode(False)
    def _make_slots(self, location: Location, room: Tensor) -> None:
        assert self._storage is not None
        geometry, on_device = self._geometry, self._storage[:3]
        line = max(geometry.dims[table] for table in geometry.tables_in(location))
        shared = self._plan, self.places, self.traffic, self._homes
        slots = self._slots[location] = Slots(*shared, room, geometry.rows_in(location), line)
        for memory, arrays in ((location, self._homes), (location + TO_SLOTS.value, slots.arrays)):
            record = torch.tensor([*map(_units_between, on_device, arrays), line], device="cpu")
            self.memories[memory].copy_(record, non_blocking=True)


def tables_of(
    plan: Plan, storage: Storage, host: HostTables | None, scalars: Any, seed: Tensor | None
) -> Tables:
    where = (host.places, host.memories) if host else ()
    return Tables(*storage[:3], plan.page_table, plan.page_shift, scalars, seed, *where)


def _addresses(storage: Storage) -> list[int]:
    assert storage.host is not None
    return [each.data_ptr() for each in (*storage[:3], *storage.host) if each is not None]


def _versions(storage: Storage) -> list[int]:
    assert storage.host is not None
    homes = storage.host.arrays
    return [0 if home is None or home.is_inference() else home._version for home in homes]


def _units_between(on_device: Tensor | None, other: Tensor | None) -> int:
    if on_device is None or other is None:
        return 0
    units, rest = divmod(other.data_ptr() - on_device.data_ptr(), UNIT_BYTES.value)
    if rest:
        raise ValueError(f"tables must start on a multiple of {UNIT_BYTES.value} bytes")
    return units
