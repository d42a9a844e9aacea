"""A sharded collection's input dist with fixed shapes, and the way back for its sequences' rows.

TorchRec's own `input_dist` runs, on a `PaddedKJT`. Only its senders, which split rows and make the
all-to-all of ids, are replaced. Each rank's share of the ids is then padded to a capacity.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import Awaitable, NoWait
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from recsys_pipeline._agreement import agreement_among
from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import input_dist
from recsys_pipeline._compat.sharded import Collection
from recsys_pipeline._graphs.capacity import Capacity
from recsys_pipeline._graphs.constants import bounds_of, integers
from recsys_pipeline._graphs.padded import NO_ID, PaddedKJT, Strides, plain_kjt
from recsys_pipeline._graphs.segments import move_segments, starts_of

Distributed = tuple[Multistreamable, KJTList]  # An input dist's context and result.

# Dedup sorts ids together with their table's number. No table has this many rows.
_TABLE_SPAN = 2**41


class _Site(NamedTuple):
    capacity: Capacity
    sizes: list[int]  # The capacity's sizes when it was measured.
    bytes_sent: int  # For each element. 0 if the elements are not sent.


class DeviceCounts:
    """The counts that only the device knows, such as how many ids go to each rank.

    The code that uses it runs twice. The first run is eager, and measures. The second is captured
    with the capacities of the first, and its counts are checked after each replay.

    Args:
        capacities: The capacities of earlier runs, in the order of use. New ones are added.

    Attributes:
        sites: The capacity for each call of `fit`.
        counts: The second run's counts.
    """

    def __init__(self, capacities: list[Capacity]) -> None:
        self.sites: list[_Site] = []
        self.counts: list[Tensor] = []
        self._capacities = capacities
        self._exchanged: list[list[list[int]]] = []
        self._is_measuring = True

    def stop_measuring(self) -> None:
        self._is_measuring = False

    def fit(self, counts: Tensor, bytes_sent: int = 0) -> list[int]:
        """Return a capacity for each of `counts`."""
        if not self._is_measuring:
            self.counts.append(counts)
            return self.sites[len(self.counts) - 1].sizes
        index, values = len(self.sites), counts.tolist()
        if index < len(self._capacities) and len(self._capacities[index].sizes) == len(values):
            self._capacities[index].adapt(values)
        else:
            self._capacities[index : index + 1] = [Capacity(values)]
        self.sites.append(_Site(self._capacities[index], self._capacities[index].sizes, bytes_sent))
        return self.sites[-1].sizes

    def all_to_all(self, group: dist.ProcessGroup, rows: list[list[int]]) -> list[list[int]]:
        """Send each rank its column of `rows`, which are the same in both runs."""
        if not self._is_measuring:
            return self._exchanged.pop(0)
        self._exchanged.append(agreement_among(group).all_to_all(rows)())
        return self._exchanged[-1]


@dataclass
class Route:
    """How a lookup's rows return to the ranks that sent their ids.

    Attributes:
        spans: For each key and sender, where its rows start, their count, and where they go in the
            all-to-all's input.
        sent: The capacity for the ids that this rank sent to each rank.
        received: The same for those that it received.
        positions: For each of this rank's padded ids, its row in the all-to-all's output.
    """

    spans: tuple[Tensor, Tensor, Tensor]
    sent: list[int]
    received: list[int]
    positions: Tensor

    def send_back(self, all_to_all: nn.Module, rows: Tensor) -> Awaitable:
        """Run TorchRec's all-to-all of sequence embeddings on `rows`."""
        width = rows.shape[1]
        elements = move_segments(rows, *self.spans, sum(self.received), 0).view(-1, 1)
        no_features = rows.new_zeros(
            (0, 1), dtype=torch.int32
        )  # So that TorchRec reorders nothing.
        splits = ([size * width for size in sizes] for sizes in (self.sent, self.received))
        pending = all_to_all(elements, no_features, *splits)
        pending.callbacks.append(lambda back: back.view(-1, width).index_select(0, self.positions))
        return pending


