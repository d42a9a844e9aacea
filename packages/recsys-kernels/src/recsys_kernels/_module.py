"""Our own table-batched embedding module, which needs neither FBGEMM nor TorchRec."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from recsys_kernels import _host_memory
from recsys_kernels._backend import HostStorage, Storage
from recsys_kernels._common.contracts import Reporter
from recsys_kernels._engine import Engine
from recsys_kernels._geometry import Geometry, Location
from recsys_kernels._lookup.host_views import watch
from recsys_kernels._lookup.module import LookupModule
from recsys_kernels._options import Rates, UnsupportedOption
from recsys_kernels._options.dynamic_ids import DynamicIds, check_dynamic_ids, checked_range
from recsys_kernels._options.fbgemm_options import check_arguments
from recsys_kernels._options.parse import (
    Choice,
    Spec,
    ignored_option_message,
    parse_cache_size,
    parse_number,
    parse_options,
    parse_rates,
    parse_specs,
)
from recsys_kernels._options.values import CacheSize
from recsys_kernels._state_dict import FlatArray, cache_counters, from_fbgemm, to_fbgemm


class ReporterConfig(Protocol):
    """FBGEMM's `TBEStatsReporterConfig`, or recsys-monitoring's `StatsReporterConfig`."""

    def create_reporter(self) -> Reporter | None:
        """Return the reporter for one module, or None for no statistics."""


class TableBatchedEmbeddingBags(LookupModule):
    """Embedding tables that are looked up together, with the optimizer fused into backward.

    It takes the arguments of FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`, and loads and saves
    the same state dicts. An enum may also be given by name, and a precision as a torch dtype. None
    means FBGEMM's default. The tables start at zero.

    Args:
        embedding_specs: For each table, `(rows, dim)` or `(rows, dim, location, compute_device)`.
            A `MANAGED` table is in pinned host memory. A `MANAGED_CACHING` table is too, and its
            hot rows and their optimizer state are cached on the GPU.
        feature_table_map: For each feature, the index of its table. By default, one per table.
        cache_algorithm: Ignored.
        cache_load_factor: The fraction of the cached tables' rows that sizes the cache, 0.2 by
            default. The cache takes as many bytes as FBGEMM's, optimizer state included.
        cache_sets: The size of the cache in sets of 32 rows. It overrides `cache_load_factor`.
        cache_reserved_memory: The bytes of GPU memory that `cache_load_factor` must leave free.
        cache_precision: The precision at which the cache's size is computed.
        weights_precision: The tables' dtype: "fp32", "fp16" or "bf16".
        output_dtype: The output's dtype, from the same three.
        enforce_hbm: Whether to put every table on the GPU, whatever its location.
        optimizer: "exact_sgd", "exact_adagrad", "exact_row_wise_adagrad", "adam",
            "partial_row_wise_adam", "lamb", "partial_row_wise_lamb" or "lars_sgd".
        record_cache_metrics: Only adds FBGEMM's keys for it to the state dict.
        gather_uvm_cache_stats: Only adds FBGEMM's keys for it to the state dict.
        stochastic_rounding: Whether updates of 16-bit tables are rounded stochastically.
        gradient_clipping: Whether to clamp each element of the output's gradient.
        max_gradient: The bound of that clamp.
        max_norm: For row-wise Adagrad, the largest 2-norm of an updated row. 0 means no limit.
        learning_rate: The initial learning rate.
        eps: The epsilon of Adagrad, Adam and LAMB.
        momentum: The momentum of LARS.
        weight_decay: For Adam, LAMB and LARS, and for row-wise Adagrad with a `weight_decay_mode`.
        weight_decay_mode: For row-wise Adagrad: "none", "l2" or "decouple".
        eta: The trust coefficient of LARS.
        beta1: The decay of the first moment of Adam and LAMB.
        beta2: The decay of their second moment.
        pooling_mode: "sum", "mean", or "none" for tables of one width.
        device: By default the specs' compute device, or else a GPU if there is one.
        bounds_check_mode: What to do about an out-of-range id or a bad offset: "warning" counts and
            logs it, "fatal" fails, and "ignore" or "none" is silent. Such an id never reads a row.
        stats_reporter_config: Where to report statistics, if anywhere.
        table_names: The tables' names in those statistics.
        dynamic_ids: The tables that take any int64 id, by number, each with its `DynamicIds`.
        **other_fbgemm_options: FBGEMM's other options. Each must be unset, or have no effect.

    Raises:
        ValueError: If a value is invalid. For an unsupported option, and for a `weight_decay` or
            `max_norm` that the optimizer would ignore, it is a `NotImplementedError` too.
        TypeError: If an option is unknown or has the wrong type.
        MemoryError: If the host tables do not fit into host memory.
    """

    weights: Tensor
    momentum1: Tensor | None
    momentum2: Tensor | None
    iter: Tensor
    _cache_size: CacheSize
    # Defaults for pickles that lack these two.
    _cache_counters: tuple[str, ...] = ()
    _host: HostStorage | None = None  # Not registered as buffers, which `.to()` and DDP would copy.

    def __init__(
        self,
        embedding_specs: Sequence[Spec],
        feature_table_map: Iterable[int] | None = None,
        cache_algorithm: Choice = None,
        cache_load_factor: float | None = None,
        cache_sets: int | None = None,
        cache_reserved_memory: float | None = None,
        cache_precision: Choice = None,
        weights_precision: Choice = "fp32",
        output_dtype: Choice = "fp32",
        enforce_hbm: bool | None = None,
        optimizer: Choice = "exact_sgd",
        record_cache_metrics: object = None,
        gather_uvm_cache_stats: bool | None = None,
        stochastic_rounding: bool | None = True,
        gradient_clipping: bool | None = False,
        max_gradient: float | None = 1.0,
        max_norm: float | None = 0.0,
        learning_rate: float | None = 0.01,
        eps: float | None = 1e-8,
        momentum: float | None = 0.9,
        weight_decay: float | None = 0.0,
        weight_decay_mode: Choice = "none",
        *,  # From here on, FBGEMM's releases disagree on the order.
        eta: float | None = 0.001,
        beta1: float | None = 0.9,
        beta2: float | None = 0.999,
        pooling_mode: Choice = "sum",
        device: str | int | torch.device | None = None,
        bounds_check_mode: Choice = "warning",
        stats_reporter_config: ReporterConfig | None = None,
        table_names: Sequence[str] | None = None,
        dynamic_ids: Mapping[int, DynamicIds] | None = None,
        **other_fbgemm_options: object,
    ) -> None:
        super().__init__()
        self._current_rates = parse_rates(
            learning_rate=learning_rate,
            eps=eps,
            weight_decay=weight_decay,
            beta1=beta1,
            beta2=beta2,
            momentum=momentum,
            eta=eta,
            max_norm=max_norm,
        )
        options = parse_options(
            weights_precision=weights_precision,
            output_dtype=output_dtype,
            pooling_mode=pooling_mode,
            optimizer=optimizer,
            weight_decay_mode=weight_decay_mode,
            max_norm=self._current_rates.max_norm,
            gradient_clipping=gradient_clipping,
            max_gradient=max_gradient,
            stochastic_rounding=stochastic_rounding,
            bounds_check_mode=bounds_check_mode,
        )
        check_arguments(options.optimizer, **other_fbgemm_options)
        rates = self._current_rates
        if message := ignored_option_message(options, rates.weight_decay, rates.max_norm):
            raise UnsupportedOption(message)
        self._cache_counters = cache_counters(record_cache_metrics, gather_uvm_cache_stats)
        self.embedding_specs = list(embedding_specs)
        shapes, locations, device = parse_specs(self.embedding_specs, device)
        geometry = Geometry.of(shapes, feature_table_map, () if enforce_hbm else locations)
        engine = Engine(geometry, options)
        if table_names is not None and len(table_names) != len(shapes):
            raise ValueError(f"table_names has {len(table_names)} names for {len(shapes)} tables")
        check_dynamic_ids({} if dynamic_ids is None else dynamic_ids, [*range(len(shapes))])
        self.feature_table_map = list(geometry.feature_tables)
        self.table_names = None if table_names is None else list(table_names)

        if geometry.host_locations:
            if Location.CACHED in locations:
                self._cache_size = parse_cache_size(
                    options, cache_load_factor, cache_sets, cache_reserved_memory, cache_precision
                )
            else:
                self._cache_size = parse_cache_size(options)
            self._host = _host_memory.allocate(geometry, options, self._cache_size, device)

        def zeros(size: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=device)

        sizes = {"row": geometry.first_rows[-1], "element": geometry.first_elements[-1]}
        self.placeholder_autograd_tensor = nn.Parameter(zeros(0, torch.float32))
        self.register_buffer("weights", zeros(sizes["element"], options.weights_dtype))
        for name in ("momentum1", "momentum2"):
            kind = getattr(options.optimizer, name)
            self.register_buffer(name, kind and zeros(sizes[kind], torch.float32))
        self.register_buffer("bounds_check_warning", zeros(1, torch.int64))
        # As in FBGEMM, only the optimizers with a bias correction save their step.
        self.register_buffer("iter", zeros(1, torch.int64), persistent=self.momentum2 is not None)

        reporter = stats_reporter_config.create_reporter() if stats_reporter_config else None
        self._attach_engine(engine, reporter, str(uuid.uuid4()), self.table_names)
        if self._step_reporter is not None:
            self._step_reporter.claim_name("")
        if dynamic_ids:
            self._make_whole_tables_dynamic(dynamic_ids, self.table_names)

    def _storage(self) -> Storage:
        buffers = self._buffers  # Faster than `nn.Module.__getattr__`.
        weights, step = buffers["weights"], buffers["iter"]
        assert weights is not None
        assert step is not None
        return Storage(weights, buffers["momentum1"], buffers["momentum2"], step, self._host)

    def _rates(self) -> Rates:
        return self._current_rates

    def _arrays(self) -> dict[str, FlatArray]:
        """Return the weights and the optimizer's states, by the names of their buffers."""
        optimizer = self._engine.options.optimizer
        kinds = {"weights": "element", "momentum1": optimizer.momentum1}
        kinds["momentum2"] = optimizer.momentum2
        arrays = {}
        for name, kind in kinds.items():
            if kind:
                on_host = getattr(self._host, name) if self._host else None
                view = None if on_host is None else watch(on_host.detach())
                arrays[name] = FlatArray(kind, getattr(self, name), view)
        return arrays

    def split_embedding_weights(self) -> list[Tensor]:
        """Return each table as a `[rows, dim]` view, which may be kept and written to."""
        self.flush()
        return self._arrays()["weights"].split(self._engine.geometry)

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Return views of each table's optimizer states, or an empty list for SGD.

        A state is `[rows, dim]`, or `[rows]` if it is row-wise.
        """
        self.flush()
        _, *states = (array.split(self._engine.geometry) for array in self._arrays().values())
        return [list(views) for views in zip(*states, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """Return the views of `split_optimizer_states` by FBGEMM's names, such as "exp_avg"."""
        names = self._engine.options.optimizer.state_names
        return [dict(zip(names, views, strict=True)) for views in self.split_optimizer_states()]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        """Return the flat tensor whose state dict key is `state`, or raise `ValueError`."""
        entries = {**self.state_dict(), "iter": self.iter}
        if state not in entries:
            raise ValueError(f"there is no optimizer buffer {state!r}")
        return entries[state]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        """Fill every table with values drawn uniformly between `min_val` and `max_val`.

        Dynamic tables draw their new rows from that range too, unless they have an `init_range`.
        """
        if self._engine.id_maps is not None:
            self._engine.id_maps.set_init_range(*checked_range((min_val, max_val)))
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)

    def get_learning_rate(self) -> float:
        """Return the current learning rate."""
        return self._current_rates.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        """Set the learning rate from the next forward on, also for a captured CUDA graph.

        Call it outside any capture.
        """
        self.update_hyper_parameters({"lr": lr})

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Set any of "lr", "eps", "beta1", "beta2" and "weight_decay" from the next forward on.

        Raises:
            ValueError: For another key, a value out of range, or a weight decay that the
                optimizer would ignore. Nothing is changed then.
        """
        changes = {}
        for name, value in params_dict.items():
            if name not in ("lr", "eps", "beta1", "beta2", "weight_decay"):
                raise UnsupportedOption(f"the hyperparameter {name!r} cannot be set")
            changes["learning_rate" if name == "lr" else name] = parse_number(name, value)
        if message := ignored_option_message(
            self._engine.options, changes.get("weight_decay", 0.0)
        ):
            raise UnsupportedOption(message)
        rates = self._current_rates._replace(**changes)
        self._engine.set_rates(rates)
        self._current_rates = rates

    def set_optimizer_step(self, step: int) -> None:
        """Set the count of updates so far, from which Adam and LAMB get their bias corrections."""
        self.iter.fill_(step)

    def extra_repr(self) -> str:
        geometry, options = self._engine.geometry, self._engine.options
        return (
            f"tables={len(geometry.rows)}, features={len(geometry.feature_tables)}, "
            f"{options.weights_dtype}, {options.pooling} pooling, {options.optimizer_name}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """Let `.to()` move the tables, but keep their precision if the model is cast."""

        def move(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            if probe.dtype == tensor.dtype:
                return fn(tensor)
            return tensor.to(probe.device)

        if self._host is not None:
            self._move_host_tables(fn(self.weights.new_empty(0)).device)
        super()._apply(move, recurse)
        self._adopt_storage()
        return self

    def _move_host_tables(self, device: torch.device) -> None:
        if self.weights.is_meta:
            self._host = self._allocate_host_tables(device)
        elif device != self.weights.device:
            raise UnsupportedOption(
                f"a module with tables in host memory cannot move from {self.weights.device} to "
                f"{device}; make one there, and load this one's state dict into it"
            )

    def _allocate_host_tables(self, device: torch.device) -> HostStorage:
        geometry, options = self._engine.geometry, self._engine.options
        return _host_memory.allocate(geometry, options, self._cache_size, device)

    def __getstate__(self) -> dict[str, object]:
        state = super().__getstate__()
        if self._host is not None and not self.weights.is_meta:
            # Torch takes host tables for CUDA tensors, and would unpickle them into GPU memory.
            state["_host"] = [None if array is None else array.cpu() for array in self._host.arrays]
        return state

    def _register(self) -> None:
        if isinstance(saved := self._host, list):  # From `__getstate__`.
            self._host = self._allocate_host_tables(self.weights.device)
            for array, values in zip(self._host.arrays, saved, strict=True):
                if array is not None:
                    array.copy_(values)
        super()._register()

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._arrays():
            del destination[prefix + name]
        for key, value in self._fbgemm_entries().items():
            destination[prefix + key] = value

    def _fbgemm_entries(self) -> dict[str, Tensor]:
        geometry = self._engine.geometry
        return to_fbgemm(geometry, self._arrays(), self._cache_counters, self.weights.device)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        self.reset_cache_states()
        try:
            own, geometry = self._fbgemm_entries(), self._engine.geometry
            converted = from_fbgemm(given, own, geometry, self._arrays())
        except ValueError as error:
            *_, error_messages = rest
            error_messages.append(f"{prefix}{error}")
            return
        super()._load_from_state_dict({prefix + k: v for k, v in converted.items()}, prefix, *rest)
        self._adopt_storage()
