"""Finds a model's sharded modules, and prepares each one once."""

import logging
from collections.abc import Iterator
from typing import Any

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBag, ShardedEmbeddingBagCollection

from recsys_sharding._adapters.sharded import freezing, padding
from recsys_sharding._adapters.sharded.stray_weights import WeightsCheck

_KERNELS = (SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen)


def prepare(model: nn.Module, logger: logging.Logger, fallback: freezing.Fallback) -> None:
    """No rank waits for another, and what ranks send each other stays as it was."""
    for module, weights, lookups in _table_holders(model):
        for sharding, wrapped in lookups:
            lookup = wrapped.module if isinstance(wrapped, DistributedDataParallel) else wrapped
            if not _claim(lookup):  # Resharding makes new ones.
                continue
            groups = [
                each
                for each in lookup._emb_modules
                if isinstance(getattr(each, "emb_module", None), _KERNELS)
            ]
            if groups:
                padding.restore_after_row_split(sharding, lookup)
            for group in groups:
                padding.hide_from_fbgemm(group.emb_module, logger)
                names = [table.name for table in group.config.embedding_tables]
                for name in weights.keys() & names:
                    freezing.make_freezable(weights[name], name, group.emb_module, names, fallback)
        if not _claim(module):
            continue
        if isinstance(module, ShardedEmbeddingCollection) and module._use_index_dedup:
            module._dedup_indices = padding.DedupWithPadding(module)
        if isinstance(module, ShardedEmbeddingBagCollection) and not module._is_weighted:
            module.input_dist = WeightsCheck(module, logger)


def _claim(module: Any) -> bool:
    """Whether this is the first call for `module`, by either package."""
    is_first = "prepared_by_recsys" not in vars(module)
    module.prepared_by_recsys = True
    return is_first


def _table_holders(module: Any) -> Iterator[tuple[Any, dict[str, Any], Any]]:
    """Each sharded module with tables, its weights by name, and its (sharding, lookup) pairs."""
    if isinstance(module, ShardedEmbeddingBagCollection):
        pairs = zip(module._embedding_shardings, module._lookups, strict=True)
        yield module, _weights(module, "embedding_bags"), pairs
    elif isinstance(module, ShardedEmbeddingCollection):
        pairs = zip(module._sharding_type_to_sharding.values(), module._lookups, strict=True)
        yield module, _weights(module, "embeddings"), pairs
    elif isinstance(module, ShardedEmbeddingBag):
        yield module, {}, [(module._embedding_sharding, module._lookup)]
    elif module is not None:
        for child in module._modules.values():
            yield from _table_holders(child)


def _weights(module: nn.Module, holder: str) -> dict[str, Any]:
    tables: Any = module._modules.get(holder, {})  # A module with no process group has none.
    return {name: getattr(table, "weight", None) for name, table in tables.items()}
