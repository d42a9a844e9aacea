"""A dense kernel for what FBGEMM's gets wrong: its CUDA code reads only widths that are multiples
of 4, and its CPU code pools sequences."""

import itertools
from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    PoolingMode,
    SparseType,
)
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag


def replace_if_needed(group: Any) -> None:
    """`group` is TorchRec's wrapper of a kernel."""
    kernel: Any = group.emb_module
    if type(kernel) is not DenseTableBatchedEmbeddingBagsCodegen:
        return
    pools_sequences = kernel.use_cpu and kernel.pooling_mode == PoolingMode.NONE
    if pools_sequences or any(width % 4 for _, width in kernel.embedding_specs):
        kernel.__class__ = PlainBags
        kernel.feature_table_map = list(group._feature_table_map)


class PlainBags(DenseTableBatchedEmbeddingBagsCodegen):
    """FBGEMM's storage and results, from one of torch's lookups for each feature."""

    def forward(
        self: Any,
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