def distribute(collection: Collection, ids: PaddedKJT, counts: DeviceCounts) -> Distributed:
    """Run the collection's input dist on `ids`. Collective.

    The result's KJTs are padded. For sequences, each sharding's context has a `route` or None.
    """
    dedups = collection.dedups
    if not collection.is_pooled and ids.variable_stride_per_key():
        ids, dedups = _repeat_shared_bags(ids, counts), not collection.has_raw_ids
    senders = [_Sender(collection, index, dedups, counts) for index in collection.shardings]
    context = collection.module.create_context()
    with (
        overriding((sender.module, {"forward": sender.send}) for sender in senders),
        collection.without_dedup(),
        torch.no_grad(),
    ):
        received = collection.module.input_dist(context, ids).wait().wait()
    for sender, sharding in zip(senders, context.sharding_contexts, strict=True):
        sharding.batch_size_per_rank = sender.samples_per_rank
        if not collection.is_pooled:
            sharding.route, sharding.unbucketize_permute_tensor = sender.route, None
    return context, received


class _Sender:
    """Replaces the input dist of one of a collection's sharding types."""

    def __init__(
        self, collection: Collection, index: int, dedups: bool, counts: DeviceCounts
    ) -> None:
        self.module = collection.senders[index]
        self.samples_per_rank: list[int] = []
        self.route: Route | None = None
        self._counts, self._row_bytes = counts, collection.bytes_per_row
        # A replica sync must find no row in the padding, and a feature processor may index by it.
        self._fill = 0 if collection.processors else NO_ID
        self._features_per_table = collection.features_per_table(index) if dedups else None

    def send(self, ids: PaddedKJT) -> Awaitable[Awaitable[KeyedJaggedTensor]]:
        plan = input_dist.sending_plan(self.module, ids)
        is_local = plan.group is None or plan.group.size() == 1
        if is_local and not plan.adds_positions:
            return NoWait(NoWait(ids.padded_with(self._fill)))
        # Each of these maps the ids' places in the all-to-all back by one stage.
        undo: list[Callable[[Tensor, int], Tensor]] = []
        capacities = ids.length_per_key()
        if plan.split_rows or self._row_bytes:
            if self._features_per_table:
                packed, reverse = _distinct(ids, self._features_per_table)
                undo.append(lambda places, _: places[reverse])
            else:
                packed = ids.packed()
                undo.append(functools.partial(_to_padded_layout, ids))
            ids = PaddedKJT.from_packed(packed, capacities)
            if plan.split_rows:
                ids, order = _split_rows(ids, plan)
                undo.append(lambda places, _: places[order])
        ids = ids.padded_with(self._fill) if is_local else self._exchange(ids, plan, undo)
        return NoWait(NoWait(ids))

    def _exchange(
        self,
        ids: PaddedKJT,
        plan: input_dist.SendingPlan,
        undo: list[Callable[[Tensor, int], Tensor]],
    ) -> PaddedKJT:
        group, splits, device = plan.group, plan.keys_per_rank, ids.device()
        assert group is not None
        first_keys, bags = bounds_of(splits), ids.stride_per_key()
        bags_by_rank = [bags[first:end] for first, end in itertools.pairwise(first_keys)]
        targets, sent = self._place(ids, splits)

        # Each rank learns the others' capacities and batch sizes.
        rows = [[ids.stride()] * len(splits)]
        if is_variable := ids.variable_stride_per_key():
            rows = [list(row) for row in itertools.zip_longest(*bags_by_rank, fillvalue=0)]
        received, *rows = self._counts.all_to_all(group, [sent, *rows])
        own = ids.keys()[first_keys[group.rank()] : first_keys[group.rank() + 1]]
        bags_by_key = rows[: len(own)] if is_variable else rows * len(own)
        self.samples_per_rank = [] if is_variable else rows[0]

        def all_to_all(tensor: Tensor, sizes: list[int], result_sizes: list[int]) -> Tensor:
            result = tensor.new_empty((sum(result_sizes), *tensor.shape[1:]))
            dist.all_to_all_single(result, tensor, result_sizes, sizes, group)
            return result

        bags_received = [sum(row[rank] for row in bags_by_key) for rank in range(len(splits))]
        lengths = all_to_all(ids.lengths(), list(map(sum, bags_by_rank)), bags_received)
        values, weights = ids.moved(targets, sum(sent))
        values = all_to_all(values, sent, received)
        weights = None if weights is None else all_to_all(weights, sent, received)

        # They arrive by rank and then by key. A lookup takes them by key and then by rank.
        pairs = [(key, rank) for key in range(len(own)) for rank in plan.rank_order]
        arrivals = bounds_of(row[rank] for rank in range(len(splits)) for row in bags_by_key)
        sizes = [bags_by_key[key][rank] for key, rank in pairs]
        first_bags = integers((arrivals[rank * len(own) + key] for key, rank in pairs), device)
        ranks_first = integers((arrivals[rank * len(own)] for _, rank in pairs), device)
        bag_counts, offsets = integers(sizes, device), pad(lengths.cumsum(0), (1, 0))
        counts = offsets[first_bags + bag_counts] - offsets[first_bags]
        rank_starts = bounds_of(received)
        starts = offsets[first_bags] - offsets[ranks_first]
        starts += integers((rank_starts[rank] for _, rank in pairs), device)
        by_key = counts.view(len(own), len(splits))
        capacities = self._counts.fit(totals := by_key.sum(1))
        places = (integers(bounds_of(capacities)[:-1], device)[:, None] + starts_of(by_key)).view(
            -1
        )
        spans = starts, counts, places, sum(capacities)
        weights = None if weights is None else move_segments(weights, *spans, 0)
        source = move_segments(values, *spans, self._fill), weights
        bag_targets = integers(bounds_of(sizes)[:-1], device)
        lengths = move_segments(lengths, first_bags, bag_counts, bag_targets, sum(sizes), 0)
        # Host rows are prefetched before an overflow is found, and must be those of real ids.
        lengths *= (totals <= integers(capacities, device)).all()

        if self._row_bytes:
            spare = sum(sent) - 1  # No id is ever there, so its row is zeros.
            positions = torch.arange(sum(sent), device=device)
            size = len(ids.source[0])
            positions = move_segments(positions, targets, ids.counts, ids.starts, size, spare)
            for stage in reversed(undo):
                positions = stage(positions, spare)
            self.route = Route((places, counts, starts), sent, received, positions)
        strides: Strides = sum(self.samples_per_rank)
        if is_variable:
            strides = [[row[rank] for rank in plan.rank_order] for row in bags_by_key]
        return PaddedKJT(own, source, None, lengths, capacities, strides)

    def _place(self, ids: PaddedKJT, splits: list[int]) -> tuple[Tensor, list[int]]:
        """Return where each key's ids go in the all-to-all's input, and each rank's capacity."""
        device, ranks = ids.device(), [rank for rank, keys in enumerate(splits) if keys]
        first_keys, ends = bounds_of(splits), pad(ids.counts.cumsum(0), (1, 0))
        counts = ends[
            integers([*(first_keys[rank] for rank in ranks), first_keys[-1]], device)
        ].diff()
        id_bytes = sum(array[:1].nbytes for array in ids.source if array is not None)
        fitted = self._counts.fit(counts + 1, id_bytes + self._row_bytes)
        by_rank = dict(zip(ranks, fitted, strict=True))
        sent = [by_rank.get(rank, 0) for rank in range(len(splits))]
        owners, rank_starts = [rank for rank in ranks for _ in range(splits[rank])], bounds_of(sent)
        targets = ends[:-1] - ends[integers((first_keys[rank] for rank in owners), device)]
        return targets + integers((rank_starts[rank] for rank in owners), device), sent


