"""The command's model: TorchRec's DLRM, with linear shortcuts from its inputs to its logit."""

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

COLLECTION_PATH = "dlrm.sparse_arch.embedding_bag_collection"
_OVER_ARCH_SIZES = [128, 64, 1]
# These set how fast the two shortcuts learn, relative to the layers.
_ID_SHORTCUT_SCALE, _DENSE_SHORTCUT_SCALE = 0.5, 4.0


class Batch(NamedTuple):
    """One rank's rows for one forward pass.

    Attributes:
        dense: `[batch, 2 + dense columns]`: the label, the row's weight in the loss, and the
            numbers, with NaN for a missing one. Filler rows have weight 0. They share one tensor,
            since each tensor costs the host a copy to the device.
        sparse: One feature for each table.
    """

    dense: Tensor
    sparse: KeyedJaggedTensor


class ClickModel(nn.Module):
    """Predicts a binary label from a `Batch`. Its attribute names are checkpoint keys.

    Args:
        record: The run, which gives the columns, their scales, the table sizes and the seed.
        table_device: Where the tables are allocated: "meta" for a model that will be sharded.
    """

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
        self.dlrm = DLRM(bags, inputs, [64, width], _OVER_ARCH_SIZES)
        # DLRM's over arch sees ids only through pairwise products. In one pass over a small file,
        # that alone learns less than logistic regression does.
        self.linear = nn.Linear(inputs, 1, bias=False) if record.has_shortcuts else None
        if self.linear is not None:
            nn.init.zeros_(self.linear.weight)
            vectors = len(tables) + 1
            self.dlrm.over_arch = OverArch(
                math.comb(vectors, 2) + vectors * width, _OVER_ARCH_SIZES
            )
        # Starting at the base rate saves the first steps from having to find it.
        odds = features.positive_rate / (1 - features.positive_rate)
        nn.init.constant_(self.dlrm.over_arch.model[-1].bias, math.log(odds))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss and an output, as a training pipeline expects.

        In training the output is the detached loss. Otherwise it is `[3, batch]`: the logits, the
        labels and the weights.
        """
        labels, weights = batch.dense[:, 0], batch.dense[:, 1]
        logits = self.logits(batch.dense[:, 2:], self.dlrm.sparse_arch(batch.sparse))
        loss = nn.functional.binary_cross_entropy_with_logits(
            logits, labels, weights, reduction="sum"
        )
        return loss, loss.detach() if self.training else torch.stack([logits, labels, weights])

    def logits(self, numbers: Tensor, embeddings: Tensor) -> Tensor:
        """Return the `[batch]` logits.

        Args:
            numbers: `[batch, dense columns]`, unscaled, with NaN for a missing one.
            embeddings: `[batch, tables, embedding_dim]`, pooled.
        """
        dlrm, dense = self.dlrm, self._scale(numbers)
        products = dlrm.inter_arch(dlrm.dense_arch(dense), embeddings)
        if self.linear is None:
            return dlrm.over_arch(products).squeeze(1)
        id_term = _ID_SHORTCUT_SCALE * embeddings[:, :, :1].sum(1)
        linear = id_term + _DENSE_SHORTCUT_SCALE * self.linear(dense)
        return (dlrm.over_arch(torch.cat([products, embeddings.flatten(1)], 1)) + linear).squeeze(1)

    def _scale(self, numbers: Tensor) -> Tensor:
        """Return two inputs for each number: its standardised logarithm, and a missing flag."""
        if not self._has_numbers:  # DLRM needs an input of each kind.
            return nn.functional.pad(numbers, (0, 1), value=1.0)
        logs = numbers.sign() * numbers.double().abs().log1p()
        scaled = ((logs - self.means) / self.deviations).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)
        scaled = scaled.nan_to_num(0).float()
        return torch.cat([scaled, numbers.isnan().float()], 1)


def table_sizes(record: RunRecord) -> dict[str, int]:
    """Return the number of rows of each of `record`'s tables, by name.

    Tables of binned numbers come first, then those of id columns. The names are checkpoint keys,
    so their spelling must not change.
    """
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
    """Fill a table with small values, the same on any rank or device. Unseen ids add little."""
    if not weights.is_meta:
        generator = torch.Generator().manual_seed(seed)
        for block in weights.split(1 << 16):
            block.copy_(torch.empty(block.shape).uniform_(-0.01, 0.01, generator=generator))
    return weights
