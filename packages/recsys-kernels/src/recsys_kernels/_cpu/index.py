"""The index from raw ids to rows, with torch's operators. A GPU uses only `rebuild`.

It is the hash table that `_id_layout.py` describes, and that `_triton/dynamic/index.py` walks.
"""

import torch
from torch import Tensor

from recsys_kernels import _id_layout as layout
from recsys_kernels._id_layout import NO_ID, SLOTS, MapTensors, Spec, below, mix

_INT32_MAX = torch.iinfo(torch.int32).max
_REBUILT_AT_ONCE = 2**22
_FOUND_AT_ONCE = 2**16  # Ids, so that a walk's temporary tensors stay in the cache.


def spec_field(maps: MapTensors, name: str, tables: Tensor | None = None) -> Tensor:
    """Return a field of these tables' `Spec`, or of every table's."""
    column = maps.specs[:, Spec._fields.index(name)]
    return column if tables is None else take(column.contiguous(), tables)


def take(values: Tensor, positions: Tensor) -> Tensor:
    """Return `values[positions]`, several times as fast as indexing does."""
    return values.index_select(0, positions)


def select(mask: Tensor, *columns: Tensor) -> list[Tensor]:
    """Return each column's values under the mask."""
    if mask.all():
        return list(columns)
    chosen = mask.nonzero().view(-1)
    return [take(column, chosen) for column in columns]


class _Paths:
    """The walks of some ids through the index, from their home buckets on.

    Attributes:
        bits: Each id's row bits.
        tags: Each id's tag, in its place in an entry.
        buckets: Where each walk that has not ended is now.
    """

    def __init__(self, maps: MapTensors, tables: Tensor, ids: Tensor) -> None:
        hashes, self.bits = mix(ids), spec_field(maps, "row_bits", tables)
        self.tags = (hashes >> 32 << self.bits) & (2**31 - 1)
        self._maps, self._tables = maps, tables
        self._homes = below(hashes, spec_field(maps, "buckets", tables))
        self.buckets = spec_field(maps, "first_bucket", tables).add_(self._homes)

    def go_on(self, stays: Tensor, moves: Tensor, *columns: Tensor) -> list[Tensor]:
        """End all walks but those that stay in their bucket, or move to a next one.

        Returns each column's values for the walks that go on.
        """
        own = self._tables, self._homes, self.buckets, moves
        tables, homes, buckets, moves, *rest = select(stays | moves, *own, *columns)
        first = spec_field(self._maps, "first_bucket", tables)
        places = (buckets - first + moves) % spec_field(self._maps, "buckets", tables)
        is_back = moves & (places == homes)
        self._tables, self._homes, self.buckets, *rest = select(
            ~is_back, tables, homes, first + places, *rest
        )
        return rest


def find(maps: MapTensors, tables: Tensor, ids: Tensor) -> Tensor:
    """Return each id's row among the records, or -1. It may have expired."""
    pieces = zip(tables.split(_FOUND_AT_ONCE), ids.split(_FOUND_AT_ONCE), strict=True)
    return torch.cat([_walk(maps, *piece) for piece in pieces])


def _walk(maps: MapTensors, tables: Tensor, ids: Tensor) -> Tensor:
    """Do what `find` does. In each bucket, an id tries the entries with its tag, lowest first."""
    paths, rows = _Paths(maps, tables, ids), torch.empty_like(ids)
    own, first_rows = (
        torch.arange(len(ids), device=ids.device),
        spec_field(maps, "first_row", tables),
    )
    tags, limits = paths.tags, 1 << paths.bits
    tried = torch.zeros_like(ids)  # The last entry that was tried in this bucket, without its tag.
    while len(own):
        contents = take(maps.buckets, paths.buckets)
        overflowed = contents[:, SLOTS] > 0
        # The addition wraps around, so that the least entry above the last one becomes the lowest.
        shifts = (_INT32_MAX - tags - tried).int()
        least = contents.add_(shifts[:, None])[:, :SLOTS].amin(1)
        tried += least.long().add_(2**31 + 1)
        has_tag = tried < limits
        candidates = (first_rows + tried).sub_(1).mul_(has_tag)
        is_found = has_tag & (take(maps.records[:, 0], candidates) == ids)
        rows.index_copy_(0, own, candidates.where(is_found, -1))
        columns = own, ids, first_rows, tags, limits, tried.mul_(has_tag)
        own, ids, first_rows, tags, limits, tried = paths.go_on(
            has_tag & ~is_found, overflowed & ~has_tag, *columns
        )
    return rows


def _add_overflow(maps: MapTensors, change: int, buckets: Tensor) -> None:
    maps.buckets[:, SLOTS].index_add_(0, buckets, maps.buckets.new_full(buckets.shape, change))


def _entries(maps: MapTensors, tables: Tensor, rows: Tensor) -> tuple[_Paths, Tensor]:
    """Return the walks to these rows of the records, and their entries."""
    paths = _Paths(maps, tables, take(maps.records[:, 0], rows))
    return paths, (paths.tags | (rows - spec_field(maps, "first_row", tables) + 1)).int()


def insert(maps: MapTensors, tables: Tensor, rows: Tensor) -> None:
    """Enter rows of the records in the index."""
    (paths, entries), flat = _entries(maps, tables, rows), maps.buckets.view(-1)
    while len(entries):
        least, slots = take(maps.buckets, paths.buckets)[:, :SLOTS].min(1)
        fits = least == 0
        slots.add_(paths.buckets, alpha=SLOTS + 1)
        # Of the entries that want one slot, any may get it. The others try again.
        flat.scatter_(0, *select(fits, slots, entries))
        _add_overflow(maps, 1, *select(~fits, paths.buckets))
        (entries,) = paths.go_on(fits & (take(flat, slots) != entries), ~fits, entries)


def remove(maps: MapTensors, tables: Tensor, rows: Tensor) -> None:
    """Take rows of the records from their ids."""
    paths, entries = _entries(maps, tables, rows)
    while len(entries):
        least, slots = (take(maps.buckets, paths.buckets)[:, :SLOTS] ^ entries[:, None]).min(1)
        passes = least != 0
        slots.add_(paths.buckets, alpha=SLOTS + 1)
        maps.buckets.view(-1).index_fill_(0, slots[~passes], 0)
        _add_overflow(maps, -1, *select(passes, paths.buckets))
        (entries,) = paths.go_on(passes, passes, entries)
    maps.records[rows] = rows.new_tensor([NO_ID, 0])


def rebuild(maps: MapTensors) -> None:
    """Make the index and the `FILLED` counts agree with the records."""
    maps.buckets.zero_()
    for table, spec in enumerate(map(Spec._make, maps.specs.tolist())):
        maps.status[table, layout.FILLED] = 0
        for start in range(0, spec.rows, _REBUILT_AT_ONCE):
            first, count = spec.first_row + start, min(_REBUILT_AT_ONCE, spec.rows - start)
            if len(used := (maps.records[first : first + count, 0] != NO_ID).nonzero().view(-1)):
                insert(maps, torch.full_like(used, table), first + used)
                maps.status[table, layout.FILLED] = start + used[-1] + 1
