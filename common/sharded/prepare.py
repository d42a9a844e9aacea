"""Finds a model's sharded modules, and prepares each one once."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torchrec.distributed.batched_embedding_kernel import BaseBatchedEmbeddingBag
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from torchrec.distributed.mc_embeddingbag import ShardedManagedCollisionEmbeddingBagCollection

from ..tables import walk, without_ddp, wrappers_of
from . import (
    bounds,
    freezing,
    odd_widths,
    plain_bags,
    pooling,
    routing,
)

_KERNELS = (SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen)


def prepare(model: nn.Module, fallback: freezing.Fallback) -> None:
    """Patch each sharded module of `model` that neither package has patched yet.

    No rank waits for another, and the form of what ranks send each other stays as it was.
    """
    for node in walk(model):
        _prepare_module(node.module, fallback, node.parent and node.parent.module)


def _prepare_module(module: Any, fallback: freezing.Fallback, parent: nn.Module | None) -> None:
    if isinstance(module, ShardedEmbeddingBagCollection):
        _prepare_collection(module, module._embedding_shardings, "embedding_bags", fallback)
        if _claim(module):
            is_managed = isinstance(parent, ShardedManagedCollisionEmbeddingBagCollection)
            pooling.divide_split_means(module, parent if is_managed else module)
            odd_widths.expand_plainly_if_needed(module)
            module.input_dist = routing.KeysByName(module)
    elif isinstance(module, ShardedEmbeddingCollection):
        shardings = module._sharding_type_to_sharding.values()
        _prepare_collection(module, shardings, "embeddings", fallback)
        if _claim(module):
            module.input_dist = routing.KeysByName(module)
            if module._use_index_dedup:
                module._dedup_indices = routing.DedupInsideTables(module)
    elif isinstance(module, ShardedEmbeddingBag):
        sharding = module._embedding_sharding
        _prepare_lookup(sharding, module._input_dist, module._lookup, {}, fallback)


def _claim(module: Any) -> bool:
    """Whether this is the first call for `module`, by either package."""
    is_first = "prepared_by_recsys" not in vars(module)
    module.prepared_by_recsys = True
    return is_first


def _prepare_collection(
    collection: Any, shardings: Iterable[Any], holder: str, fallback: freezing.Fallback
) -> None:
    tables = collection._modules.get(holder, {})  # A module with no process group has none.
    weights = {name: getattr(table, "weight", None) for name, table in tables.items()}
    for parts in itertools.zip_longest(shardings, collection._input_dists, collection._lookups):
        _prepare_lookup(*parts, weights, fallback)


def _prepare_lookup(
    sharding: Any, sender: Any, wrapped: Any, weights: dict[str, Any], fallback: freezing.Fallback
) -> None:
    lookup = without_ddp(wrapped)
    if not _claim(lookup):  # Resharding makes new ones.
        return
    routing.correct_row_split(sharding, sender, lookup)
    for group in wrappers_of(lookup):
        if not isinstance(getattr(group, "emb_module", None), _KERNELS):
            continue
        # A cast to int32 ahead of the bounds check would make rows of some ids that are none.
        group._embedding_table_index_type = torch.int64
        plain_bags.replace_if_needed(group)
        bounds.guard_if_fbgemm(group)
        if isinstance(group, BaseBatchedEmbeddingBag):
            pooling.ignore_weights_if_unweighted(group)
        names = [table.name for table in group.config.embedding_tables]
        for name in weights.keys() & names:
            freezing.make_freezable(weights[name], name, group.emb_module, names, fallback)
