"""The `forward` that our module and an accelerated FBGEMM module share."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.fx import Proxy
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from recsys_kernels._backend import Saved, Storage
from recsys_kernels._batch import Shape, check_tensors, flatten_sizes
from recsys_kernels._common.contracts import Reporter
from recsys_kernels._deferred.held import HeldGradient
from recsys_kernels._engine import Engine
from recsys_kernels._lookup import operators
from recsys_kernels._lookup.host_rows import HostRows
from recsys_kernels._lookup.host_views import register_tables
from recsys_kernels._lookup.shared_output import FillSharedOutput, check_shared_output
from recsys_kernels._options import Rates
from recsys_kernels._stats import StepReporter
from recsys_kernels._stats.probe import StepProbe

_serial_numbers = itertools.count()
_NO_TORCHSCRIPT = (
    "torch.jit.script and torch.jit.trace cannot record the lookups of recsys-kernels. Use "
    "torch.compile, or load the state dict into the same model built on FBGEMM's own module, "
    "without accelerate, and script that"
)


class LookupModule(nn.Module):
    """Subclasses own the tables, and give access to them through `_storage` and `_rates`."""

    placeholder_autograd_tensor: nn.Parameter
    bounds_check_warning: Tensor
    _engine: Engine
    _step_reporter: StepReporter | None  # Pickles and recsys-pipeline 0.1 know it by this name.

    def _storage(self) -> Storage:
        raise NotImplementedError

    def _rates(self) -> Rates:
        raise NotImplementedError

    def _start(
        self,
        engine: Engine,
        reporter: Reporter | None,
        module_id: str,
        table_names: Sequence[str] | None,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        self._engine = engine
        self._step_reporter = None
        if reporter is not None:
            self._step_reporter = StepReporter(
                reporter, engine, module_id, table_names, feature_names
            )
            self._step_reporter.go_on_from(vars(self).get("step", 0))
        self._register()

    def _register(self) -> None:
        # Compiled graphs are cached on disk by their text, so the handle also names the shapes.
        signature = zlib.crc32(repr((self._engine.geometry, self._engine.options)).encode())
        self._handle = f"{next(_serial_numbers)}:{signature:08x}"
        self._feature_count = len(self._engine.geometry.feature_tables)
        operators.modules[self._handle] = self
        self._follow_storage()

    def _follow_storage(self) -> None:
        self._engine.move_to(self._storage().weights.device)
        self._engine.set_rates(self._rates())
        if host := self._storage().host:
            register_tables(self, host.arrays)
        self.flush()  # It sets up the slots, so that no step has to.

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    @property
    def step(self) -> int:
        """The forward calls that the statistics have counted, under FBGEMM's name for them."""
        counter = self._step_reporter
        return vars(self).get("step", 0) if counter is None else counter.step

    @step.setter
    def step(self, step: int) -> None:
        vars(self)["step"] = step
        if self._step_reporter is not None:
            self._step_reporter.go_on_from(step)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        self.flush()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Beside torch's version number, since the keys must stay FBGEMM's.
        if self._step_reporter is not None and hasattr(destination, "_metadata"):
            destination._metadata.setdefault(prefix[:-1], {})["step"] = self.step

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        local_metadata = rest[0]
        self.step = local_metadata.get("step", self.step)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(_NO_TORCHSCRIPT)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Start to fetch the rows that this batch will miss in the cache, on another stream.

        Call it between the batch before's forward and its own. It is only a hint, which no later
        call can make wrong, and so it needs no `forward_stream`.
        """
        if self._engine.host is not None:
            check_tensors(self._engine.device, self._feature_count, indices, offsets, None, None)
            sizes = batch_size_per_feature_per_rank
            flat_sizes = None if sizes is None else flatten_sizes(sizes, self._feature_count)
            shape = self._engine.shape_of(indices.numel(), offsets.numel(), flat_sizes)
            self._engine.prefetch(self._storage(), shape, indices, offsets)

    @torch.jit.ignore
    def flush(self) -> None:
        """Write the cache's changed rows back to host memory. Until the next step the tables may
        be read and written by any means: the cache keeps its rows, and then reloads them."""
        self._flush(may_be_written=True)

    def _flush(self, may_be_written: bool) -> None:
        if self._engine.host is not None:
            with self._engine.on_device():
                self._engine.host.flush(self._storage(), may_be_written)

    def reset_cache_states(self) -> None:
        """Write the cache's changed rows back, and empty it."""
        if self._engine.host is not None:
            with self._engine.on_device():
                self._engine.host.reset(self._storage())

    def host_rows(self) -> HostRows | None:
        """For recsys-pipeline and recsys-sharding. None if no table is in host memory."""
        return None if self._engine.host is None else HostRows(self)

    def step_counter(self) -> StepReporter | None:
        """What counts this module's steps, or None without statistics.

        On the class that defines `forward`, this method tells recsys-pipeline that a CUDA graph
        may replay that forward, if the counter hears of each replay.
        """
        return self._step_reporter

    def after_replay(self) -> None:
        """recsys-pipeline calls this in place of each `forward` that a CUDA graph has replayed."""
        self._engine.warn_of_faults(self.bounds_check_warning)

    def held_gradient(self) -> HeldGradient:
        """For `defer_updates`, recsys-pipeline and recsys-sharding."""
        if self._engine.held is None:
            self._engine.held = HeldGradient(self)
        return self._engine.held

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Look up and pool. The backward of the result updates the tables in place.

        Bag `b` of feature `f` is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`. The result
        is `[B, sum of widths]`; `[len(indices), width]` without pooling; and flat, ordered by rank,
        feature and sample, when `batch_size_per_feature_per_rank` is given.

        FBGEMM reads `total_unique_indices` and the `hash_zch` tensors only under options that the
        constructor refuses, so here, as there, they change nothing.
        """
        if torch.jit.is_tracing():
            raise NotImplementedError(_NO_TORCHSCRIPT)
        traced = torch.compiler.is_compiling()
        if not traced and is_fx_symbolic_tracing():
            traced = True  # `make_fx` passes real tensors, and would miss a Triton launch.
            arguments = (indices, offsets, per_sample_weights, feature_requires_grad)
            arguments += (batch_size_per_feature_per_rank, None, None, None)  # type: ignore[assignment]
            if (leaf := self._as_fx_leaf(*arguments, vbe_output, vbe_output_offsets)) is not None:
                return leaf

        placeholder = self.placeholder_autograd_tensor
        features = self._feature_count
        device = self.bounds_check_warning.device
        check_tensors(device, features, indices, offsets, per_sample_weights, feature_requires_grad)
        sizes = None
        if batch_size_per_feature_per_rank is not None:
            sizes = flatten_sizes(batch_size_per_feature_per_rank, features)
        if vbe_output is not None or vbe_output_offsets is not None:
            check_shared_output(self._engine, device, sizes, vbe_output, vbe_output_offsets)
        if per_sample_weights is not None:
            pooled = self._engine.pooled
            per_sample_weights = per_sample_weights.float().contiguous() if pooled else None
        weighted_grad = per_sample_weights is not None and per_sample_weights.requires_grad
        training = torch.is_grad_enabled() and (placeholder.requires_grad or weighted_grad)

        tensors = (indices, offsets, per_sample_weights, feature_requires_grad)
        if traced:
            token = self._engine.order_token
            output = operators.lookup(self._handle, token, placeholder, *tensors, sizes, training)
        else:
            shape = self._engine.shape_of(indices.numel(), offsets.numel(), sizes)
            if indices.is_meta:
                return torch.empty(
                    shape.output, dtype=self._engine.options.output_dtype, device=device
                )
            if training:
                output = _Lookup.apply(placeholder, per_sample_weights, (self, shape, tensors))
            else:
                output, _, _ = self._look_up(shape, indices, offsets, per_sample_weights, False)
        if vbe_output is None:
            return output
        positions = operators.shared_positions(self._handle, vbe_output_offsets, sizes)
        return FillSharedOutput.apply(vbe_output, output, positions)

    def _look_up(
        self,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        training: bool,
    ) -> tuple[Tensor, Saved, StepProbe | None]:
        reporter, forward = self._step_reporter, self._engine.forward
        probe = None if reporter is None else reporter.begin(shape, indices, offsets)
        state = self._storage(), self._rates(), self.bounds_check_warning
        arguments = (*state, shape, indices, offsets, per_sample_weights, training, self.training)
        output, saved = probe.time_forward(forward, *arguments) if probe else forward(*arguments)
        return output, saved, probe

    def _as_fx_leaf(self, *arguments: Any) -> Any:
        proxy = next((argument for argument in arguments if isinstance(argument, Proxy)), None)
        if proxy is None:
            return None
        tracer: Any = proxy.tracer
        if tracer.root is not self:
            return tracer.create_proxy("call_module", tracer.path_of_module(self), arguments, {})

        def table_batched_lookup(*arguments: Any) -> Tensor:
            return self.forward(*arguments)

        return tracer.create_proxy("call_function", table_batched_lookup, arguments, {})


class _Lookup(torch.autograd.Function):
    """The tables take no part in autograd: an empty parameter makes it call the backward."""

    @staticmethod
    def forward(
        ctx: Any, placeholder: Tensor, per_sample_weights: Tensor | None, call: tuple[Any, ...]
    ) -> Tensor:
        module, shape, (indices, offsets, _, feature_requires_grad) = call
        output, saved, probe = module._look_up(shape, indices, offsets, per_sample_weights, True)
        ctx.save_for_backward(per_sample_weights, feature_requires_grad, *saved)
        ctx.call = module, shape, probe
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():  # Under `create_graph`. The wrapper is too slow for every step.
            return once_differentiable(_Lookup.backward)(ctx, grad)
        module, shape, probe = ctx.call
        weights, wanted, *saved = ctx.saved_tensors
        _, needed, _ = ctx.needs_input_grad
        backward = module._engine.backward
        arguments = module._storage(), shape, Saved(*saved), grad, weights, wanted, needed
        weight_gradient = (
            probe.time_backward(backward, *arguments) if probe else backward(*arguments)
        )
        return None, weight_gradient, None
