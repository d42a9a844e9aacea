"""Finds, adds and removes the entries of a table's index.

No kernel both adds and removes. Each tile must have a lane for every thread: threads that shared
one could see different values in memory that others are changing.
"""

import triton
import triton.language as tl

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import MapTensors, Spec
from recsys_kernels._triton.language import Mask, Pointer, Scalar, Tile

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


@triton.jit
def records_of(maps: MapTensors, spec: Pointer, row: Tile) -> Pointer:
    """Return the address of each row's id, which its usage follows."""
    return maps.records + (tl.load(spec + FIRST_ROW) + row) * 2


@triton.jit
def _load_pairs(addresses: Pointer, mask: Mask) -> tuple[Tile, Tile]:
    """Return the two int64 at each address, in one load."""
    return tl.split(tl.load(addresses[:, None] + tl.arange(0, 2)[None, :], mask[:, None], 0))


@triton.jit
def _home(spec: Pointer, ids: Tile) -> tuple[Tile, Tile]:
    """Return each id's first bucket and its tag."""
    hashes = mix(ids)
    tags = ((hashes >> 32).to(tl.int32) << tl.load(spec + ROW_BITS).to(tl.int32)) & INT32_MAX
    return below(hashes, tl.load(spec + BUCKETS)).to(tl.int32), tags


@triton.jit
def _slots_of(maps: MapTensors, spec: Pointer, bucket: Tile) -> Pointer:
    return maps.buckets + (tl.load(spec + FIRST_BUCKET) + bucket) * (_SLOTS + 1)


@triton.jit
def _after(spec: Pointer, bucket: Tile) -> Tile:
    return tl.where(bucket + 1 < tl.load(spec + BUCKETS), bucket + 1, 0)


@triton.jit
def _lowest_above(lowest: Tile, entry: Tile, tried: Tile) -> Tile:
    return tl.minimum(lowest, tl.where(entry > tried, entry, INT32_MAX))


@triton.jit
def find(maps: MapTensors, spec: Pointer, ids: Tile, active: Mask) -> tuple[Tile, Tile]:
    """Return each id's row or -1, and the row's usage. The row may have expired."""
    home, tags = _home(spec, ids)
    highest = tags + (1 << tl.load(spec + ROW_BITS).to(tl.int32)) - 1
    rows, usage = tl.full(ids.shape, -1, tl.int32), tl.zeros(ids.shape, tl.int64)
    # Entries with one tag are adjacent numbers, so a bucket's are tried in ascending order.
    bucket, tried = home, tags
    while any_of(active):
        words = _slots_of(maps, spec, bucket).to(tl.pointer_type(tl.int64))
        first, second = _load_pairs(tl.multiple_of(words, 16), active)
        third, fourth = _load_pairs(tl.multiple_of(words, 16) + 2, active)
        entry = _lowest_above(INT32_MAX, fourth.to(tl.int32), tried)
        for half in tl.static_range(0, 64, 32):
            entry = _lowest_above(entry, (first >> half).to(tl.int32), tried)
            entry = _lowest_above(entry, (second >> half).to(tl.int32), tried)
            entry = _lowest_above(entry, (third >> half).to(tl.int32), tried)
        has_entry, candidate = active & (entry < highest), entry - tags - 1
        own_id, own_usage = _load_pairs(records_of(maps, spec, candidate), has_entry)
        is_found = has_entry & (own_id == ids)
        rows, usage = tl.where(is_found, candidate, rows), tl.where(is_found, own_usage, usage)
        bucket = tl.where(has_entry, bucket, _after(spec, bucket))
        active &= tl.where(has_entry, ~is_found, (fourth >> 32 > 0) & (bucket != home))
        tried = tl.where(has_entry, entry, tags)
    return rows, usage


@triton.jit
def remove(maps: MapTensors, spec: Pointer, ids: Tile, rows: Tile, active: Mask) -> None:
    """Take `rows` from their `ids`."""
    tl.store(records_of(maps, spec, rows), NO_ID, active)
    tl.store(records_of(maps, spec, rows) + 1, 0, active)
    home, tags = _home(spec, ids)
    bucket = home
    while any_of(active):
        slots, own = _slots_of(maps, spec, bucket), tl.full(ids.shape, -1, tl.int32)
        for slot in tl.static_range(_SLOTS):
            own = tl.where(tl.load(slots + slot, active, 0) == tags + rows + 1, slot, own)
        tl.store(slots + own, 0, active & (own >= 0))
        tl.atomic_add(slots + _SLOTS, -1, active & (own < 0), sem="relaxed")
        bucket = _after(spec, bucket)
        active &= (own < 0) & (bucket != home)


@triton.jit
def add(maps: MapTensors, spec: Pointer, ids: Tile, rows: Tile, active: Mask) -> None:
    """Enter `rows` in the index, under their `ids`."""
    bucket, tags = _home(spec, ids)
    entry = tl.where(active, tags + rows + 1, 0)
    while any_of(entry > 0):
        slots = _slots_of(maps, spec, bucket)
        for slot in tl.static_range(_SLOTS):
            is_free = tl.load(slots + slot, entry > 0, 1) == 0
            # Triton's compare-and-swap has no mask. If two race for a slot, the smaller moves on.
            other = tl.atomic_max(slots + slot, entry, is_free, sem="relaxed")
            entry = tl.where(is_free, tl.minimum(entry, other), entry)
        tl.atomic_add(slots + _SLOTS, 1, entry > 0, sem="relaxed")
        bucket = _after(spec, bucket)
