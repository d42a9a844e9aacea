"""The base class of our table-batched embedding modules (TBEs), with `forward` and its autograd."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.fx import Proxy
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from recsys_kernels._backend import Saved, Storage
from recsys_kernels._batch import Shape, check_tensors, flatten_sizes
from recsys_kernels._common.contracts import (
    DynamicRows,
    HeldGradient,
    HostRows,
    Reporter,
    StepCounter,
)
from recsys_kernels._dynamic.maps import IdMaps
from recsys_kernels._dynamic.table import DynamicTable
from recsys_kernels._engine import Engine
from recsys_kernels._held_gradient import ModuleGradient
from recsys_kernels._id_layout import Shard
from recsys_kernels._lookup import operators
from recsys_kernels._lookup.host_views import register_tables
from recsys_kernels._options import Rates
from recsys_kernels._options.dynamic_ids import DynamicIds
from recsys_kernels._stats.reporter import StepProbe, StepReporter

NO_TORCHSCRIPT = (
    "torch.jit.script and torch.jit.trace cannot record the lookups of recsys-kernels. Use "
    "torch.compile, or load the state dict into the same model built on FBGEMM's own module, "
    "without accelerate, and script that"
)


class LookupModule(nn.Module):
    """The base of `TableBatchedEmbeddingBags`, and of FBGEMM's TBE after `accelerate`.

    A subclass owns the tables and the hyperparameters, and exposes them through `_storage` and
    `_rates`. `_attach_engine` must be called once they exist.
    """

    placeholder_autograd_tensor: nn.Parameter  # Empty. It makes autograd call our backward.
    bounds_check_warning: Tensor  # The last batch's count of out-of-range ids and bad offsets.
    # Stored pickles have these two names.
    _engine: Engine
    _step_reporter: StepReporter | None

    def _storage(self) -> Storage:
        raise NotImplementedError

    def _rates(self) -> Rates:
        raise NotImplementedError

    def _attach_engine(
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
            self._step_reporter.resume_from(vars(self).get("step", 0))
        self._register()

    def _make_dynamic(self, shards: dict[int, Shard]) -> IdMaps:
        """Give these tables maps of raw ids. The caller puts their state in the state dict."""
        maps = IdMaps(self._engine.geometry, shards, self._storage().weights.device)
        self.id_maps = self._engine.id_maps = maps
        maps.freeze(getattr(self, "frozen_tables", frozenset()))
        if self._step_reporter is not None:
            self._step_reporter.watch(maps)
        return maps

    def _make_whole_tables_dynamic(
        self, options: Mapping[int, DynamicIds], names: Sequence[str] | None
    ) -> None:
        """Make tables dynamic in a module that is not part of a sharded one, and save them here."""
        rows, shards = self._engine.geometry.rows, {}
        for table, own in sorted(options.items()):
            bound = max(rows[table], 1) ** -0.5  # TorchRec's default.
            name = names[table] if names else f"table_{table}"
            shards[table] = Shard(own, name, (-bound, bound))
        maps = self._make_dynamic(shards)
        self.dynamic_ids = nn.ModuleDict()
        for table, shard in shards.items():
            state = DynamicTable(shard.name, shard.options, [rows[table]], [0], maps.device)
            state.add_shard(maps, table, 0)
            self.dynamic_ids[str(table)] = state

    def _register(self) -> None:
        """Give this module the handle by which the custom operators find it."""
        self._handle = operators.new_handle(self._engine)
        self._feature_count = len(self._engine.geometry.feature_tables)
        operators.modules[self._handle] = self
        self._adopt_storage()

    def _adopt_storage(self) -> None:
        """Set up the engine for the current tensors, after they are made, moved or loaded."""
        self._engine.move_to(self._storage().weights.device)
        self._engine.set_rates(self._rates())
        self._engine.id_maps = self._modules.get("id_maps")  # type: ignore[assignment]
        if host := self._storage().host:
            register_tables(self, host.arrays)
        self.flush()  # This also sets up the cache, so that no step has to.

    def __getstate__(self) -> dict[str, object]:
        self.flush()
        return super().__getstate__()

    def __setstate__(self, state: dict[str, object]) -> None:
        super().__setstate__(state)
        self._register()

    @property
    def step(self) -> int:
        """The number of forward calls that the statistics have counted. FBGEMM's TBE has it too."""
        counter = self._step_reporter
        return vars(self).get("step", 0) if counter is None else counter.step

    @step.setter
    def step(self, step: int) -> None:
        vars(self)["step"] = step
        if self._step_reporter is not None:
            self._step_reporter.resume_from(step)

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        self.flush()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # The step goes into torch's metadata, because the keys must be exactly FBGEMM's.
        if self._step_reporter is not None and hasattr(destination, "_metadata"):
            destination._metadata.setdefault(prefix[:-1], {})["step"] = self.step

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        local_metadata = rest[0]
        self.step = local_metadata.get("step", self.step)

    def __prepare_scriptable__(self) -> NoReturn:
        raise NotImplementedError(NO_TORCHSCRIPT)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Start copying the host rows that a batch will miss into the cache, on a side stream.

        Call it between the previous batch's forward and this batch's. It is only a hint: results
        never depend on it. Without cached host tables it does nothing.

        Args:
            indices: As for `forward`.
            offsets: As for `forward`.
            forward_stream: Accepted as in FBGEMM, and not needed.
            batch_size_per_feature_per_rank: As for `forward`.
        """
        if self._engine.host is not None:
            check_tensors(self._engine.device, self._feature_count, indices, offsets, None, None)
            sizes = batch_size_per_feature_per_rank
            flat_sizes = None if sizes is None else flatten_sizes(sizes, self._feature_count)
            shape = self._engine.shape_of(indices.numel(), offsets.numel(), flat_sizes)
            self._engine.prefetch(self._storage(), shape, indices, offsets)

    @torch.jit.ignore
    def flush(self) -> None:
        """Write the cache's changed rows back to host memory.

        Until the next step, the host tables may then be read and written by any means. The cache
        keeps its rows, and reloads their values at that step.
        """
        self._flush(may_be_written=True)

    def _flush(self, may_be_written: bool) -> None:
        if self._engine.host is not None:
            with self._engine.on_device():
                self._engine.host.flush(self._storage(), may_be_written)

    def reset_cache_states(self) -> None:
        """Write the cache's changed rows back to host memory, and empty the cache."""
        if self._engine.host is not None:
            with self._engine.on_device():
                self._engine.host.reset(self._storage())

    def host_rows(self) -> HostRows | None:
        """Return access to the rows of the host tables, or None if there is no host table.

        recsys-pipeline and recsys-sharding call this.
        """
        return None if self._engine.host is None else _ModuleHostRows(self)

    def dynamic_rows(self) -> DynamicRows | None:
        """Return access to the maps of the dynamic tables, or None if there is no such table.

        recsys-pipeline and recsys-sharding call this.
        """
        maps = self._engine.id_maps
        return None if maps is None else _ModuleDynamicRows(self._engine, maps)

    def step_counter(self) -> StepCounter | None:
        """Return the counter of this module's steps, or None if it reports no statistics.

        recsys-pipeline replays a `forward` from a CUDA graph only if the class that defines it also
        defines this method and `after_replay`. It then tells the counter of each replay.
        """
        return self._step_reporter

    def after_replay(self) -> None:
        """Do the host's part of a `forward` that a CUDA graph has replayed, for recsys-pipeline."""
        self._engine.warn_of_faults(self.bounds_check_warning)

    def held_gradient(self) -> HeldGradient:
        """Return the object that holds this module's gradient while its updates are deferred.

        `defer_updates`, recsys-pipeline and recsys-sharding call this. The call defers nothing.
        """
        if self._engine.held is None:
            self._engine.held = ModuleGradient(self)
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
        """Look up and pool a batch. The result's backward updates the tables in place.

        Bag `b` of feature `f` is `indices[offsets[f * B + b] : offsets[f * B + b + 1]]`, where `B`
        is the batch size. Padding (id -1) and out-of-range ids read and train no row. A dynamic
        table takes any other id, and changes its map only in training mode, with gradients.

        Args:
            indices: The ids of all bags, as int32 or int64.
            offsets: Where each bag starts, followed by `len(indices)`, as int32 or int64.
            per_sample_weights: A factor for each id's row. It is ignored without pooling.
            feature_requires_grad: For each feature, whether its per-sample weights get their
                gradient. The others get zeros.
            batch_size_per_feature_per_rank: For a variable batch, each feature's batch size on
                each rank. Bags are then ordered by feature, rank and sample.
            total_unique_indices: Ignored. FBGEMM reads it only under options that we refuse.
            hash_zch_identities: Ignored, for the same reason.
            hash_zch_runtime_meta: Ignored, for the same reason.
            vbe_output: For a variable batch, a flat output that several modules fill together.
            vbe_output_offsets: `[ranks, features]`: where each block starts in `vbe_output`.

        Returns:
            `[B, sum of the features' widths]`, or `[len(indices), width]` without pooling. For a
            variable batch it is flat, and ordered by rank, feature and sample. With `vbe_output`
            it is that tensor, with this module's blocks filled.

        Raises:
            TypeError: If a tensor has the wrong dtype.
            ValueError: If a tensor has the wrong shape or device, or the sizes do not add up.
        """
        if torch.jit.is_tracing():
            raise NotImplementedError(NO_TORCHSCRIPT)
        traced = torch.compiler.is_compiling()
        if not traced and is_fx_symbolic_tracing():
            traced = True  # `make_fx` passes real tensors, and would miss a Triton launch.
            leaf = as_fx_leaf(
                self,
                *(indices, offsets, per_sample_weights, feature_requires_grad),
                *(batch_size_per_feature_per_rank, None, None, None),
                *(vbe_output, vbe_output_offsets),
            )
            if leaf is not None:
                return leaf

        placeholder = self.placeholder_autograd_tensor
        features = self._feature_count
        device = self.bounds_check_warning.device
        check_tensors(device, features, indices, offsets, per_sample_weights, feature_requires_grad)
        sizes = None
        if batch_size_per_feature_per_rank is not None:
            sizes = flatten_sizes(batch_size_per_feature_per_rank, features)
        if vbe_output is not None or vbe_output_offsets is not None:
            _check_shared_output(self._engine, device, sizes, vbe_output, vbe_output_offsets)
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
                shape = self._engine.for_training(shape)
                output = _Lookup.apply(placeholder, per_sample_weights, (self, shape, tensors))
            else:
                output, _, _ = self._look_up(shape, indices, offsets, per_sample_weights, False)
        if vbe_output is None:
            return output
        positions = operators.shared_positions(self._handle, vbe_output_offsets, sizes)
        return _FillSharedOutput.apply(vbe_output, output, positions)

    def _look_up(
        self,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        training: bool,
    ) -> tuple[Tensor, Saved, StepProbe | None]:
        """Run the engine's forward. On a reported step, also return the probe that timed it."""
        reporter, forward = self._step_reporter, self._engine.forward
        if (maps := self._engine.id_maps) is not None:
            is_step = training and self.training
            indices = self._engine.rows_of(self._storage(), shape, indices, offsets, is_step)
        probe = None if reporter is None else reporter.begin(shape, indices, offsets)
        state = self._storage(), self._rates(), self.bounds_check_warning
        arguments = (*state, shape, indices, offsets, per_sample_weights, training, self.training)
        output, saved = probe.time_forward(forward, *arguments) if probe else forward(*arguments)
        if maps is not None and training:
            maps.passes.note(saved.scalars, is_step)
        return output, saved, probe


