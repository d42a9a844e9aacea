"""Warns when an unweighted collection is given weights that change its result."""

import logging
from typing import Any

import torch
from torchrec import KeyedJaggedTensor

# Reading the weights waits for the device, so only so many batches are read, then one in many.
_FIRST_BATCHES = 8
_LATER_INTERVAL = 1000


class WeightsCheck:
    """Stands in for the collection's `input_dist`, which every rank and every pipeline calls.

    Weights of 1 are no cause: they fill the gaps in a batch that weighted collections share.
    """

    def __init__(self, collection: Any, logger: logging.Logger) -> None:
        self._collection = collection
        self._logger = logger
        self._weighted_batches = 0
        self._has_warned = False

    def __call__(self, ctx: Any, features: Any) -> Any:
        if not self._has_warned and isinstance(features, KeyedJaggedTensor):
            weights = features.weights_or_none()
            if weights is not None and weights.is_floating_point() and self._is_due(weights):
                self._check(features)
        return type(self._collection).input_dist(self._collection, ctx, features)

    def _is_due(self, weights: torch.Tensor) -> bool:
        if torch.compiler.is_compiling():
            return False
        if weights.is_cuda and torch.cuda.is_current_stream_capturing():
            return False
        self._weighted_batches += 1
        count = self._weighted_batches
        return count <= _FIRST_BATCHES or count % _LATER_INTERVAL == 0

    def _check(self, features: KeyedJaggedTensor) -> None:
        parts = features.weights().detach().cpu().split(features.length_per_key())
        weighted = {
            key for key, part in zip(features.keys(), parts, strict=True) if part.ne(1).any()
        }
        configs = self._collection._embedding_bag_configs
        if tables := [each.name for each in configs if weighted.intersection(each.feature_names)]:
            self._has_warned = True
            self._logger.warning(
                "Tables %r are not weighted, but their ids came with weights. Sharded, TorchRec "
                "applies them; unsharded, it ignores them. Build the collection with "
                "is_weighted=True, or give these features no weights, or weights of 1.",
                tables,
            )
