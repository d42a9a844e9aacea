"""A model's process groups, and the work that `DistributedDataParallel` (DDP) does in a step.

A CUDA graph bypasses DDP, and accumulation skips its all-reduce, so both do that work themselves.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardedModule

from recsys_pipeline._common.patching import overriding


def model_group(module: nn.Module) -> dist.ProcessGroup | None:
    """Return all the ranks that step `module` together, or None if it names no group."""
    for owner in (getattr(module, "_env", None), module):
        group = getattr(owner, "process_group", None)
        if isinstance(group, dist.ProcessGroup):
            return group
    return None


def sharding_group(module: ShardedModule) -> dist.ProcessGroup | None:
    """Return the ranks that exchange ids for `module`: under 2D parallelism, one replica's."""
    return getattr(getattr(module, "_env", None), "sharding_pg", None) or model_group(module)


def only_calls(wrapper: nn.Module, inner: nn.Module) -> bool:
    """Return whether `wrapper` is `inner`, or is a plain `DistributedModelParallel` around it."""
    if type(wrapper) is not DistributedModelParallel:
        return wrapper is inner
    return not wrapper.model_trackers and wrapper._modules["_dmp_wrapped_module"] is inner


def reduces_nothing(ddp: DistributedDataParallel) -> bool:
    """Return whether DDP's all-reduce would leave every gradient as it is."""
    return ddp.process_group.size() == 1 and not ddp._comm_hooks


def without_all_reduce(ddps: list[DistributedDataParallel]) -> overriding:
    """Return a context like each DDP's `no_sync()`, but without the slow `Module.__setattr__`."""
    return overriding((ddp, {"require_backward_grad_sync": False}) for ddp in ddps)


def why_needed(ddp: DistributedDataParallel, accumulates: bool) -> str | None:
    """Return why DDP cannot be bypassed now, or None if it only averages and sends buffers."""
    if ddp._comm_hooks or hasattr(ddp, "buffer_hook"):
        return "DDP has a communication hook"
    if ddp._join_config.enable or ddp._delay_all_reduce_params:
        return "DDP joins uneven ranks, or delays some gradients"
    if not (ddp.require_backward_grad_sync or accumulates or reduces_nothing(ddp)):
        return "the step is inside no_sync()"
    return None


def reduced_parameters(ddp: DistributedDataParallel) -> list[nn.Parameter]:
    """Return the parameters whose gradients DDP averages."""
    return [] if reduces_nothing(ddp) else [p for p in ddp._module_parameters if p.requires_grad]


def average_gradients(
    ddp: DistributedDataParallel, on_any_rank: Callable[[list[bool]], list[int]]
) -> None:
    """Average the gradients as DDP's backward would have, in one all-reduce for each dtype.

    Collective. `on_any_rank` returns the logical or of each flag over DDP's ranks.
    """
    parameters = reduced_parameters(ddp) if ddp.require_backward_grad_sync else []
    if not parameters:
        return
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    group, used = ddp.process_group, on_any_rank([p.grad is not None for p in parameters])
    for parameter, is_used in zip(parameters, used, strict=True):
        if is_used and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if (grad := parameter.grad) is not None and grad.is_sparse:
            dist.all_reduce(grad.div_(group.size()), group=group)
        elif grad is not None:
            by_dtype.setdefault(grad.dtype, []).append(grad)
    for grads in by_dtype.values():
        flat = torch._utils._flatten_dense_tensors(grads)
        dist.all_reduce(flat.div_(group.size()), group=group)
        torch._foreach_copy_(grads, torch._utils._unflatten_dense_tensors(flat, grads))


def send_buffers(ddp: DistributedDataParallel, training: bool) -> None:
    """Broadcast the module's buffers as DDP's forward would, before a replay. Collective."""
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()
    sends_next = training and ddp.require_backward_grad_sync
    if ddp.require_forward_param_sync != sends_next:
        ddp.require_forward_param_sync = sends_next
