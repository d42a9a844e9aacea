"""Reads options given as FBGEMM's enums, strings or torch dtypes, and refuses those we lack."""

import dataclasses
import difflib
import enum
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from recsys_kernels._optimizers import OPTIMIZERS, Optimizer

Choice = TypeVar("Choice")


class UnsupportedOption(ValueError, NotImplementedError):
    """FBGEMM has this, and these kernels do not. FBGEMM raises either base class for its own."""


class Rates(NamedTuple):
    """The optimizer's numbers, which may change between steps. `Hyper` starts with the same."""

    learning_rate: float = 0.01
    eps: float = 1e-8
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    momentum: float = 0.9
    eta: float = 0.001
    max_norm: float = 0.0


@dataclass(frozen=True)
class Options:
    """What is fixed for a module's life."""

    weights_dtype: torch.dtype
    output_dtype: torch.dtype
    pooling: str
    optimizer_name: str
    weight_decay_mode: str
    limits_norm: bool
    max_gradient: float | None
    stochastic_rounding: bool
    bounds_check: str

    @property
    def optimizer(self) -> Optimizer:
        return OPTIMIZERS[self.optimizer_name]

    @property
    def rule(self) -> Any:
        optimizer = self.optimizer
        by_mode = {"l2": optimizer.l2_rule, "decouple": optimizer.decoupled_rule}
        return by_mode.get(self.weight_decay_mode) or optimizer.rule


# Each mapping has FBGEMM's names in lower case, and where FBGEMM's enum is numeric, its numbers.
_DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
}
_POOLINGS = {"sum": "sum", "mean": "mean", "none": "none", 0: "sum", 1: "mean", 2: "none"}
_DECAY_MODES = {"none": "none", "l2": "l2", "decouple": "decouple", 0: "none", 1: "l2"}
_DECAY_MODES[2] = "decouple"
_FBGEMM_BOUNDS = ("fatal", "warning", "ignore", "none", "v2_ignore", "v2_warning", "v2_fatal")
_BOUNDS_CHECKS = {
    key: name.removeprefix("v2_")
    for number, name in enumerate(_FBGEMM_BOUNDS)
    for key in (name, number)
}
_OPTIMIZER_NAMES = {
    spelling: name
    for name in OPTIMIZERS
    for full in (name, name.replace("row_wise", "rowwise"))
    for spelling in (full, full.removeprefix("exact_"))
} | {"lars": "lars_sgd"}
_BOUNDS_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"


def parse_options(
    *,
    weights_precision: Any,
    output_dtype: Any,
    pooling_mode: Any,
    optimizer: Any,
    weight_decay_mode: Any,
    max_norm: float,
    gradient_clipping: bool | None,
    max_gradient: float | None,
    stochastic_rounding: bool | None,
    bounds_check_mode: Any,
) -> Options:
    weights_dtype = parse_dtype("weights_precision", weights_precision)
    optimizer_name = _choose("optimizer", optimizer, "exact_sgd", _OPTIMIZER_NAMES)
    bounds_check = _choose("bounds_check_mode", bounds_check_mode, "warning", _BOUNDS_CHECKS)
    if override := os.environ.get(_BOUNDS_VARIABLE):
        mode = int(override) if override.isdigit() else override
        bounds_check = _choose(_BOUNDS_VARIABLE, mode, "warning", _BOUNDS_CHECKS)
    limit = 1.0 if max_gradient is None else parse_number("max_gradient", max_gradient)
    return Options(
        weights_dtype=weights_dtype,
        output_dtype=parse_dtype("output_dtype", output_dtype),
        pooling=_choose("pooling_mode", pooling_mode, "sum", _POOLINGS),
        optimizer_name=optimizer_name,
        weight_decay_mode=_choose("weight_decay_mode", weight_decay_mode, "none", _DECAY_MODES),
        limits_norm=max_norm > 0 and OPTIMIZERS[optimizer_name].l2_rule is not None,
        max_gradient=limit if gradient_clipping else None,
        stochastic_rounding=(stochastic_rounding is None or bool(stochastic_rounding))
        and weights_dtype != torch.float32,
        bounds_check=bounds_check,
    )


def parse_dtype(option: str, value: Any) -> torch.dtype:
    return _choose(option, value, "fp32", _DTYPES)


