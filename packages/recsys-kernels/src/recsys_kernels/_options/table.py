"""Every option of FBGEMM's constructor. Both our constructor and `accelerate` go by this table."""

import dataclasses
import difflib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from recsys_kernels._options.spelling import DTYPES, spell
from recsys_kernels._options.values import UnsupportedOption


class Lacking(NamedTuple):
    """An option that these kernels lack.

    Our constructor sees its value, and refuses any but `default`. `accelerate` sees only FBGEMM's
    module, and leaves it alone if `flag` or one of `switches` is true there. An option with neither
    changes no result, or only along with a location, optimizer or state that is refused itself.
    """

    default: Any
    flag: str | None = None
    switches: tuple[str, ...] = ()  # For a record of switches, which become attributes.


SUPPORTED = (
    *("embedding_specs", "feature_table_map", "table_names", "device", "stats_reporter_config"),
    *("weights_precision", "output_dtype", "pooling_mode", "bounds_check_mode"),
    *("optimizer", "learning_rate", "eps", "momentum", "eta", "beta1", "beta2"),
    *("weight_decay", "weight_decay_mode", "max_norm", "gradient_clipping", "max_gradient"),
    "stochastic_rounding",
)
# These choose among FBGEMM's own kernels and log lines, and every value holds here as it is.
_ALWAYS_MET = (
    "enforce_hbm",
    "use_experimental_tbe",
    "embedding_shard_info",
    "embedding_table_index_type",
    "embedding_table_offset_type",
)
LACKING = {
    "cache_algorithm": Lacking("lru"),
    "cache_load_factor": Lacking(0.2),
    "cache_sets": Lacking(0),
    "cache_reserved_memory": Lacking(0),
    "cache_precision": Lacking(None),
    "record_cache_metrics": Lacking(False),
    "gather_uvm_cache_stats": Lacking(False),
    "uvm_non_rowwise_momentum": Lacking(False),
    "uvm_host_mapped": Lacking(False),
    "prefetch_pipeline": Lacking(False, "prefetch_pipeline"),
    "multipass_prefetch_config": Lacking(None),
    "enable_raw_embedding_streaming": Lacking(False, "enable_raw_embedding_streaming"),
    "res_params": Lacking(None),
    "tbe_input_multiplexer_config": Lacking(None, "tbe_input_multiplexer"),
    "is_qr_tbe": Lacking(False, "is_qr_tbe"),
    "preallocated_host_buffers": Lacking(None),
    "optimizer_state_dtypes": Lacking(None),
    "ar_alpha": Lacking(0),
    "ema_beta": Lacking(0.99),
    "min_shrinkage": Lacking(0.1),
    "ensemble_mode": Lacking(None),
    "emainplace_mode": Lacking(None),
    "extra_optimizer_config": Lacking(
        False, switches=("use_rowwise_bias_correction", "use_writeback_bwd_prehook")
    ),
    "counter_based_regularization": Lacking(None, "_used_rowwise_adagrad_with_counter"),
    "cowclip_regularization": Lacking(None),
    "global_weight_decay": Lacking(None, "_used_rowwise_adagrad_with_global_weight_decay"),
}
KNOWN = (*SUPPORTED, *_ALWAYS_MET, *LACKING)


def refuse_arguments(weights_dtype: torch.dtype, **given: Any) -> None:
    """Raise for the first argument that is unknown, or asks for something we lack."""
    for option, value in given.items():
        if option not in KNOWN:
            close = difflib.get_close_matches(option, KNOWN, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"there is no option {option!r}{hint}")
        if option in LACKING and value is not None and _asks(option, value, weights_dtype):
            raise UnsupportedOption(f"{option}={value!r} is an FBGEMM option that is not supported")


def refuse_module(module: Any, installed: Collection[str]) -> None:
    """Raise if FBGEMM's `module` uses, or may use, an option that we lack. `installed` are the
    options of its release. Their attributes must exist: a renamed one must not read as off."""
    if unknown := [option for option in installed if option not in KNOWN]:
        raise UnsupportedOption(
            f"this FBGEMM has options that recsys-kernels does not know: {', '.join(unknown)}"
        )
    for option, (_, flag, switches) in LACKING.items():
        if option in installed:
            in_use = [option] if flag and getattr(module, flag) else []
            in_use += [switch for switch in switches if getattr(module, switch)]
            if in_use:
                raise UnsupportedOption(f"{in_use[0]} is an FBGEMM option that is not supported")


def _asks(option: str, value: Any, weights_dtype: torch.dtype) -> bool:
    if option == "cache_precision":
        # TorchRec always passes the tables' own precision, with or without a cache.
        return DTYPES.get(spell(value)) != weights_dtype
    if option == "optimizer_state_dtypes":
        return any(DTYPES.get(spell(dtype)) != torch.float32 for dtype in (value or {}).values())
    return _setting(value) != LACKING[option].default


def _setting(value: Any) -> Any:
    """A value in the terms of `LACKING`. A record of switches is on if any of them is."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return any(vars(value).values())
    if isinstance(value, tuple):
        return any(value)
    return spell(value)
