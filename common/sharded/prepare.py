"""Applies this folder's patches to each sharded module of a model, once."""

import itertools
from collections.abc import Iterable

import torch
from torch import nn
from torchrec.distributed.batched_embedding_kernel import BaseBatchedEmbeddingBag
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_sharding import EmbeddingSharding
from torchrec.distributed.embeddingbag import ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from torchrec.distributed.mc_embeddingbag import ShardedManagedCollisionEmbeddingBagCollection
from torchrec.distributed.types import ShardedModule

from ..tables import walk, without_ddp, wrappers_of
from . import (
    bounds,
    freezing,
    pooling,
    routing,
    torch_fallbacks,
)


def prepare(model: nn.Module, fallback: freezing.Fallback) -> None:
    """Patch each sharded module of `model` that neither package has patched yet.

    No rank waits for another, and the form of what ranks send each other stays as it was.
    """
    for node in walk(model):
        _prepare_module(node.module, fallback, node.parent and node.parent.module)


def _prepare_module(
    module: ShardedModule, fallback: freezing.Fallback, parent: nn.Module | None
) -> None:
    if isinstance(module, ShardedEmbeddingBagCollection):
        _prepare_collection(module, module._embedding_shardings, "embedding_bags", fallback)
        if _claim(module):
            is_managed = isinstance(parent, ShardedManagedCollisionEmbeddingBagCollection)
            pooling.divide_split_means(module, parent if is_managed else module)
            torch_fallbacks.replace_expansion_if_needed(module)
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


def _claim(module: nn.Module) -> bool:
    """Mark `module` as patched, and return whether no package had done so."""
    is_first = "prepared_by_recsys" not in vars(module)
    vars(module)["prepared_by_recsys"] = True
    return is_first


def _prepare_collection(
    collection: ShardedModule,
    shardings: Iterable[EmbeddingSharding],
    tables_name: str,
    fallback: freezing.Fallback,
) -> None:
    tables = collection._modules.get(tables_name, {})  # A module with no process group has none.
    weights = {name: getattr(table, "weight", None) for name, table in tables.items()}
    for parts in itertools.zip_longest(shardings, collection._input_dists, collection._lookups):
        _prepare_lookup(*parts, weights, fallback)


def _prepare_lookup(
    sharding: EmbeddingSharding,
    sender: nn.Module | None,
    wrapped: nn.Module,
    weights: dict[str, torch.Tensor | None],
    fallback: freezing.Fallback,
) -> None:
    lookup = without_ddp(wrapped)
    if not _claim(lookup):  # Resharding makes new ones.
        return
    routing.correct_row_split(sharding, sender, lookup)
    for wrapper in wrappers_of(lookup):
        if not isinstance(getattr(wrapper, "emb_module", None), bounds.FbgemmTBE):
            continue
        # A cast to int32 ahead of the bounds check would wrap some out-of-range ids onto rows.
        wrapper._embedding_table_index_type = torch.int64
        torch_fallbacks.replace_dense_tbe_if_needed(wrapper)
        bounds.guard_if_fbgemm(wrapper)
        if isinstance(wrapper, BaseBatchedEmbeddingBag):
            pooling.ignore_weights_if_unweighted(wrapper)
        names = [table.name for table in wrapper.config.embedding_tables]
        for name in weights.keys() & names:
            freezing.make_freezable(weights[name], name, wrapper.emb_module, names, fallback)
