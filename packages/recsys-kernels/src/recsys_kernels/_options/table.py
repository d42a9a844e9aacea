"""Every option of FBGEMM's constructor. Both our constructor and `accelerate` go by this table."""

import difflib
from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from recsys_kernels._optimizers import Optimizer
from recsys_kernels._options.spelling import DTYPES, spell
from recsys_kernels._options.values import UnsupportedOption


class Lacking(NamedTuple):
    """An option that these kernels lack.

    Our constructor sees its value, and refuses one that is set. `accelerate` sees only FBGEMM's
    module, and leaves it alone if `flag` or one of `switches` is true there. An option with neither
    changes no result there, or only along with a mode or state that is refused itself.
    """

    flag: str | None = None
    switches: tuple[str, ...] = ()  # For a record of switches, which become attributes.


SUPPORTED = (
    *("embedding_specs", "feature_table_map", "table_names", "device", "stats_reporter_config"),
    *("weights_precision", "output_dtype", "pooling_mode", "bounds_check_mode"),
    *("optimizer", "learning_rate", "eps", "momentum", "eta", "beta1", "beta2"),
    *("weight_decay", "weight_decay_mode", "max_norm", "gradient_clipping", "max_gradient"),
    *("stochastic_rounding", "enforce_hbm"),
    *("cache_load_factor", "cache_sets", "cache_reserved_memory", "cache_precision"),
)
# None of these changes a result here, so every value is taken.
_WITHOUT_EFFECT = (
    # They choose among FBGEMM's own kernels and log lines.
    *("use_experimental_tbe", "embedding_shard_info"),
    *("embedding_table_index_type", "embedding_table_offset_type"),
    # They are about FBGEMM's cache and host memory, and ours work in one way.
    *("cache_algorithm", "record_cache_metrics", "gather_uvm_cache_stats", "uvm_host_mapped"),
    *("prefetch_pipeline", "multipass_prefetch_config"),
    # Only an optimizer, a weight decay mode or an option that is refused reads them.
    *("ar_alpha", "ema_beta", "min_shrinkage", "ensemble_mode", "emainplace_mode"),
    *("global_weight_decay", "res_params"),
    "is_qr_tbe",  # Read on MTIA alone.
)
LACKING = {
    "uvm_non_rowwise_momentum": Lacking(),
    "enable_raw_embedding_streaming": Lacking("enable_raw_embedding_streaming"),
    "tbe_input_multiplexer_config": Lacking("tbe_input_multiplexer"),
    "preallocated_host_buffers": Lacking(),
    "optimizer_state_dtypes": Lacking(),
    "extra_optimizer_config": Lacking(
        switches=("use_rowwise_bias_correction", "use_writeback_bwd_prehook")
    ),
    "counter_based_regularization": Lacking("_used_rowwise_adagrad_with_counter"),
    "cowclip_regularization": Lacking(),
}
KNOWN = (*SUPPORTED, *_WITHOUT_EFFECT, *LACKING)


def refuse_arguments(optimizer: Optimizer, **given: Any) -> None:
    """Raise for the first argument that is unknown, or asks for something we lack."""
    for option, value in given.items():
        if option not in KNOWN:
            close = difflib.get_close_matches(option, KNOWN, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"there is no option {option!r}{hint}")
        if option in LACKING and _asks(option, value, optimizer):
            raise UnsupportedOption(f"{option}={value!r} is an FBGEMM option that is not supported")


def refuse_module(module: Any, installed: Collection[str]) -> None:
    """Raise if FBGEMM's `module` uses, or may use, an option that we lack. `installed` are the
    options of its release. Their attributes must exist: a renamed one must not read as off."""
    if unknown := [option for option in installed if option not in KNOWN]:
        raise UnsupportedOption(
            f"this FBGEMM has options that recsys-kernels does not know: {', '.join(unknown)}"
        )
    for option, (flag, switches) in LACKING.items():
        if option in installed:
            in_use = [option] if flag and getattr(module, flag) else []
            in_use += [switch for switch in switches if getattr(module, switch)]
            if in_use:
                raise UnsupportedOption(f"{in_use[0]} is an FBGEMM option that is not supported")


def _asks(option: str, value: Any, optimizer: Optimizer) -> bool:
    if option == "uvm_non_rowwise_momentum":
        return bool(value) and "element" in (optimizer.momentum1, optimizer.momentum2)
    if option == "optimizer_state_dtypes":
        return any(DTYPES.get(spell(dtype)) != torch.float32 for dtype in (value or {}).values())
    if switches := LACKING[option].switches:
        return any(getattr(value, switch, value) for switch in switches)
    return bool(value)