def parse_number(option: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{option} must be a number, not {value!r}") from None
    if not number >= 0 or (math.isinf(number) and option not in ("max_gradient", "max_norm")):
        raise ValueError(f"{option} must be finite and not negative, but is {value!r}")
    if option in ("beta1", "beta2") and number >= 1:
        raise ValueError(f"{option} must be less than 1, but is {value!r}")
    return number


def parse_rates(**given: Any) -> Rates:
    return Rates(**{name: parse_number(name, v) for name, v in given.items() if v is not None})


def parse_specs(
    embedding_specs: Sequence[Sequence[Any]], device: Any
) -> tuple[list[tuple[int, int]], torch.device]:
    """Each table's (rows, width), and the device that all of them go on."""
    shapes, kinds = [], set()
    for table, spec in enumerate(embedding_specs):
        if not isinstance(spec, Sequence) or len(spec) not in (2, 4):
            raise ValueError(
                f"embedding_specs[{table}] is {spec!r}; "
                "expected (rows, dim) or (rows, dim, location, compute_device)"
            )
        shapes.append((spec[0], spec[1]))
        if len(spec) == 4:
            kinds.add(parse_placement(table, spec[2], spec[3]))
    if device is None:
        plain = torch.get_default_device().type
        if plain == "cpu" and torch.cuda.is_available():
            plain = "cuda"
        device = next(iter(kinds), plain)
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type not in ("cpu", "cuda", "meta"):
        raise UnsupportedOption(f"device={device} is not supported; use cpu or cuda")
    if len(kinds if device.type == "meta" else kinds | {device.type}) > 1:
        raise ValueError(
            f"all tables go on one device, but embedding_specs name {sorted(kinds)} "
            f"and the module's device is {device}"
        )
    if device.type == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("the tables are placed on CUDA, but torch sees no CUDA device")
    return shapes, device


def parse_placement(table: int, location: Any, compute_device: Any) -> str:
    """The kind of device, "cpu" or "cuda", that a table's spec asks for."""
    memories = {"device": "cuda", "host": "cpu", 0: "cuda", 3: "cpu"}
    processors = {"cpu": "cpu", "cuda": "cuda", 0: "cpu", 1: "cuda"}
    kind = _choose(f"table {table}'s compute device", compute_device, "cuda", processors)
    default = "host" if kind == "cpu" else "device"
    if _choose(f"table {table}'s location", location, default, memories) != kind:
        raise UnsupportedOption(
            f"table {table}'s location={_spell(location)} is not supported on {kind}: "
            "a table lies in the memory of the device that reads it"
        )
    return kind


# FBGEMM's options that these kernels lack, each with the value that asks for nothing.
_LACKING = {
    "cache_algorithm": "lru",
    "cache_load_factor": 0.2,
    "cache_sets": 0,
    "cache_reserved_memory": 0,
    "record_cache_metrics": False,
    "gather_uvm_cache_stats": False,
    "uvm_non_rowwise_momentum": False,
    "uvm_host_mapped": False,
    "prefetch_pipeline": False,
    "multipass_prefetch_config": None,
    "ar_alpha": 0,
    "ema_beta": 0.99,
    "min_shrinkage": 0.1,
    "ensemble_mode": None,
    "emainplace_mode": None,
    "counter_based_regularization": None,
    "cowclip_regularization": None,
    "global_weight_decay": None,
    "extra_optimizer_config": False,
    "tbe_input_multiplexer_config": None,
    "enable_raw_embedding_streaming": False,
    "res_params": None,
    "is_qr_tbe": False,
    "preallocated_host_buffers": None,
}
# These choose among FBGEMM's own kernels and log lines, and every value holds here as it is.
_ALWAYS_MET = (
    "enforce_hbm",
    "use_experimental_tbe",
    "embedding_shard_info",
    "embedding_table_index_type",
    "embedding_table_offset_type",
)


def refuse_lacking(weights_dtype: torch.dtype, known: Sequence[str], **given: Any) -> None:
    """Raise for the first of FBGEMM's other options that asks for something we lack."""
    for option, value in given.items():
        if option == "cache_precision":
            # TorchRec always passes the tables' own precision, with or without a cache.
            asks = value is not None and _DTYPES.get(_spell(value)) != weights_dtype
        elif option == "optimizer_state_dtypes":
            asks = any(_DTYPES.get(_spell(d)) != torch.float32 for d in (value or {}).values())
        elif option in _LACKING:
            asks = value is not None and _setting(value) != _LACKING[option]
        elif option in _ALWAYS_MET:
            asks = False
        else:
            close = difflib.get_close_matches(option, [*known, *_LACKING, *_ALWAYS_MET], n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"there is no option {option!r}{hint}")
        if asks:
            raise UnsupportedOption(f"{option}={value!r} is an FBGEMM option that is not supported")


def _setting(value: Any) -> Any:
    """A value in the terms of `_LACKING`. A record of switches is on if any of them is."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return any(vars(value).values())
    if isinstance(value, tuple):
        return any(value)
    return _spell(value)


def _spell(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if isinstance(value, str | torch.dtype):
        return str(value).lower().removeprefix("torch.")
    return value


def _choose(option: str, value: Any, default: str, choices: Mapping[Any, Choice]) -> Choice:
    key = default if value is None else _spell(value)
    if isinstance(key, str | int) and key in choices:
        return choices[key]
    names = {choice: name for name, choice in reversed(list(choices.items())) if type(name) is str}
    shown = key.upper() if isinstance(value, enum.Enum) else repr(value)
    raise UnsupportedOption(
        f"{option}={shown} is not supported; choose from {', '.join(sorted(names.values()))}"
    )
