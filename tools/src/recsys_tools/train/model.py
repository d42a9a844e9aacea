"""TorchRec's DLRM, with shortcuts from its inputs to its score."""

import functools
import math
import re
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM, OverArch

from recsys_tools.data.features import BINS, MAX_DEVIATIONS
from recsys_tools.train.record import RunRecord

BAGS = "dlrm.sparse_arch.embedding_bag_collection"
_TOP = [128, 64, 1]
# These set how fast the two linear terms learn, beside the layers.
_ID_TERM, _NUMBER_TERM = 0.5, 4.0


class Batch(NamedTuple):
    """`table` is one tensor, since each costs the host a copy. Its columns are the label, a weight,
    which is zero for rows that fill up the batch, and the numbers, with NaN for a missing one."""

    table: Tensor
    sparse: KeyedJaggedTensor


class ClickModel(nn.Module):
    means: Tensor
    deviations: Tensor

    def __init__(self, record: RunRecord, table_device: torch.device) -> None:
        super().__init__()
        settings, features = record.settings, record.features
        self._has_numbers = bool(features.means)
        for name in ("means", "deviations"):
            values = torch.tensor(getattr(features, name), dtype=torch.float64)
            self.register_buffer(name, values, persistent=False)
        tables = [
            EmbeddingBagConfig(
                name=name,
                feature_names=[name],
                num_embeddings=rows,
                embedding_dim=settings.embedding_dim,
                pooling=PoolingType.MEAN,
                init_fn=functools.partial(_initialise, seed=settings.seed * 65_537 + index),
            )
            for index, (name, rows) in enumerate(table_sizes(record).items())
        ]
        bags = EmbeddingBagCollection(tables, device=table_device)
        torch.manual_seed(settings.seed)
        inputs, width = max(2 * len(record.schema.dense), 1), settings.embedding_dim
        self.dlrm = DLRM(bags, inputs, [64, width], _TOP)
        # DLRM's top sees ids only through products of pairs, which one pass over a small file
        # learns worse than logistic regression does.
        self.linear = nn.Linear(inputs, 1, bias=False) if record.has_shortcuts else None
        if self.linear is not None:
            nn.init.zeros_(self.linear.weight)
            vectors = len(tables) + 1
            self.dlrm.over_arch = OverArch(math.comb(vectors, 2) + vectors * width, _TOP)
        # Starting at the base rate saves the first steps from having to find it.
        odds = features.positive_rate / (1 - features.positive_rate)
        nn.init.constant_(self.dlrm.over_arch.model[-1].bias, math.log(odds))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The output is the loss in training, and otherwise logits, labels and weights."""
        labels, weights = batch.table[:, 0], batch.table[:, 1]
        logits = self.logits(batch.table[:, 2:], self.dlrm.sparse_arch(batch.sparse))
        loss = nn.functional.binary_cross_entropy_with_logits(
            logits, labels, weights, reduction="sum"
        )
        return loss, loss.detach() if self.training else torch.stack([logits, labels, weights])

    def logits(self, numbers: Tensor, vectors: Tensor) -> Tensor:
        """`vectors` is `[rows, tables, width]`."""
        dlrm, dense = self.dlrm, self._scale(numbers)
        products = dlrm.inter_arch(dlrm.dense_arch(dense), vectors)
        if self.linear is None:
            return dlrm.over_arch(products).squeeze(1)
        linear = _ID_TERM * vectors[:, :, :1].sum(1) + _NUMBER_TERM * self.linear(dense)
        return (dlrm.over_arch(torch.cat([products, vectors.flatten(1)], 1)) + linear).squeeze(1)

    def _scale(self, numbers: Tensor) -> Tensor:
        """Two inputs for each number: its standardised logarithm, and whether it is missing."""
        if not self._has_numbers:  # DLRM needs an input of each kind.
            return nn.functional.pad(numbers, (0, 1), value=1.0)
        logs = numbers.sign() * numbers.double().abs().log1p()
        scaled = ((logs - self.means) / self.deviations).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        scaled = scaled.nan_to_num(0).float()
        return torch.cat([scaled, numbers.isnan().float()], 1)


def table_sizes(record: RunRecord) -> dict[str, int]:
    """Rows by table name. Names are checkpoint keys, so their spelling must not change."""
    schema, sizes = record.schema, {}
    columns = [*zip(schema.sparse, record.features.table_rows, strict=True)]
    for column, rows in [*((column, BINS) for column in schema.binned), *columns]:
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
