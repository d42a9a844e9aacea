"""One table-batched embedding module, through TorchRec's wrapper of it.

Only FBGEMM's interface is used, so a subclass with other kernels, as `accelerate` makes, works too.
"""

from typing import Any

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from recsys_sharding._common.contracts import CountsSteps, HeldGradient, HostRows

_AVERAGEABLE = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN = (ShardedEmbeddingBagCollection, ShardedEmbeddingCollection)


class Kernel:
    """One table-batched embedding module, holding this rank's shards of some tables."""

    def __init__(self, wrapper: Any, lookup: Any, path: str, env: Any) -> None:
        self._wrapper, self._lookup = wrapper, lookup
        self.env = env
        self.path = path
        self.module: Any = wrapper.emb_module
        self.table_names: list[str] = [table.name for table in wrapper.config.embedding_tables]
        self.compute_kernels: list[str] = [
            table.compute_kernel.value for table in wrapper.config.embedding_tables
        ]

    @property
    def is_fused(self) -> bool:
        """Whether backward updates the looked-up rows, and nothing else trains the tables."""
        fused = isinstance(self.module, SplitTableBatchedEmbeddingBagsCodegen)
        return fused and self.module.optimizer.value != "none"

    @property
    def is_fully_sharded(self) -> bool:
        return hasattr(self._wrapper, "get_rs_awaitable")

    @property
    def skips_stray_ids(self) -> bool:
        """Whether an id outside its table trains no row. With FBGEMM's own `forward` it does."""
        is_fbgemm = type(self.module) is SplitTableBatchedEmbeddingBagsCodegen
        return not is_fbgemm or hasattr(self.module.forward, "hides_padding")

    @property
    def frozen_tables(self) -> frozenset[int]:
        return getattr(self.module, "frozen_tables", frozenset())

    @property
    def held_gradient(self) -> HeldGradient | None:
        """None unless it runs on recsys-kernels."""
        return self.module.held_gradient() if hasattr(type(self.module), "held_gradient") else None

    @property
    def host_rows(self) -> HostRows | None:
        """None unless it runs on recsys-kernels, and has tables in host memory."""
        return self.module.host_rows() if hasattr(type(self.module), "host_rows") else None

    @property
    def feature_tables(self) -> list[int]:
        return list(self._wrapper._feature_table_map)

    def tensors(self) -> list[list[Tensor]]:
        """For each table, views of its weights and then of each optimizer state, a row a row."""
        weights = self.module.split_embedding_weights()
        states = self.module.split_optimizer_states() if self.is_fused else []
        return [[table, *(states[i] if states else [])] for i, table in enumerate(weights)]

    def ids_in(self, module: Any, received: Any) -> tuple[Tensor, list[int]] | None:
        """The kernel's part of what `module.input_dist` gave, and how many ids each feature has.
        None if the module is another's, or if anything unknown may change them on the way."""
        lookup = self._lookup
        if type(module) not in _PLAIN or lookup not in module._lookups:
            return None
        callees = lookup, self._wrapper, self.module
        hooks = [hook for each in callees for hook in each._forward_pre_hooks.values()]
        restoring = [hook for hook in hooks if hasattr(hook, "restore_padding")]
        if len(hooks) > len(restoring):
            return None
        given = received[module._lookups.index(lookup)]
        place, by_key = list(lookup._emb_modules).index(self._wrapper), given.length_per_key()
        first = sum(lookup._feature_splits[:place])
        counts = by_key[first : first + lookup._feature_splits[place]]
        ids = given.values().narrow(0, sum(by_key[:first]), sum(counts))
        for hook in restoring:
            hook.restore_padding(ids := ids.clone())
        return ids, counts

    def flat_weights(self) -> Tensor:
        """The buffer that holds the tables, unless they are in unified memory."""
        if isinstance(self.module, DenseTableBatchedEmbeddingBagsCodegen):
            return self.module.weights
        on_host = self.module.weights_host.numel() > 0
        return self.module.weights_host if on_host else self.module.weights_dev

    def check_can_sync(self) -> None:
        tables = f"tables {sorted(set(self.table_names))}"
        known = (SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen)
        if not isinstance(self.module, known):
            raise ValueError(
                f"{tables} use the compute kernel {self.compute_kernels[0]!r}; replicas can sync "
                "only 'fused', 'fused_uvm', 'fused_uvm_caching' and 'dense'"
            )
        if (dtype := self.module.split_embedding_weights()[0].dtype) not in _AVERAGEABLE:
            raise ValueError(f"{tables} are stored as {dtype}, which cannot be averaged")
        if self._has_cache() and self.module.prefetch_pipeline and self.host_rows is None:
            raise ValueError(
                f"{tables} use prefetch_pipeline=True: a sync empties the cache, which would "
                "lose the rows prefetched for the next step. recsys-kernels prefetch without it"
            )

    def _has_cache(self) -> bool:
        cache = getattr(self.module, "lxu_cache_weights", None)
        return cache is not None and cache.numel() > 0

    def expose_tables(self) -> None:
        """Make `tensors()` the only copy of each row, ready to be read and overwritten."""
        if getattr(self._wrapper, "weights_sharded", False):  # TorchRec's own FULLY_SHARDED
            self._wrapper._all_gather_table_weights()
        if self._has_cache():
            self.module.flush()
            self.module.reset_cache_states()

    def wait_with_output(self, handle: Any) -> None:
        """Have TorchRec call `handle.wait()` when the model first uses the looked-up rows."""
        self._wrapper.get_rs_awaitable = lambda: handle

    @property
    def optimizer_step(self) -> int:
        """The count behind Adam's bias correction, which TorchRec's optimizer state leaves out."""
        return max(int(self.module.iter), int(self.module.iter_cpu))

    @optimizer_step.setter
    def optimizer_step(self, step: int) -> None:
        self.module.iter.fill_(step)
        self.module.iter_cpu.fill_(step)


def set_statistics_step(module: CountsSteps, step: int) -> None:
    module.step = step
    if isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
        module.last_reported_step = step  # Its cache statistics are means over the steps since.
