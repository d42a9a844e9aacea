"""The tensors that map raw ids to rows, which both backends read and write alike.

Each row has a *record*: its id, or -1, and its usage. The lower half of that is the *stamp*, the
last step in which the id occurred, and the upper half its count of uses, under LFU. Rows are handed
out in order until all are `FILLED`.

The *index* finds a row from its id, and can be rebuilt from the records. It is a hash table of
buckets, each with `SLOTS` entries and then a count of the entries that have overflowed past it. An
entry is 0, or its row plus 1 under a tag of hash bits. Which slot an entry gets may vary between
runs, and no result depends on it.

Under `admit_after`, *sightings* are a count-min sketch of the ids that wait for a row.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recsys_kernels._common import contracts
from recsys_kernels._options.dynamic_ids import DynamicIds

NO_ID = contracts.NO_ID
MOST_ROWS = 2**30  # Of one shard.
SLOTS = 7
# SplitMix64's constants, as int64.
GOLDEN, FIRST_FACTOR, SECOND_FACTOR = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15
# A full table evicts from groups of `GROUP` rows, which are spread over it in runs of `RUN`. Each
# group gives its `VICTIMS` least used, or more once every group has done so.
GROUP, RUN, VICTIMS = 1024, 8, 32
# An id has this many counters in the sketch, which is cleared once it has had an id for every so
# many counters. By then 6% of new ids seem to have been seen before.
HASHES, COUNTERS_PER_ID = 3, 6
_FEWEST_COUNTERS = 2**16
# Of the hash that draws a new row's values.
RANDOM_BITS, COLUMN_FACTORS = 24, (0x61C88647, 0x7FEB352D, 0x46CA68B5)


class Spec(NamedTuple):
    """A table's constants. `rows` is -1 for a table that is not dynamic."""

    rows: int = -1
    first_row: int = 0  # In the records. The other `first_` fields are alike.
    buckets: int = 0
    first_bucket: int = 0
    counters: int = 0
    first_counter: int = 0
    row_bits: int = 0  # Of an entry.
    is_lfu: int = 0
    admit_after: int = 1
    expire_after: int = 0  # 0 for never.
    salt: int = 0  # Of new rows' values.
    low: int = 0  # This and `span` are the bits of a float64 that float32 holds exactly.
    span: int = 0
    first_column: int = 0  # Of this shard, in the whole table.
    learns: int = 1  # 0 while it is frozen.


# The columns of `MapTensors.status`. `WAITING` counts the ids that the sketch has had.
CLOCK, WAITING, FILLED = range(3)
# Those of `MapTensors.counts`. The first two count ids, and the others each occurrence of one that
# had no row: in training, in training because every row was needed, and in evaluation.
INSERTED, EVICTED, TURNED_AWAY, CROWDED_OUT, UNKNOWN = range(COUNTS := 5)


class MapTensors(NamedTuple):
    """The maps of one module's tables. A last, static table has the ids that are in no bag."""

    specs: Tensor  # [tables + 1, fields of `Spec`]
    records: Tensor  # [rows, 2]
    buckets: Tensor  # [buckets, SLOTS + 1], int32
    sightings: Tensor  # [counters], int32
    status: Tensor  # [tables + 1, 3]
    counts: Tensor  # [tables + 1, COUNTS], running totals.


class Features(NamedTuple):
    """Which table each id of a batch is for. Segment 0 precedes the first bag, and then come the
    features."""

    tables: Tensor  # int32: each segment's table.
    order: Tensor  # int32: the segments, sorted by table.
    firsts: Tensor  # int32: each table's first position in `order`, followed by its length.

    @classmethod
    def of(cls, feature_tables: Sequence[int], count: int, device: torch.device) -> "Features":
        """`count` is the number of tables, which is also the number of the last, static one."""
        tables = torch.tensor([count, *feature_tables], device="cpu")
        ordered, order = tables.sort(stable=True)
        firsts = torch.searchsorted(ordered, torch.arange(count + 2, device="cpu"))
        return cls(*(part.to(device, torch.int32) for part in (tables, order, firsts)))


