"""Patches the input dist, so that a row, padding (-1) or out-of-range id arrives as just that.

Row-wise sharding reads an id as unsigned, and sends one that is past all its blocks to shard
`id % shards` as `id // shards`. That is past the shard's block too, so it needs no repair.
"""

import copy
import functools
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding import EmbeddingCollectionContext, ShardedEmbeddingCollection
from torchrec.distributed.embedding_sharding import EmbeddingSharding
from torchrec.distributed.embedding_types import ShardedEmbeddingTable
from torchrec.distributed.sharding.grid_sharding import BaseGridEmbeddingSharding
from torchrec.distributed.sharding.rw_sharding import BaseRwEmbeddingSharding, RwSparseFeaturesDist
from torchrec.distributed.sharding.twrw_sharding import BaseTwRwEmbeddingSharding
from torchrec.distributed.types import Awaitable, ShardedModule
from torchrec.streamable import Multistreamable

from ..tables import wrappers_of

_PADDING = -1


def correct_row_split(
    sharding: EmbeddingSharding, sender: nn.Module | None, lookup: nn.Module
) -> None:
    """Make a sharding that splits rows keep padding, and route to shards of unequal sizes.

    `sender` is the sharding's input dist. A collection has none until its first batch.
    """
    shards, tables = split_tables(sharding)
    if shards > 1 and wrappers_of(lookup):
        lookup.register_forward_pre_hook(_RestorePadding(sharding._pg.rank() % shards, shards))
    if uneven := {i: sizes for i, table in enumerate(tables) if (sizes := _uneven_sizes(table))}:
        hook_senders(sharding, sender, functools.partial(_SpreadOverBlocks, uneven=uneven))


def hook_senders(
    sharding: EmbeddingSharding, sender: nn.Module | None, attach: Callable[[Any], object]
) -> None:
    """Call `attach` on the sharding's input dist, if it has one, and on each that it creates."""
    sharding.create_input_dist = functools.partial(
        _create_sender, sharding.create_input_dist, attach
    )
    if sender is not None:
        attach(sender)


def split_tables(sharding: EmbeddingSharding) -> tuple[int, list[ShardedEmbeddingTable]]:
    """Return into how many shards a sharding splits rows, and if it does, each feature's table."""
    if isinstance(sharding, BaseRwEmbeddingSharding):
        shards, groups = sharding._world_size, sharding._grouped_embedding_configs
    elif isinstance(sharding, BaseTwRwEmbeddingSharding | BaseGridEmbeddingSharding):
        shards = sharding._local_size
        groups = [group for host in sharding._grouped_embedding_configs_per_node for group in host]
    else:
        return 1, []
    return shards, [
        table for group in groups for table in group.embedding_tables for _ in table.feature_names
    ]


class _RestorePadding:
    """A lookup's hook that restores the -1 that row-wise sharding turned into a large number.

    No other id arrives as that number.
    """

    is_replayable = True  # recsys-pipeline may put it in a CUDA graph.

    def __init__(self, shard: int, shards: int) -> None:
        self._arrives_as = {
            dtype: unsigned // shards
            for dtype, unsigned in ((torch.int32, 2**32 - 1), (torch.int64, 2**64 - 1))
            if unsigned % shards == shard
        }

    def __call__(self, _lookup: nn.Module, args: tuple[KeyedJaggedTensor]) -> None:
        self.restore_padding(args[0].values())

    def restore_padding(self, ids: Tensor) -> None:
        if ids.dtype in self._arrives_as:
            ids.masked_fill_(ids == self._arrives_as[ids.dtype], _PADDING)


