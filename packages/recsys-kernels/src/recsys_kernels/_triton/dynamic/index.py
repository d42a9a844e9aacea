"""Finds, adds and removes the entries of a table's index.

No kernel finds an id while it adds others. Each tile must have a lane for every thread: threads
that shared one could see different values in memory that others are changing.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import MapTensors, Spec
from recsys_kernels._triton.language import Mask, Pointer, Scalar, Tile, Unrolled

# A kernel reads a field as `tl.load(spec + ROWS)`, where `spec = maps.specs + table * SPEC`.
SPEC = tl.constexpr(len(Spec._fields))
(
    ROWS,
    FIRST_ROW,
    BUCKETS,
    FIRST_BUCKET,
    COUNTERS,
    FIRST_COUNTER,
    ROW_BITS,
    IS_LFU,
    ADMIT_AFTER,
    EXPIRE_AFTER,
    SALT,
    LOW,
    SPAN,
    FIRST_COLUMN,
    LEARNS,
) = map(tl.constexpr, range(len(Spec._fields)))
NO_ID, INT32_MAX = tl.constexpr(layout.NO_ID), tl.constexpr(2**31 - 1)
_SLOTS = tl.constexpr(layout.SLOTS)
_GOLDEN, _FIRST_FACTOR, _SECOND_FACTOR = map(
    tl.constexpr, (layout.GOLDEN, layout.FIRST_FACTOR, layout.SECOND_FACTOR)
)


@triton.jit
def shift_right(values: Tile, BITS: tl.constexpr) -> Tile:
    """Shift int64 `values` as if they had no sign."""
    return (values.to(tl.uint64, bitcast=True) >> BITS).to(tl.int64, bitcast=True)


@triton.jit
def mix(values: Tile) -> Tile:
    """Return what `_id_layout.mix` does."""
    values += _GOLDEN
    values = (values ^ shift_right(values, 30)) * _FIRST_FACTOR
    values = (values ^ shift_right(values, 27)) * _SECOND_FACTOR
    return values ^ shift_right(values, 31)


@triton.jit
def below(hashes: Tile, size: Scalar) -> Tile:
    """Return a number under `size` from the lower half of each hash."""
    return shift_right(hashes.to(tl.uint32).to(tl.int64) * size.to(tl.int64), 32)


@triton.jit
def any_of(mask: Mask) -> Scalar:
    return tl.max(mask.to(tl.int32)) > 0


class Index(NamedTuple):
    """One table's part of the maps."""

    records: Pointer
    buckets: Pointer
    size: Scalar  # In buckets.
    row_bits: Scalar


@triton.jit
def index_of(maps: MapTensors, spec: Pointer) -> Index:
    return Index(
        maps.records + tl.load(spec + FIRST_ROW) * 2,
        maps.buckets + tl.load(spec + FIRST_BUCKET) * (_SLOTS + 1),
        tl.load(spec + BUCKETS).to(tl.int32),
        tl.load(spec + ROW_BITS).to(tl.int32),
    )


@triton.jit
def records_of(index: Index, row: Tile) -> Pointer:
    """Return the address of each row's id, which its usage follows."""
    return index.records + row.to(tl.int64) * 2


@triton.jit
def load_pairs(addresses: Pointer, mask: Mask) -> tuple[Tile, Tile]:
    """Return the two int64 at each address, in one load."""
    return tl.split(tl.load(addresses[:, None] + tl.arange(0, 2)[None, :], mask[:, None]))


@triton.jit
def _home(index: Index, ids: Tile) -> tuple[Tile, Tile]:
    """Return each id's first bucket and its tag."""
    hashes = mix(ids)
    tags = ((hashes >> 32).to(tl.int32) << index.row_bits) & INT32_MAX
    return below(hashes, index.size).to(tl.int32), tags


@triton.jit
def _slots_of(index: Index, bucket: Tile) -> Pointer:
    return index.buckets + bucket.to(tl.int64) * (_SLOTS + 1)


