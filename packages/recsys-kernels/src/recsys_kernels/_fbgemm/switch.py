"""Switches one FBGEMM module to these kernels, if they do all that it does."""

import inspect
import logging
from typing import Any

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)

from recsys_kernels._engine import Engine
from recsys_kernels._fbgemm.accelerated import AcceleratedEmbeddingBags, empty_fbgemm_cache
from recsys_kernels._fbgemm.groups import TableGroup
from recsys_kernels._geometry import Geometry, Location
from recsys_kernels._options import UnsupportedOption
from recsys_kernels._options.parse import parse_options, parse_specs, why_unread
from recsys_kernels._options.table import refuse_module


def switch(group: TableGroup) -> None:
    """Give a group our kernels, or raise `UnsupportedOption` and leave it as it was."""
    module = group.module
    if isinstance(module, AcceleratedEmbeddingBags):
        return
    if not isinstance(module, SplitTableBatchedEmbeddingBagsCodegen):
        raise UnsupportedOption(f"it runs on {group.kind}, not on FBGEMM's fused module")
    if type(module) is not SplitTableBatchedEmbeddingBagsCodegen:
        raise UnsupportedOption(f"{type(module).__name__} may change what FBGEMM's module does")
    refuse_module(module, inspect.signature(type(module)).parameters)
    engine = _engine_for(module)
    _check_storage(module, engine)
    args = module.optimizer_args
    # FBGEMM ignores it too, so to refuse would only leave the same tables on slower kernels.
    if reason := why_unread(engine.options, args.weight_decay, args.max_norm):
        logging.getLogger("recsys_kernels").warning("Tables %s: %s", list(group.tables), reason)
    if engine.geometry.tables_in(Location.CACHED):
        _take_over_cache(module)
    module.__class__ = AcceleratedEmbeddingBags
    module._start(engine, module.stats_reporter, module.uuid, group.tables, group.features)
    if group.place and (counter := module.step_counter()):
        module.uuid = counter.take_name(group.place)
    # recsys-sharding sets these two.
    if frozen := vars(module).pop("frozen_tables", None):
        module.frozen_tables = frozen
    if average := vars(module).pop("average_gradient", None):
        module.held_gradient().average = average


def _engine_for(module: Any) -> Engine:
    shapes, locations, _ = parse_specs(module.embedding_specs, "meta")
    args = module.optimizer_args
    options = parse_options(
        weights_precision=module.weights_precision,
        output_dtype=SparseType.from_int(module.output_dtype),
        pooling_mode=module.pooling_mode,
        optimizer=module.optimizer,
        weight_decay_mode=module.weight_decay_mode,
        max_norm=args.max_norm,
        gradient_clipping=args.gradient_clipping,
        max_gradient=args.max_gradient,
        stochastic_rounding=args.stochastic_rounding,
        bounds_check_mode=module.bounds_check_mode_int,
    )
    try:
        return Engine(Geometry.of(shapes, module.feature_table_map, locations), options)
    except ValueError as error:
        raise UnsupportedOption(str(error)) from None


def _take_over_cache(module: Any) -> None:
    empty_fbgemm_cache(module)
    hooks = module._backward_pre_hooks  # With `prefetch_pipeline`, one unlocks the cache's lines.
    for key in [key for key in hooks if hooks[key] == module._update_cache_counter_and_locations]:
        del hooks[key]


def _check_storage(module: Any, engine: Engine) -> None:
    """The kernels take FBGEMM's tensors as they are."""
    if tuple(module.weights_physical_offsets) != engine.geometry.first_elements[:-1]:
        raise UnsupportedOption("its tables do not lie end to end in one tensor")
    memory = "host" if module.use_cpu else "dev"
    for state in ("momentum1", "momentum2"):
        if not (kind := getattr(engine.options.optimizer, state)):
            continue
        on_host = engine.geometry.host_elements if kind == "element" else 0
        if getattr(module, f"{state}_uvm").numel() != on_host:
            raise UnsupportedOption("uvm_non_rowwise_momentum is not supported")
        if (dtype := getattr(module, f"{state}_{memory}").dtype).itemsize != 4:
            raise UnsupportedOption(f"optimizer_state_dtypes of {dtype} are not supported")
