"""What `DistributedDataParallel` (DDP) does around a step, so that a graph can do it instead."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from recsys_pipeline._common.patching import overriding


def reduces_nothing(ddp: Any) -> bool:
    """Whether DDP's all-reduce would leave every gradient as it is."""
    return ddp.process_group.size() == 1 and not ddp._comm_hooks


def without_all_reduce(ddps: list[Any]) -> overriding:
    """`no_sync()` on each, without the cost of setting a module's attribute."""
    return overriding((ddp, {"require_backward_grad_sync": False}) for ddp in ddps)


def why_needed(ddp: Any, accumulates: bool) -> str | None:
    """What DDP would do now, beyond averaging gradients and sending buffers."""
    if ddp._comm_hooks or hasattr(ddp, "buffer_hook"):
        return "DDP has a communication hook"
    if ddp._join_config.enable or ddp._delay_all_reduce_params:
        return "DDP joins uneven ranks, or delays some gradients"
    if not (ddp.require_backward_grad_sync or accumulates or reduces_nothing(ddp)):
        return "the step is inside no_sync()"
    return None


def reduced_parameters(ddp: Any) -> list[nn.Parameter]:
    return [] if reduces_nothing(ddp) else [p for p in ddp._module_parameters if p.requires_grad]


def average_gradients(ddp: Any, on_any_rank: Callable[[list[bool]], list[int]]) -> None:
    """What DDP's backward would have done, in one all-reduce for each dtype."""
    parameters = reduced_parameters(ddp) if ddp.require_backward_grad_sync else []
    if not parameters:
        return
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    group, used = ddp.process_group, on_any_rank([each.grad is not None for each in parameters])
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


def send_buffers(ddp: Any, training: bool) -> None:
    """The part of DDP's forward that a replay still needs."""
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()
    sends_next = training and ddp.require_backward_grad_sync
    if ddp.require_forward_param_sync != sends_next:
        ddp.require_forward_param_sync = sends_next
