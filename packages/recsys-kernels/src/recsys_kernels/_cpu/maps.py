"""Maps a batch's raw ids to rows on the CPU, and gives rows to the new ones.

It gives the same rows as the kernels in `_triton/dynamic/`. `_id_layout.py` has the terms.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsys_kernels import _id_layout as layout
from recsys_kernels._backend import Storage
from recsys_kernels._cpu import index
from recsys_kernels._cpu.index import select, spec_field, take
from recsys_kernels._cpu.keys import CPU
from recsys_kernels._cpu.sums import rows_of, stable_sort
from recsys_kernels._geometry import Geometry
from recsys_kernels._id_layout import NO_ID, MapTensors, Pins, RawBatch, Spec, below, mix
from recsys_kernels._options.dynamic_ids import MOST_SIGHTINGS

_HIGHEST = torch.iinfo(torch.int64).max
# A score orders a group's rows: their uses, then their stamp, and then their place in the group.
_STAMP_SHIFT, _USES_SHIFT = 10, 41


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
    is_dynamic = spec_field(maps, "rows") >= 0
    learns = is_dynamic & (spec_field(maps, "learns") != 0)
    now = maps.status[:, layout.CLOCK] + learns
    pinned_from = (now - pins.steps - pins.more).clamp(min=1)
    alive_from = _alive_from(maps)
    alive_from = torch.where(learns, alive_from.minimum(pinned_from), alive_from)
    maps.status[:, layout.CLOCK] = now
    positions, tables, found = _probe(maps, batch, rows, alive_from)
    if not torch.equal(learns, is_dynamic):
        is_learned = take(learns, tables)
        _count(maps, layout.UNKNOWN, tables[(found < 0) & ~is_learned])
        positions, tables, found = select(is_learned, positions, tables, found)
    _note_uses(maps, now, *select(found >= 0, tables, found))

    positions, missed_tables = select(found < 0, positions, tables)
    if not len(positions) and not spec_field(maps, "counters").any():
        return  # With a sketch, even such a step may have to clear it.
    ids = take(batch.ids, positions).long()
    firsts, inverse = _distinct(missed_tables, ids)
    tables, ids, times = take(missed_tables, firsts), take(ids, firsts), inverse.bincount()
    admitted = _admit(maps, tables, ids, times, learns)
    tables, ids, times = select(admitted, tables, ids, times)
    if alive_from.any():
        expired = index.find(maps, tables, ids)
        index.remove(maps, *select(expired >= 0, tables, expired))
    own = _take_rows(maps, tables, pinned_from, alive_from)
    new_rows = take(torch.full_like(firsts, -1).masked_scatter_(admitted, own), inverse)
    rows.index_copy_(0, positions, new_rows.to(rows.dtype))
    refused, inverse = select(new_rows < 0, missed_tables, inverse)
    _count(maps, layout.TURNED_AWAY, refused)
    _count(maps, layout.CROWDED_OUT, refused[admitted[inverse]])

    tables, ids, times, own = select(own >= 0, tables, ids, times, own)
    _start_rows(maps, storage, geometry, tables, own, ids)
    own = own + spec_field(maps, "first_row", tables)
    uses = times.clamp(max=MOST_SIGHTINGS) * spec_field(maps, "is_lfu", tables)
    maps.records.index_copy_(0, own, torch.stack([ids, uses << 32 | take(now, tables)], 1))
    index.insert(maps, tables, own)
    _count(maps, layout.INSERTED, tables)


def _note_uses(maps: MapTensors, now: Tensor, tables: Tensor, rows: Tensor) -> None:
    """Stamp these rows of the records, and count each occurrence under LFU."""
    stamps, uses = maps.records.view(torch.int32)[:, 2:].T
    stamps.scatter_(0, rows, take(now.int(), tables))
    if spec_field(maps, "is_lfu").any():
        (counted,) = select(spec_field(maps, "is_lfu", tables) != 0, rows)
        uses.index_add_(0, counted, torch.ones_like(counted, dtype=torch.int32))
        uses[counted] = uses[counted].clamp(max=MOST_SIGHTINGS)


def _count(maps: MapTensors, column: int, tables: Tensor) -> None:
    maps.counts[:, column] += tables.bincount(minlength=len(maps.counts))


def _alive_from(maps: MapTensors) -> Tensor:
    """Return each table's lowest stamp that has not expired."""
    lifetime = spec_field(maps, "expire_after")
    return ((maps.status[:, layout.CLOCK] - lifetime + 1) * (lifetime > 0)).clamp(min=0)


