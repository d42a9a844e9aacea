"""The models that are timed: TorchRec's two DLRMs, and attention over two sequences of ids."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, JaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.modules.mlp import MLP

from recsys_tools.bench.common import dlrm
from recsys_tools.bench.common.dlrm_shape import WIDTH, capped_rows
from recsys_tools.bench.pipeline.results import Model

_SEQUENCE_ROWS = {"clicks": 10_000_000, "searches": 1_000_000}
_SEQUENCE_WIDTH, _MEAN_LENGTH = 64, 25
_LONGEST = 2 * _MEAN_LENGTH


def build(
    model: Model, max_rows: int, device: torch.device, **fused_params: Any
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Build the sharded model, with the same weights at every call, and its optimizer."""
    if model is not Model.sequence:
        return dlrm.build(max_rows, device, cross_layers=model is Model.cross, **fused_params)
    torch.manual_seed(dist.get_rank())
    tables = [
        EmbeddingConfig(min(rows, max_rows), _SEQUENCE_WIDTH, key, feature_names=[key])
        for key, rows in _SEQUENCE_ROWS.items()
    ]
    module = _Attention(tables, device)
    return dlrm.shard(module, "sequences", tables, EmbeddingCollectionSharder, device, fused_params)


def make_batches(
    model: Model, max_rows: int, size: int, device: torch.device, ragged: bool, count: int
) -> list[Batch]:
    if model is not Model.sequence:
        return dlrm.make_batches(max_rows, size, device, ragged, count)
    features = {key: (_MEAN_LENGTH, min(rows, max_rows)) for key, rows in _SEQUENCE_ROWS.items()}
    return dlrm.draw_batches(features, size, device, ragged, count)


def table_bytes(model: Model, max_rows: int) -> int:
    """Return the tables' size, with one number of optimizer state for each row."""
    if model is not Model.sequence:
        return sum(capped_rows(max_rows)) * (WIDTH + 1) * 4
    return sum(min(rows, max_rows) for rows in _SEQUENCE_ROWS.values()) * (_SEQUENCE_WIDTH + 1) * 4


class _Attention(nn.Module):
    """Attends over each sequence's rows, with a query made from the dense features."""

    def __init__(self, tables: list[EmbeddingConfig], device: torch.device) -> None:
        super().__init__()
        self.sequences = EmbeddingCollection(tables, device=torch.device("meta"))
        self.query = MLP(dlrm.DENSE_FEATURES, [256, _SEQUENCE_WIDTH], device=device)
        self.top = nn.Sequential(
            MLP((len(tables) + 1) * _SEQUENCE_WIDTH, [512, 256], device=device),
            nn.Linear(256, 1, device=device),
        )

    def forward(self, batch: Batch) -> tuple[torch.Tensor, tuple[torch.Tensor, ...]]:
        sequences = self.sequences(batch.sparse_features)
        query = self.query(batch.dense_features)
        summaries = [_attend(query, sequences[key]) for key in _SEQUENCE_ROWS]
        logits = self.top(torch.cat([query, *summaries], 1)).squeeze(1)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels.float())
        return loss, (loss.detach(), logits.detach(), batch.labels)


@torch.fx.wrap  # TorchRec's pipeline traces the model, and cannot follow this.
def _attend(query: torch.Tensor, sequence: JaggedTensor) -> torch.Tensor:
    rows = sequence.to_padded_dense(_LONGEST)
    is_past_end = torch.arange(_LONGEST, device=rows.device) >= sequence.lengths()[:, None]
    scores = (rows @ query[:, :, None]).squeeze(2) * _SEQUENCE_WIDTH**-0.5
    return (scores.masked_fill(is_past_end, -1e4).softmax(1)[:, None] @ rows).squeeze(1)
