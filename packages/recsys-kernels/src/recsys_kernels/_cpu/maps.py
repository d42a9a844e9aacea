"""Maps raw ids to rows with torch's operators: the CPU's steps, and any device's rebuilt index.

It gives the same rows as the kernels in `_triton/dynamic/`. `_id_layout.py` has the terms.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsys_kernels import _id_layout as layout
from recsys_kernels._backend import Storage
from recsys_kernels._cpu.keys import CPU
from recsys_kernels._geometry import Geometry
from recsys_kernels._id_layout import NO_ID, SLOTS, MapTensors, Pins, RawBatch, Spec, below, mix
from recsys_kernels._options.dynamic_ids import MOST_SIGHTINGS

_HIGHEST = torch.iinfo(torch.int64).max
# A score orders a group's rows: their uses, then their stamp, and then their place in the group.
_STAMP_SHIFT, _USES_SHIFT = 10, 41
_REBUILT_AT_ONCE = 2**22


def _field(maps: MapTensors, name: str, tables: Tensor) -> Tensor:
    return maps.specs[:, Spec._fields.index(name)].contiguous().take(tables)


def _where(mask: Tensor, *columns: Tensor) -> list[Tensor]:
    """Return each column's values under the mask. It is several times as fast as indexing."""
    if mask.all():
        return list(columns)
    chosen = mask.nonzero().view(-1)
    return [column.index_select(0, chosen) for column in columns]


class _Paths:
    """The walks of some ids through the index, from their home buckets on."""

    def __init__(self, maps: MapTensors, tables: Tensor, ids: Tensor) -> None:
        hashes, self._buckets = mix(ids), _field(maps, "buckets", tables)
        self.bits, self._first = (_field(maps, n, tables) for n in ("row_bits", "first_bucket"))
        self.tags = (hashes >> 32 << self.bits) & (2**31 - 1)
        self._homes, self._hops = below(hashes, self._buckets), 0
        self.walking = torch.arange(len(ids), device=ids.device)
        self.buckets = self._first + self._homes

    def go_on(self, continues: Tensor) -> None:
        """Move those of `walking` that a mask selects to their next bucket, and end the rest."""
        self._hops += 1
        walking = self.walking[continues]
        self.walking = walking = walking[self._buckets[walking] > self._hops]
        place = (self._homes[walking] + self._hops) % self._buckets[walking]
        self.buckets = self._first[walking] + place


def _find(maps: MapTensors, tables: Tensor, ids: Tensor) -> Tensor:
    """Return each id's row among the records, or -1. It may have expired."""
    paths, rows = _Paths(maps, tables, ids), torch.full_like(ids, -1)
    first_rows, records = _field(maps, "first_row", tables), maps.records.view(-1)
    tags, limits = paths.tags.int(), (1 << paths.bits).int()
    while len(own := paths.walking):
        contents = maps.buckets.index_select(0, paths.buckets)
        overflowed = contents[:, SLOTS] > 0
        entries = contents.bitwise_xor_(tags.take(own)[:, None])
        entries[:, SLOTS] = 0
        slots = ((entries < limits.take(own)[:, None]) & (entries > 0)).view(-1).nonzero().view(-1)
        walk = own.take(slots.div(SLOTS + 1, rounding_mode="trunc"))
        candidates = first_rows.take(walk) + entries.take(slots) - 1
        walk, candidates = _where(records.take(2 * candidates) == ids.take(walk), walk, candidates)
        rows.index_copy_(0, walk, candidates)
        paths.go_on(overflowed & (rows.take(own) < 0))
    return rows


def _add_overflow(maps: MapTensors, buckets: Tensor, change: int) -> None:
    maps.buckets[:, SLOTS].index_add_(0, buckets, maps.buckets.new_full(buckets.shape, change))


def _index(maps: MapTensors, tables: Tensor, rows: Tensor) -> None:
    """Enter rows of the records in the index."""
    paths = _Paths(maps, tables, maps.records[rows, 0])
    entries = (paths.tags | (rows - _field(maps, "first_row", tables) + 1)).int()
    while len(paths.walking):
        turns = _turns(paths.buckets)[:, None]
        free_before = (maps.buckets[paths.buckets, :SLOTS] == 0).cumsum(1)
        slots = (free_before <= turns).sum(1)
        fits = slots < SLOTS
        maps.buckets[paths.buckets[fits], slots[fits]] = entries[paths.walking[fits]]
        _add_overflow(maps, paths.buckets[~fits], 1)
        paths.go_on(~fits)


