"""What syncs and checkpoints need of a table-batched embedding module (TBE) in a sharded model.

Only FBGEMM's interface and the shared contracts are used, so accelerated TBEs work too.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_kernel import BaseEmbedding
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardedModule, ShardingEnv

from recsys_sharding._adapters.sharded_model import unwrapped
from recsys_sharding._common import contracts
from recsys_sharding._common.tables import TableGroup, find_table_groups, wrappers_of

_AVERAGEABLE_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN_COLLECTIONS = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)


class Waitable(Protocol):
    def wait(self) -> None: ...


class ShardedTBE:
    """A TBE that holds this rank's shards of some tables.

    Attributes:
        module: the TBE itself.
        path: the path of the sharded module that owns it.
        env: the ranks that its tables are sharded over, and under 2D parallelism replicated over.
        table_names: a name for each shard. Column-wise shards of one table repeat its name.
        compute_kernels: TorchRec's compute kernel for each shard, such as "fused".
    """

    def __init__(self, group: TableGroup, env: ShardingEnv) -> None:
        self.module, self.path, self.env = group.tbe, group.path, env
        self.table_names = group.table_names
        self.compute_kernels: list[str] = [
            table.compute_kernel.value for table in group.wrapper.config.embedding_tables
        ]
        self._wrapper, self._lookup = group.wrapper, group.lookup

    @property
    def is_fused(self) -> bool:
        """Whether backward updates the looked-up rows, and nothing else trains the tables."""
        fused = isinstance(self.module, SplitTableBatchedEmbeddingBagsCodegen)
        return fused and self.module.optimizer.value != "none"

    @property
    def is_fully_sharded(self) -> bool:
        """Whether TorchRec or `FullyShardedTables` frees the tables after each forward."""
        return hasattr(self._wrapper, "get_rs_awaitable")

    @property
    def skips_out_of_range_ids(self) -> bool:
        """Whether such an id trains no row. With FBGEMM's unpatched `forward` it trains one."""
        is_fbgemm = type(self.module) is SplitTableBatchedEmbeddingBagsCodegen
        return not is_fbgemm or hasattr(self.module.forward, "hides_padding")

    @property
    def is_dynamic(self) -> bool:
        """Whether it maps some tables' ids to rows, and starts rows afresh in forward."""
        return contracts.dynamic_rows(self.module) is not None

    @property
    def frozen_tables(self) -> frozenset[int]:
        """The indices of the tables that backward does not update."""
        return getattr(self.module, "frozen_tables", frozenset())

    @property
    def feature_tables(self) -> list[int]:
        """The index of each feature's table."""
        return list(self._wrapper._feature_table_map)

    @property
    def optimizer_step(self) -> int:
        """The step of Adam's bias correction, which TorchRec's optimizer state leaves out."""
        return max(int(self.module.iter), int(self.module.iter_cpu))

    @optimizer_step.setter
    def optimizer_step(self, step: int) -> None:
        self.module.iter.fill_(step)
        self.module.iter_cpu.fill_(step)

    def tensors(self) -> list[list[Tensor]]:
        """Return `[weights, *optimizer states]` for each table, as views indexed by row."""
        weights = self.module.split_embedding_weights()
        states = self.module.split_optimizer_states() if self.is_fused else []
        return [[table, *(states[i] if states else [])] for i, table in enumerate(weights)]

    def flat_weights(self) -> Tensor:
        """Return the buffer that holds all tables, except those in unified memory."""
        if isinstance(self.module, DenseTableBatchedEmbeddingBagsCodegen):
            return self.module.weights
        on_host = self.module.weights_host.numel() > 0
        return self.module.weights_host if on_host else self.module.weights_dev

    def ids_in(
        self, sharded: ShardedModule, received: Sequence[KeyedJaggedTensor]
    ) -> tuple[Tensor, list[int]] | None:
        """Return this TBE's ids in the output of `sharded.input_dist`, and each feature's count.

        Returns None if `sharded` does not own this TBE, or if a subclass, an unknown hook or a
        dynamic table may change the ids before they become rows.
        """
        lookup = self._lookup
        if (
            type(sharded) not in _PLAIN_COLLECTIONS
            or lookup not in sharded._lookups
            or self.is_dynamic
        ):
            return None
        callees = lookup, self._wrapper, self.module
        hooks = [hook for callee in callees for hook in callee._forward_pre_hooks.values()]
        if not all(hasattr(hook, "restore_padding") for hook in hooks):
            return None
        features = received[sharded._lookups.index(lookup)]
        position = list(wrappers_of(lookup)).index(self._wrapper)
        lengths, first = features.length_per_key(), sum(lookup._feature_splits[:position])
        counts = lengths[first : first + lookup._feature_splits[position]]
        ids = features.values().narrow(0, sum(lengths[:first]), sum(counts))
        for hook in hooks:
            hook.restore_padding(ids := ids.clone())
        return ids, counts

    def check_can_sync(self) -> None:
        """Raise ValueError unless replicas can average these tables."""
        tables = f"tables {sorted(set(self.table_names))}"
        known = (SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen)
        if not isinstance(self.module, known):
            raise ValueError(
                f"{tables} use the compute kernel {self.compute_kernels[0]!r}; replicas can sync "
                "only 'fused', 'fused_uvm', 'fused_uvm_caching' and 'dense'"
            )
        if (dtype := self.module.split_embedding_weights()[0].dtype) not in _AVERAGEABLE_DTYPES:
            raise ValueError(f"{tables} are stored as {dtype}, which cannot be averaged")
        prefetches = self._has_cache() and self.module.prefetch_pipeline
        if prefetches and contracts.host_rows(self.module) is None:
            raise ValueError(
                f"{tables} use prefetch_pipeline=True, but a sync empties FBGEMM's cache and would "
                "lose the rows prefetched for the next step. Turn the option off; recsys-kernels "
                "prefetches without it"
            )

    def expose_tables(self) -> None:
        """Gather TorchRec's fully sharded tables, and flush and empty the cache.

        Afterwards `tensors()` holds the only copy of each row, and may be read and overwritten.
        """
        if getattr(self._wrapper, "weights_sharded", False):
            self._wrapper._all_gather_table_weights()
        if self._has_cache():
            self.module.flush()
            self.module.reset_cache_states()

    def wait_with_output(self, handle: Waitable) -> None:
        """Have TorchRec call `handle.wait()` when the model first uses the looked-up rows."""
        self._wrapper.get_rs_awaitable = lambda: handle

    def _has_cache(self) -> bool:
        cache = getattr(self.module, "lxu_cache_weights", None)
        return cache is not None and cache.numel() > 0


def find_sharded_tbes(model: DistributedModelParallel | nn.Module) -> list[ShardedTBE]:
    """Return this rank's TBEs in the model's sharded modules, except data-parallel ones."""
    return [
        ShardedTBE(group, group.env or model._env)  # A lone sharded EmbeddingBag has no `_env`.
        for group in find_table_groups(unwrapped(model))
        if isinstance(group.wrapper, BaseEmbedding) and not group.is_data_parallel
    ]
