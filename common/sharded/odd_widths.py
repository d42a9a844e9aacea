"""A variable batch's rows are repeated for each sample by an FBGEMM operator, whose CUDA code
reads only widths that are multiples of 4. Torch's indexing does it for collections with others."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torchrec import KeyedTensor
from torchrec.distributed.embeddingbag import (
    VariableBatchEmbeddingBagCollectionAwaitable,
    construct_output_kt,
)


def expand_plainly_if_needed(collection: Any) -> None:
    if any(table.embedding_dim % 4 for table in collection._embedding_bag_configs):
        for name in ("output_dist", "compute_and_output_dist"):
            setattr(collection, name, functools.partial(_plainly, getattr(collection, name)))


def _plainly(send: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    pending = send(*args, **kwargs)
    if type(pending) is VariableBatchEmbeddingBagCollectionAwaitable:
        pending.__class__ = _PlainExpansion
    return pending


class _PlainExpansion(VariableBatchEmbeddingBagCollectionAwaitable):
    def _wait_impl(self) -> KeyedTensor:
        flat = torch.cat([each.wait().flatten() for each in self._awaitables])
        for freeing in self._resize_awaitables or ():
            freeing.wait()
        picks, order = self._inverse_indices[1], self._inverse_indices_permute_indices
        bags, widths = self._batch_size_per_feature_pre_a2a, self._uncombined_embedding_dims
        blocks = flat.split([count * width for count, width in zip(bags, widths, strict=True)])
        features = zip(blocks, widths, picks if order is None else picks[order], strict=True)
        rows = torch.cat([block.view(-1, width)[pick] for block, width, pick in features], 1)
        names, dims = self._embedding_names, self._embedding_dims
        return construct_output_kt([self._permute_op(rows)], names, dims)
