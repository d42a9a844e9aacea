"""The lookup and its update as custom operators, which `torch.compile` runs in order.

The operators find a module's tables through a string handle, so the compiler cannot see that they
change them. Each is therefore declared to have an effect, which stops it from being dropped.
Inductor still reorders such operators, so each also reads a one-element `token` that the previous
one wrote.
"""

import itertools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from recsys_kernels._backend import Saved
from recsys_kernels._batch import Shape, output_positions
from recsys_kernels._engine import Engine
from recsys_kernels._held_gradient import TableOwner


class OperatorTarget(TableOwner, Protocol):
    """What the operators use of a `LookupModule`."""

    def _look_up(
        self,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        training: bool,
    ) -> tuple[Tensor, Saved, object]: ...


# Every live module, by its handle.
modules: weakref.WeakValueDictionary[str, OperatorTarget] = weakref.WeakValueDictionary()
# The token of the latest update in a trace, by that trace's stand-in for a module's placeholder.
# Updates return new tokens: a write in place would corrupt what another call of the graph saved.
_update_tokens = WeakTensorKeyDictionary()
_serial_numbers = itertools.count()

# The compiler's own CUDA graphs would record the addresses of tables that can move unknown to it.
TAGS = (torch.Tag.cudagraph_unsafe,)


def new_handle(engine: Engine) -> str:
    """Return a name for a module with this engine, which nothing else in the process has."""
    # Compiled graphs are cached on disk by their text, so the handle also names the shapes.
    signature = zlib.crc32(repr((engine.geometry, engine.options)).encode())
    return f"{next(_serial_numbers)}:{signature:08x}"


def lookup(handle: str, token: Tensor, *arguments: Any) -> Tensor:
    """Call the lookup operator, and make the next lookup depend on it through `token`."""
    output, *saved = _lookup(handle, token, *arguments)
    token.copy_(Saved(*saved).scalars[:1])
    return output


def as_tensors(saved: Saved) -> list[Tensor]:
    """Replace None, which an operator cannot return, with an empty tensor that is never read."""
    return [saved.scalars.new_empty(0) if tensor is None else tensor for tensor in saved]


@torch.library.custom_op("recsys_kernels::lookup", mutates_args=(), tags=TAGS)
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
    return [output, *as_tensors(saved)]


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
    return [output, *as_tensors(saved)]


@torch.library.custom_op("recsys_kernels::update", mutates_args=(), tags=TAGS)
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
    """Run a backward. Returns the per-sample weights' gradient, or an empty one, and a token."""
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


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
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


_lookup.register_autograd(_backward, setup_context=_save_for_backward)
_lookup.register_effect(torch.library.EffectType.ORDERED)
_update.register_effect(torch.library.EffectType.ORDERED)


@torch.library.custom_op("recsys_kernels::shared_positions", mutates_args=(), tags=TAGS)
def shared_positions(handle: str, block_offsets: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return `output_positions` for a module's variable batch, in a form that compiles."""
    engine = modules[handle]._engine
    shape = engine.shape_of(0, sum(sizes) + 1, sizes)
    return output_positions(engine.geometry, shape, block_offsets)


@shared_positions.register_fake
def _allocate_positions(handle: str, block_offsets: Tensor, sizes: Sequence[int]) -> Tensor:
    shape = modules[handle]._engine.shape_of(0, sum(sizes) + 1, sizes)
    return block_offsets.new_empty(shape.output, dtype=torch.int64)
