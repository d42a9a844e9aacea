"""Tensors' storage and versions, operator dispatch, and pytrees."""

import contextlib
import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes
_gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def storage_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def version(tensor: torch.Tensor) -> int | None:
    """A number that in-place changes raise. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """Mark the tensor's storage, if torch allocated it. `data_ptr()` clears the mark."""
    with contextlib.suppress(RuntimeError):
        tensor._lazy_clone()


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def parse_to(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """The device and dtype that `Tensor.to(*args, **kwargs)` asks for, if that is all it asks."""
    if "copy" in kwargs or "memory_format" in kwargs or len(args) > 3:
        return None
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype


def unowned_alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without keeping it allocated. `tensor` must be contiguous."""
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )
    return tensor.new_empty(0).set_(storage, 0, tensor.shape)  # type: ignore[call-overload]


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """A failed `capture_end` raises before it does this."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def stream_of_its_own(device: torch.device) -> torch.cuda.Stream:
    """`torch.cuda.Stream` hands out the same 32 in turn, so another thread may hold any of them."""
    handle, non_blocking = ctypes.c_void_p(), 1
    create = ctypes.CDLL(torch._C.__file__).cudaStreamCreateWithFlags
    with torch.cuda.device(device):
        if error := create(ctypes.byref(handle), non_blocking):
            raise torch.cuda.CudaError(error)
    return torch.cuda.ExternalStream(handle.value, device)


def accumulator_hooks(parameter: torch.Tensor) -> tuple[Any, Any]:
    """The node that adds to `.grad`, which must be kept, and a live view of its Python hooks."""
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    with node.register_hook(lambda *_: None) as handle:
        return node, handle.hooks_dict_ref()


def any_has_hooks(parameters: Sequence[torch.Tensor]) -> bool:
    return any(map(any, map(_gradient_hooks, parameters)))


def pytree_functions(kind: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The flatten and unflatten functions registered for `kind`."""
    node = _pytree.SUPPORTED_NODES.get(kind)
    return None if node is None else (node.flatten_fn, node.unflatten_fn)
