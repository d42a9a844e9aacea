"""Torch's storages: telling them apart, noticing writes, and freeing them under live views."""

import torch
from torch import Tensor


def write_count(tensor: Tensor) -> int:
    """How often torch has seen the tensor, or any view of it, changed in place."""
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    """Identifies a storage even while it is resized, which changes its address."""
    return tensor.untyped_storage()._cdata


def can_guard(device: torch.device) -> bool:
    """Whether freed memory can raise when used. Torch 2.11 cannot lift such a guard again."""
    return device.type == "cpu" and hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")


def free_storage(storage: torch.UntypedStorage, reason: str) -> None:
    """Free the memory. With a guard, using a view of it raises `reason` instead of crashing."""
    storage.resize_(0)
    if can_guard(storage.device):
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, reason)


def reallocate_storage(storage: torch.UntypedStorage, nbytes: int) -> None:
    if can_guard(storage.device):
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    storage.resize_(nbytes)
