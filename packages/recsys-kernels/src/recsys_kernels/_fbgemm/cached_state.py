"""Keeps a cache in step with the parts of TorchRec that hold views of its tables."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.distributed._shard.sharded_tensor import Shard
from torch.distributed.tensor import DTensor
from torchrec.distributed.model_parallel import DMPCollection

from recsys_kernels._fbgemm.groups import find_groups
from recsys_kernels._lookup.host_views import watch

# Where a sharded collection keeps the views that its state dict gives.
_SHARDS = "_model_parallel_name_to_sharded_tensor", "_model_parallel_name_to_dtensor"


def follow_host_tables(model: Any, modules: list[Any]) -> None:
    """`modules` are the model's switched kernels that have tables in host memory. Call it last,
    since it derives a class from the one that each table's weight has by then."""
    if not modules:
        return
    for module in model.modules():
        if shards := [vars(module)[name] for name in _SHARDS if name in vars(module)]:
            _watch_all([*shards, *module.parameters()])
    for group in find_groups(model):
        for optimizer in group.optimizers:
            _watch_all([optimizer.params, optimizer.state])
    if isinstance(model, DMPCollection):
        model.sync = functools.partial(_sync, model, modules)


def _watch_all(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Mapping):
            _watch_all(value.values())
        elif isinstance(value, DTensor):
            _watch_all([value._local_tensor])
        elif hasattr(value, "local_shards"):
            _watch_all(value.local_shards())
        elif isinstance(value, Shard):
            watch(value.tensor)
        elif isinstance(value, Tensor):
            watch(value)


def _sync(model: Any, modules: list[Any], *arguments: Any, **named: Any) -> Any:
    """`DMPCollection.sync` averages whole tables by calls that no view hears of."""
    for module in modules:
        module.flush()
    return type(model).sync(model, *arguments, **named)
