"""Every table-batched kernel of a model, wherever TorchRec keeps it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.embedding_kernel import BaseEmbedding
from torchrec.distributed.types import ShardedModule

from recsys_pipeline._compat.nn_modules import children


class Kernel(NamedTuple):
    module: Any
    tables: list[str]
    is_fused: bool  # Whether its backward updates the tables.
    replicas: dist.ProcessGroup | None  # Under 2D parallelism, the ranks with the same shards.


def kernels_in(module: nn.Module, path: str = "", env: Any = None) -> Iterator[Kernel]:
    """Without those of data-parallel tables, which are ordinary parameters."""
    env = vars(module).get("_env", env)
    is_bare = isinstance(module, SplitTableBatchedEmbeddingBagsCodegen)
    if isinstance(module, BaseEmbedding):
        config, kernel = module.config, getattr(module, "emb_module", None)
        if config.embedding_tables[0].local_metadata is not None:
            names = [table.name for table in config.embedding_tables]
            is_fused = config.compute_kernel.value != "dense"
            yield Kernel(kernel, names, is_fused, getattr(env, "replica_pg", None))
    elif is_bare or hasattr(type(module), "held_gradient"):
        yield Kernel(module, [path or type(module).__name__], True, None)
    else:
        for name, child in _all_children(module):
            yield from kernels_in(child, f"{path}.{name}".strip("."), env)


def has_optimizer(kernel: Any) -> bool:
    """Without one, FBGEMM's fused module gives its weights an ordinary gradient."""
    return getattr(kernel, "optimizer", None) is not EmbOptimType.NONE


def gives_float16(kernel: Any) -> bool:
    """Whether the output of one of FBGEMM's modules, and so its gradient, is float16."""
    return bool(getattr(kernel, "output_dtype", None) == SparseType.FP16.as_int())


def ddps_in(module: nn.Module) -> Iterator[DistributedDataParallel]:
    """Those around data-parallel tables too."""
    if isinstance(module, DistributedDataParallel):
        yield module
    for _, child in _all_children(module):
        yield from ddps_in(child)


def _all_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    lookups = vars(module).get("_lookups", ()) if isinstance(module, ShardedModule) else ()
    return [*(("", lookup) for lookup in lookups), *children(module)]