def as_fx_leaf(module: nn.Module, *arguments: object) -> Tensor | None:
    """Record a call of `module` as one fx node. Returns None if no argument is a proxy."""
    proxy = next((argument for argument in arguments if isinstance(argument, Proxy)), None)
    if proxy is None:
        return None
    tracer: Any = proxy.tracer  # A `Tracer`, whose proxies stand for tensors.
    if tracer.root is not module:
        return tracer.create_proxy("call_module", tracer.path_of_module(module), arguments, {})

    def table_batched_lookup(*arguments: Any) -> Tensor:
        return module.forward(*arguments)

    return tracer.create_proxy("call_function", table_batched_lookup, arguments, {})


class _ModuleHostRows(HostRows):
    """One TBE's `HostRows`. It uses a row's cache slot if it has one, and else host memory."""

    def __init__(self, module: LookupModule) -> None:
        self._module = module

    def holds(self, table: int) -> bool:
        return bool(self._module._engine.geometry.locations[table])

    def read(self, array: int, rows: Tensor, values: Tensor) -> None:
        self._module._engine.copy_host_rows(self._module._storage(), array, rows, values, False)

    def write(self, array: int, rows: Tensor, values: Tensor) -> None:
        self._module._engine.copy_host_rows(self._module._storage(), array, rows, values, True)

    def before_replay(self) -> None:
        engine = self._module._engine
        assert engine.host is not None
        with engine.on_device():
            engine.host.before_replay(self._module._storage())


