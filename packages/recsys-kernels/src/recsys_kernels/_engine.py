"""Runs the forward and backward of one table-batched embedding module, on its device's backend."""

import functools
import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import Tensor

from recsys_kernels._backend import SCALARS, Backend, Gradient, Reducer, Saved, Storage
from recsys_kernels._batch import Shape, first_bags_of, shape_of
from recsys_kernels._common.contracts import HeldGradient
from recsys_kernels._cpu.backend import CpuBackend
from recsys_kernels._dynamic.maps import IdMaps
from recsys_kernels._geometry import Geometry
from recsys_kernels._id_layout import RawBatch
from recsys_kernels._options import Options, Rates
from recsys_kernels._triton.backend import TritonBackend
from recsys_kernels._triton.bounds import alarm_is_set
from recsys_kernels._triton.host.slots import Ids
from recsys_kernels._triton.host.tables import HostTables

_logger = logging.getLogger("recsys_kernels")
_BAD_INPUT = "an id is outside its table, or the offsets do not describe the ids"
_NO_CONTEXT = nullcontext()
_has_warned = False


class GradientSink(HeldGradient, Protocol):
    """A `HeldGradient`, with the two methods by which backward adds to it."""

    first_step: int | None  # With dynamic tables and a pass, the first step whose rows it may have.

    def add(self, parts: Sequence[Gradient], scalars: Tensor | None = None) -> None:
        """Hold the gradient of one backward pass. `scalars` are those that its forward saved."""

    def clamp(self, grad: Tensor, limit: float) -> Tensor:
        """Clamp an output's gradient as `limit` would with one replica and no loss scale.

        Under a loss scale, values that are not finite stay so, for the scaler to find.
        """


