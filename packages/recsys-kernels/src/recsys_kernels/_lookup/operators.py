"""The lookup as custom operators, which `torch.compile` keeps whole and in order.

The operators reach a module's tables through its handle. The compiler cannot see that they change
them, so each is declared to have an effect, and is then not dropped. Inductor still reorders such
operators, so each also reads a one-element `token` that the one before it wrote.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from recsys_kernels._backend import Saved
from recsys_kernels._batch import output_positions

modules: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
# By the tensor that stands for a module's placeholder in one trace. A backward that wrote its
# token in place would spoil what a second call of the graph has saved.
_update_tokens = WeakTensorKeyDictionary()

# The compiler's own CUDA graphs would keep the address of tables that it does not know of.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def lookup(handle: str, token: Tensor, *arguments: Any) -> Tensor:
    output, *saved = _lookup(handle, token, *arguments)
    token.copy_(Saved(*saved).scalars[:1])
    return output


def _as_tensors(saved: Saved) -> list[Tensor]:
    """An operator cannot return None. A backward reads only what its forward filled."""
    return [saved.scalars.new_empty(0) if each is None else each for each in saved]


@torch.library.custom_op("recsys_kernels::lookup", mutates_args=(), tags=_TAGS)
def _lookup(
    handle: str,
    token: Tensor,
    placeholder: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    sizes: Sequence[int] | None,
    training: bool,
) -> list[Tensor]:
    module = modules[handle]
    shape = module._engine.shape_of(indices.numel(), offsets.numel(), sizes)
    output, saved, _ = module._look_up(shape, indices, offsets, per_sample_weights, training)
    return [output, *_as_tensors(saved)]


@_lookup.register_fake
def _allocate_lookup(
    handle: str,
    token: Tensor,
    placeholder: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    sizes: Sequence[int] | None,
    training: bool,
) -> list[Tensor]:
    engine = modules[handle]._engine
    shape = engine.shape_of(indices.numel(), offsets.numel(), sizes)
    output, saved = engine.allocate(shape, per_sample_weights is not None, training)
    return [output, *_as_tensors(saved)]


@torch.library.custom_op("recsys_kernels::update", mutates_args=(), tags=_TAGS)
def _update(
    handle: str,
    token: Tensor | None,
    grad: Tensor,
    saved: Sequence[Tensor],
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    ids: int,
    offsets: int,
    sizes: Sequence[int] | None,
    needs_weight_gradient: bool,
) -> tuple[Tensor, Tensor]:
    module, kept = modules[handle], Saved(*saved)
    shape = module._engine.shape_of(ids, offsets, sizes)
    weighting = per_sample_weights, feature_requires_grad, needs_weight_gradient
    result = module._engine.backward(module._storage(), shape, kept, grad, *weighting)
    return kept.scalars.new_empty(0) if result is None else result, kept.scalars.new_empty(1)


@_update.register_fake
def _allocate_update(
    handle: str,
    token: Tensor | None,
    grad: Tensor,
    saved: Sequence[Tensor],
    per_sample_weights: Tensor | None,
    feature_requires_grad: Tensor | None,
    ids: int,
    offsets: int,
    sizes: Sequence[int] | None,
    needs_weight_gradient: bool,
) -> tuple[Tensor, Tensor]:
    scalars = Saved(*saved).scalars
    return scalars.new_empty(ids if needs_weight_gradient else 0), scalars.new_empty(1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    handle, _, placeholder, indices, offsets, per_sample_weights, wanted, sizes, _ = inputs
    ctx.call = handle, placeholder, indices.numel(), offsets.numel(), sizes
    _, *saved = output
    ctx.mark_non_differentiable(*saved)
    ctx.save_for_backward(per_sample_weights, wanted, *saved)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    handle, placeholder, ids, offsets, sizes = ctx.call
    weights, wanted, *saved = ctx.saved_tensors
    needed = weights is not None and weights.requires_grad
    token = _update_tokens.get(placeholder)
    arguments = grads[0], saved, weights, wanted, ids, offsets, sizes, needed
    result, _update_tokens[placeholder] = _update(handle, token, *arguments)
    return None, None, result[:0], None, None, result if needed else None, None, None, None


_lookup.register_autograd(_backward, setup_context=_save)
_lookup.register_effect(torch.library.EffectType.ORDERED)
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