class _ModuleDynamicRows(DynamicRows):
    """One TBE's `DynamicRows`."""

    def __init__(self, engine: Engine, maps: IdMaps) -> None:
        self._engine, self._maps = engine, maps

    def latest_rows(self) -> Tensor:
        assert self._maps.latest_rows is not None
        return self._maps.latest_rows

    def recording(self) -> AbstractContextManager[list[None]]:
        return self._maps.recording()

    def before_replay(self, steps: int) -> None:
        self._maps.before_replay(steps, self._engine.first_held_step)


class _Lookup(torch.autograd.Function):
    """The eager lookup. Autograd does not see the tables, only the empty placeholder."""

    @staticmethod
    def forward(
        ctx: Any,
        placeholder: Tensor,
        per_sample_weights: Tensor | None,
        call: tuple[LookupModule, Shape, tuple[Tensor, Tensor, Tensor | None, Tensor | None]],
    ) -> Tensor:
        module, shape, (indices, offsets, _, feature_requires_grad) = call
        output, saved, probe = module._look_up(shape, indices, offsets, per_sample_weights, True)
        ctx.save_for_backward(per_sample_weights, feature_requires_grad, *saved)
        ctx.call = module, shape, probe
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Only `create_graph=True` needs `once_differentiable`, which is too slow for every step.
        if torch.is_grad_enabled():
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


