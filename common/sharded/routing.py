"""Brings each id to its kernel as what it was: a row, padding (-1), or an id outside its table.

A split by rows reads an id as unsigned, and sends one that is past all its blocks to shard
`id % shards` as `id // shards`. That is past the shard's block too, so it needs no repair.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torchrec import KeyedJaggedTensor
from torchrec.distributed.sharding.grid_sharding import BaseGridEmbeddingSharding
from torchrec.distributed.sharding.rw_sharding import BaseRwEmbeddingSharding
from torchrec.distributed.sharding.twrw_sharding import BaseTwRwEmbeddingSharding

_PADDING = -1


def correct_row_split(sharding: Any, sender: nn.Module | None, lookup: Any) -> None:
    """`sender` is the sharding's input dist, which a collection makes at its first batch."""
    if isinstance(sharding, BaseRwEmbeddingSharding):
        shards, groups = sharding._world_size, sharding._grouped_embedding_configs
    elif isinstance(sharding, BaseTwRwEmbeddingSharding | BaseGridEmbeddingSharding):
        shards = sharding._local_size
        groups = [group for host in sharding._grouped_embedding_configs_per_node for group in host]
    else:
        return
    if shards > 1 and len(lookup._emb_modules):
        lookup.register_forward_pre_hook(_RestorePadding(sharding._pg.rank() % shards, shards))
    tables = [
        each for group in groups for each in group.embedding_tables for _ in each.feature_names
    ]
    if uneven := {at: sizes for at, each in enumerate(tables) if (sizes := _uneven_sizes(each))}:
        sharding.create_input_dist = functools.partial(_create, sharding.create_input_dist, uneven)
        if sender is not None:
            _SpreadOverBlocks(sender, uneven)


class _RestorePadding:
    """Turns what a split by rows made of -1 back into -1. No other id arrives as that number."""

    is_replayable = True  # recsys-pipeline may put it in a CUDA graph.

    def __init__(self, shard: int, shards: int) -> None:
        self._arrives_as = {
            dtype: unsigned // shards
            for dtype, unsigned in ((torch.int32, 2**32 - 1), (torch.int64, 2**64 - 1))
            if unsigned % shards == shard
        }

    def __call__(self, _lookup: Any, args: tuple[KeyedJaggedTensor]) -> None:
        self.restore_padding(args[0].values())

    def restore_padding(self, ids: Tensor) -> None:
        if ids.dtype in self._arrives_as:
            ids.masked_fill_(ids == self._arrives_as[ids.dtype], _PADDING)


def _uneven_sizes(table: Any) -> list[int] | None:
    """The rows of each shard, unless they are the equal blocks by which TorchRec routes ids."""
    if table.use_virtual_table or table.num_embeddings_post_pruning is not None:
        return None  # Their ids are not row numbers.
    column, shards = table.local_metadata.shard_offsets[1], table.global_metadata.shards_metadata
    sizes = [shard.shard_sizes[0] for shard in shards if shard.shard_offsets[1] == column]
    rows, block = table.num_embeddings, -(-table.num_embeddings // len(sizes))
    even = [min(block, max(rows - shard * block, 0)) for shard in range(len(sizes))]
    return None if sizes == even else sizes


def _create(create: Callable[..., Any], uneven: dict[int, list[int]], /, **options: Any) -> Any:
    _SpreadOverBlocks(sender := create(**options), uneven)
    return sender


class _SpreadOverBlocks:
    """Routes to shards of any sizes: each gets a block as long as the longest, and its ids are
    moved up to that block. `uneven` has the sizes, by the position of their feature."""

    def __init__(self, sender: Any, uneven: dict[int, list[int]]) -> None:
        blocks, self._moves = sender._feature_block_sizes_tensor, {}
        for feature, sizes in uneven.items():
            blocks[feature] = max(sizes)
            rows = torch.tensor(sizes[:-1], device=blocks.device)
            self._moves[feature] = rows.cumsum(0), pad((max(sizes) - rows).cumsum(0), (1, 0))
        sender.register_forward_pre_hook(self)

    def __call__(self, _sender: Any, args: tuple[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        moved = copy.copy(args[0])
        moved._values = moved.values().clone()
        by_feature = moved.values().split(moved.length_per_key())
        for feature, (ends, gaps) in self._moves.items():
            ids = by_feature[feature]
            ids += gaps[torch.bucketize(ids, ends, right=True)]
        return moved


class KeysByName:
    """Stands in for `input_dist`, which takes every batch's keys to lie where the first's did."""

    def __init__(self, collection: Any) -> None:
        self._collection, self._input_dist = collection, collection.input_dist
        self._first: tuple[list[str], list[str]] | None = None

    def __call__(self, ctx: Any, features: Any) -> Any:
        if isinstance(features, KeyedJaggedTensor):
            inverse = features.inverse_indices_or_none()
            keys = list(features.keys()), list(inverse[0]) if inverse else []
            self._first = first = self._first or keys
            if keys[0] != first[0]:
                features = features.permute(self._places(first[0], keys[0]))
            if inverse and first[1] and keys[1] != first[1]:
                features, rows = copy.copy(features), inverse[1].view(len(keys[1]), -1)
                features._inverse_indices = first[1], rows[self._places(first[1], keys[1])]
        return self._input_dist(ctx, features)

    def _places(self, wanted: list[str], keys: list[str]) -> list[int]:
        """Where each of `wanted` is among `keys`. Any key may stand for one that no table reads."""
        tables = self._collection._table_name_to_config.values()
        if missing := {name for table in tables for name in table.feature_names}.difference(keys):
            raise KeyError(f"the batch lacks the features {sorted(missing)}")
        return [keys.index(key) if key in keys else 0 for key in wanted]


class DedupInsideTables:
    """FBGEMM's dedup numbers all tables' rows end to end, so an id outside one table would be a row
    of another. Here it sees ids clamped to a range that every table is given room for."""

    _LOWEST = _PADDING - 1

    def __init__(self, collection: Any) -> None:
        self._collection = collection
        self._highest: list[int] = []  # For each type of sharding.

    def __call__(self, ctx: Any, splits: list[KeyedJaggedTensor]) -> list[KeyedJaggedTensor]:
        if not self._highest:  # The sizes exist from the first batch on.
            self._highest = [self._make_room(split) for split in range(len(splits))]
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

    def _make_room(self, split: int) -> int:
        """Return the first id that is outside all the split's tables."""
        name = f"_hash_size_cumsum_tensor_{split}"
        sizes = getattr(self._collection, name).diff()  # 0 for a feature that shares the next's.
        highest = int(sizes.max())
        room = (sizes > 0) * (highest + 1 - self._LOWEST)
        setattr(self._collection, name, pad(room.cumsum(0), (1, 0)))
        return highest