@triton.jit
def _load_buckets(index: Index, bucket: Tile, mask: Mask) -> Unrolled:
    """Return each bucket's entries, and then its overflow."""
    words = tl.multiple_of(_slots_of(index, bucket).to(tl.pointer_type(tl.int64)), 16)
    contents: Unrolled = ()
    for at in tl.static_range(0, 4, 2):
        pair = load_pairs(words + at, mask)
        for i in tl.static_range(4):
            contents += ((pair[i // 2] >> i % 2 * 32).to(tl.int32),)
    return contents


@triton.jit
def _slot_with(contents: Unrolled, entry: Tile, after: Tile) -> Tile:
    """Return the first slot past `after` that has `entry`, or -1."""
    found = tl.full(entry.shape, -1, tl.int32)
    for slot in tl.static_range(_SLOTS - 1, -1, -1):
        found = tl.where((contents[slot] == entry) & (slot > after), slot, found)
    return found


@triton.jit
def _after(index: Index, bucket: Tile) -> Tile:
    return tl.where(bucket + 1 < index.size, bucket + 1, 0)


@triton.jit
def find(index: Index, ids: Tile, active: Mask) -> tuple[Tile, Tile]:
    """Return each id's row and the row's usage, which is -1 if there is none. It may have
    expired."""
    # Entries with one tag are adjacent numbers, so a bucket's are tried in ascending order.
    bucket, tried = _home(index, ids)
    usage, row_mask = tl.full(ids.shape, -1, tl.int64), (1 << index.row_bits) - 1
    rounds = index.size * (_SLOTS + 1)  # Every bucket may have overflowed.
    while any_of(active) & (rounds > 0):
        contents = _load_buckets(index, bucket, active)
        gap = (contents[0] + ~tried).to(tl.uint32)
        for slot in tl.static_range(1, _SLOTS):
            gap = tl.minimum(gap, (contents[slot] + ~tried).to(tl.uint32))
        has_entry = active & (gap < (~tried & row_mask).to(tl.uint32))
        tried = tl.where(has_entry, tried + 1 + gap.to(tl.int32), tried)
        own_id, own_usage = load_pairs(records_of(index, (tried & row_mask) - 1), has_entry)
        is_found = has_entry & (own_id == ids)
        usage = tl.where(is_found, own_usage, usage)
        bucket = tl.where(has_entry, bucket, _after(index, bucket))
        tried = tl.where(active & ~has_entry, tried & ~row_mask, tried)
        active &= tl.where(has_entry, ~is_found, contents[_SLOTS] > 0)
        rounds -= 1
    return (tried & row_mask) - 1, usage


@triton.jit
def remove(index: Index, ids: Tile, rows: Tile, active: Mask) -> None:
    """Take `rows` out of the index, where they are under `ids`."""
    home, tags = _home(index, ids)
    bucket = home
    while any_of(active):
        slots = _slots_of(index, bucket)
        own = _slot_with(_load_buckets(index, bucket, active), tags + rows + 1, -1)
        tl.store(slots + own, 0, active & (own >= 0))
        tl.atomic_add(slots + _SLOTS, -1, active & (own < 0), sem="relaxed")
        bucket = _after(index, bucket)
        active &= (own < 0) & (bucket != home)


@triton.jit
def add(index: Index, ids: Tile, rows: Tile, active: Mask) -> None:
    """Enter `rows` in the index, under their `ids`. Only entries that the same kernel has added
    may move, so it may also remove older ones."""
    bucket, tags = _home(index, ids)
    entry, slot = tl.where(active, tags + rows + 1, 0), tl.full(ids.shape, -1, tl.int32)
    while any_of(entry > 0):
        slots = _slots_of(index, bucket)
        slot = _slot_with(_load_buckets(index, bucket, entry > 0), tl.zeros_like(entry), slot)
        tl.atomic_add(slots + _SLOTS, 1, (entry > 0) & (slot < 0), sem="relaxed")
        # Triton's compare-and-swap has no mask. If two race for a slot, the smaller moves on.
        takes = (entry > 0) & (slot >= 0)
        other = tl.atomic_max(slots + slot, entry, takes, sem="relaxed")
        entry = tl.where(takes, tl.minimum(entry, other), entry)
        bucket = tl.where(slot < 0, _after(index, bucket), bucket)
