"""The command's model: TorchRec's DLRM, with linear shortcuts from its inputs to its logits."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType
from torchrec.models.dlrm import DLRM, OverArch

from recsys_kernels import DynamicIds
from recsys_tools.data.features import MAX_DEVIATIONS
from recsys_tools.train.record import RunRecord
from recsys_tools.train.tables import Table, tables_of

COLLECTION_PATH = "dlrm.sparse_arch.embedding_bag_collection"
_OVER_ARCH_SIZES = [128, 64]
# An id starts within these bounds, and so adds little until it is trained. In a shared table it
# starts larger, since its product with itself shows that two columns have the same id.
_INITIAL_BOUND, _SHARED_INITIAL_BOUND = 0.01, 0.2
# These set how fast the two shortcuts learn, relative to the layers.
_ID_SHORTCUT_SCALE, _DENSE_SHORTCUT_SCALE = 0.5, 4.0


class Batch(NamedTuple):
    """One rank's rows for one forward pass.

    Attributes:
        dense: `[batch, columns]`: the numbers, with NaN for a missing one, then the row's weight in
            the loss, and then its `Targets`. They share one tensor, since each tensor costs the
            host a copy to the device.
        sparse: The features of `tables.features_of`.
    """

    dense: Tensor
    sparse: KeyedJaggedTensor


class ClickModel(nn.Module):
    """Predicts binary labels from a `Batch`. Its attribute names are checkpoint keys.

    Args:
        record: The run, which gives the columns, their scales, the table sizes and the seed.
        table_device: Where the tables are allocated: "meta" for a model that will be sharded.
    """

    means: Tensor
    deviations: Tensor
    stand_ins: Tensor

    def __init__(self, record: RunRecord, table_device: torch.device) -> None:
        super().__init__()
        settings, features = record.settings, record.features
        self._labels, self._has_stand_ins = len(record.schema.labels), bool(features.stand_ins)
        for name in ("means", "deviations"):
            values = torch.tensor(getattr(features, name), dtype=torch.float64)
            self.register_buffer(name, values, persistent=False)
        self.register_buffer("stand_ins", torch.tensor(features.missing_values()), persistent=False)
        tables = [
            EmbeddingBagConfig(
                name=table.name,
                feature_names=[feature.name for feature in table.features],
                num_embeddings=table.rows,
                embedding_dim=settings.embedding_dim,
                pooling=PoolingType.MEAN,
                init_fn=functools.partial(_initialise, table, settings.seed * 65_537 + index),
            )
            for index, table in enumerate(tables_of(record))
        ]
        bags = EmbeddingBagCollection(tables, device=table_device)
        torch.manual_seed(settings.seed)
        inputs, width = max(2 * len(record.schema.dense), 1), settings.embedding_dim
        upper_sizes = [*_OVER_ARCH_SIZES, self._labels]
        self.dlrm = DLRM(bags, inputs, [64, width], upper_sizes)
        # DLRM's over arch sees ids only through pairwise products. In one pass over a small file,
        # that alone learns less than logistic regression does.
        self.linear = nn.Linear(inputs, self._labels, bias=False) if record.has_shortcuts else None
        if self.linear is not None:
            nn.init.zeros_(self.linear.weight)
            vectors = sum(len(table.feature_names) for table in tables) + 1
            self.dlrm.over_arch = OverArch(math.comb(vectors, 2) + vectors * width, upper_sizes)
        # Starting at the base rates saves the first steps from having to find them.
        rates = torch.tensor(features.positive_rates, dtype=torch.float64)
        self.dlrm.over_arch.model[-1].bias.data.copy_(rates.logit())

    def without_tables(self) -> "ClickModel":
        """Remove the tables, which leaves a model for `logits` only, and return it."""
        del self.dlrm.sparse_arch
        return self

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss and an output, as a training pipeline expects.

        In training the output is the detached loss. Otherwise it has each row's logits, and then
        its `Targets`.
        """
        count = len(self.means)
        numbers, weights, targets = (
            batch.dense[:, :count],
            batch.dense[:, count, None],
            batch.dense[:, count + 1 :],
        )
        logits = self.logits(numbers, self.dlrm.sparse_arch(batch.sparse))
        loss = nn.functional.binary_cross_entropy_with_logits(
            logits, targets[:, : self._labels], weights, reduction="sum"
        )
        return loss, loss.detach() if self.training else torch.cat([logits, targets], 1)

    def logits(self, numbers: Tensor, embeddings: Tensor) -> Tensor:
        """Return the `[batch, labels]` logits.

        Args:
            numbers: `[batch, dense columns]`, unscaled, with NaN for a missing one.
            embeddings: `[batch, features, embedding_dim]`, pooled.
        """
        dlrm, dense = self.dlrm, self._scale(numbers)
        products = dlrm.inter_arch(dlrm.dense_arch(dense), embeddings)
        if self.linear is None:
            return dlrm.over_arch(products)
        id_term = _ID_SHORTCUT_SCALE * embeddings[:, :, : self._labels].sum(1)
        linear = id_term + _DENSE_SHORTCUT_SCALE * self.linear(dense)
        return dlrm.over_arch(torch.cat([products, embeddings.flatten(1)], 1)) + linear

    def standardised(self, numbers: Tensor) -> Tensor:
        """Return the float32 numbers' clamped, standardised logarithms as float64, or NaN."""
        if self._has_stand_ins:
            numbers = numbers.masked_fill(numbers == self.stand_ins, torch.nan)
        logs = numbers.sign() * numbers.double().abs().log1p()
        return ((logs - self.means) / self.deviations).clamp(-MAX_DEVIATIONS, MAX_DEVIATIONS)

    def _scale(self, numbers: Tensor) -> Tensor:
        """Return two inputs for each number: its standardised logarithm, and a missing flag."""
        if not len(self.means):  # DLRM needs an input of each kind.
            return nn.functional.pad(numbers, (0, 1), value=1.0)
        scaled = self.standardised(numbers).float()
        return torch.cat([scaled.nan_to_num(0), scaled.isnan().float()], 1)


def dynamic_ids(record: RunRecord) -> dict[str, DynamicIds]:
    """Return the argument of `accelerate` that makes `record`'s tables dynamic."""
    return {
        table.name: DynamicIds(seed=record.settings.seed, init_range=_initial_range(table))
        for table in tables_of(record)
        if table.is_dynamic
    }


def _initial_range(table: Table) -> tuple[float, float]:
    bound = _INITIAL_BOUND if len(table.features) == 1 else _SHARED_INITIAL_BOUND
    return -bound, bound


@torch.no_grad()
def _initialise(table: Table, seed: int, weights: Tensor) -> Tensor:
    """Fill a table with the same values on any rank or device. A dynamic one draws its own."""
    if table.is_dynamic or weights.is_meta:
        return weights.zero_()
    generator = torch.Generator().manual_seed(seed)
    for block in weights.split(1 << 16):
        block.copy_(torch.empty(block.shape).uniform_(*_initial_range(table), generator=generator))
    return weights