def _remove(maps: MapTensors, tables: Tensor, rows: Tensor) -> None:
    """Take rows of the records from their ids."""
    paths = _Paths(maps, tables, maps.records[rows, 0])
    entries = paths.tags | (rows - _field(maps, "first_row", tables) + 1)
    while len(paths.walking):
        matches = maps.buckets[paths.buckets, :SLOTS] == entries[paths.walking, None]
        walk, slot = matches.nonzero(as_tuple=True)
        maps.buckets[paths.buckets[walk], slot] = 0
        _add_overflow(maps, paths.buckets[passes := ~matches.any(1)], -1)
        paths.go_on(passes)
    maps.records[rows] = rows.new_tensor([NO_ID, 0])


def _turns(keys: Tensor) -> Tensor:
    """Return how many earlier keys equal each."""
    ordered, order = keys.sort(stable=True)
    turns = torch.arange(len(keys), device=keys.device) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(order).scatter_(0, order, turns)


def rebuild(maps: MapTensors) -> None:
    """Make the index and the `FILLED` counts agree with the records."""
    maps.buckets.zero_()
    for table, spec in enumerate(map(Spec._make, maps.specs.tolist())):
        maps.status[table, layout.FILLED] = 0
        for start in range(0, spec.rows, _REBUILT_AT_ONCE):
            first, count = spec.first_row + start, min(_REBUILT_AT_ONCE, spec.rows - start)
            if len(used := (maps.records[first : first + count, 0] != NO_ID).nonzero().view(-1)):
                _index(maps, torch.full_like(used, table), first + used)
                maps.status[table, layout.FILLED] = start + used[-1] + 1


def look_up(maps: MapTensors, batch: RawBatch, rows: Tensor, counts_unknown: bool) -> None:
    """Write each id's row to `rows`, or -1 if it has none. A static table's ids stay."""
    _, tables, found = _probe(maps, batch, rows, _alive_from(maps))
    if counts_unknown:
        _count(maps, layout.UNKNOWN, tables[found < 0])


def assign(
    maps: MapTensors,
    batch: RawBatch,
    rows: Tensor,
    pins: Pins,
    storage: Storage,
    geometry: Geometry,
) -> None:
    """Make a step: as `look_up`, but note the ids' use, and give the new ones fresh rows."""
    spec = Spec._make(maps.specs.T)
    learns: Tensor = (spec.learns != 0) & (spec.rows >= 0)  # type: ignore[assignment]
    now = maps.status[:, layout.CLOCK] + learns
    pinned_from = (now - pins.steps - pins.more).clamp(min=1)
    alive_from = _alive_from(maps)
    alive_from = torch.where(learns, alive_from.minimum(pinned_from), alive_from)
    maps.status[:, layout.CLOCK] = now
    positions, tables, found = _probe(maps, batch, rows, alive_from)
    is_hit, is_learned = found >= 0, learns.take(tables)
    _count(maps, layout.UNKNOWN, tables[~(is_hit | is_learned)])

    hits, hit_tables = _where(is_hit & is_learned, found, tables)
    stamps, uses = maps.records.view(torch.int32)[:, 2:].T
    stamps.scatter_(0, hits, now.int().take(hit_tables))
    if maps.specs[:, Spec._fields.index("is_lfu")].any():
        counted = hits[_field(maps, "is_lfu", hit_tables) != 0]
        uses.index_add_(0, counted, torch.ones_like(counted, dtype=torch.int32))
        uses[counted] = uses[counted].clamp(max=MOST_SIGHTINGS)

    positions, missed_tables = _where(~is_hit & is_learned, positions, tables)
    firsts, inverse, times = _distinct(missed_tables, batch.ids[positions].long())
    tables, ids = missed_tables[firsts], batch.ids[positions[firsts]].long()
    admitted = _admit(maps, tables, ids, times, learns)
    new_rows = torch.full_like(ids, -1)
    tables, ids, times = tables[admitted], ids[admitted], times[admitted]
    expired = _find(maps, tables, ids)
    _remove(maps, tables[expired >= 0], expired[expired >= 0])
    own = _take_rows(maps, tables, pinned_from, alive_from)
    new_rows[admitted] = own
    tables, ids, times, own = _where(own >= 0, tables, ids, times, own)
    _start_rows(maps, storage, geometry, tables, own, ids)
    own = own + _field(maps, "first_row", tables)
    usage = times.clamp(max=MOST_SIGHTINGS) * _field(maps, "is_lfu", tables) << 32 | now[tables]
    maps.records[own] = torch.stack([ids, usage], 1)
    _index(maps, tables, own)

    rows[positions] = new_rows[inverse].to(rows.dtype)
    _count(maps, layout.INSERTED, tables)
    _count(maps, layout.TURNED_AWAY, missed_tables[new_rows[inverse] < 0])
    _count(maps, layout.CROWDED_OUT, missed_tables[((new_rows < 0) & admitted)[inverse]])


