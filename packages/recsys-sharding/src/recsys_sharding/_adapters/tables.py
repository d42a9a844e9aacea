"""Makes freshly sharded tables give what the unsharded ones would, whatever the plan."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.embeddingbag import ShardedEmbeddingBag

from recsys_sharding._adapters.frozen import keep_frozen_rows
from recsys_sharding._adapters.sharded_model import sharded_modules
from recsys_sharding._common.sharded.prepare import prepare

_FREEZABLE = ("fused", "fused_uvm", "dense")


def prepare_tables(model: nn.Module, frozen: set[str]) -> None:
    """`frozen` names the parameters that needed no gradient before sharding."""
    prepare(model, keep_frozen_rows)
    for path, sharded in sharded_modules(model):
        for name, weight in sharded.named_parameters(path):
            if name in frozen:
                _freeze(sharded, name, weight)


def start_lone_bags_equal(model: nn.Module) -> None:
    """TorchRec does this for a collection's data-parallel tables only. Collective."""
    for _, bag in sharded_modules(model):
        is_lone = isinstance(bag, ShardedEmbeddingBag)
        if is_lone and bag.parameter_sharding.sharding_type == "data_parallel":
            dist.broadcast(bag.state_dict()["weight"].data, src=0)


def _freeze(sharded: Any, name: str, weight: Any) -> None:
    for table, place in getattr(sharded, "module_sharding_plan", {}).items():
        if name.endswith(f".{table}.weight") and place.compute_kernel not in _FREEZABLE:
            raise ValueError(
                f"table {table!r} is frozen, but its kernel {place.compute_kernel!r} would train "
                f"it; plan it with one of {_FREEZABLE}"
            )
    weight.requires_grad_(False)
    if isinstance(sharded, ShardedEmbeddingBag):  # Its fused weight is made anew at each call.
        for kernel in (group.emb_module for group in sharded._lookup._emb_modules):
            if hasattr(kernel, "optimizer"):
                keep_frozen_rows(kernel, name)
                kernel.frozen_tables = frozenset(range(len(kernel.embedding_specs)))