class Engine:
    """Everything that a module needs for its passes, except the tables.

    The module owns those, and passes their `Storage` to each call. A pickle keeps only the
    geometry and the options.
    """

    def __init__(self, geometry: Geometry, options: Options) -> None:
        if options.pooling == "none" and geometry.shared_dim is None:
            widths = sorted(set(geometry.dims))
            raise ValueError(f"without pooling all tables need one width, but they have {widths}")
        self.geometry = geometry
        self.options = options
        self.pooled = options.pooling != "none"
        self._has_bias_correction = options.optimizer.momentum2 is not None
        self.device = torch.device("meta")
        self._gpu: int | None = None
        self._written_rates: Sequence[float] = ()
        self._backend: Backend
        self._frozen: frozenset[int] = frozenset()
        self.held: GradientSink | None = None
        self.host: HostTables | None = None
        self.id_maps: IdMaps | None = None  # The module's, if it has dynamic tables.
        # Keeps the lookups of a compiled graph in order. See `_lookup/operators.py`.
        self.order_token = torch.zeros(1, device=self.device)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.geometry, self.options)

    @property
    def reducer(self) -> Reducer:
        return self._backend.reducer

    def move_to(self, device: torch.device) -> None:
        """Build the backend for `device` and upload its constants now, so that no step has to."""
        if device == self.device or device.type == "meta":
            return
        if self.held is not None and self.held.passes:
            raise RuntimeError("these tables hold gradients; call zero_grad() before moving them")
        with torch.inference_mode(False):
            self._backend = self._make_backend(device)
            self._backend.freeze(self._frozen)
            self.host = self._backend.host if isinstance(self._backend, TritonBackend) else None
            self._rates = torch.zeros(len(Rates._fields), dtype=torch.float32, device=device)
            self._unreported_faults = torch.zeros(1, dtype=torch.int64, device=device)
            self._uncounted_steps = torch.zeros(1, dtype=torch.int64, device=device)
            self.order_token = torch.zeros(1, dtype=torch.float32, device=device)
        self._written_rates = [0.0] * len(Rates._fields)
        self.device = device
        self._gpu = device.index if device.type == "cuda" else None

    def _make_backend(self, device: torch.device) -> Backend:
        if device.type == "cpu" and not self.geometry.host_locations:
            return CpuBackend(self.geometry, self.options)
        return TritonBackend(self.geometry, self.options, device)

    def freeze(self, tables: frozenset[int]) -> None:
        """Make backward skip exactly these tables from now on."""
        self._frozen = tables
        if self.id_maps is not None:
            self.id_maps.freeze(tables)
        if self.device.type != "meta":
            with torch.inference_mode(False):
                self._backend.freeze(tables)

    def set_rates(self, rates: Rates) -> None:
        """Write the changed rates to device memory, where a replayed CUDA graph reads them too."""
        if rates == self._written_rates or self.device.type == "meta":
            return
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "the learning rate or another optimizer setting changed during CUDA graph "
                "capture, and every replay would set it again; change it outside the capture"
            )
        for index, (new, old) in enumerate(zip(rates, self._written_rates, strict=True)):
            if new != old:
                self._rates[index].fill_(new)
        self._written_rates = rates

    def shape_of(self, ids: int, offsets: int, sizes: Sequence[int] | None) -> Shape:
        return shape_of(self.geometry, self.pooled, ids, offsets, sizes)

    def for_training(self, shape: Shape) -> Shape:
        """Return `shape`, marked if updates are deferred. Its backward must get the same one."""
        return shape._replace(is_deferred=True) if self._active_held() else shape

    def allocate(self, shape: Shape, weighted: bool, training: bool) -> tuple[Tensor, Saved]:
        return self._backend.allocate(shape, weighted, training)

    def rows_of(
        self, storage: Storage, shape: Shape, indices: Tensor, offsets: Tensor, is_step: bool
    ) -> Tensor:
        """Return the ids, with those of dynamic tables as rows. A step gives rows to new ones."""
        assert self.id_maps is not None
        self._check_storage(storage)
        self.move_to(storage.weights.device)
        if held := self._active_held():
            held.before_pass()
        with self.on_device():
            batch = self._raw_batch(shape, indices, offsets)
            if not is_step:
                return self.id_maps.look_up(batch, self._backend.find_rows)
            assign = functools.partial(self._backend.assign_rows, storage)
            return self.id_maps.step(batch, assign, self.first_held_step)

    @property
    def first_held_step(self) -> int | None:
        return None if self.held is None else self.held.first_step

    def _raw_batch(self, shape: Shape, indices: Tensor, offsets: Tensor) -> RawBatch:
        assert self.id_maps is not None
        return self.id_maps.batch(*self._located(shape, indices, offsets), shape.samples)

    def _located(
        self, shape: Shape, indices: Tensor, offsets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        first_bags = first_bags_of(self.geometry, shape, self.device)
        return indices.contiguous(), offsets.contiguous(), first_bags

    def forward(
        self,
        storage: Storage,
        rates: Rates,
        warning_counter: Tensor,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        training: bool,
        in_train_mode: bool,
    ) -> tuple[Tensor, Saved]:
        """Look up a batch, and return the output and what its backward needs.

        `training` says that a backward may follow, and `in_train_mode` is the module's mode. In the
        bounds check mode "warning", the batch's fault count is written to `warning_counter`.
        """
        self._check_storage(storage)
        self.move_to(storage.weights.device)
        self.set_rates(rates)
        if held := self._active_held():
            held.before_pass()
        # A deferred update, or one with a bias correction, advances the optimizer step itself. For
        # the others a training forward does it, to save a launch. The rest advance a dummy.
        if held or self._has_bias_correction or not (training and in_train_mode):
            storage = storage._replace(step=self._uncounted_steps)
        mode = self.options.bounds_check
        faults = warning_counter if mode == "warning" else self._unreported_faults
        with self.on_device():
            inputs = indices.contiguous(), offsets.contiguous(), per_sample_weights
            result = self._backend.forward(storage, shape, *inputs, self._rates, faults, training)
            if mode == "fatal":
                torch._assert_async(faults == 0, f"bounds_check_mode is FATAL, and {_BAD_INPUT}")
        self.warn_of_faults(warning_counter)
        return result

    def prefetch(self, storage: Storage, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        """Start copying the host rows of a later batch into the cache."""
        assert self.host is not None
        with self.on_device():
            if self.id_maps is not None:
                batch = self._raw_batch(shape, indices, offsets)
                indices = self.id_maps.peek(batch, self._backend.find_rows)
            self.host.prefetch(storage, Ids(shape, *self._located(shape, indices, offsets)))

    def copy_host_rows(
        self, storage: Storage, array: int, rows: Tensor, values: Tensor, writes: bool
    ) -> None:
        """Copy rows of host tables into `values`, or with `writes` the other way."""
        assert self.host is not None
        assert isinstance(self._backend, TritonBackend)
        with self.on_device():
            self.host.copy_rows(storage, array, self._backend.reducer.keys(rows), values, writes)

    def begin_step(self, storage: Storage, rates: Rates) -> Tensor:
        """Advance the optimizer step for a deferred update, and return that update's scalars."""
        self._check_storage(storage)
        self.set_rates(rates)
        scalars = self._rates.new_empty(SCALARS)
        self._backend.advance_step(storage.step, self._rates, scalars)
        return scalars

    def warn_of_faults(self, counter: Tensor) -> None:
        """Log one warning per process if a batch has had an out-of-range id or a bad offset.

        It never waits for a GPU, so there the warning may come a few steps late.
        """
        is_wanted = self.options.bounds_check == "warning" and not _has_warned
        if is_wanted and (alarm_is_set() if counter.is_cuda else counter):
            _warn()

    def backward(
        self,
        storage: Storage,
        shape: Shape,
        saved: Saved,
        grad: Tensor,
        per_sample_weights: Tensor | None,
        feature_requires_grad: Tensor | None,
        needs_weight_gradient: bool,
    ) -> Tensor | None:
        """Update the tables, or add to the held gradient if updates are deferred.

        Returns the gradient of the per-sample weights if `needs_weight_gradient`, and else None.
        """
        held = self._active_held()
        if self.id_maps is not None:
            self.id_maps.passes.begin_backward(saved.scalars)
        if self._has_bias_correction and not held:
            with self.on_device():
                self._backend.advance_step(storage.step, saved.scalars, saved.scalars)
        if shape.ids == 0 or shape.bags == 0:
            if held:
                held.add([], saved.scalars)
            return saved.scalars.new_zeros(shape.ids) if needs_weight_gradient else None
        self._check_storage(storage)
        if (limit := self.options.max_gradient) is not None:
            grad = held.clamp(grad.float(), limit) if held else grad.float().clamp(-limit, limit)
        weight_gradient = None
        with self.on_device():
            if needs_weight_gradient:
                weight_gradient = self._backend.weight_gradient(
                    storage, shape, saved, grad, feature_requires_grad
                )
            trains = len(self._frozen) < len(self.geometry.rows)
            if held:
                arguments = shape, saved, grad, per_sample_weights
                held.add(self._backend.gradient(*arguments) if trains else [], saved.scalars)
            elif trains:
                self._backend.update(storage, shape, saved, grad, per_sample_weights)
        return weight_gradient

    def count_ids(self, shape: Shape, indices: Tensor, offsets: Tensor) -> Callable[[], list[int]]:
        self.move_to(indices.device)
        with self.on_device():
            return self._backend.count_ids(shape, indices.contiguous(), offsets.contiguous())

    def prepare_to_count(self, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        self.move_to(indices.device)
        with self.on_device():
            self._backend.prepare_to_count(shape, indices, offsets)

    def _active_held(self) -> GradientSink | None:
        """Return the held gradient if updates are deferred now, and else None."""
        return self.held if self.held is not None and self.held.is_on else None

    def _check_storage(self, storage: Storage) -> None:
        """Raise if the tables or their optimizer state have been cast or freed."""
        weights, elements = storage.weights, self.geometry.first_elements[-1]
        if weights.dtype != self.options.weights_dtype:
            raise TypeError(
                f"the tables were made as {self.options.weights_dtype} and are now {weights.dtype}"
            )
        for state in (storage.momentum1, storage.momentum2):
            if state is not None and state.dtype != torch.float32:
                raise TypeError(f"optimizer state must stay float32, but is now {state.dtype}")
        # Fully sharded training frees the storage and keeps the tensor's shape.
        stored = min(weights.numel(), weights.untyped_storage().nbytes() // weights.itemsize)
        if stored < elements:
            raise RuntimeError(
                f"the tables need {elements} elements, but their storage holds {stored}; "
                "were they freed and not gathered again?"
            )

    def on_device(self) -> AbstractContextManager[None]:
        """Make the tables' GPU current, since Triton launches there wherever its arguments are."""
        if self._gpu is None or self._gpu == torch.cuda.current_device():
            return _NO_CONTEXT
        return torch.cuda.device(self._gpu)


def _warn() -> None:
    global _has_warned
    _has_warned = True
    _logger.warning(
        "In a recent batch %s. Out-of-range ids read and train no row, and bad offsets are "
        "repaired. Each module's bounds_check_warning counts those of its last batch. This warning "
        "is not repeated.",
        _BAD_INPUT,
    )
