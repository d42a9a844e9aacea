"""The parts of torch that are private, or that differ between its versions."""

from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

ReduceOp = dist.ReduceOp | dist.ReduceOp.RedOpType
AllReduceHook = Callable[[dist.ProcessGroup, list[Tensor]], object]

# Process groups and collectives.


def world_timeout(device: torch.device) -> timedelta | None:
    """Return the timeout given to `init_process_group`, which new groups do not inherit."""
    assert dist.group.WORLD is not None
    options = getattr(dist.group.WORLD._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


def uses_nccl(group: dist.ProcessGroup, device: torch.device) -> bool:
    return group._get_backend(device).name() == "nccl"


def all_reduce_together(tensors: list[Tensor], group: dist.ProcessGroup, op: ReduceOp) -> None:
    """All-reduce each tensor in place, in a single NCCL launch."""
    options = dist.AllreduceCoalescedOptions()
    options.reduceOp = op
    group.allreduce_coalesced(tensors, options).wait()


def all_gather_into(output: Tensor, own: Tensor, group: dist.ProcessGroup) -> None:
    """Concatenate every rank's `own` into `output`."""
    # Newer torch renames this collective and the next, and warns about the old names.
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(output, own, group=group)


def start_reduce_scatter(own: Tensor, full: Tensor, group: dist.ProcessGroup) -> dist.Work:
    """Start averaging `full` over the ranks. `own` receives this rank's slice of the result."""
    collective = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    work = collective(own, full, op=dist.ReduceOp.AVG, group=group, async_op=True)
    assert work is not None
    return work


# The autograd engine.


def backward_id() -> int:
    """Return a number that identifies the running backward pass, or -1 outside one."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Storages.


def write_count(tensor: Tensor) -> int:
    """Return how often torch has changed the tensor, or any view of it, in place."""
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    """Identify the tensor's storage. Unlike the data pointer, this survives a resize."""
    return tensor.untyped_storage()._cdata


def can_guard(device: torch.device) -> bool:
    """Whether access to freed memory can be made to raise. Torch 2.11 cannot undo such a guard."""
    return device.type == "cpu" and hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")


def free_storage(storage: torch.UntypedStorage, message: str) -> None:
    """Free the memory under live views. If `can_guard`, using a view then raises `message`."""
    storage.resize_(0)
    if can_guard(storage.device):
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, message)


def reallocate_storage(storage: torch.UntypedStorage, nbytes: int) -> None:
    """Undo `free_storage`. The new memory is uninitialized."""
    if can_guard(storage.device):
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    storage.resize_(nbytes)