def _count(maps: MapTensors, column: int, tables: Tensor) -> None:
    maps.counts[:, column] += tables.bincount(minlength=len(maps.counts))


def _alive_from(maps: MapTensors) -> Tensor:
    """Return each table's lowest stamp that has not expired."""
    lifetime = maps.specs[:, Spec._fields.index("expire_after")]
    return ((maps.status[:, layout.CLOCK] - lifetime + 1) * (lifetime > 0)).clamp(min=0)


def _probe(
    maps: MapTensors, batch: RawBatch, rows: Tensor, alive_from: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Fill `rows`. Return the dynamic ids' positions, tables, and rows among the records or -1."""
    ids, starts = batch.ids.long(), layout.feature_starts(batch)
    lengths = starts.diff(prepend=starts.new_zeros(1), append=starts.new_tensor([len(ids)]))
    tables = batch.features.tables.long().repeat_interleave(lengths, output_size=len(ids))
    rows.copy_(ids.clamp(NO_ID - 1, torch.iinfo(rows.dtype).max))
    is_mapped = (_field(maps, "rows", tables) >= 0) & (ids != NO_ID)
    positions, tables, ids = _where(is_mapped, torch.arange(len(ids), device=CPU), tables, ids)
    found = _find(maps, tables, ids)
    if alive_from.any():
        found[maps.records[found, 1].int() < alive_from[tables]] = -1
    own = (found - _field(maps, "first_row", tables)).clamp_(min=-1)
    rows.index_copy_(0, positions, own.to(rows.dtype))
    return positions, tables, found


def _distinct(tables: Tensor, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return where each distinct pair first occurs, by table and then by position, each pair's
    number among those, and how often each of those occurs."""
    pairs = ids.unique(return_inverse=True)[1] + tables * len(ids)
    _, inverse, times = pairs.unique(return_inverse=True, return_counts=True)
    positions = torch.arange(len(ids), device=ids.device)
    firsts = torch.empty_like(times).scatter_reduce(
        0, inverse, positions, "amin", include_self=False
    )
    order = (firsts + tables[firsts] * len(ids)).argsort()
    return firsts[order], order.argsort()[inverse], times[order]


def _admit(maps: MapTensors, tables: Tensor, ids: Tensor, times: Tensor, learns: Tensor) -> Tensor:
    """Return which new ids have occurred often enough, and note the others in the sketch."""
    needed = _field(maps, "admit_after", tables)
    admitted, (asked,) = needed == 1, (needed > 1).nonzero(as_tuple=True)
    tables, hashes = (
        tables[asked, None],
        mix(ids[asked, None]) + torch.arange(layout.HASHES, device=CPU),
    )
    counters = below(mix(hashes), _field(maps, "counters", tables))
    counters += _field(maps, "first_counter", tables)
    seen = maps.sightings[counters].amin(1) + times[asked]
    admitted[asked] = seen >= needed[asked]
    waiting, spec = maps.status[:, layout.WAITING], Spec._make(maps.specs.T)
    is_full = learns & (waiting > 0) & (waiting >= spec.counters // layout.COUNTERS_PER_ID)
    for table in is_full.nonzero().view(-1).tolist():
        own = Spec._make(maps.specs[table].tolist())
        maps.sightings[own.first_counter : own.first_counter + own.counters] = waiting[table] = 0
    waits = ~admitted[asked]
    waiting += tables[waits].view(-1).bincount(minlength=len(waiting))
    seen = seen[waits].int().repeat_interleave(layout.HASHES)
    maps.sightings.scatter_reduce_(0, counters[waits].view(-1), seen, "amax")
    return admitted


def _take_rows(maps: MapTensors, tables: Tensor, pinned_from: Tensor, alive_from: Tensor) -> Tensor:
    """Return a row for each new id of these sorted tables, or -1: unused ones, and then evicted."""
    filled, sizes = maps.status[:, layout.FILLED].clone(), Spec._make(maps.specs.T).rows
    counts = tables.bincount(minlength=len(filled))
    ends = counts.cumsum(0)
    rows = torch.arange(len(tables), device=CPU) + (filled - ends + counts).take(tables)
    lacking = (filled + counts - sizes).minimum(counts).clamp(min=0)
    maps.status[:, layout.FILLED] += counts - lacking
    for table in lacking.nonzero().view(-1).tolist():
        limits = (int(each[table]) for each in (filled, pinned_from, alive_from))
        _evict(maps, table, rows[: ends[table]][-lacking[table] :], *limits)
    return rows


def _evict(
    maps: MapTensors, table: int, rows: Tensor, filled: int, pinned_from: int, alive_from: int
) -> None:
    """Fill `rows` with the table's least used rows among the first `filled`, and then with -1."""
    spec, now = Spec._make(maps.specs[table].tolist()), int(maps.status[table, layout.CLOCK])
    rows.fill_(-1)
    groups = -(-spec.rows // layout.GROUP)
    if not (needed := min(len(rows), groups * layout.GROUP)):
        return
    asked = min(groups, -(-needed // layout.VICTIMS))
    group = (
        below(mix(torch.tensor(now, device=CPU)), groups) + torch.arange(asked, device=CPU)[:, None]
    ) % groups
    place = torch.arange(layout.GROUP, device=CPU)
    candidates = (group + place // layout.RUN * groups) * layout.RUN + place % layout.RUN
    usage = maps.records[spec.first_row + candidates.clamp(max=spec.rows - 1), 1]
    stamps = usage & 0xFFFFFFFF
    uses = (usage >> 32) * (stamps >= alive_from) * spec.is_lfu
    scores = uses << _USES_SHIFT | stamps << _STAMP_SHIFT | place
    scores.masked_fill_((candidates >= filled) | (stamps >= pinned_from), _HIGHEST)
    scores, places = scores.topk(-(-needed // asked), largest=False)
    numbers = torch.arange(places.numel(), device=CPU).view(-1, asked).T
    places = places.masked_fill((scores == _HIGHEST) | (numbers >= needed), layout.GROUP)
    victims = pad(candidates, (0, 1), value=-1).gather(1, places.sort().values).T.flatten()[:needed]
    rows[:needed] = victims
    victims = spec.first_row + victims[victims >= 0]
    victims = victims[maps.records[victims, 0] != NO_ID]
    maps.counts[table, layout.EVICTED] += (maps.records[victims, 1].int() >= alive_from).sum()
    _remove(maps, torch.full_like(victims, table), victims)


def _start_rows(
    maps: MapTensors,
    storage: Storage,
    geometry: Geometry,
    tables: Tensor,
    rows: Tensor,
    ids: Tensor,
) -> None:
    """Draw the weights of new rows, and zero their optimizer state."""
    dims, first_elements, first_rows = (
        torch.tensor(each, device=CPU).take(tables)
        for each in (geometry.dims, geometry.first_elements, geometry.first_rows)
    )
    starts, numbers = first_elements + rows * dims, first_rows + rows
    for dim in dims.unique().tolist():
        own, seeds, own_starts, own_numbers = _where(dims == dim, tables, ids, starts, numbers)
        low, span, salt, first_column = (
            _field(maps, name, own)[:, None] for name in ("low", "span", "salt", "first_column")
        )
        columns = torch.arange(dim, device=CPU)
        bits = layout.random_bits(mix(seeds[:, None] ^ salt), first_column + columns)
        shares, elements = bits.double() / 2**layout.RANDOM_BITS, own_starts[:, None] + columns
        values = low.view(torch.float64) + span.view(torch.float64) * shares
        # Through `.data`, or a replica sync would take it for a change to the whole table.
        storage.weights.data[elements] = values.float().to(storage.weights.dtype)
        for state in (storage.momentum1, storage.momentum2):
            if state is not None:
                is_by_row = len(state) == geometry.first_rows[-1]
                state.data[own_numbers if is_by_row else elements] = 0