def _split_rows(ids: PaddedKJT, plan: input_dist.SendingPlan) -> tuple[PaddedKJT, Tensor]:
    """Return packed `ids` with a key for each key and shard, and the new place of each id."""
    assert plan.split_rows is not None
    # FBGEMM needs every id in a bag, so the unused ones get a key of their own.
    keys, strides, bags = len(ids.keys()), ids.strides, max(ids.stride_per_key())
    unused = _spread(
        len(ids.source[0]) - ids.counts.sum(), torch.arange(bags, device=ids.device()), bags
    )
    lengths = torch.cat([ids.lengths(), unused.to(ids.lengths().dtype)])
    strides = strides if isinstance(strides, int) else [*strides, [bags]]
    split, order = plan.split_rows(
        plain_kjt([*ids.keys(), ""], ids.source, strides, lengths=lengths)
    )
    shards = len(split.keys()) // (keys + 1)
    real = [shard * (keys + 1) + key for shard in range(shards) for key in range(keys)]
    split = PaddedKJT.from_packed(split, [*ids.length_per_key(), 0] * shards)
    return split.permute([real[index] for index in plan.key_order or range(len(real))]), order


def _spread(count: Tensor, bag: Tensor, bags: Tensor | int) -> Tensor:
    """Return the length of `bag` if `count` ids are spread evenly over `bags`.

    FBGEMM splits rows with one thread for each bag, so a long one would be slow.
    """
    return (count + bags - 1 - bag) // bags


