"""Tensors' storage, versions and hooks, CUDA streams and pools, dispatch modes, and pytrees."""

import contextlib
import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch, _pytree

TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_function_modes = torch._C.DisableTorchFunction
_gradient_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")


def version(tensor: torch.Tensor) -> int | None:
    """Return the counter that in-place changes increment, or None for an inference tensor."""
    return None if tensor.is_inference() else tensor._version


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """Mark the storage as copy-on-write, if torch allocated it. `data_ptr()` clears the mark."""
    with contextlib.suppress(RuntimeError):
        tensor._lazy_clone()


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    return torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]


def storage_key(tensor: torch.Tensor) -> int:
    """Return a number for a dense tensor's storage, without asking for its memory."""
    return tensor.untyped_storage()._cdata


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that autograd takes `tensor` for a view of, or else `tensor`."""
    return tensor if tensor._base is None else tensor._base


def next_sequence_number() -> int:
    """Return the number that this thread's next autograd node will have."""
    return torch._C._autograd._get_sequence_nr()


def written_arguments(op: torch._ops.OpOverload) -> list[tuple[int, str]]:
    """Return the position and name of each argument that `op` changes in place."""
    arguments = enumerate(op._schema.arguments)
    return [
        (at, each.name) for at, each in arguments if each.alias_info and each.alias_info.is_write
    ]


@contextlib.contextmanager
def showing_uploads() -> Iterator[None]:
    """Have this thread's `torch.tensor(data, device=...)` upload in sight of dispatch modes."""
    before = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(before)


def parse_to(
    args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[torch.device | None, torch.dtype | None]:
    """Return the device and dtype of `Tensor.to(*args, **kwargs)`, or Nones if it asks for more."""
    if "copy" in kwargs or "memory_format" in kwargs or len(args) > 3:
        return None, None
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype


def unowned_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a contiguous tensor's memory that does not keep it allocated."""
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )
    return tensor.new_empty(0).set_(storage, 0, tensor.shape)  # type: ignore[call-overload]


def stop_allocating_to_pool(device: torch.device, pool: tuple[int, int]) -> None:
    """Stop allocating from a graph's memory pool. A failed `capture_end` leaves that undone."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """Return `torch.cuda.current_stream(device)`, most of whose time goes into a new object."""
    return _stream_object(*torch._C._cuda_getCurrentStream(device.index))


@functools.lru_cache(maxsize=64)
def _stream_object(number: int, index: int, kind: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=number, device_index=index, device_type=kind)


def create_private_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a new CUDA stream that no other code has. It is never destroyed.

    `torch.cuda.Stream` returns the same 32 streams in turn, so another thread may be using any.
    """
    from cuda.bindings import driver  # Only the CUDA builds of torch install it.

    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # It makes torch's context current on this thread.
        status, stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cannot create a CUDA stream on {device}: {status.name}")
    return torch.cuda.ExternalStream(int(stream), device)


def accumulator_hooks(
    parameter: torch.Tensor,
) -> tuple[torch.autograd.graph.Node, Mapping[int, object] | None]:
    """Return the autograd node that adds to `.grad`, and a live view of its Python hooks.

    Keep the node, or autograd makes another one.
    """
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    with node.register_hook(lambda *_: None) as handle:
        return node, handle.hooks_dict_ref()


def any_has_hooks(parameters: Sequence[torch.Tensor]) -> bool:
    """Return whether any of the parameters has a hook on its gradient."""
    return any(map(any, map(_gradient_hooks, parameters)))


def pytree_node(cls: type) -> _pytree.NodeDef | None:
    """Return the flatten and unflatten functions that are registered for `cls`, if any."""
    return _pytree.SUPPORTED_NODES.get(cls)
