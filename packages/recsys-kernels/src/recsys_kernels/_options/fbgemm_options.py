"""Classifies every option of FBGEMM's constructor as supported, without effect, or unsupported.

Our constructor and `accelerate` both go by these lists.
"""

import difflib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from recsys_kernels._optimizers import Optimizer
from recsys_kernels._options.parse import DTYPES, normalize
from recsys_kernels._options.values import UnsupportedOption


class InUseIf(NamedTuple):
    """The attributes of FBGEMM's module that show whether it uses an unsupported option.

    `accelerate` sees only the module and not its arguments, and skips it if one of these is true.
    An option with no such attribute changes no result, or does so only together with a mode or an
    optimizer state that is refused itself.
    """

    flag: str | None = None
    switches: tuple[str, ...] = ()  # If the option is a record of booleans, their names.


SUPPORTED = (
    *("embedding_specs", "feature_table_map", "table_names", "device", "stats_reporter_config"),
    *("weights_precision", "output_dtype", "pooling_mode", "bounds_check_mode"),
    *("optimizer", "learning_rate", "eps", "momentum", "eta", "beta1", "beta2"),
    *("weight_decay", "weight_decay_mode", "max_norm", "gradient_clipping", "max_gradient"),
    *("stochastic_rounding", "enforce_hbm"),
    *("cache_load_factor", "cache_sets", "cache_reserved_memory", "cache_precision"),
)
# None of these changes a result of our kernels, so any value is accepted.
_WITHOUT_EFFECT = (
    # They choose among FBGEMM's own kernels and log lines.
    *("use_experimental_tbe", "embedding_shard_info"),
    *("embedding_table_index_type", "embedding_table_offset_type"),
    # They tune FBGEMM's cache and host memory. Ours have no such variants.
    *("cache_algorithm", "record_cache_metrics", "gather_uvm_cache_stats", "uvm_host_mapped"),
    *("prefetch_pipeline", "multipass_prefetch_config"),
    # Only an optimizer, a weight decay mode or an option that is refused reads them.
    *("ar_alpha", "ema_beta", "min_shrinkage", "ensemble_mode", "emainplace_mode"),
    *("global_weight_decay", "res_params"),
    "is_qr_tbe",  # Read on MTIA alone.
)
UNSUPPORTED = {
    "uvm_non_rowwise_momentum": InUseIf(),
    "enable_raw_embedding_streaming": InUseIf("enable_raw_embedding_streaming"),
    "tbe_input_multiplexer_config": InUseIf("tbe_input_multiplexer"),
    "preallocated_host_buffers": InUseIf(),
    "optimizer_state_dtypes": InUseIf(),
    "extra_optimizer_config": InUseIf(
        switches=("use_rowwise_bias_correction", "use_writeback_bwd_prehook")
    ),
    "counter_based_regularization": InUseIf("_used_rowwise_adagrad_with_counter"),
    "cowclip_regularization": InUseIf(),
}
KNOWN = (*SUPPORTED, *_WITHOUT_EFFECT, *UNSUPPORTED)


def check_arguments(optimizer: Optimizer, **given: object) -> None:
    """Raise `TypeError` for an unknown argument, or `UnsupportedOption` for an unsupported one."""
    for option, value in given.items():
        if option not in KNOWN:
            close = difflib.get_close_matches(option, KNOWN, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"there is no option {option!r}{hint}")
        if option in UNSUPPORTED and _is_set(option, value, optimizer):
            raise UnsupportedOption(f"{option}={value!r} is an FBGEMM option that is not supported")


def check_fbgemm_module(module: object, installed: Collection[str]) -> None:
    """Raise `UnsupportedOption` if FBGEMM's `module` uses, or may use, an unsupported option.

    `installed` are the options of its release. A missing attribute raises `AttributeError`, so
    that an option whose attribute has been renamed does not pass as unused.
    """
    if unknown := [option for option in installed if option not in KNOWN]:
        raise UnsupportedOption(
            f"this FBGEMM has options that recsys-kernels does not know: {', '.join(unknown)}"
        )
    for option, (flag, switches) in UNSUPPORTED.items():
        if option in installed:
            in_use = [option] if flag and getattr(module, flag) else []
            in_use += [switch for switch in switches if getattr(module, switch)]
            if in_use:
                raise UnsupportedOption(f"{in_use[0]} is an FBGEMM option that is not supported")


def _is_set(option: str, value: Any, optimizer: Optimizer) -> bool:
    """Return whether `value` turns on the unsupported `option`."""
    if option == "uvm_non_rowwise_momentum":
        return bool(value) and "element" in (optimizer.momentum1, optimizer.momentum2)
    if option == "optimizer_state_dtypes":
        return any(
            DTYPES.get(normalize(dtype)) != torch.float32 for dtype in (value or {}).values()
        )
    if switches := UNSUPPORTED[option].switches:
        return any(getattr(value, switch, value) for switch in switches)
    return bool(value)
