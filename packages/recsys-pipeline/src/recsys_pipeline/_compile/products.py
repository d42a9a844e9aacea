"""Replaces or rearranges the matrix products that cuBLAS is slow at."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from recsys_pipeline._compat.dynamo import contiguous_copy, emit

_aten = torch.ops.aten
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
# The most rows, columns or terms of a small matrix, and the most elements of a small result.
_SMALL_SIDE, _SMALL_RESULT = 256, 8192
# An operand's copy pays if the other has this many rows or columns, or fewer if both are slow.
_FEWEST_USES, _FEWEST_IF_BOTH = 4096, 768


def decompositions() -> dict[Any, Callable[..., Tensor]]:
    """Return the replacement of each operator. One that gives `NotImplemented` keeps cuBLAS's."""
    return {_aten.mm.default: _with_a_vector, _aten.bmm.default: _batched}


def _with_a_vector(left: Tensor, right: Tensor) -> Tensor:
    """Multiply and sum instead, which Inductor fuses with the kernels around it."""
    sizes = *left.shape[-2:], right.shape[-1]
    if left.dtype not in _TYPES or 1 not in [size for size in sizes if isinstance(size, int)]:
        return NotImplemented
    return (left.float().unsqueeze(-1) * right.float().unsqueeze(-3)).sum(-2).to(left.dtype)


def _batched(left: Tensor, right: Tensor) -> Tensor:
    if (product := _with_a_vector(left, right)) is not NotImplemented:
        return product
    rows, terms, columns = sizes = *left.shape[1:], right.shape[2]
    is_fixed = set(map(type, sizes)) == {int}
    is_small = is_fixed and max(sizes) <= _SMALL_SIDE and 0 < rows * columns <= _SMALL_RESULT
    if is_small and terms and left.is_cuda and left.dtype in _TYPES:
        return small_bmm(left, right)
    return NotImplemented


@torch.library.custom_op("recsys_pipeline::small_bmm", mutates_args=())
def small_bmm(left: Tensor, right: Tensor) -> Tensor:
    """Return `torch.bmm` of small matrices with any strides, such as DLRM's dot products."""
    from recsys_pipeline._compile import bmm_kernel  # CPU builds of torch lack Triton.

    result = _allocate(left, right)
    with torch.cuda.device_of(left):
        bmm_kernel.multiply(result, left, right, _is_tf32(left))
    return result


def _allocate(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty((*left.shape[:2], right.shape[2]))


small_bmm.register_fake(_allocate)


def transpose_operands(graph: fx.Graph) -> None:
    """Copy TF32 operands so that the summed dimension is contiguous, where that pays.

    Hopper's tensor cores read no other layout, and a weight's gradient takes twice as long.
    """
    product: Any
    for product in graph.find_nodes(op="call_function", target=_aten.mm.default):
        left, right = (operand.meta["val"] for operand in product.args)
        uses = right.shape[1], left.shape[0]
        numbers = *uses, left.stride(1), right.stride(0), left.shape[1]
        if set(map(type, numbers)) != {int} or not _is_tf32_on_hopper(left):
            continue
        slow = [side for side in (0, 1) if numbers[2 + side] != 1]
        side = max(slow, key=uses.__getitem__, default=0)
        if slow and uses[side] >= (_FEWEST_IF_BOTH if len(slow) == 2 else _FEWEST_USES):
            order = [side, 1 - side]
            with graph.inserting_before(product):
                copy = emit(graph, _aten.permute.default, product.args[side], order)
                copy = contiguous_copy(graph, copy)
                product.update_arg(side, emit(graph, _aten.permute.default, copy, order))


def _is_tf32(operand: Tensor) -> bool:
    is_allowed = operand.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return is_allowed and operand.dtype is torch.float32


def _is_tf32_on_hopper(operand: Tensor) -> bool:
    return _is_tf32(operand) and torch.cuda.get_device_capability(operand.device)[0] == 9
