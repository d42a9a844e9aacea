"""The embedding module that needs no FBGEMM."""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from recsys_kernels import _host_memory
from recsys_kernels._backend import HostStorage, Storage
from recsys_kernels._engine import Engine
from recsys_kernels._geometry import Geometry, Location
from recsys_kernels._lookup.host_views import watch
from recsys_kernels._lookup.module import LookupModule
from recsys_kernels._options import Rates, UnsupportedOption
from recsys_kernels._options.parse import (
    parse_cache_size,
    parse_number,
    parse_options,
    parse_rates,
    parse_specs,
    why_unread,
)
from recsys_kernels._options.table import refuse_arguments
from recsys_kernels._options.values import CacheSize
from recsys_kernels._state_dict import Flat, cache_counters, from_fbgemm, to_fbgemm


class TableBatchedEmbeddingBags(LookupModule):
    """Embedding tables that are looked up together, with the optimizer fused into backward.

    Takes the arguments of FBGEMM's `SplitTableBatchedEmbeddingBagsCodegen`. A spec may also be a
    plain `(rows, dim)`, an enum its name as a string, and a precision a torch dtype. `None` means
    FBGEMM's default. An FBGEMM option that these kernels lack is refused by name, unless it would
    change nothing. So is a `weight_decay` or `max_norm` that the optimizer would ignore.

    A table whose location is `MANAGED` lies in pinned host memory. With `MANAGED_CACHING` its hot
    rows and their optimizer state are kept on the GPU, in as many bytes as FBGEMM's cache takes.

    The tables start at zero. Plain specs with no `device` go on the GPU if there is one.
    """

    weights: Tensor
    momentum1: Tensor | None
    momentum2: Tensor | None
    iter: Tensor
    _cache_counters: tuple[str, ...] = ()  # Older pickles lack it, and the next.
    _host: HostStorage | None = None  # No buffers, since `.to()` and DDP would copy those.
    _cache_size: CacheSize

    def __init__(
        self,
        embedding_specs: Sequence[Sequence[Any]],
        feature_table_map: Iterable[int] | None = None,
        cache_algorithm: Any = None,
        cache_load_factor: float | None = None,
        cache_sets: int | None = None,
        cache_reserved_memory: float | None = None,
        cache_precision: Any = None,
        weights_precision: Any = "fp32",
        output_dtype: Any = "fp32",
        enforce_hbm: bool | None = None,
        optimizer: Any = "exact_sgd",
        record_cache_metrics: Any = None,
        gather_uvm_cache_stats: bool | None = None,
        stochastic_rounding: bool | None = True,
        gradient_clipping: bool | None = False,
        max_gradient: float | None = 1.0,
        max_norm: float | None = 0.0,
        learning_rate: float | None = 0.01,
        eps: float | None = 1e-8,
        momentum: float | None = 0.9,
        weight_decay: float | None = 0.0,
        weight_decay_mode: Any = "none",
        *,  # From here on, FBGEMM's releases disagree on the order.
        eta: float | None = 0.001,
        beta1: float | None = 0.9,
        beta2: float | None = 0.999,
        pooling_mode: Any = "sum",
        device: str | int | torch.device | None = None,
        bounds_check_mode: Any = "warning",
        stats_reporter_config: Any = None,
        table_names: Sequence[str] | None = None,
        **other_fbgemm_options: Any,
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
        refuse_arguments(options.optimizer, **other_fbgemm_options)
        rates = self._current_rates
        if reason := why_unread(options, rates.weight_decay, rates.max_norm):
            raise UnsupportedOption(reason)
        self._cache_counters = cache_counters(record_cache_metrics, gather_uvm_cache_stats)
        self.embedding_specs = list(embedding_specs)
        shapes, locations, device = parse_specs(self.embedding_specs, device)
        geometry = Geometry.of(shapes, feature_table_map, () if enforce_hbm else locations)
        engine = Engine(geometry, options)
        if table_names is not None and len(table_names) != len(shapes):
            raise ValueError(f"table_names has {len(table_names)} names for {len(shapes)} tables")
        self.feature_table_map = list(geometry.feature_tables)
        self.table_names = None if table_names is None else list(table_names)

        if geometry.host_locations:
            sizing = cache_load_factor, cache_sets, cache_reserved_memory, cache_precision
            is_cached = Location.CACHED in locations
            self._cache_size = parse_cache_size(options, *(sizing if is_cached else [None] * 4))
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

        reporter = stats_reporter_config and stats_reporter_config.create_reporter()
        self._start(engine, reporter, str(uuid.uuid4()), self.table_names)
        if self._step_reporter is not None:
            self._step_reporter.take_name("")

    def _storage(self) -> Storage:
        flats: Any = self._buffers  # Quicker than reading them as attributes.
        states = flats["momentum1"], flats["momentum2"]
        return Storage(flats["weights"], *states, flats["iter"], self._host)

    def _rates(self) -> Rates:
        return self._current_rates

    def _flats(self) -> dict[str, Flat]:
        optimizer = self._engine.options.optimizer
        kinds = {"weights": "element", "momentum1": optimizer.momentum1}
        kinds["momentum2"] = optimizer.momentum2
        flats = {}
        for name, kind in kinds.items():
            if kind:
                home = self._host and getattr(self._host, name)
                on_host = None if home is None else watch(home.detach())
                flats[name] = Flat(kind, getattr(self, name), on_host)
        return flats

    def split_embedding_weights(self) -> list[Tensor]:
        """Each table, as a `[rows, dim]` view that may be kept and written to."""
        self.flush()
        return self._flats()["weights"].split(self._engine.geometry)

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """Such views of each table's optimizer state. Empty for SGD."""
        self.flush()
        _, *states = (flat.split(self._engine.geometry) for flat in self._flats().values())
        return [list(views) for views in zip(*states, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """The same views, under FBGEMM's names."""
        names = self._engine.options.optimizer.state_names
        return [dict(zip(names, views, strict=True)) for views in self.split_optimizer_states()]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        """A flat tensor, by its key in the state dict."""
        entries = {**self.state_dict(), "iter": self.iter}
        if state not in entries:
            raise ValueError(f"there is no optimizer buffer {state!r}")
        return entries[state]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)

    def get_learning_rate(self) -> float:
        return self._current_rates.learning_rate

    def set_learning_rate(self, lr: float) -> None:
        """Holds from the next forward on, also for a CUDA graph that is already captured."""
        self.update_hyper_parameters({"lr": lr})

    def update_hyper_parameters(self, params_dict: Mapping[str, float]) -> None:
        """Set any of `lr`, `eps`, `beta1`, `beta2` and `weight_decay`."""
        changes = {}
        for name, value in params_dict.items():
            if name not in ("lr", "eps", "beta1", "beta2", "weight_decay"):
                raise UnsupportedOption(f"the hyperparameter {name!r} cannot be set")
            changes["learning_rate" if name == "lr" else name] = parse_number(name, value)
        if reason := why_unread(self._engine.options, changes.get("weight_decay", 0.0)):
            raise UnsupportedOption(reason)
        rates = self._current_rates._replace(**changes)
        self._engine.set_rates(rates)
        self._current_rates = rates

    def set_optimizer_step(self, step: int) -> None:
        self.iter.fill_(step)

    def extra_repr(self) -> str:
        geometry, options = self._engine.geometry, self._engine.options
        return (
            f"tables={len(geometry.rows)}, features={len(geometry.feature_tables)}, "
            f"{options.weights_dtype}, {options.pooling} pooling, {options.optimizer_name}"
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`.to()` moves the tables. A cast of the model leaves their precision as it was chosen."""

        def move(tensor: Tensor) -> Tensor:
            probe = fn(tensor.new_empty(0))
            if probe.dtype == tensor.dtype:
                return fn(tensor)
            return tensor.to(probe.device)

        if self._host is not None:
            self._move_host_tables(fn(self.weights.new_empty(0)).device)
        super()._apply(move, recurse)
        self._follow_storage()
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

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        if self._host is not None and not self.weights.is_meta:
            # As tensors of the GPU, they would be loaded into its memory.
            state["_host"] = [None if each is None else each.cpu() for each in self._host.arrays]
        return state

    def _register(self) -> None:
        if isinstance(saved := self._host, list):
            self._host = self._allocate_host_tables(self.weights.device)
            for home, values in zip(self._host.arrays, saved, strict=True):
                if home is not None:
                    home.copy_(values)
        super()._register()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._flats():
            del destination[prefix + name]
        for key, value in self._fbgemm_entries().items():
            destination[prefix + key] = value

    def _fbgemm_entries(self) -> dict[str, Tensor]:
        geometry = self._engine.geometry
        return to_fbgemm(geometry, self._flats(), self._cache_counters, self.weights.device)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        given = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        self.reset_cache_states()
        try:
            plain = from_fbgemm(given, self._fbgemm_entries(), self._engine.geometry, self._flats())
        except ValueError as error:
            *_, error_messages = rest
            error_messages.append(f"{prefix}{error}")
            return
        super()._load_from_state_dict({prefix + k: v for k, v in plain.items()}, prefix, *rest)
        self._follow_storage()
