"""TorchRec's DLRM, and the batches that it takes."""

import functools
import math
import re
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM

from recsys_tools.data import spool
from recsys_tools.data.order import Share
from recsys_tools.train.run_folder import Recipe


class Batch(NamedTuple):
    dense: torch.Tensor
    sparse: KeyedJaggedTensor
    labels: torch.Tensor
    weights: torch.Tensor  # Zero for the rows that pad a batch.


class Output(NamedTuple):
    loss: torch.Tensor
    logits: torch.Tensor
    labels: torch.Tensor
    weights: torch.Tensor


class ClickModel(nn.Module):
    def __init__(self, recipe: Recipe, table_device: torch.device) -> None:
        super().__init__()
        settings, features = recipe.settings, recipe.features
        tables = [
            EmbeddingBagConfig(
                name=name,
                feature_names=[name],
                num_embeddings=rows,
                embedding_dim=settings.embedding_dim,
                pooling=PoolingType.MEAN,
                init_fn=functools.partial(_initialise, seed=settings.seed * 65_537 + index),
            )
            for index, (name, rows) in enumerate(table_sizes(recipe).items())
        ]
        bags = EmbeddingBagCollection(tables, device=table_device)
        torch.manual_seed(settings.seed)
        self.dlrm = DLRM(
            bags,
            dense_in_features=max(2 * len(recipe.schema.dense), 1),
            dense_arch_layer_sizes=[64, settings.embedding_dim],
            over_arch_layer_sizes=[128, 64, 1],
        )
        # Starting at the base rate saves the first steps from having to find it.
        odds = features.positive_rate / (1 - features.positive_rate)
        nn.init.constant_(self.dlrm.over_arch.model[-1].bias, math.log(odds))

    def forward(self, batch: Batch) -> tuple[torch.Tensor, Output]:
        logits = self.dlrm(batch.dense, batch.sparse).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(
            logits, batch.labels, batch.weights, reduction="sum"
        )
        return loss, Output(loss.detach(), logits.detach(), batch.labels, batch.weights)


class Batcher:
    """Makes batches of one size on every rank and step, padded with empty rows of no weight."""

    def __init__(self, recipe: Recipe, batch_size: int, ranks: int = 1) -> None:
        self.features, self.ranks = recipe.features, ranks
        self.size = -(-batch_size // ranks)
        tables = table_sizes(recipe)
        self.keys, self.table_rows = list(tables), np.array(list(tables.values()), np.uint32)

    def __call__(self, share: Share) -> Batch:
        rows, count = share.rows, len(share.rows)
        # DLRM needs an input of each kind, so data without one gets a constant.
        dense = self.features.scale(spool.matrix(rows, "dense"))
        dense = dense if dense.shape[1] else np.ones((count, 1), np.float32)
        ids, bags = spool.matrix(rows, "ids"), spool.bags(rows)
        ids = ids if ids.shape[1] or bags else np.zeros((count, 1), np.uint32)

        single = ids.shape[1]
        lengths = np.zeros((len(self.keys), self.size), np.int32)
        lengths[:single, :count] = 1
        values = [(ids % self.table_rows[:single]).T.ravel()]
        for table, (bag_lengths, hashes) in enumerate(bags, single):
            lengths[table, :count] = bag_lengths
            values.append(hashes % self.table_rows[table])
        sparse = KeyedJaggedTensor(
            self.keys,
            values=torch.from_numpy(np.concatenate(values, dtype=np.int64)),
            lengths=torch.from_numpy(lengths.ravel()),
            stride=self.size,
            length_per_key=lengths.sum(axis=1).tolist(),
        )
        # Gradients are averaged over ranks, so these weights give the mean over the step's rows.
        weights = np.full(count, self.ranks / share.step_rows)
        return Batch(self._pad(dense), sparse, self._pad(spool.labels(rows)), self._pad(weights))

    def _pad(self, array: np.ndarray) -> torch.Tensor:
        padded = np.zeros((self.size, *array.shape[1:]), np.float32)
        padded[: len(array)] = array
        return torch.from_numpy(padded)


def table_sizes(recipe: Recipe) -> dict[str, int]:
    """Rows by table name. Names are checkpoint keys, so their spelling must not change."""
    sizes = {}
    for column, rows in zip(recipe.schema.sparse, recipe.features.table_rows, strict=True):
        # The prefix keeps a column called "type" or "items" from clashing with a module's method.
        name = "t_" + re.sub(r"\W+", "_", column)[:80]
        while name in sizes:
            name += "_"
        sizes[name] = rows
    return sizes or {"t_constant": 64}


@torch.no_grad()
def _initialise(weights: torch.Tensor, seed: int) -> torch.Tensor:
    """Small, so that an id never seen in training adds little; the same on any rank or device."""
    if not weights.is_meta:
        generator = torch.Generator().manual_seed(seed)
        for block in weights.split(1 << 16):
            block.copy_(torch.empty(block.shape).uniform_(-0.01, 0.01, generator=generator))
    return weights