def _check_shared_output(
    engine: Engine,
    device: torch.device,
    sizes: list[int] | None,
    output: Tensor | None,
    block_offsets: Tensor | None,
) -> None:
    """Raise unless `vbe_output` and `vbe_output_offsets` fit this module and its batch."""
    if sizes is None or output is None or block_offsets is None:
        raise ValueError(
            "vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank go together"
        )
    if output.dtype != engine.options.output_dtype or not output.is_contiguous():
        raise TypeError(f"vbe_output must be a contiguous {engine.options.output_dtype} tensor")
    if output.device != device or block_offsets.device != device:
        raise ValueError(f"vbe_output and vbe_output_offsets must be on {device}")
    if block_offsets.numel() != len(sizes):
        raise ValueError(
            f"vbe_output_offsets has {block_offsets.numel()} entries "
            f"for {len(sizes)} pairs of rank and feature"
        )


class _FillSharedOutput(torch.autograd.Function):
    """Writes one module's output into the `vbe_output` that several modules share."""

    @staticmethod
    def forward(ctx: Any, shared: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(positions)
        # Through `.data`, so that the other modules' results do not look modified to autograd.
        result = shared.data
        result.view(-1).index_copy_(0, positions, values)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (positions,) = ctx.saved_tensors
        shared_needs_grad, _, _ = ctx.needs_input_grad
        shared_grad = grad if shared_needs_grad else None
        return shared_grad, grad.reshape(-1).index_select(0, positions), None
