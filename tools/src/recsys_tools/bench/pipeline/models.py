"""The models that are timed beside TorchRec's DLRMs, written as if for TorchRec alone.

The functions under `torch.fx.wrap` are those that `TrainPipelineSparseDist` cannot trace.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedTensor
from torchrec.datasets.utils import Batch
from torchrec.modules.mlp import MLP
from torchrec.optim.keyed import KeyedOptimizer, OptimizerWrapper

from recsys_tools.bench.common.dlrm import DENSE_FEATURES

MEAN_SEQUENCE_LENGTH = 25
_LONGEST = 2 * MEAN_SEQUENCE_LENGTH
_EXPERTS, _TASKS = 4, 2

Output = tuple[Tensor, tuple[object, ...]]


def _head(inputs: int, *hidden: int) -> nn.Module:
    """Make an MLP that ends in one logit."""
    layers: list[nn.Module] = []
    for width in hidden:
        layers += nn.Linear(inputs, width), nn.ReLU()
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, 1))


def _loss_and_output(logits: Tensor, batch: Batch) -> Output:
    logits = logits.squeeze(1)
    loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels.float())
    return loss, (loss.detach(), logits.detach(), batch.labels)


class Ranker(nn.Module):
    """An MLP on the dense features and on pooled embeddings that are `width` wide in all."""

    def __init__(self, tables: nn.Module, width: int) -> None:
        super().__init__()
        self.tables = tables
        self.top = _head(width + DENSE_FEATURES, 512, 256)

    def pool(self, batch: Batch) -> KeyedTensor:
        return self.tables(batch.sparse_features)

    def forward(self, batch: Batch) -> Output:
        inputs = torch.cat([self.pool(batch).values(), batch.dense_features], 1)
        return _loss_and_output(self.top(inputs), batch)


class RawIdRanker(Ranker):
    """A ranker on managed collisions, which return the remapped ids beside the embeddings."""

    def pool(self, batch: Batch) -> KeyedTensor:
        return self.tables(batch.sparse_features)[0]


class FrameworkRanker(Ranker):
    """A ranker that weights its loss by a constant from the host, and returns its batch."""

    def forward(self, batch: Batch) -> Output:
        loss, output = super().forward(batch)
        return _times_task_weight(loss), (*output, batch)


@torch.fx.wrap
def _times_task_weight(loss: Tensor) -> Tensor:
    return loss * torch.tensor([1.0]).to(loss.device).squeeze()


@dataclass
class FrameworkBatch(Batch):
    """A batch with fields that change at every step, and that the model never reads."""

    reader_position: dict[str, int]
    request_id: str

    def to(self, device: torch.device, non_blocking: bool = False) -> "FrameworkBatch":
        return FrameworkBatch(**vars(self) | vars(super().to(device, non_blocking)))


class CountingOptimizer(OptimizerWrapper):
    """Counts its steps in Python, as a framework's wrapper does to accumulate gradients."""

    def __init__(self, optimizer: KeyedOptimizer) -> None:
        super().__init__(optimizer)
        self.steps = 0

    def step(self, closure: Any = None) -> None:
        self.steps += 1
        super().step(closure)


class Experts(nn.Module):
    """A mixture of experts for two tasks. User features feed the experts, and items the gates."""

    def __init__(self, tables: EmbeddingBagCollection) -> None:
        super().__init__()
        configs = tables.embedding_bag_configs()
        groups = configs[::2], configs[1::2]
        user_width, item_width = (sum(each.embedding_dim for each in group) for group in groups)
        self.tables = tables
        self.groups = [[each.name for each in group] for group in groups]
        self.experts = nn.ModuleList(
            nn.Sequential(
                nn.Linear(user_width + DENSE_FEATURES, 256),
                nn.BatchNorm1d(256),
                nn.ReLU(),
                nn.Linear(256, 128),
            )
            for _ in range(_EXPERTS)
        )
        self.gates = nn.ModuleList(nn.Linear(item_width, _EXPERTS) for _ in range(_TASKS))
        self.towers = nn.ModuleList(_head(128, 64) for _ in range(_TASKS))

    def forward(self, batch: Batch) -> Output:
        user, item = KeyedTensor.regroup([self.tables(batch.sparse_features)], self.groups)
        inputs = torch.cat([user, batch.dense_features], 1)
        opinions = torch.stack([expert(inputs) for expert in self.experts], 1)
        first, second = (
            tower((gate(item).softmax(1).unsqueeze(2) * opinions).sum(1))
            for gate, tower in zip(self.gates, self.towers, strict=True)
        )
        return _loss_and_output(first + second, batch)


class LongestHistory(nn.Module):
    """Scores a history against an item, after padding it to the longest in the batch."""

    def __init__(self, sequences: EmbeddingCollection) -> None:
        super().__init__()
        width = sequences.embedding_dim()
        self.sequences = sequences
        self.score = _head(3 * width, 64)
        self.top = _head(2 * width + DENSE_FEATURES, 256)

    def forward(self, batch: Batch) -> Output:
        sequences = self.sequences(batch.sparse_features)
        item = sequences["item"].to_padded_dense(1)
        history, is_past_end = _pad_to_longest(sequences["history"])
        scores = self.score(torch.cat([history, history * item, history - item], 2))
        weights = scores.masked_fill(is_past_end.unsqueeze(2), -1e9).softmax(1)
        inputs = [(weights * history).sum(1), item.squeeze(1), batch.dense_features]
        return _loss_and_output(self.top(torch.cat(inputs, 1)), batch)


class Attention(nn.Module):
    """Attends over each sequence's rows, with a query made from the dense features.

    The pooled embeddings of `tables`, if any, join the results.
    """

    def __init__(
        self, sequences: EmbeddingCollection, tables: EmbeddingBagCollection | None = None
    ) -> None:
        super().__init__()
        self.sequences, self.tables = sequences, tables
        self.keys = [each.name for each in sequences.embedding_configs()]
        width = sequences.embedding_dim()
        pooled = [] if tables is None else tables.embedding_bag_configs()
        inputs = (len(self.keys) + 1) * width + sum(each.embedding_dim for each in pooled)
        self.query = MLP(DENSE_FEATURES, [256, width])
        self.top = _head(inputs, 512, 256)

    def forward(self, batch: Batch) -> Output:
        sequences = self.sequences(batch.sparse_features)
        pooled = [] if self.tables is None else [self.tables(batch.sparse_features).values()]
        query = self.query(batch.dense_features)
        summaries = [_attend(query, sequences[key]) for key in self.keys]
        return _loss_and_output(self.top(torch.cat([query, *summaries, *pooled], 1)), batch)


def _pad(sequence: JaggedTensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the rows as [samples, length, width], and a [samples, length] mask of the padding."""
    rows = sequence.to_padded_dense(length)
    return rows, torch.arange(length, device=rows.device) >= sequence.lengths()[:, None]


@torch.fx.wrap
def _pad_to_longest(sequence: JaggedTensor) -> tuple[Tensor, Tensor]:
    return _pad(sequence, int(sequence.lengths().max()))


@torch.fx.wrap
def _attend(query: Tensor, sequence: JaggedTensor) -> Tensor:
    rows, is_past_end = _pad(sequence, _LONGEST)
    scores = (rows @ query[:, :, None]).squeeze(2) * query.shape[1] ** -0.5
    return (scores.masked_fill(is_past_end, -1e4).softmax(1)[:, None] @ rows).squeeze(1)
