"""What `DistributedDataParallel` (DDP) does around a step, so that a graph can do it instead."""

from typing import Any

from torch import nn

from recsys_pipeline._patching import overriding


def reduces_nothing(ddp: Any) -> bool:
    """Whether DDP's all-reduce would leave every gradient as it is."""
    return ddp.process_group.size() == 1 and not ddp._comm_hooks


def without_all_reduce(ddps: list[Any]) -> overriding:
    """`no_sync()` on each, without the cost of setting a module's attribute."""
    return overriding("require_backward_grad_sync", [(ddp, False) for ddp in ddps])


def why_needed(ddp: Any) -> str | None:
    """What DDP would do now, beyond averaging gradients and sending buffers."""
    if ddp._comm_hooks or hasattr(ddp, "buffer_hook"):
        return "DDP has a communication hook"
    if ddp._join_config.enable or ddp._delay_all_reduce_params:
        return "DDP joins uneven ranks, or delays some gradients"
    if not ddp.require_backward_grad_sync and not reduces_nothing(ddp):
        return "the step is inside no_sync()"
    return None


def reduced_parameters(ddp: Any) -> list[nn.Parameter]:
    return [] if reduces_nothing(ddp) else [p for p in ddp._module_parameters if p.requires_grad]


def send_buffers(ddp: Any, training: bool) -> None:
    """The part of DDP's forward that a replay still needs."""
    if ddp.will_sync_module_buffers():
        ddp._sync_buffers()
    sends_next = training and ddp.require_backward_grad_sync
    if ddp.require_forward_param_sync != sends_next:
        ddp.require_forward_param_sync = sends_next
