"""The lookup as custom operators, which `torch.compile` keeps whole and in order.

The operators reach a module's tables through its handle. The compiler cannot see that they change
them, so each is declared to have an effect: it is then neither dropped nor moved past another.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recsys_kernels._backend import Saved
from recsys_kernels._batch import output_positions

modules: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()

# The compiler's own CUDA graphs would keep the address of tables that it does not know of.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("recsys_kernels::lookup", mutates_args=(), tags=_TAGS)
def lookup(
    handle: str,
    placeholder: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    sizes: Sequence[int] | None,
    training: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    module = modules[handle]
    shape = module._engine.shape_of(indices.numel(), offsets.numel(), sizes)
    output, saved, _ = module._look_up(shape, indices, offsets, per_sample_weights, training)
    return output, *saved


@lookup.register_fake
def _allocate_lookup(
    handle: str,
    placeholder: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    sizes: Sequence[int] | None,
    training: bool,
) -> tuple[Tensor, ...]:
    engine = modules[handle]._engine
    shape = engine.shape_of(indices.numel(), offsets.numel(), sizes)
    output, saved = engine.allocate(shape, per_sample_weights is not None, training)
    return output, *saved


@torch.library.custom_op("recsys_kernels::update", mutates_args=(), tags=_TAGS)
def _update(
    handle: str,
    grad: Tensor,
    offsets: Tensor,
    saved: Sequence[Tensor],
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    ids: int,
    sizes: Sequence[int] | None,
    needs_weight_gradient: bool,
) -> Tensor:
    module, kept = modules[handle], Saved(*saved)
    shape = module._engine.shape_of(ids, offsets.numel(), sizes)
    weighting = per_sample_weights, feature_requires_grad, needs_weight_gradient
    result = module._engine.backward(module._storage(), shape, offsets, kept, grad, *weighting)
    return grad.new_empty(0, dtype=torch.float32) if result is None else result


@_update.register_fake
def _allocate_update(
    handle: str,
    grad: Tensor,
    offsets: Tensor,
    saved: Sequence[Tensor],
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    ids: int,
    sizes: Sequence[int] | None,
    needs_weight_gradient: bool,
) -> Tensor:
    return grad.new_empty(ids if needs_weight_gradient else 0, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    handle, _, indices, offsets, per_sample_weights, feature_requires_grad, sizes, _ = inputs
    ctx.call = handle, indices.numel(), sizes
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(offsets, per_sample_weights, feature_requires_grad, *output[1:])


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    handle, ids, sizes = ctx.call
    offsets, weights, wanted, *saved = ctx.saved_tensors
    needed = weights is not None and weights.requires_grad
    result = _update(handle, grad, offsets, saved, weights, wanted, ids, sizes, needed)
    return None, result[:0], None, None, result if needed else None, None, None, None


lookup.register_autograd(_backward, setup_context=_save)
lookup.register_effect(torch.library.EffectType.ORDERED)
_update.register_effect(torch.library.EffectType.ORDERED)


@torch.library.custom_op("recsys_kernels::shared_positions", mutates_args=(), tags=_TAGS)
def shared_positions(handle: str, block_offsets: Tensor, sizes: Sequence[int]) -> Tensor:
    engine = modules[handle]._engine
    shape = engine.shape_of(0, sum(sizes) + 1, sizes)
    return output_positions(engine.geometry, shape, block_offsets)


@shared_positions.register_fake
def _allocate_positions(handle: str, block_offsets: Tensor, sizes: Sequence[int]) -> Tensor:
    shape = modules[handle]._engine.shape_of(0, sum(sizes) + 1, sizes)
    return block_offsets.new_empty(shape.output, dtype=torch.int64)
