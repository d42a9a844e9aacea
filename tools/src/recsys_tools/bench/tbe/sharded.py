"""A workload's tables in a TorchRec collection that is sharded over one rank."""

from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from recsys_kernels import accelerate
from recsys_tools._common.tables import find_table_groups
from recsys_tools.bench.common.dlrm import plan_tables
from recsys_tools.bench.tbe.workloads import Workload


class ShardedTables:
    """A `DistributedModelParallel` with the methods that the benchmark calls on a TBE."""

    def __init__(
        self, workload: Workload, device: torch.device, is_ours: bool, fused_params: dict[str, Any]
    ) -> None:
        self._workload, self._keys = workload, [f"t{table}" for table in range(len(workload.rows))]
        self._lengths: dict[Tensor, tuple[Tensor, list[int]]] = {}
        is_pooled, meta = workload.pooling != "none", torch.device("meta")
        configs = [
            {"num_embeddings": rows, "embedding_dim": dim, "name": key, "feature_names": [key]}
            | {"data_type": DataType[workload.precision.upper()]}
            for key, rows, dim in zip(self._keys, workload.rows, workload.dims, strict=True)
        ]
        if is_pooled:
            pooling = PoolingType[workload.pooling.upper()]
            bags = [EmbeddingBagConfig(**config, pooling=pooling) for config in configs]
            collection = EmbeddingBagCollection(bags, workload.weighted, meta)
            sharder = EmbeddingBagCollectionSharder(fused_params)
        else:
            collection = EmbeddingCollection([EmbeddingConfig(**each) for each in configs], meta)
            sharder = EmbeddingCollectionSharder(fused_params)
        placements = {
            key: sharding_plan.table_wise(0, compute_kernel="fused") for key in self._keys
        }
        plan = ShardingPlan({"0": plan_tables(collection, placements, sharder, device)})
        self._model = DistributedModelParallel(
            nn.Sequential(collection), device=device, plan=plan, sharders=[sharder]
        )
        if is_ours:
            accelerate(self._model)

    def __call__(self, indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        if offsets not in self._lengths:  # A loader brings these.
            by_key = offsets[:: self._workload.batch].diff().tolist()
            self._lengths[offsets] = offsets.diff().int(), by_key
        lengths, by_key = self._lengths[offsets]
        output = self._model(
            KeyedJaggedTensor(self._keys, indices, weights, lengths, length_per_key=by_key)
        )
        if self._workload.pooling != "none":
            return output.values()
        return torch.cat([output[key].values() for key in self._keys])

    def split_embedding_weights(self) -> list[Tensor]:
        return self._by_table(SplitTableBatchedEmbeddingBagsCodegen.split_embedding_weights)

    def split_optimizer_states(self) -> list[list[Tensor]]:
        return self._by_table(SplitTableBatchedEmbeddingBagsCodegen.split_optimizer_states)

    def flush(self) -> None:
        """There is no cache."""

    def _by_table(self, method: Any) -> list[Any]:
        found: dict[str, Any] = {}
        for group in find_table_groups(self._model.module):
            found.update(zip(group.table_names, method(group.tbe), strict=False))
        return [found[key] for key in self._keys if key in found]
