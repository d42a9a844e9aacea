"""Runs FBGEMM's dense TBE, which holds TorchRec's data-parallel tables, on our kernels.

Its tables are one ordinary parameter, and backward gives that an ordinary gradient. The kernels of
a fused update compute it: SGD at a rate of -1 adds each row's gradient to a tensor of zeros.
"""

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from recsys_kernels._backend import Saved, Storage
from recsys_kernels._batch import Shape, check_tensors, flatten_sizes
from recsys_kernels._engine import Engine
from recsys_kernels._geometry import Geometry
from recsys_kernels._lookup.module import NO_TORCHSCRIPT, as_fx_leaf
from recsys_kernels._lookup.operators import TAGS, as_tensors, new_handle
from recsys_kernels._options import Options, Rates

_ADD_GRADIENT = Rates(learning_rate=-1.0)
# Every live engine, by the handle that the custom operators are given.
_engines: weakref.WeakValueDictionary[str, "DenseEngine"] = weakref.WeakValueDictionary()


class DenseEngine(Engine):
    """An `Engine` that returns the tables' gradient, and never changes them.

    Its options must name exact SGD, without stochastic rounding.
    """

    def __init__(self, geometry: Geometry, options: Options) -> None:
        super().__init__(geometry, options)
        self.faults = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.handle = new_handle(self)
        _engines[self.handle] = self

    def move_to(self, device: torch.device) -> None:
        if device != self.device:
            super().move_to(device)
            self.set_rates(_ADD_GRADIENT)
            with torch.inference_mode(False):
                self.faults = torch.zeros(1, dtype=torch.int64, device=self.device)

    def look_up(
        self,
        tables: Tensor,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        training: bool,
    ) -> tuple[Tensor, Saved]:
        """Look up a batch in the flat `tables`. Returns the output and what `gradients` needs."""
        state = self._storage_of(tables), _ADD_GRADIENT, self.faults
        return self.forward(*state, shape, indices, offsets, per_sample_weights, training, False)

    def gradients(
        self,
        shape: Shape,
        grad: Tensor,
        trains_tables: bool,
        tables: Tensor | None,
        per_sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        saved: Saved,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of the flat tables and of the per-sample weights.

        The first is None unless `trains_tables`. The second is None unless `tables` is given.
        """
        backend, has_ids = self._backend, shape.ids > 0 and shape.bags > 0
        table_grad = weight_grad = None
        with self.on_device():
            if trains_tables:
                size, dtype = self.geometry.first_elements[-1], self.options.weights_dtype
                table_grad = torch.zeros(size, dtype=dtype, device=self.device)
                if has_ids:
                    target = self._storage_of(table_grad)
                    backend.update(target, shape, saved, grad, per_sample_weights)
            if tables is not None and has_ids:
                source, wanted = self._storage_of(tables), feature_requires_grad
                weight_grad = backend.weight_gradient(source, shape, saved, grad, wanted)
            elif tables is not None:
                weight_grad = saved.scalars.new_zeros(shape.ids)
        return table_grad, weight_grad

    def _storage_of(self, flat: Tensor) -> Storage:
        return Storage(flat, None, None, self._uncounted_steps)


class AcceleratedDenseEmbeddingBags(DenseTableBatchedEmbeddingBagsCodegen):
    """FBGEMM's dense TBE, with its parameter and accessors, but with our forward and backward.

    It adds no parameter and no buffer, which DDP would synchronise and a state dict would save.
    """

    # `torch.jit.trace` would fail on these annotations and the property, before `forward` could
    # tell the user what to do.
    if TYPE_CHECKING:
        weights: nn.Parameter
        _engine: DenseEngine
    __annotations__ = dict(DenseTableBatchedEmbeddingBagsCodegen.__annotations__)
    __jit_unused_properties__ = ("bounds_check_warning",)

    @property
    def bounds_check_warning(self) -> Tensor:
        """The last batch's count of out-of-range ids and bad offsets."""
        return self._engine.faults

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._engine.move_to(self.weights.device)

    def _apply(self, *args: Any, **kwargs: Any) -> "AcceleratedDenseEmbeddingBags":
        super()._apply(*args, **kwargs)
        self._engine.move_to(self.weights.device)
        return self

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(NO_TORCHSCRIPT)

    def step_counter(self) -> None:
        """Return None, since a dense TBE reports no statistics. See `ReplayableLookup`."""

    def after_replay(self) -> None:
        """Do the host's part of a `forward` that a CUDA graph has replayed, for recsys-pipeline."""
        self._engine.warn_of_faults(self._engine.faults)

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        """Look up and pool a batch, with the arguments and result of `LookupModule.forward`.

        The result's backward gives `weights` a dense gradient, even if the batch is empty.
        """
        if torch.jit.is_tracing():
            raise NotImplementedError(NO_TORCHSCRIPT)
        weights, wanted = per_sample_weights, feature_requires_grad
        by_rank = batch_size_per_feature_per_rank
        traced = torch.compiler.is_compiling()
        if not traced and is_fx_symbolic_tracing():
            traced = True  # `make_fx` passes real tensors, and would miss a Triton launch.
            if (leaf := as_fx_leaf(self, indices, offsets, weights, wanted, by_rank)) is not None:
                return leaf

        engine, tables = self._engine, self.weights
        features = len(engine.geometry.feature_tables)
        check_tensors(tables.device, features, indices, offsets, weights, wanted)
        sizes = None if by_rank is None else flatten_sizes(by_rank, features)
        if weights is not None:
            weights = weights.float().contiguous() if engine.pooled else None
        trains_weights = weights is not None and weights.requires_grad
        training = torch.is_grad_enabled() and (tables.requires_grad or trains_weights)
        if traced:
            batch = indices, offsets, wanted, sizes
            return _lookup(tables, weights, engine.handle, *batch, training)[0]
        shape = engine.shape_of(indices.numel(), offsets.numel(), sizes)
        if tables.is_meta:
            return tables.new_empty(shape.output, dtype=engine.options.output_dtype)
        if training:
            return _DenseLookup.apply(tables, weights, (engine, shape, indices, offsets, wanted))
        return engine.look_up(tables, shape, indices, offsets, weights, False)[0]


def _save(
    ctx: Any, tables: Tensor, weights: Tensor | None, wanted: Tensor | None, saved: Sequence[Tensor]
) -> None:
    """Save the tensors that `DenseEngine.gradients` takes, in its order."""
    # Saved tables may not change before backward, and only the weights' gradient reads them.
    trains_weights = weights is not None and weights.requires_grad
    ctx.save_for_backward(tables if trains_weights else None, weights, wanted, *saved)


class _DenseLookup(torch.autograd.Function):
    """The eager lookup, which costs the host less than the custom operators below."""

    @staticmethod
    def forward(
        ctx: Any,
        tables: Tensor,
        weights: Tensor | None,
        call: tuple[DenseEngine, Shape, Tensor, Tensor, Tensor | None],
    ) -> Tensor:
        engine, shape, indices, offsets, wanted = call
        output, saved = engine.look_up(tables, shape, indices, offsets, weights, True)
        _save(ctx, tables, weights, wanted, saved)
        ctx.call = engine, shape
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Only `create_graph=True` needs `once_differentiable`, which is too slow for every step.
        if torch.is_grad_enabled():
            return once_differentiable(_DenseLookup.backward)(ctx, grad)
        engine, shape = ctx.call
        tables, weights, wanted, *saved = ctx.saved_tensors
        tensors = tables, weights, wanted, Saved(*saved)
        return *engine.gradients(shape, grad, ctx.needs_input_grad[0], *tensors), None


# The operators for `torch.compile`. Unlike the fused TBE's they change no table, so the compiler
# may run them in any order that their data allows.


@torch.library.custom_op("recsys_kernels::dense_lookup", mutates_args=(), tags=TAGS)
def _lookup(
    tables: Tensor,
    weights: Tensor | None,
    handle: str,
    indices: Tensor,
    offsets: Tensor,
    wanted: Tensor | None,
    sizes: Sequence[int] | None,
    training: bool,
) -> list[Tensor]:
    engine = _engines[handle]
    shape = engine.shape_of(indices.numel(), offsets.numel(), sizes)
    output, saved = engine.look_up(tables, shape, indices, offsets, weights, training)
    return [output, *as_tensors(saved)]


@_lookup.register_fake
def _allocate_lookup(*arguments: Any) -> list[Tensor]:
    _, weights, handle, indices, offsets, _, sizes, training = arguments
    engine = _engines[handle]
    shape = engine.shape_of(indices.numel(), offsets.numel(), sizes)
    output, saved = engine.allocate(shape, weights is not None, training)
    return [output, *as_tensors(saved)]


@torch.library.custom_op("recsys_kernels::dense_gradients", mutates_args=(), tags=TAGS)
def _gradients(
    handle: str,
    ids: int,
    offsets: int,
    sizes: Sequence[int] | None,
    grad: Tensor,
    trains_tables: bool,
    tables: Tensor | None,
    weights: Tensor | None,
    wanted: Tensor | None,
    saved: Sequence[Tensor],
) -> list[Tensor]:
    """Return the results of `DenseEngine.gradients` that are not None."""
    engine = _engines[handle]
    shape = engine.shape_of(ids, offsets, sizes)
    results = engine.gradients(shape, grad, trains_tables, tables, weights, wanted, Saved(*saved))
    return [result for result in results if result is not None]


@_gradients.register_fake
def _allocate_gradients(*arguments: Any) -> list[Tensor]:
    handle, ids, _, _, grad, trains_tables, tables, *_ = arguments
    engine = _engines[handle]
    size, dtype = engine.geometry.first_elements[-1], engine.options.weights_dtype
    results = [grad.new_empty(size, dtype=dtype)] if trains_tables else []
    return results if tables is None else [*results, grad.new_empty(ids, dtype=torch.float32)]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tables, weights, handle, indices, offsets, wanted, sizes, _ = inputs
    ctx.call = handle, indices.numel(), offsets.numel(), sizes
    ctx.trains_tables = tables.requires_grad
    ctx.mark_non_differentiable(*output[1:])
    _save(ctx, tables, weights, wanted, output[1:])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    tables, weights, wanted, *saved = ctx.saved_tensors
    results = _gradients(*ctx.call, grads[0], ctx.trains_tables, tables, weights, wanted, saved)
    table_grad = results[0] if ctx.trains_tables else None
    return table_grad, None if tables is None else results[-1], *[None] * 6


_lookup.register_autograd(_backward, setup_context=_save_for_backward)