def _probe(
    maps: MapTensors, batch: RawBatch, rows: Tensor, alive_from: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Fill `rows`. Return the dynamic ids' positions, tables, and rows among the records or -1."""
    ids, starts = batch.ids.long(), layout.feature_starts(batch)
    lengths = starts.diff(prepend=starts.new_zeros(1), append=starts.new_tensor([len(ids)]))
    tables = take(
        batch.features.tables.long(), torch.repeat_interleave(lengths, output_size=len(ids))
    )
    rows.copy_(ids.clamp(NO_ID - 1, torch.iinfo(rows.dtype).max))
    is_mapped = take(spec_field(maps, "rows") >= 0, tables) & (ids != NO_ID)
    positions, tables, ids = select(is_mapped, torch.arange(len(ids), device=CPU), tables, ids)
    found = index.find(maps, tables, ids)
    if alive_from.any():
        found[maps.records[found, 1].int() < alive_from[tables]] = -1
    own = (found - spec_field(maps, "first_row", tables)).clamp_(min=-1)
    rows.index_copy_(0, positions, own.to(rows.dtype))
    return positions, tables, found


def _distinct(tables: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return where each distinct pair first occurs, by table and then by position, and each pair's
    number among those."""
    own = positions = torch.arange(len(ids), device=CPU)
    firsts, hashes, size = torch.empty_like(positions), tables << 40, min(4 * len(ids), 2**31)
    # Sorting takes several times as long as these rounds, each of which settles most that are left.
    while len(own):
        slots = below(hashes := mix(hashes ^ take(ids, own)), size)
        winners = take(own.new_full([size], len(ids)).scatter_reduce_(0, slots, own, "amin"), slots)
        firsts.index_copy_(0, own, winners)
        differs = take(ids, winners) != take(ids, own)
        own, hashes = select(differs | (take(tables, winners) != take(tables, own)), own, hashes)
    distinct, own_tables = select(firsts == positions, positions, tables)
    distinct = take(distinct, stable_sort(own_tables)[1])
    numbers = torch.empty_like(positions).index_copy_(0, distinct, positions[: len(distinct)])
    return distinct, take(numbers, firsts)


def _admit(maps: MapTensors, tables: Tensor, ids: Tensor, times: Tensor, learns: Tensor) -> Tensor:
    """Return which new ids have occurred often enough, and note the others in the sketch."""
    if not (sizes := spec_field(maps, "counters")).any():
        return torch.ones_like(tables, dtype=torch.bool)
    needed = spec_field(maps, "admit_after", tables)
    admitted, (asked,) = needed == 1, (needed > 1).nonzero(as_tuple=True)
    tables, hashes = tables[asked], mix(ids[asked, None]) + torch.arange(layout.HASHES, device=CPU)
    counters = below(mix(hashes), spec_field(maps, "counters", tables)[:, None])
    counters += spec_field(maps, "first_counter", tables)[:, None]
    seen = maps.sightings[counters].amin(1) + times[asked]
    admitted[asked] = seen >= needed[asked]
    waiting = maps.status[:, layout.WAITING]
    is_full = learns & (waiting > 0) & (waiting >= sizes // layout.COUNTERS_PER_ID)
    for table in is_full.nonzero().view(-1).tolist():
        own = Spec._make(maps.specs[table].tolist())
        maps.sightings[own.first_counter : own.first_counter + own.counters] = waiting[table] = 0
    waits = ~admitted[asked]
    waiting += tables[waits].bincount(minlength=len(waiting))
    seen = seen[waits].int().repeat_interleave(layout.HASHES)
    maps.sightings.scatter_reduce_(0, counters[waits].view(-1), seen, "amax")
    return admitted


def _take_rows(maps: MapTensors, tables: Tensor, pinned_from: Tensor, alive_from: Tensor) -> Tensor:
    """Return a row for each new id of these sorted tables, or -1: unused ones, and then evicted."""
    filled, sizes = maps.status[:, layout.FILLED].clone(), spec_field(maps, "rows")
    counts = tables.bincount(minlength=len(filled))
    ends = counts.cumsum(0)
    rows = torch.arange(len(tables), device=CPU) + take(filled - ends + counts, tables)
    lacking = (filled + counts - sizes).minimum(counts).clamp(min=0)
    maps.status[:, layout.FILLED] += counts - lacking
    if not lacking.any():
        return rows
    is_taken = rows >= take(sizes, tables)
    for table in lacking.nonzero().view(-1).tolist():
        limits = (int(each[table]) for each in (filled, pinned_from, alive_from))
        _choose_victims(maps, table, rows[: ends[table]][-lacking[table] :], *limits)
    tables, victims = select(is_taken & (rows >= 0), tables, rows)
    victims = victims + spec_field(maps, "first_row", tables)
    ids, usage = take(maps.records, victims).T
    tables, victims, stamps = select(ids != NO_ID, tables, victims, usage.int())
    _count(maps, layout.EVICTED, tables[stamps >= take(alive_from, tables)])
    index.remove(maps, tables, victims)
    return rows


def _choose_victims(
    maps: MapTensors, table: int, rows: Tensor, filled: int, pinned_from: int, alive_from: int
) -> None:
    """Fill `rows` with the table's least used rows among the first `filled`, and then with -1."""
    spec, now = Spec._make(maps.specs[table].tolist()), maps.status[table, layout.CLOCK]
    rows.fill_(-1)
    groups = -(-spec.rows // layout.GROUP)
    if not (needed := min(len(rows), groups * layout.GROUP)):
        return
    asked = min(groups, -(-needed // layout.VICTIMS))
    group = (below(mix(now), groups) + torch.arange(asked, device=CPU)[:, None]) % groups
    place = torch.arange(layout.GROUP, device=CPU)
    candidates = group * layout.RUN + (
        place // layout.RUN * groups * layout.RUN + place % layout.RUN
    )
    usage = maps.records[spec.first_row :, 1].expand(asked, -1)
    usage = usage.gather(1, candidates.clamp(max=spec.rows - 1))
    stamps = usage & 0xFFFFFFFF
    scores = stamps << _STAMP_SHIFT | place
    if spec.is_lfu:
        scores |= (usage >> 32) * (stamps >= alive_from) << _USES_SHIFT
    scores.masked_fill_((candidates >= filled) | (stamps >= pinned_from), _HIGHEST)
    scores, places = scores.topk(-(-needed // asked), largest=False)
    numbers = torch.arange(places.numel(), device=CPU).view(-1, asked).T
    places = places.masked_fill((scores == _HIGHEST) | (numbers >= needed), layout.GROUP)
    victims = pad(candidates, (0, 1), value=-1).gather(1, places.sort().values)
    rows[:needed] = victims.T.flatten()[:needed]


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
        take(torch.tensor(each, device=CPU), tables)
        for each in (geometry.dims, geometry.first_elements, geometry.first_rows)
    )
    starts, numbers = first_elements + rows * dims, first_rows + rows
    for dim in dims.bincount().nonzero().view(-1).tolist():
        own, seeds, own_starts, own_numbers = select(dims == dim, tables, ids, starts, numbers)
        low, span, salt, first_column = (
            spec_field(maps, name, own)[:, None] for name in ("low", "span", "salt", "first_column")
        )
        columns = first_column.int() + torch.arange(dim, dtype=torch.int32, device=CPU)
        bits = layout.random_bits(mix(seeds[:, None] ^ salt), columns)
        values = bits.double().mul_(span.view(torch.float64) / 2**layout.RANDOM_BITS)
        values = values.add_(low.view(torch.float64)).float().to(storage.weights.dtype)
        # Through `.data`, or a replica sync would take it for a change to the whole table.
        rows_of(storage.weights.data, dim).index_copy_(0, own_starts, values)
        for state in (storage.momentum1, storage.momentum2):
            if state is not None and len(state) == geometry.first_rows[-1]:
                state.data.index_fill_(0, own_numbers, 0)
            elif state is not None:
                rows_of(state.data, dim).index_copy_(0, own_starts, state.new_zeros(values.shape))
