"""Torch's process groups, and the collectives that are private or differ between its versions."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

AllReduceHook = Callable[[dist.ProcessGroup, list[Tensor]], object]


def world_timeout(device: torch.device) -> timedelta | None:
    """The timeout given to `init_process_group`, which new groups do not inherit."""
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


def uses_nccl(group: Any, device: torch.device) -> bool:
    return group._get_backend(device).name() == "nccl"


def all_reduce_together(tensors: list[Tensor], group: Any, op: Any) -> None:
    """One NCCL launch that reduces each tensor where it lies."""
    options = dist.AllreduceCoalescedOptions()
    options.reduceOp = op
    group.allreduce_coalesced(tensors, options).wait()


def all_gather_into(output: Tensor, part: Tensor, group: dist.ProcessGroup) -> None:
    # Newer torch renames this pair of collectives, and warns about the old names.
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(output, part, group=group)


def start_reduce_scatter(part: Tensor, whole: Tensor, group: dist.ProcessGroup) -> dist.Work:
    collective: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return collective(part, whole, op=dist.ReduceOp.AVG, group=group, async_op=True)
