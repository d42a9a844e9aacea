"""A module's tables in host memory: when their rows come to the GPU, and when they go back.

Rows of a cached table keep their slots until other rows need them. Rows of an uncached table are
staged in slots afresh for each forward and written back after each update, so that table is always
current in host memory.

A prefetch runs on a stream of its own, and overlaps only the last forward and its backward. It
evicts none of that forward's rows. If some of those got no slot, the forward has taken every slot,
and the prefetch moves nothing. Either way the two share no row.

After a flush anything may write to the tables, so the cached rows are reloaded before their next
use. `interrupts.py` says what happens when a call is interrupted.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar

import torch
from torch import Tensor

from recsys_kernels._backend import TRAFFIC, Storage
from recsys_kernels._geometry import Geometry, Location
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TO_SLOTS, UNIT_BYTES, TableTensors
from recsys_kernels._triton.host import transfer
from recsys_kernels._triton.host.interrupts import CallGuard
from recsys_kernels._triton.host.slots import (
    SLOT_MULTIPLE,
    Arrays,
    Ids,
    Request,
    Slots,
    request_ids,
    request_keys,
    slot_bytes,
)
from recsys_kernels._triton.host.streams import Streams
from recsys_kernels._triton.plan import Plan

_Result = TypeVar("_Result")
_STAGED, _CACHED = Location.HOST, Location.CACHED
_UNSEEN_WRITE = (
    "A table in host memory was written to through a view made before accelerate(), while its "
    "cache had newer rows, which would overwrite the write. Take views after accelerate(), or "
    "call the model's state_dict() before such a write. To go on now, call the module's "
    "reset_cache_states(): it keeps the write, and drops the updates that only the cache has."
)


class HostTables:
    """The cache and the staging buffer of one module. No method makes the host wait.

    Each method takes the module's current `storage`, because fully sharded tables move. All but
    `prefetch` and `reset` raise `RuntimeError` if torch has written to a table without a flush,
    while the cache had changed rows.

    Attributes:
        slot_map: `[keys]`, as `addresses.py` describes it.
        memories: `[memories, 4]`, likewise.
        traffic: `[tables, TRAFFIC]`, each table's running counts of ids, misses and write-backs.
    """

    def __init__(self, geometry: Geometry, plan: Plan, device: torch.device) -> None:
        self._geometry, self._plan = geometry, plan
        self.slot_map = torch.full((plan.no_key,), -1, dtype=torch.int32, device=device)
        memories = len(Location) + TO_SLOTS.value
        self.memories = self.slot_map.new_zeros(memories, 4, dtype=torch.int64)
        self.traffic = self.memories.new_zeros(len(geometry.rows), TRAFFIC)
        self._records: dict[Location, Tensor] = {}
        for location in (_STAGED, _CACHED):
            if tables := set(geometry.tables_in(location)):
                features = [f for f, table in enumerate(geometry.feature_tables) if table in tables]
                self._records[location] = plan.all_features.records[features]
        self._slots: dict[Location, Slots] = {}
        self._streams = Streams(device)
        self._guard = CallGuard(self._streams)
        # The storage as it was last seen, to notice when it moves or torch writes to it.
        self._storage: Storage | None = None
        self._host_arrays: Arrays = ()
        self._addresses: list[int] = []
        self._versions = [0, 0, 0]
        # Where the last forward's `scalars` are, until any call but its backward or a prefetch.
        self._last_forward: int | None = None
        self._has_changed_rows = False  # The cache may have rows that are newer than the tables'.
        self._is_stale = False  # The tables have been flushed, and the cache not yet reloaded.

    def begin_forward(self, storage: Storage, scalars: Tensor, ids: Ids) -> None:
        """Fetch the rows that `ids` read. `scalars` identifies this forward to its backward."""

        def work() -> None:
            with self._exclusive(storage, reloads=True):
                self._last_forward = scalars.data_ptr()
                self._refill(functools.partial(self._request, ids), ids.shape.ids)

        self._run(storage, work, _do_nothing)

    def backward(
        self, storage: Storage, scalars: Tensor, kernels: Callable[[], _Result], writes: bool
    ) -> _Result:
        """Call `kernels`, which read a forward's rows or with `writes` update them, and return the
        result. Only the backward of the last forward may overlap a prefetch."""

        def work() -> _Result:
            overlaps = self._last_forward == scalars.data_ptr() and self._is_unchanged(storage)
            with contextlib.nullcontext() if overlaps else self._exclusive(storage, reloads=True):
                result = kernels()
                if writes:
                    self._after_update()
            return result

        return self._run(storage, work, kernels)

    def deferred_update(self, storage: Storage, keys: Tensor, kernels: Callable[[], None]) -> None:
        """Fetch the rows of `keys` that have no slot, and call `kernels` to update them."""

        def request(location: Location) -> Request:
            return functools.partial(request_keys, keys, location)

        def work() -> None:
            with self._exclusive(storage, reloads=True):
                self._refill(request, len(keys))
                kernels()
                self._after_update()

        self._run(storage, work, kernels)

    def prefetch(self, storage: Storage, ids: Ids) -> None:
        """Start to fetch the cached rows that `ids` read, on the prefetch stream, if that is safe.
        It is only a hint: a forward fetches whatever it still lacks."""

        def work() -> None:
            if self._is_stale:  # The tables may still be written to.
                return
            request = self._request(ids, _CACHED, is_prefetch=True)
            with self._streams.for_prefetch(part for part in ids if isinstance(part, Tensor)):
                self._slots[_CACHED].refill(request, ids.shape.ids, is_prefetch=True)

        if _CACHED in self._slots and self._is_unchanged(storage) and self._streams.can_prefetch:
            self._run(storage, work, _do_nothing)

    def before_replay(self, storage: Storage) -> None:
        """Do on the host what the forward and backward in a CUDA graph would have done there."""

        def work() -> None:
            with self._exclusive(storage, reloads=self._is_stale):
                self._has_changed_rows = True
                # ROCm's graphs cannot record the event that a prefetch waits for.
                self._streams.replays_are_announced = torch.version.hip is None

        self._run(storage, work, _refuse_replay)

    def flush(self, storage: Storage, may_be_written: bool) -> None:
        """Write changed rows back. With `may_be_written`, reload the cache before its next use."""

        def work() -> None:
            with self._exclusive(storage):
                self._write_back(self._host_arrays)
                if may_be_written:
                    self._mark_stale()

        if not self._guard.is_flushed_by_handler():
            self._run(storage, work, _do_nothing)

    def reset(self, storage: Storage) -> None:
        """Write changed rows back and empty the cache. An array that torch has written to without
        a flush is left as it is, and the cache's changes to it are dropped."""

        def work() -> None:
            with self._exclusive(storage, keeps_writes=True):
                self._empty(self._host_arrays)
                self._mark_stale()

        self._run(storage, work, _do_nothing, keeps_writes=True)

    def copy_rows(
        self, storage: Storage, array: int, keys: Tensor, values: Tensor, writes: bool
    ) -> None:
        """Read or write rows wherever they are now, with `transfer.copy_rows`'s arguments."""

        def copy() -> None:
            tables = tables_of(self._plan, storage, self)
            transfer.copy_rows(self._plan, tables, array, keys, values, writes)

        self.use_rows(storage, copy, writes)

    def use_rows(self, storage: Storage, kernels: Callable[[], None], writes: bool) -> None:
        """Call `kernels`, which read or write rows wherever they are now, and fetch none."""

        def work() -> None:
            with self._exclusive(storage, reloads=True):
                if _STAGED in self._slots:
                    self._slots[_STAGED].vacate()
                kernels()
                self._has_changed_rows |= writes

        self._run(storage, work, kernels)

    def note_update(self) -> None:
        """Advance the weights' version counter after an update of ours, for those who watch it."""
        # In this order, an interruption between the two cannot look like an unseen write.
        self._versions[0] += 1
        torch.autograd.graph.increment_version(self._host_arrays[0])  # type: ignore[arg-type]

    def _run(
        self,
        storage: Storage,
        work: Callable[[], _Result],
        uncached_work: Callable[[], _Result],
        keeps_writes: bool = False,
    ) -> _Result:
        evict_all = functools.partial(self._evict_all, storage, keeps_writes)
        return self._guard.run(work, uncached_work, evict_all)

    def _evict_all(self, storage: Storage, keeps_writes: bool) -> None:
        """Make the tables current and the slots empty, wherever the last call stopped."""
        self._last_forward = None
        for slots in self._slots.values():
            slots.finish()
        arrays = self._arrays_to_write_back(storage, keeps_writes)
        for location, slots in self._slots.items():
            slots.write_back(arrays)
            slots.vacate()
            self._describe_memories(location)
        self._has_changed_rows = False
        # This also stops prefetches, which would race with a step whose rows have lost their slots.
        self._mark_stale()
        if not self._is_unchanged(storage):
            self._adopt(storage, keeps_writes)

    @contextlib.contextmanager
    def _exclusive(
        self, storage: Storage, reloads: bool = False, keeps_writes: bool = False
    ) -> Iterator[None]:
        """Wait for prefetches, and empty the cache if the tables have moved or torch wrote to them.
        With `reloads`, also fetch the cached rows again if the tables were flushed."""
        with self._streams.exclusive():
            self._last_forward = None
            if not self._is_unchanged(storage):
                self._adopt(storage, keeps_writes)
            # A graph must contain a reload, which does nothing unless a flush precedes its replay.
            if reloads and (self._is_stale or self._streams.was_captured):
                for slots in self._slots.values():
                    slots.reload()
                self._is_stale = False
            yield

    def _request(self, ids: Ids, location: Location, is_prefetch: bool = False) -> Request:
        return functools.partial(request_ids, self._records[location], ids, is_prefetch)

    def _refill(self, request: Callable[[Location], Request], ids: int) -> None:
        if _STAGED in self._slots:
            self._slots[_STAGED].vacate()
            self._grow_staging(ids)
        for location, slots in self._slots.items():
            slots.refill(request(location), ids, is_prefetch=False)

    def _after_update(self) -> None:
        self._has_changed_rows = True
        if _STAGED in self._slots:
            self._slots[_STAGED].write_back(self._host_arrays)

    def _write_back(self, arrays: Arrays) -> None:
        if _CACHED in self._slots and (self._has_changed_rows or self._streams.was_captured):
            self._slots[_CACHED].write_back(arrays)
        self._has_changed_rows = False

    def _empty(self, arrays: Arrays) -> None:
        self._write_back(arrays)
        for slots in self._slots.values():
            slots.vacate()

    def _mark_stale(self) -> None:
        self._is_stale = True
        for slots in self._slots.values():
            slots.mark_stale()

    def _is_unchanged(self, storage: Storage) -> bool:
        """Return whether the tables are where they were, and torch has not written to them."""
        return _addresses(storage) == self._addresses and _versions(storage) == self._versions

    def _adopt(self, storage: Storage, keeps_writes: bool) -> None:
        """Catch up with tables that are new, have moved, or have been written to by torch."""
        has_moved = _addresses(storage) != self._addresses
        # The reload that follows a flush brings in any write.
        if has_moved or not self._is_stale:
            self._empty(self._arrays_to_write_back(storage, keeps_writes))
        if has_moved:
            assert storage.host is not None
            self._storage, self._host_arrays = storage, storage.host.arrays
            cache = storage.host.cache.detach().view(-1).view(torch.uint8)
            for location in self._records:
                self._make_slots(location, cache if location == _CACHED else cache[:0])
        self._addresses, self._versions = _addresses(storage), _versions(storage)

    def _arrays_to_write_back(self, storage: Storage, keeps_writes: bool) -> Arrays:
        """Return the host arrays. If torch has written to one without a flush, replace it with None
        under `keeps_writes`, and otherwise raise if writing back could overwrite that write."""
        if self._storage is None or (self._is_stale and _addresses(storage) == self._addresses):
            return self._host_arrays
        versions = zip(_versions(self._storage), self._versions, strict=True)
        written = [now > before for now, before in versions]
        if keeps_writes:
            return [None if written[i] else array for i, array in enumerate(self._host_arrays)]
        if any(written) and self._has_changed_rows and _CACHED in self._slots:
            raise RuntimeError(_UNSEEN_WRITE)
        return self._host_arrays

    def _grow_staging(self, ids: int) -> None:
        """Make sure of a slot for each id, since the host cannot know how many rows they read."""
        staging = self._slots[_STAGED]
        bytes_per_slot = slot_bytes(self._host_arrays, staging.width)
        most = min(tiles.STAGING_BYTES // bytes_per_slot - SLOT_MULTIPLE, staging.rows)
        if staging.count < min(ids, most) and not self._streams.was_captured:
            size = (min(ids + ids // 8, most) + SLOT_MULTIPLE) * bytes_per_slot
            self._make_slots(_STAGED, self.slot_map.new_empty(size, dtype=torch.uint8))

    @torch.inference_mode(False)
    def _make_slots(self, location: Location, buffer: Tensor) -> None:
        geometry = self._geometry
        width = max(geometry.dims[table] for table in geometry.tables_in(location))
        shared = self._plan, self.slot_map, self.traffic, self._host_arrays
        self._slots[location] = Slots(*shared, buffer, geometry.rows_in(location), width)
        self._describe_memories(location)

    def _describe_memories(self, location: Location) -> None:
        """Write the records of `memories` for a location's tables and for its slots."""
        assert self._storage is not None
        slots, on_device = self._slots[location], self._storage[:3]
        memories = {int(location): self._host_arrays, location + TO_SLOTS.value: slots.arrays}
        for memory, arrays in memories.items():
            record = [*map(_units_between, on_device, arrays), slots.width]
            self.memories[memory].copy_(torch.tensor(record, device="cpu"), non_blocking=True)


def tables_of(
    plan: Plan,
    storage: Storage,
    host: HostTables | None,
    scalars: Tensor | None = None,
    seed: Tensor | None = None,
) -> TableTensors:
    """Return a module's tensors as the one argument that kernels take them in."""
    on_host = (host.slot_map, host.memories) if host else ()
    return TableTensors(*storage[:3], plan.page_table, plan.page_shift, scalars, seed, *on_host)


def _do_nothing() -> None:
    pass


def _refuse_replay() -> NoReturn:
    raise RuntimeError(
        "A signal handler cannot replay a CUDA graph of tables in host memory while the call that "
        "it has interrupted is using them. Set a flag in the handler, and replay after the step."
    )


def _addresses(storage: Storage) -> list[int]:
    assert storage.host is not None
    return [tensor.data_ptr() for tensor in (*storage[:3], *storage.host) if tensor is not None]


def _versions(storage: Storage) -> list[int]:
    assert storage.host is not None
    arrays = storage.host.arrays
    return [0 if array is None or array.is_inference() else array._version for array in arrays]


def _units_between(on_device: Tensor | None, other: Tensor | None) -> int:
    if on_device is None or other is None:
        return 0
    units, rest = divmod(other.data_ptr() - on_device.data_ptr(), UNIT_BYTES.value)
    if rest:
        raise ValueError(f"tables must start on a multiple of {UNIT_BYTES.value} bytes")
    return units
