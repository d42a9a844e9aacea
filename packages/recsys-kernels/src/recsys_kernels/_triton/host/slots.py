"""The slots of a cache or a staging buffer, and the kernels that assign them to rows.

A refill has four stages:

1. `request_ids` marks the batch's rows that have a slot as in use, and collects the missing ones.
2. `directory.choose_evictions` collects the rows that must leave.
3. `key_sets.list_keys` lists both sets in address order, and `_assign` pairs them up.
4. `transfer.move_rows` writes the changed old rows back, and fetches the new ones.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import LOOKUPS, MISSES, WRITTEN_BACK
from recsys_kernels._batch import Shape
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import ELEMENT_BASE, PAGE, PAGE_DIM
from recsys_kernels._triton.bounds import check_ids
from recsys_kernels._triton.host import key_sets
from recsys_kernels._triton.host.directory import (
    ARRIVING,
    BATCH,
    COUNTERS,
    DECISION,
    FILLED,
    FIRST_FREE,
    LEAVING,
    MISSING,
    Directory,
    age_of,
    choose_evictions,
    count_traffic,
    new_history,
    next_batch,
)
from recsys_kernels._triton.host.interrupts import Launch, LaunchList, is_repeat
from recsys_kernels._triton.host.key_sets import SEGMENTS, KeySet, add_keys, list_keys, size_of
from recsys_kernels._triton.host.transfer import Moves, move_rows
from recsys_kernels._triton.language import Mask, OptionalPointer, Pointer, Scalar, Tile
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import MEMORY_SHIFT, Plan
from recsys_kernels._triton.records import FEATURE, FIRST_KEY, RECORD, ROWS, feature_ids

# An entry of the slot map is an int32, and contains twice the slot's number.
_MOST_SLOTS = 2**30 - 2**22
# The number of slots is a multiple of this, so that each array is aligned for wide loads.
SLOT_MULTIPLE = 8
_LOOKUPS, _MISSES, _WRITTEN_BACK = map(tl.constexpr, (LOOKUPS, MISSES, WRITTEN_BACK))
_BLOCK = tl.constexpr(1024)
_MAX_PROGRAMS = 1024
_MAX_REQUEST_PROGRAMS = 8192

# The weights and the two optimizer states, with None for one that is not in host memory.
Arrays = Sequence[Tensor | None]
# Gives the first launch of a refill, which adds the keys that have no slot to the set.
Request = Callable[[Directory, KeySet], Launch]


class Ids(NamedTuple):
    """The ids of a batch."""

    shape: Shape
    indices: Tensor  # [ids]
    offsets: Tensor  # [bags + 1]. They need not have been repaired.
    first_bags: Tensor | None  # [features + 1], for a variable batch.


class _Scratch(NamedTuple):
    """The temporary memory of one refill or write-back."""

    progress: Tensor
    missing: KeySet
    leaving: KeySet
    decision: Tensor
    moves: Moves


def slot_bytes(host_arrays: Arrays, width: int) -> int:
    """Return the bytes that one slot takes, for a row and its optimizer state."""
    return width * sum(array.itemsize for array in host_arrays if array is not None)


class Slots:
    """Fully associative slots on the GPU, each for one row and its optimizer state.

    Args:
        plan: The module's plan.
        slot_map: The module's, which its cache and its staging buffer share.
        traffic: The module's, likewise.
        host_arrays: The flat tensors that the rows come from.
        buffer: The bytes on the GPU that are divided into slots.
        rows: The rows of all tables that use these slots.
        width: The width of the widest of those tables.
    """

    def __init__(
        self,
        plan: Plan,
        slot_map: Tensor,
        traffic: Tensor,
        host_arrays: Arrays,
        buffer: Tensor,
        rows: int,
        width: int,
    ) -> None:
        self._plan, self._host_arrays, self.rows, self.width = plan, host_arrays, rows, width
        capacity = len(buffer) // slot_bytes(host_arrays, width)
        count = min(capacity, rows + SLOT_MULTIPLE - 1, _MOST_SLOTS)
        self.count = count = count - count % SLOT_MULTIPLE
        self.arrays: list[Tensor | None] = []  # Each is [count, width].
        for array in host_arrays:
            size = 0 if array is None else count * width * array.itemsize
            self.arrays.append(
                None if array is None else buffer[:size].view(array.dtype).view(-1, width)
            )
            buffer = buffer[size:]
        self._directory = Directory(
            slot_map=slot_map,
            keys=slot_map.new_empty(count, dtype=plan.key_dtype),
            histories=slot_map.new_empty(count),
            counters=slot_map.new_zeros(COUNTERS.value),
            no_key=plan.no_key,
            page_table=plan.page_table,
            page_shift=plan.page_shift,
            traffic=traffic,
        )
        self._bitmaps = [slot_map.new_zeros(key_sets.words(plan.no_key)) for _ in range(2)]
        # How many slots to reload. It is on the device, so that a CUDA graph's replay reads it.
        self._stale = slot_map.new_zeros(1)
        self._unfinished: LaunchList | None = None

    def refill(self, request: Request, ids: int, is_prefetch: bool) -> None:
        """Give slots to the rows that `request` finds missing among its `ids` ids, for as long as
        other rows can be evicted. A prefetch evicts none of the last forward's rows."""
        if not (ids and self.rows):
            return
        directory, no_key = self._directory, self._plan.no_key
        progress, missing, leaving, decision, moves = self._scratch(min(ids, self.rows), True)
        few_rows = tiles.SMALL_PREFETCH_BYTES // slot_bytes(self._host_arrays, self.width)
        launches = [
            request(directory, missing),
            *choose_evictions(directory, missing, leaving, decision, is_prefetch),
            list_keys(missing, no_key, moves.arriving),
            list_keys(leaving, no_key, moves.leaving),
            Launch(_assign, _grid(moves.arriving), (decision, directory, moves, int(is_prefetch))),
            *self._move(moves, self._host_arrays, few_rows if is_prefetch else 0),
        ]
        self._run(LaunchList(progress, launches))

    def write_back(self, host_arrays: Arrays) -> None:
        """Write the changed rows to `host_arrays`. Changes to an array that is None are dropped."""
        if not self.count:
            return
        directory = self._directory
        progress, _, changed, _, moves = self._scratch(self.count, fetches=False)
        launches = [
            Launch(_find_changed, _grid(directory.keys), (directory.counters, directory, changed)),
            list_keys(changed, self._plan.no_key, moves.leaving),
            Launch(_mark_unchanged, _grid(moves.leaving), (changed.counts, directory, moves)),
            *self._move(moves, host_arrays),
        ]
        self._run(LaunchList(progress, launches))

    def finish(self) -> None:
        """Finish the refill or write-back that was interrupted, if any."""
        if (launches := self._unfinished) is not None:
            self._run(launches)

    def mark_stale(self) -> None:
        """Make the next `reload` fetch every filled slot. No row may have changed in its slot, or
        change there before that reload."""
        self._stale.copy_(self._directory.counters[FILLED.value])

    def reload(self) -> None:
        """Fetch the slots' rows again, if they are marked as stale."""
        if self.count:
            moves = Moves(self._stale, None, None, self._directory.keys)
            for move in self._move(moves, self._host_arrays):
                move.run()
            self._stale.zero_()

    def vacate(self) -> None:
        """Empty all slots, without writing any row back."""
        directory = self._directory
        launch(_vacate, _grid(directory.keys), (directory.counters, directory))
        directory.counters[FILLED.value].zero_()

    def _run(self, launches: LaunchList) -> None:
        # A capture runs nothing, so it leaves nothing to finish.
        if not (self._stale.is_cuda and torch.cuda.is_current_stream_capturing()):
            self._unfinished = launches
        launches.run()
        self._unfinished = None

    def _move(self, moves: Moves, host_arrays: Arrays, few_rows: int = 0) -> list[Launch]:
        return [
            move_rows(self._plan, moves, host_array, slots, few_rows)
            for host_array, slots in zip(host_arrays, self.arrays, strict=True)
            if host_array is not None and slots is not None
        ]

    def _scratch(self, rows: int, fetches: bool) -> _Scratch:
        """Allocate for a move of up to `rows` rows. Each part stays aligned to 16 bytes."""
        keys, sizes = self._directory.keys, [SEGMENTS.value, SEGMENTS.value, 4, 4, DECISION.value]
        zeros = torch.zeros(sum(sizes), dtype=torch.int32, device=keys.device)
        *counts, progress, count, decision = zeros.split_with_sizes(sizes)
        shift, most = key_sets.segment_shift(self._plan.no_key), min(rows, self.count)
        missing, leaving = (KeySet(*two, shift) for two in zip(self._bitmaps, counts, strict=True))
        arriving = keys.new_empty(rows) if fetches else None
        moves = Moves(count, zeros.new_empty(most), keys.new_empty(most), arriving)
        return _Scratch(progress, missing, leaving, decision, moves)