def _uneven_sizes(table: ShardedEmbeddingTable) -> list[int] | None:
    """Return each shard's rows, or None if they are the equal blocks that TorchRec routes by."""
    if table.use_virtual_table or table.num_embeddings_post_pruning is not None:
        return None  # Their ids are not row numbers.
    column, shards = table.local_metadata.shard_offsets[1], table.global_metadata.shards_metadata
    sizes = [shard.shard_sizes[0] for shard in shards if shard.shard_offsets[1] == column]
    rows, block = table.num_embeddings, -(-table.num_embeddings // len(sizes))
    even = [min(block, max(rows - shard * block, 0)) for shard in range(len(sizes))]
    return None if sizes == even else sizes


def _create_sender(
    create: Callable[..., nn.Module], attach: Callable[[Any], object], /, **options: Any
) -> nn.Module:
    attach(sender := create(**options))
    return sender


class _SpreadOverBlocks:
    """An input dist's hook that routes ids to shards of unequal sizes.

    Each shard gets a block as long as the longest shard, and its ids are shifted into that block.
    `uneven` maps a feature's index to the sizes of its shards.
    """

    is_replayable = True

    def __init__(self, sender: RwSparseFeaturesDist, uneven: dict[int, list[int]]) -> None:
        blocks, self._moves = sender._feature_block_sizes_tensor, {}
        for feature, sizes in uneven.items():
            blocks[feature] = max(sizes)
            rows = torch.tensor(sizes[:-1], device=blocks.device)
            self._moves[feature] = rows.cumsum(0), pad((max(sizes) - rows).cumsum(0), (1, 0))
        sender.register_forward_pre_hook(self)

    def leave_alone(self, features: Container[int]) -> None:
        """Stop shifting the ids of these features, which are not row numbers."""
        self._moves = {at: move for at, move in self._moves.items() if at not in features}

    def __call__(self, _sender: nn.Module, args: tuple[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        moved = copy.copy(args[0])
        moved._values = moved.values().clone()
        by_feature = moved.values().split(moved.length_per_key())
        for feature, (ends, gaps) in self._moves.items():
            ids = by_feature[feature]
            ids += gaps[torch.bucketize(ids, ends, right=True)]
        return moved


class KeysByName:
    """Replaces `input_dist`, and orders each batch's keys like the first's, as TorchRec needs."""

    is_replayable = True

    def __init__(self, collection: ShardedModule) -> None:
        self._collection, self._input_dist = collection, collection.input_dist
        self._first: tuple[list[str], list[str]] | None = None

    def __call__(self, ctx: Multistreamable, features: KeyedJaggedTensor) -> Awaitable:
        if isinstance(features, KeyedJaggedTensor):
            inverse = features.inverse_indices_or_none()
            keys = list(features.keys()), list(inverse[0]) if inverse else []
            self._first = first = self._first or keys
            if keys[0] != first[0]:
                features = features.permute(self._indices(first[0], keys[0]))
            if inverse and first[1] and keys[1] != first[1]:
                features, rows = copy.copy(features), inverse[1].view(len(keys[1]), -1)
                features._inverse_indices = first[1], rows[self._indices(first[1], keys[1])]
        return self._input_dist(ctx, features)

    def _indices(self, wanted: list[str], keys: list[str]) -> list[int]:
        """Find each of `wanted` in `keys`. Key 0 replaces a missing one that no table reads."""
        tables = self._collection._table_name_to_config.values()
        if missing := {name for table in tables for name in table.feature_names}.difference(keys):
            raise KeyError(f"the batch lacks the features {sorted(missing)}")
        return [keys.index(key) if key in keys else 0 for key in wanted]


class DedupInsideTables:
    """Replaces `_dedup_indices`, and keeps out-of-range ids from becoming another table's rows.

    FBGEMM's dedup numbers all tables' rows end to end. So ids are clamped to one range first, and
    every table's span of those numbers is widened to that range.
    """

    _LOWEST = _PADDING - 1

    def __init__(self, collection: ShardedEmbeddingCollection) -> None:
        self._collection = collection
        self._highest: list[int] = []  # For each type of sharding.

    def __call__(
        self, ctx: EmbeddingCollectionContext, splits: list[KeyedJaggedTensor]
    ) -> list[KeyedJaggedTensor]:
        if not self._highest:  # The sizes exist from the first batch on.
            self._highest = [self._widen_tables(split) for split in range(len(splits))]
        shifted = [
            KeyedJaggedTensor(
                ids.keys(),
                ids.values().long().clamp(self._LOWEST, highest).sub_(self._LOWEST),
                ids.weights_or_none(),
                offsets=ids.offsets(),
            )
            for ids, highest in zip(splits, self._highest, strict=True)
        ]
        distinct = type(self._collection)._dedup_indices(self._collection, ctx, shifted)
        ctx.input_features[-len(splits) :] = splits
        for ids in distinct:
            ids.values().add_(self._LOWEST)
        return distinct

    def _widen_tables(self, split: int) -> int:
        """Give the split's tables equal spans, and return the first id outside all of them."""
        name = f"_hash_size_cumsum_tensor_{split}"
        sizes = getattr(self._collection, name).diff()  # 0 for a feature that shares the next's.
        highest = int(sizes.max())
        spans = (sizes > 0) * (highest + 1 - self._LOWEST)
        setattr(self._collection, name, pad(spans.cumsum(0), (1, 0)))
        return highest
