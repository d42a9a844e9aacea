"""Sends the ids of dynamic tables to their row-wise shards by their hash, and unchanged.

FBGEMM's routing has fixed blocks, and changes an id on the way. So it is given a stand-in for each,
which leads to the right shard and there becomes the id's position. The id then takes its place.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import EmbeddingSharding

from recsys_kernels._common.sharded import routing
from recsys_kernels._dynamic.table import HASH_BITS, DynamicTable, shard_hash
from recsys_kernels._id_layout import NO_ID

_FIRST_STAND_IN = 2**40  # As it arrives. No static table has this many rows.


def route_by_hash(
    sharding: EmbeddingSharding,
    sender: nn.Module | None,
    lookup: nn.Module,
    tables: dict[str, DynamicTable],
) -> None:
    """Route the ids of `tables`, if `sharding` splits their rows. It may have no `sender` yet."""
    shards, by_feature = routing.split_tables(sharding)
    dynamic = {at: tables[each.name] for at, each in enumerate(by_feature) if each.name in tables}
    if shards == 1 or not dynamic:
        return
    # It would take one id for padding. The router restores that before the ids are sent.
    hooks = lookup._forward_pre_hooks
    for key in [key for key in hooks if hasattr(hooks[key], "restore_padding")]:
        del hooks[key]
    routing.hook_senders(
        sharding, sender, functools.partial(_Router, shards=shards, tables=dynamic)
    )


class _Router:
    """An input dist's hook. `tables` has the table of each dynamic feature, by its index."""

    is_replayable = True  # recsys-pipeline may put it in a CUDA graph.

    def __init__(self, sender: Any, shards: int, tables: dict[int, DynamicTable]) -> None:
        self._shards, self._tables = shards, tables
        blocks = sender._feature_block_sizes_tensor
        numbers = dict(zip(tables, range(len(tables)), strict=True))
        self._numbers = blocks.new_tensor([numbers.get(at, -1) for at in range(len(blocks))]).long()
        self._ids: Tensor | None = None
        for hook in sender._forward_pre_hooks.values():
            if hasattr(hook, "leave_alone"):
                hook.leave_alone(tables)
        sender.register_forward_pre_hook(self)
        sender._dist.register_forward_pre_hook(self._before_all_to_all)
        sender.restore_ids = self.restore_ids  # See `contracts.RawIdSender`.

    def __call__(self, _sender: nn.Module, args: tuple[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        batch, shards = copy.copy(args[0]), self._shards
        self._ids = ids = batch.values().long()
        counts = torch.tensor(batch.length_per_key(), device="cpu")
        counts = counts.to(ids.device, non_blocking=True)
        numbers = self._numbers.repeat_interleave(counts, output_size=len(ids))
        # One search serves all features, since each has its number above the hash's bits.
        bounds = torch.stack([table.bounds for table in self._tables.values()])  # type: ignore[misc]
        bounds += torch.arange(len(bounds), device=ids.device)[:, None] << HASH_BITS
        places = torch.bucketize(
            (numbers << HASH_BITS) + shard_hash(ids), bounds.view(-1), right=True
        )
        stand_ins = torch.arange(_FIRST_STAND_IN, _FIRST_STAND_IN + len(ids), device=ids.device)
        stand_ins = stand_ins * shards + places - numbers * (shards - 1)
        batch._values = stand_ins.where(numbers >= 0, ids.clamp(max=_FIRST_STAND_IN * shards - 1))
        return batch

    def restore_ids(self, split: Tensor) -> Tensor:
        """Return the ids for the values that the latest batch has after its split by shard."""
        ids, self._ids = self._ids, None
        assert ids is not None
        positions = split - _FIRST_STAND_IN
        is_stand_in = (positions >= 0) & (positions < len(ids))
        split = split.masked_fill(split == (2**64 - 1) // self._shards, NO_ID)
        return ids[positions * is_stand_in].where(is_stand_in, split)

    def _before_all_to_all(self, _all_to_all: nn.Module, args: tuple[KeyedJaggedTensor]) -> None:
        args[0]._values = self.restore_ids(args[0].values())