def request_ids(
    records: Tensor, ids: Ids, is_prefetch: bool, directory: Directory, missing: KeySet
) -> Launch:
    """Return the launch that requests the rows of a batch, for the features of `records`."""
    shape, features = ids.shape, len(records)
    most = tiles.ceil_div(_MAX_REQUEST_PROGRAMS, features)
    grid = min(tiles.ceil_div(shape.ids, _BLOCK.value), most), features
    batch = ids.indices, ids.offsets, ids.first_bags, shape.samples, shape.bags, shape.ids
    return Launch(_request_ids, grid, (records, directory, missing, *batch, int(is_prefetch)))


def request_keys(keys: Tensor, location: int, directory: Directory, missing: KeySet) -> Launch:
    """Return the launch that requests the rows of those `keys` whose table is in `location`."""
    grid = tiles.ceil_div(len(keys), _BLOCK.value), 1
    return Launch(_request_keys, grid, (keys, directory, missing, len(keys), int(location)))


def _grid(longest: Tensor) -> tuple[int, int]:
    return min(tiles.ceil_div(len(longest), _BLOCK.value), _MAX_PROGRAMS), 1


@triton.jit
def _request(directory: Directory, missing: KeySet, key: Tile, live: Mask) -> None:
    """Mark the rows that have a slot as used by the next batch, and add the others to `missing`."""
    entry = tl.load(directory.slot_map + key, live, -1)
    add_keys(missing, key, live & (entry < 0))
    batch, histories = next_batch(directory), directory.histories + (entry >> 1)
    history = tl.load(histories, entry >= 0, 0, cache_modifier=".cg")
    # All ids that find a row unmarked write the same value, so this needs no atomic.
    is_unmarked = (entry >= 0) & (age_of(history, batch) > 0)
    tl.store(histories, new_history(directory, key, batch, history), is_unmarked)


