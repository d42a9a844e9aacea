"""Makes a sharded collection pool as the unsharded one does."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_kernel import BaseEmbedding
from torchrec.distributed.embeddingbag import (
    EmbeddingBagCollectionContext,
    ShardedEmbeddingBagCollection,
)
from torchrec.distributed.types import Awaitable, ShardedModule
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

_SPLIT_BY_ROWS = ("row_wise", "table_row_wise", "grid_shard")


def ignore_weights_if_unweighted(wrapper: BaseEmbedding) -> None:
    """Keep a batch's per-sample weights from unweighted tables. TorchRec passes them to any TBE."""
    if not (wrapper.config.is_weighted or wrapper.config.has_feature_processor):
        wrapper.forward = functools.partial(_without_weights, wrapper.forward)


def _without_weights(
    forward: Callable[..., Tensor], /, features: KeyedJaggedTensor, *args: Any, **kwargs: Any
) -> Tensor:
    weights = features.weights_or_none()
    if weights is not None and weights.is_floating_point():  # Integers are managed collisions' ids.
        features = copy.copy(features)
        features._weights = None
    return forward(features, *args, **kwargs)


def divide_split_means(collection: ShardedEmbeddingBagCollection, owner: ShardedModule) -> None:
    """Make mean pooling right for tables that are split by rows.

    `owner` is the module whose `input_dist` receives the batches: the collection itself, or the
    managed-collision module around it.
    """
    configs = collection._embedding_bag_configs
    features = {
        output: feature
        for table, outputs in zip(configs, get_embedding_names_by_table(configs), strict=True)
        for output, feature in zip(outputs, table.feature_names, strict=True)
        if table.pooling.value == "MEAN"
        and collection.module_sharding_plan[table.name].sharding_type in _SPLIT_BY_ROWS
    }
    if features:
        collection._has_mean_pooling_callback = True
        owner.input_dist = _MeanDivisor(collection, owner.input_dist, features)


class _MeanDivisor:
    """Replaces `input_dist`, and gives the context a divisor for each column of the output.

    A mean over split rows is a sum that is divided afterwards. TorchRec's own divisor leaves out
    grid tables, includes tables whose rows are not split, and is a weighted bag's sum of weights.
    """

    is_replayable = True  # recsys-pipeline may put it in a CUDA graph.

    def __init__(
        self,
        collection: ShardedEmbeddingBagCollection,
        input_dist: Callable[..., Awaitable],
        features: dict[str, str],
    ) -> None:
        """`features` maps the name of each output that is to be divided to its feature."""
        self._collection, self._input_dist, self._features = collection, input_dist, features
        self._outputs: list[str] | None = None

    def __call__(
        self, ctx: EmbeddingBagCollectionContext, features: KeyedJaggedTensor
    ) -> Awaitable:
        self._collection._has_mean_pooling_callback = False
        try:
            request = self._input_dist(ctx, features)
        finally:
            self._collection._has_mean_pooling_callback = True
        batch = maybe_td_to_kjt(features, None)
        if self._outputs is not self._collection._embedding_names:  # Resharding makes a new list.
            self._map_columns(batch)
        lengths = _lengths_by_sample(batch).index_select(1, self._keys)
        ctx.divisor = lengths.clamp(self._least, self._most)
        return request

    def _map_columns(self, batch: KeyedJaggedTensor) -> None:
        """Find each output column's key. Every later batch has its keys in this one's order."""
        self._outputs = outputs = self._collection._embedding_names
        positions = {key: index for index, key in enumerate(batch.keys())}
        keys = [
            positions[self._features[name]] if name in self._features else -1 for name in outputs
        ]
        widths = torch.tensor(self._collection._embedding_dims, device="cpu")
        columns = torch.tensor(keys, device="cpu").repeat_interleave(widths).to(batch.device())
        self._keys = columns.clamp(min=0)
        self._least = torch.ones_like(columns, dtype=torch.float32)
        self._most = self._least.masked_fill(columns >= 0, torch.inf)


def _lengths_by_sample(batch: KeyedJaggedTensor) -> Tensor:
    """Return bag lengths as `[samples, keys]`. In a variable batch, samples share bags."""
    keys, lengths = batch.keys(), batch.lengths()
    if not batch.variable_stride_per_key():
        return lengths.view(len(keys), batch.stride()).T
    names, bags = batch.inverse_indices()
    positions = {name: index for index, name in enumerate(names)}
    # A key that no table reads may have no inverse indices.
    rows = [positions.get(key, 0) for key in keys]
    firsts = batch.lengths_offset_per_key()[:-1]
    where = torch.tensor([rows, firsts], device="cpu").to(lengths.device, non_blocking=True)
    picked = bags.view(len(names), -1)[where[0]] + where[1, :, None]
    return lengths[picked.clamp_(max=len(lengths) - 1)].T
