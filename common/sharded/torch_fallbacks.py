"""Torch's operators in place of two of FBGEMM's, for the inputs that those get wrong.

On CUDA, FBGEMM's dense TBE and its expansion of a variable batch read only widths that are
multiples of 4. On a CPU, its dense TBE pools sequences.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    PoolingMode,
    SparseType,
)
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag
from torchrec import KeyedTensor
from torchrec.distributed.embedding_kernel import BaseEmbedding
from torchrec.distributed.embeddingbag import (
    ShardedEmbeddingBagCollection,
    VariableBatchEmbeddingBagCollectionAwaitable,
    construct_output_kt,
)
from torchrec.distributed.types import LazyAwaitable


def replace_dense_tbe_if_needed(wrapper: BaseEmbedding) -> None:
    """Change the class of the wrapper's TBE to `TorchDenseTBE`, if FBGEMM would get it wrong."""
    tbe = wrapper.emb_module
    if type(tbe) is not DenseTableBatchedEmbeddingBagsCodegen:
        return
    pools_sequences = tbe.use_cpu and tbe.pooling_mode == PoolingMode.NONE
    if pools_sequences or any(width % 4 for _, width in tbe.embedding_specs):
        tbe.__class__ = TorchDenseTBE
        tbe.feature_table_map = list(wrapper._feature_table_map)


class TorchDenseTBE(DenseTableBatchedEmbeddingBagsCodegen):
    """FBGEMM's dense TBE, computed by one `embedding_bag` or `embedding` call for each feature."""

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        specs, features = self.embedding_specs, len(self.feature_table_map)
        flats = self.weights.float().split([rows * width for rows, width in specs])
        sizes = batch_size_per_feature_per_rank or [[(len(offsets) - 1) // features]] * features
        first_bags = list(itertools.accumulate(map(sum, sizes), initial=0))
        first_ids = offsets[first_bags].tolist()
        parts = []
        for feature, table in enumerate(self.feature_table_map):
            weights, own = flats[table].view(specs[table]), slice(*first_ids[feature : feature + 2])
            if self.pooling_mode == PoolingMode.NONE:
                parts.append(embedding(indices[own], weights))
                continue
            bounds = offsets[first_bags[feature] : first_bags[feature + 1] + 1] - own.start
            scales = None if per_sample_weights is None else per_sample_weights[own].float()
            starts = bounds[:-1].to(indices.dtype)
            sums = embedding_bag(
                indices[own], weights, starts, mode="sum", per_sample_weights=scales
            )
            is_mean = self.pooling_mode == PoolingMode.MEAN
            parts.append(sums / bounds.diff().clamp(min=1)[:, None] if is_mean else sums)
        if batch_size_per_feature_per_rank is None:
            output = torch.cat(parts, 0 if self.pooling_mode == PoolingMode.NONE else 1)
        else:
            by_rank = zip(*map(torch.split, parts, sizes), strict=True)
            output = torch.cat([block.flatten() for blocks in by_rank for block in blocks])
        return output.to(SparseType.from_int(self.output_dtype).as_dtype())


def replace_expansion_if_needed(collection: ShardedEmbeddingBagCollection) -> None:
    """Expand variable batches with torch's indexing, if a width is not a multiple of 4."""
    if any(table.embedding_dim % 4 for table in collection._embedding_bag_configs):
        for name in ("output_dist", "compute_and_output_dist"):
            setattr(
                collection, name, functools.partial(_expand_with_torch, getattr(collection, name))
            )


def _expand_with_torch(
    send: Callable[..., LazyAwaitable], /, *args: Any, **kwargs: Any
) -> LazyAwaitable:
    pending = send(*args, **kwargs)
    if type(pending) is VariableBatchEmbeddingBagCollectionAwaitable:
        pending.__class__ = _TorchExpansion
    return pending


class _TorchExpansion(VariableBatchEmbeddingBagCollectionAwaitable):
    """Repeats a variable batch's pooled rows for each sample that shares them."""

    def _wait_impl(self) -> KeyedTensor:
        flat = torch.cat([output.wait().flatten() for output in self._awaitables])
        for freeing in self._resize_awaitables or ():
            freeing.wait()
        picks, order = self._inverse_indices[1], self._inverse_indices_permute_indices
        bags, widths = self._batch_size_per_feature_pre_a2a, self._uncombined_embedding_dims
        blocks = flat.split([count * width for count, width in zip(bags, widths, strict=True)])
        features = zip(blocks, widths, picks if order is None else picks[order], strict=True)
        rows = torch.cat([block.view(-1, width)[pick] for block, width, pick in features], 1)
        names, dims = self._embedding_names, self._embedding_dims
        return construct_output_kt([self._permute_op(rows)], names, dims)