def _to_padded_layout(ids: PaddedKJT, packed: Tensor, fill: int) -> Tensor:
    spans = starts_of(ids.counts), ids.counts, ids.segment_starts()
    return move_segments(packed, *spans, ids.capacity, fill)


def _distinct(ids: PaddedKJT, features_per_table: list[int]) -> tuple[KeyedJaggedTensor, Tensor]:
    """Return each table's distinct ids, packed, and the place of each of `ids` among them."""
    device, size = ids.device(), ids.capacity
    first_keys, first_ids = bounds_of(features_per_table), bounds_of(ids.length_per_key())
    bounds = integers((first_ids[key] for key in first_keys), device)
    tables = torch.repeat_interleave(bounds.diff(), output_size=size)
    values, _ = ids.moved(ids.segment_starts(), size, NO_ID)
    # An id outside its table stays outside.
    lowest = NO_ID - 1
    keys = values.long().clamp(lowest, _TABLE_SPAN - 1 + lowest) - lowest + tables * _TABLE_SPAN
    keys, order = keys.sort()
    seen = pad(keys[1:] != keys[:-1], (1, 0), value=True).cumsum(0)
    distinct = torch.zeros_like(keys).scatter_(0, seen - 1, keys % _TABLE_SPAN + lowest)
    reverse = torch.zeros_like(order).scatter_(0, order, seen - 1)

    owners = [(table, n, key) for table, n in enumerate(features_per_table) for key in range(n)]
    table, features, key = (
        integers(column, device)[:, None] for column in zip(*owners, strict=True)
    )
    counts, bags = pad(seen, (1, 0))[bounds].diff()[table], features * ids.stride()
    bag = key * ids.stride() + torch.arange(ids.stride(), device=device)
    lengths = _spread(counts, bag, bags).view(-1)
    return plain_kjt(ids.keys(), (distinct, None), ids.strides, lengths=lengths), reverse


def _repeat_shared_bags(ids: PaddedKJT, counts: DeviceCounts) -> PaddedKJT:
    """Turn a variable batch into one with a bag for each key and sample."""
    device, (names, inverse) = ids.device(), ids.inverse_indices()
    # A key that no table reads may have no inverse indices.
    rows = integers((names.index(key) if key in names else 0 for key in ids.keys()), device)  # noqa: SIM118
    bags = inverse.view(len(names), -1)[rows]
    bags = bags + integers(bounds_of(ids.stride_per_key())[:-1], device)[:, None]
    bags = bags.clamp(0, len(ids.lengths()) - 1)
    lengths = ids.lengths()[bags]
    needed = lengths.sum(1)
    capacities = counts.fit(needed)
    # An overflow is found only after the replay, which must stay inside its buffers.
    lengths = (lengths * (needed <= integers(capacities, device))[:, None]).view(-1)
    spans = ids.offsets()[bags].view(-1), lengths, starts_of(lengths), sum(capacities), 0
    source = move_segments(ids.values(), *spans), None
    packed = plain_kjt(ids.keys(), source, bags.shape[1], lengths=lengths)
    return PaddedKJT.from_packed(packed, capacities)