@triton.jit(
    do_not_specialize=["indices", "offsets", "samples", "bags", "ids", "is_prefetch", "ticket"]
)
def _request_ids(
    records: Pointer,
    directory: Directory,
    missing: KeySet,
    indices: Pointer,
    offsets: Pointer,
    first_bags: OptionalPointer,
    samples: Scalar,
    bags: Scalar,
    ids: Scalar,
    is_prefetch: Scalar,
    progress: Pointer,
    ticket: Scalar,
) -> None:
    if is_repeat(progress, ticket):
        return
    record = records + tl.program_id(1) * RECORD
    feature, rows = tl.load(record + FEATURE).to(tl.int32), tl.load(record + ROWS)
    start, end = feature_ids(feature, offsets, first_bags, samples, bags, ids)
    for first in range(start + tl.program_id(0) * _BLOCK, end, tl.num_programs(0) * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        row, reads, _ = check_ids(tl.load(indices + at, at < end, -1), rows)
        key, live = tl.load(record + FIRST_KEY) + row, reads != 0
        _request(directory, missing, key, live)
        if is_prefetch == 0:
            count_traffic(directory, key, live, _LOOKUPS)


@triton.jit(do_not_specialize=["count", "location", "ticket"])
def _request_keys(
    keys: Pointer,
    directory: Directory,
    missing: KeySet,
    count: Scalar,
    location: Scalar,
    progress: Pointer,
    ticket: Scalar,
) -> None:
    if is_repeat(progress, ticket):
        return
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    key = tl.load(keys + at, at < count, directory.no_key).to(tl.int64)
    page, live = directory.page_table + (key >> directory.page_shift) * PAGE, key < directory.no_key
    address = tl.load(page + ELEMENT_BASE, live, 0) + key * tl.load(page + PAGE_DIM, live, 0)
    _request(directory, missing, key, address >> MEMORY_SHIFT == location)


@triton.jit(do_not_specialize=["is_prefetch", "ticket"])
def _assign(
    decision: Pointer,
    directory: Directory,
    moves: Moves,
    is_prefetch: Scalar,
    progress: Pointer,
    ticket: Scalar,
) -> None:
    """Give the i-th arriving key the slot of the i-th leaving key, or else a free one. Complete
    `moves`, in which only those two lists were written."""
    if is_repeat(progress, ticket):
        return
    arriving, leaving = tl.load(decision + ARRIVING), tl.load(decision + LEAVING)
    tl.store(moves.count, arriving, tl.program_id(0) == 0)
    # A forward reads the rows that get no slot from host memory, which counts as a miss too.
    misses = tl.where(is_prefetch != 0, arriving, tl.load(decision + MISSING))
    for first in range(tl.program_id(0) * _BLOCK, misses, tl.num_programs(0) * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        new, arrives = tl.load(moves.arriving + at, at < misses, 0), at < arriving
        old, leaves = tl.load(moves.leaving + at, at < leaving, 0), at < leaving
        entry = tl.load(directory.slot_map + old, leaves, 0)
        slot = tl.where(leaves, entry >> 1, tl.load(decision + FIRST_FREE) + at - leaving)
        has_changed = entry & 1 != 0
        tl.debug_barrier()  # Several threads may load one entry, and all must before it changes.
        tl.store(directory.slot_map + old, -1, leaves)
        tl.store(directory.slot_map + new, 2 * slot, arrives)
        tl.store(directory.keys + slot, new, arrives)
        history = new_history(directory, new, tl.load(decision + BATCH), None)
        tl.store(directory.histories + slot, history, arrives)
        tl.store(moves.slots + at, slot, arrives)
        tl.store(moves.leaving + at, tl.where(has_changed, old, -1), arrives)
        count_traffic(directory, new, at < misses, _MISSES)
        count_traffic(directory, old, has_changed, _WRITTEN_BACK)


@triton.jit(do_not_specialize=["ticket"])
def _find_changed(
    counters: Pointer, directory: Directory, changed: KeySet, progress: Pointer, ticket: Scalar
) -> None:
    if is_repeat(progress, ticket):
        return
    filled = tl.load(counters + FILLED)
    for first in range(tl.program_id(0) * _BLOCK, filled, tl.num_programs(0) * _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        key = tl.load(directory.keys + slot, slot < filled, 0)
        entry = tl.load(directory.slot_map + key, slot < filled, 0)
        # An interrupted `vacate` leaves filled slots whose entry is already -1.
        add_keys(changed, key, (entry > 0) & (entry & 1 != 0))


@triton.jit(do_not_specialize=["ticket"])
def _mark_unchanged(
    changed: Pointer, directory: Directory, moves: Moves, progress: Pointer, ticket: Scalar
) -> None:
    """Clear the dirty bits of the keys in `moves.leaving`, and complete `moves`."""
    if is_repeat(progress, ticket):
        return
    count = size_of(changed)
    tl.store(moves.count, count, tl.program_id(0) == 0)
    for first in range(tl.program_id(0) * _BLOCK, count, tl.num_programs(0) * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        key = tl.load(moves.leaving + at, at < count, 0)
        slot = tl.load(directory.slot_map + key, at < count, 0) >> 1
        tl.store(directory.slot_map + key, 2 * slot, at < count)
        tl.store(moves.slots + at, slot, at < count)
        count_traffic(directory, key, at < count, _WRITTEN_BACK)


@triton.jit
def _vacate(counters: Pointer, directory: Directory) -> None:
    filled = tl.load(counters + FILLED)
    for first in range(tl.program_id(0) * _BLOCK, filled, tl.num_programs(0) * _BLOCK):
        slot = first + tl.arange(0, _BLOCK)
        key = tl.load(directory.keys + slot, slot < filled, 0)
        tl.store(directory.slot_map + key, -1, slot < filled)