class RawBatch(NamedTuple):
    """Raw ids, with where each feature's begin."""

    ids: Tensor
    offsets: Tensor
    first_bags: Tensor | None  # Of each feature, for a variable batch.
    samples: int  # Otherwise, the bags of each.
    features: Features


class Pins(NamedTuple):
    """How many earlier steps' rows must be kept: `steps`, plus the one number in `more`."""

    steps: int
    more: Tensor


class Shard(NamedTuple):
    """A dynamic table's part in one module."""

    options: DynamicIds
    name: str
    init_range: tuple[float, float]  # The table's own, for options that give none.
    first_column: int = 0


def specs_of(rows: Sequence[int], shards: dict[int, Shard]) -> list[Spec]:
    """Return each table's `Spec`, and a last one whose `first_` fields are the tensors' sizes."""
    specs, end = [], Spec()
    for table, count in enumerate(rows):
        if (shard := shards.get(table)) is None:
            specs.append(Spec())
            continue
        if count > MOST_ROWS:
            raise ValueError(
                f"a dynamic table may have {MOST_ROWS:,} rows on a rank, and {shard.name!r} has "
                f"{count:,}; shard it by rows"
            )
        options = shard.options
        low, high = torch.tensor(options.init_range or shard.init_range, device="cpu").float()
        digest = hashlib.sha256(f"{options.seed}:{shard.name}".encode()).digest()
        bits = torch.stack([low, high - low]).double().view(torch.int64).tolist()
        spec = end._replace(
            rows=count,
            buckets=max(-(-count * 15 // 64), 1),  # With the records, 23.5 bytes a row.
            counters=max(min(2 * count, 2**30), _FEWEST_COUNTERS) * (options.admit_after > 1),
            row_bits=(count + 1).bit_length(),
            is_lfu=int(options.eviction == "lfu"),
            admit_after=options.admit_after,
            expire_after=options.expire_after or 0,
            salt=int.from_bytes(digest[:8], "little", signed=True),
            low=bits[0],
            span=bits[1],
            first_column=shard.first_column,
        )
        specs.append(spec)
        end = end._replace(
            first_row=spec.first_row + spec.rows,
            first_bucket=spec.first_bucket + spec.buckets,
            first_counter=spec.first_counter + spec.counters,
        )
    return [*specs, end]


def feature_starts(batch: RawBatch) -> Tensor:
    """Return where each feature's ids start, even if the offsets are malformed."""
    ids, offsets, first_bags, samples, features = batch
    if first_bags is None:
        first_bags = torch.arange(len(features.tables), device=ids.device) * samples
    starts = offsets[first_bags[:-1]].long().clamp(0, len(ids))
    return starts.masked_fill(first_bags[:-1] >= len(offsets) - 1, len(ids)).cummax(0).values


def mix(values: Tensor) -> Tensor:
    """Return a hash of int64 `values` that no two of them share."""
    values = values + GOLDEN
    values = (values ^ shift_right(values, 30)) * FIRST_FACTOR
    values = (values ^ shift_right(values, 27)) * SECOND_FACTOR
    return values ^ shift_right(values, 31)


def random_bits(seeds: Tensor, columns: Tensor) -> Tensor:
    """Return `RANDOM_BITS` for each int64 seed and int32 column, by arithmetic on 32 bits."""
    step, first, second = COLUMN_FACTORS
    bits = seeds.int() + columns * step
    bits = (bits ^ shift_right(bits, 16)) * first ^ (seeds >> 32).int()
    return shift_right((bits ^ shift_right(bits, 15)) * second, 32 - RANDOM_BITS)


def shift_right(values: Tensor, bits: int) -> Tensor:
    """Shift integers as if they had no sign."""
    return (values >> bits) & ((1 << 8 * values.element_size() - bits) - 1)


def below(hashes: Tensor, size: Tensor | int) -> Tensor:
    """Return a number under `size` from the lower half of each hash."""
    return (hashes & 0xFFFFFFFF) * size >> 32
