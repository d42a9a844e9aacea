"""Switches one of FBGEMM's table-batched embedding modules (TBEs) to our kernels."""

import inspect
import logging
import re
from collections.abc import Sequence

from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from recsys_kernels._common.tables import TableGroup
from recsys_kernels._engine import Engine
from recsys_kernels._fbgemm.accelerated import AcceleratedEmbeddingBags, empty_fbgemm_cache
from recsys_kernels._fbgemm.dense import AcceleratedDenseEmbeddingBags, DenseEngine
from recsys_kernels._geometry import Geometry, Location
from recsys_kernels._options import UnsupportedOption
from recsys_kernels._options.fbgemm_options import check_fbgemm_module
from recsys_kernels._options.parse import Choice, ignored_option_message, parse_options, parse_specs

_logger = logging.getLogger("recsys_kernels")
# What `DistributedModelParallel`, its DDP and `torch.compile` add to the path of a user's module.
_WRAPPER_PREFIXES = re.compile(r"_dmp_wrapped_module\.(module\.)?|_orig_mod\.")


def is_fbgemm_tbe(module: object) -> bool:
    """Return whether `module` is FBGEMM's fused TBE or a subclass of it, switched or not."""
    return isinstance(module, SplitTableBatchedEmbeddingBagsCodegen)


def switch(group: TableGroup, table_names: list[str]) -> None:
    """Switch a group's TBE to our kernels, or raise `UnsupportedOption` and leave it unchanged."""
    tbe, wrapper = group.tbe, group.wrapper
    if isinstance(tbe, AcceleratedEmbeddingBags | AcceleratedDenseEmbeddingBags):
        return
    if isinstance(tbe, DenseTableBatchedEmbeddingBagsCodegen):
        mode = (wrapper.config.fused_params or {}).get("bounds_check_mode")
        switch_dense(tbe, wrapper._feature_table_map, mode)
        return
    if not is_fbgemm_tbe(tbe):
        kernel = wrapper.config.compute_kernel.value
        raise UnsupportedOption(
            f"it runs on TorchRec's {kernel} kernel, not on FBGEMM's fused or dense module"
        )
    if type(tbe) is not SplitTableBatchedEmbeddingBagsCodegen:
        raise UnsupportedOption(f"{type(tbe).__name__} may change what FBGEMM's module does")
    check_fbgemm_module(tbe, inspect.signature(type(tbe)).parameters)
    engine = _engine_for(tbe)
    _check_storage(tbe, engine)
    args = tbe.optimizer_args
    # FBGEMM ignores the option too, so refusing would only leave these tables on slower kernels.
    if message := ignored_option_message(engine.options, args.weight_decay, args.max_norm):
        _logger.warning("Tables %s: %s", table_names, message)

    if engine.geometry.tables_in(Location.CACHED):
        _take_over_cache(tbe)
    tbe.__class__ = AcceleratedEmbeddingBags
    feature_names = None if wrapper is None else wrapper.config.feature_names()
    tbe._attach_engine(engine, tbe.stats_reporter, tbe.uuid, table_names, feature_names)
    path = _WRAPPER_PREFIXES.sub("", f"{group.path}.").rstrip(".")
    if path and (reporter := tbe._step_reporter):
        tbe.uuid = reporter.claim_name(path)
    # recsys-sharding may have set these two on FBGEMM's module.
    if frozen := vars(tbe).pop("frozen_tables", None):
        tbe.frozen_tables = frozen
    if average := vars(tbe).pop("average_gradient", None):
        tbe.held_gradient().average = average


def switch_dense(
    tbe: DenseTableBatchedEmbeddingBagsCodegen,
    feature_tables: Sequence[int],
    bounds_check_mode: Choice,
) -> None:
    """Switch a dense TBE, which keeps neither of the other arguments itself, as `switch` does."""
    # By name, since each package has its own copy of `TorchDenseTBE`.
    name = type(tbe).__name__
    if type(tbe) is not DenseTableBatchedEmbeddingBagsCodegen and name != "TorchDenseTBE":
        raise UnsupportedOption(f"{name} may change what FBGEMM's module does")
    if tbe.use_mtia:
        raise UnsupportedOption("tables on MTIA are not supported")
    options = parse_options(
        weights_precision=tbe.weights.dtype,
        output_dtype=SparseType.from_int(tbe.output_dtype),
        pooling_mode=tbe.pooling_mode,
        optimizer="exact_sgd",
        weight_decay_mode="none",
        max_norm=0.0,
        gradient_clipping=False,
        max_gradient=None,
        stochastic_rounding=False,
        bounds_check_mode=bounds_check_mode,
    )
    try:
        engine = DenseEngine(Geometry.of(tbe.embedding_specs, feature_tables), options)
    except ValueError as error:
        raise UnsupportedOption(str(error)) from None
    engine.move_to(tbe.weights.device)
    if hasattr(tbe.forward, "hides_padding"):  # recsys-sharding's guard of FBGEMM's kernels.
        del tbe.forward, tbe.bounds_check_warning
    tbe.__class__ = AcceleratedDenseEmbeddingBags
    tbe._engine = engine


def _engine_for(tbe: SplitTableBatchedEmbeddingBagsCodegen) -> Engine:
    shapes, locations, _ = parse_specs(tbe.embedding_specs, "meta")
    args = tbe.optimizer_args
    options = parse_options(
        weights_precision=tbe.weights_precision,
        output_dtype=SparseType.from_int(tbe.output_dtype),
        pooling_mode=tbe.pooling_mode,
        optimizer=tbe.optimizer,
        weight_decay_mode=tbe.weight_decay_mode,
        max_norm=args.max_norm,
        gradient_clipping=args.gradient_clipping,
        max_gradient=args.max_gradient,
        stochastic_rounding=args.stochastic_rounding,
        bounds_check_mode=tbe.bounds_check_mode_int,
    )
    try:
        return Engine(Geometry.of(shapes, tbe.feature_table_map, locations), options)
    except ValueError as error:
        raise UnsupportedOption(str(error)) from None


def _check_storage(tbe: SplitTableBatchedEmbeddingBagsCodegen, engine: Engine) -> None:
    """Raise `UnsupportedOption` unless our kernels can use FBGEMM's tensors without a copy."""
    if tuple(tbe.weights_physical_offsets) != engine.geometry.first_elements[:-1]:
        raise UnsupportedOption("its tables are not contiguous in one tensor")
    memory = "host" if tbe.use_cpu else "dev"
    for state in ("momentum1", "momentum2"):
        if not (kind := getattr(engine.options.optimizer, state)):
            continue
        on_host = engine.geometry.host_elements if kind == "element" else 0
        if getattr(tbe, f"{state}_uvm").numel() != on_host:
            raise UnsupportedOption("uvm_non_rowwise_momentum is not supported")
        if (dtype := getattr(tbe, f"{state}_{memory}").dtype).itemsize != 4:
            raise UnsupportedOption(f"optimizer_state_dtypes of {dtype} are not supported")


def _take_over_cache(tbe: SplitTableBatchedEmbeddingBagsCodegen) -> None:
    """Empty FBGEMM's cache, whose memory ours will use, and remove its `prefetch_pipeline` hook."""
    empty_fbgemm_cache(tbe)
    hooks = tbe._backward_pre_hooks
    for key in [key for key in hooks if hooks[key] == tbe._update_cache_counter_and_locations]:
        del hooks[key]
