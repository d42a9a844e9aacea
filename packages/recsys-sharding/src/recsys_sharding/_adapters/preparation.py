"""Make freshly sharded tables train as the unsharded ones would, under any plan.

`_common.sharded` has the patches that recsys-kernels makes too. This file adds frozen tables in
FBGEMM's own table-batched embedding modules (TBEs), and lone `nn.EmbeddingBag`s.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as FusedTBE,
)
from torch import Tensor, nn
from torchrec.distributed.embeddingbag import ShardedEmbeddingBag
from torchrec.distributed.types import ShardedModule

from recsys_sharding._adapters.sharded_model import modules_of_type, sharded_modules
from recsys_sharding._adapters.torch_core import after_backward
from recsys_sharding._common.sharded.prepare import prepare
from recsys_sharding._common.tables import find_table_groups

_FREEZABLE_COMPUTE_KERNELS = ("fused", "fused_uvm", "dense")


def prepare_tables(model: nn.Module, frozen: set[str]) -> None:
    """Patch the model's sharded modules, and freeze the tables whose parameters `frozen` names."""
    prepare(model, _support_freezing)
    for path, sharded in sharded_modules(model):
        for name, weight in sharded.named_parameters(path):
            if name in frozen:
                _freeze(sharded, name, weight)


def broadcast_lone_bags(model: nn.Module) -> None:
    """Give every data-parallel `nn.EmbeddingBag` the weights of rank 0. Collective.

    TorchRec does this only for the data-parallel tables of a collection.
    """
    for _, bag in modules_of_type(ShardedEmbeddingBag, model):
        if bag.parameter_sharding.sharding_type == "data_parallel":
            dist.broadcast(bag.state_dict()["weight"].data, src=0)


def _freeze(sharded: ShardedModule, name: str, weight: Tensor) -> None:
    for table, sharding in getattr(sharded, "module_sharding_plan", {}).items():
        can_freeze = sharding.compute_kernel in _FREEZABLE_COMPUTE_KERNELS
        if name.endswith(f".{table}.weight") and not can_freeze:
            raise ValueError(
                f"table {table!r} is frozen, but its kernel {sharding.compute_kernel!r} would "
                f"train it; plan it with one of {_FREEZABLE_COMPUTE_KERNELS}"
            )
    weight.requires_grad_(False)
    # A lone bag builds a new view of its fused weight for each caller, so that flag is lost.
    if isinstance(sharded, ShardedEmbeddingBag):
        for tbe in (group.tbe for group in find_table_groups(sharded)):
            if hasattr(tbe, "optimizer"):
                _support_freezing(tbe, name)
                tbe.frozen_tables = frozenset(range(len(tbe.embedding_specs)))


def _support_freezing(tbe: FusedTBE, table: str) -> None:
    """Make FBGEMM's TBE honour `frozen_tables`, as an accelerated one does by itself."""
    if tbe.lxu_cache_weights.numel() > 0:
        raise ValueError(
            f"table {table!r} cannot be frozen, since its rows are trained in a cache; plan it "
            "with compute_kernel='fused'"
        )
    tbe.frozen_tables = frozenset()
    _FrozenRowsHook(tbe)


class _SavedRows(NamedTuple):
    tensor: Tensor
    rows: Tensor
    values: Tensor


class _FrozenRowsHook:
    """Saves the frozen rows that a forward reads, and restores them after its backward.

    FBGEMM's fused backward updates every row that was looked up, and cannot skip a table.
    """

    def __init__(self, tbe: FusedTBE) -> None:
        self._handle = tbe.register_forward_hook(self._after_forward, with_kwargs=True)

    def _after_forward(
        self, tbe: FusedTBE, _args: object, kwargs: dict[str, Any], output: Tensor
    ) -> None:
        if "frozen_tables" not in vars(tbe):  # It has been accelerated, and skips the rows itself.
            self._handle.remove()
        elif tbe.frozen_tables and output.grad_fn is not None:
            batch_sizes = kwargs.get("batch_size_per_feature_per_rank")
            saved = list(_save_frozen_rows(tbe, kwargs["indices"], kwargs["offsets"], batch_sizes))
            restore = functools.partial(_restore_rows, saved)
            output.grad_fn.register_prehook(lambda _: after_backward(restore))


def _save_frozen_rows(
    tbe: FusedTBE, ids: Tensor, offsets: Tensor, batch_sizes: list[list[int]] | None
) -> Iterator[_SavedRows]:
    tables = tbe.feature_table_map
    if batch_sizes:
        bags_per_feature = [sum(per_rank) for per_rank in batch_sizes]
    else:
        bags_per_feature = [(len(offsets) - 1) // len(tables)] * len(tables)
    starts = offsets[list(itertools.accumulate(bags_per_feature, initial=0))].tolist()
    weights, states = tbe.split_embedding_weights(), tbe.split_optimizer_states()
    for table, (start, end) in zip(tables, itertools.pairwise(starts), strict=True):
        if table in tbe.frozen_tables and len(weights[table]):
            rows = ids[start:end].long()
            rows = rows.where((rows >= 0) & (rows < len(weights[table])), 0)
            for tensor in (weights[table], *(states[table] if states else ())):
                # Through .data, so that neither autograd nor the sync sees the restore as a write.
                yield _SavedRows(tensor.data, rows, tensor.data[rows])


def _restore_rows(saved: list[_SavedRows]) -> None:
    for tensor, rows, values in saved:
        tensor[rows] = values
