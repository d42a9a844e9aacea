"""The process groups that a model's modules use."""

import contextlib
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import ShardedModule


def model_group(module: nn.Module) -> dist.ProcessGroup | None:
    """All the ranks that step `module` together, if it says."""
    for holder in (getattr(module, "_env", None), module):
        group = getattr(holder, "process_group", None)
        if isinstance(group, dist.ProcessGroup):
            return group
    return None


def sharding_group(module: ShardedModule) -> dist.ProcessGroup | None:
    """The ranks that exchange ids for `module`: under 2D parallelism, one replica's."""
    return getattr(getattr(module, "_env", None), "sharding_pg", None) or model_group(module)


def gloo_beside(group: dist.ProcessGroup) -> Any:
    """A gloo backend over the ranks of `group`. Unlike `new_group`, it needs no other rank."""
    timeout = timedelta(minutes=30)
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        timeout = group._get_backend(group._device_types[0]).options._timeout
    store = dist.PrefixStore("recsys_pipeline", group.get_group_store())
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
