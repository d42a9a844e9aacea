"""Parses and checks the options that our kernels support."""

import enum
import math
import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

import torch

from recsys_kernels._geometry import Location
from recsys_kernels._optimizers import OPTIMIZERS
from recsys_kernels._options.values import CacheSize, Options, Rates, UnsupportedOption

# How a user may spell a choice: as FBGEMM's enum member, its name or its number, or as a torch
# dtype. None means the default.
Choice: TypeAlias = enum.Enum | str | int | torch.dtype | None
# `(rows, dim)`, or FBGEMM's `(rows, dim, location, compute_device)`.
Spec: TypeAlias = tuple[int, int] | tuple[int, int, Choice, Choice]
Parsed = TypeVar("Parsed")


def _by_name_and_number(*names: str) -> dict[object, str]:
    """Map each name of one of FBGEMM's numeric enums, and its number, to that name."""
    return {key: name for number, name in enumerate(names) for key in (name, number)}


DTYPES: dict[object, torch.dtype] = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
}
_POOLINGS = _by_name_and_number("sum", "mean", "none")
_DECAY_MODES = _by_name_and_number("none", "l2", "decouple")
_FBGEMM_BOUNDS_CHECKS = _by_name_and_number(
    "fatal", "warning", "ignore", "none", "v2_ignore", "v2_warning", "v2_fatal"
)
_BOUNDS_CHECKS = {key: name.removeprefix("v2_") for key, name in _FBGEMM_BOUNDS_CHECKS.items()}
_OPTIMIZER_NAMES: dict[object, str] = {
    spelling: name
    for name in OPTIMIZERS
    for full in (name, name.replace("row_wise", "rowwise"))
    for spelling in (full, full.removeprefix("exact_"))
}
_OPTIMIZER_NAMES["lars"] = "lars_sgd"
_COMPUTE_DEVICES = _by_name_and_number("cpu", "cuda")
_FBGEMM_LOCATIONS = _by_name_and_number("device", "managed", "managed_caching", "host")
# For each compute device, the locations of FBGEMM that it supports. The first is the default.
_LOCATIONS = {
    "cuda": {
        "device": Location.DEVICE,
        "managed": Location.HOST,
        "managed_caching": Location.CACHED,
    },
    "cpu": {"host": Location.DEVICE},
}
_BOUNDS_VARIABLE = "FBGEMM_TBE_BOUNDS_CHECK_MODE"


def normalize(value: object) -> object:
    """Return an enum member, a string or a dtype as a lower-case name, and anything else as is."""
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if isinstance(value, str | torch.dtype):
        return str(value).lower().removeprefix("torch.")
    return value


def _choose(option: str, value: Choice, default: str, choices: Mapping[object, Parsed]) -> Parsed:
    """Look `value` up in `choices`, or raise `UnsupportedOption` with the names that are valid."""
    key = default if value is None else normalize(value)
    if isinstance(key, str | int) and key in choices:
        return choices[key]
    names = {parsed: name for name, parsed in reversed(list(choices.items())) if type(name) is str}
    shown = value.name.upper() if isinstance(value, enum.Enum) else repr(value)
    raise UnsupportedOption(
        f"{option}={shown} is not supported; choose from {', '.join(sorted(names.values()))}"
    )


def parse_options(
    *,
    weights_precision: Choice,
    output_dtype: Choice,
    pooling_mode: Choice,
    optimizer: Choice,
    weight_decay_mode: Choice,
    max_norm: float,
    gradient_clipping: bool | None,
    max_gradient: float | None,
    stochastic_rounding: bool | None,
    bounds_check_mode: Choice,
) -> Options:
    """Parse FBGEMM's arguments of these names.

    As in FBGEMM, the variable `FBGEMM_TBE_BOUNDS_CHECK_MODE` overrides `bounds_check_mode`.
    """
    weights_dtype = _parse_dtype("weights_precision", weights_precision)
    optimizer_name = _choose("optimizer", optimizer, "exact_sgd", _OPTIMIZER_NAMES)
    bounds_check = _choose("bounds_check_mode", bounds_check_mode, "warning", _BOUNDS_CHECKS)
    if override := os.environ.get(_BOUNDS_VARIABLE):
        mode = int(override) if override.isdigit() else override
        bounds_check = _choose(_BOUNDS_VARIABLE, mode, "warning", _BOUNDS_CHECKS)
    limit = 1.0 if max_gradient is None else parse_number("max_gradient", max_gradient)
    return Options(
        weights_dtype=weights_dtype,
        output_dtype=_parse_dtype("output_dtype", output_dtype),
        pooling=_choose("pooling_mode", pooling_mode, "sum", _POOLINGS),
        optimizer_name=optimizer_name,
        weight_decay_mode=_choose("weight_decay_mode", weight_decay_mode, "none", _DECAY_MODES),
        limits_norm=max_norm > 0 and OPTIMIZERS[optimizer_name].l2_rule is not None,
        max_gradient=limit if gradient_clipping else None,
        stochastic_rounding=(stochastic_rounding is None or bool(stochastic_rounding))
        and weights_dtype != torch.float32,
        bounds_check=bounds_check,
    )


def _parse_dtype(option: str, value: Choice) -> torch.dtype:
    return _choose(option, value, "fp32", DTYPES)


def parse_number(option: str, value: float) -> float:
    """Return `value` as a float, or raise if it is no number or is out of range for `option`."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{option} must be a number, not {value!r}") from None
    if not number >= 0 or (math.isinf(number) and option not in ("max_gradient", "max_norm")):
        raise ValueError(f"{option} must be finite and not negative, but is {value!r}")
    if option in ("beta1", "beta2") and number >= 1:
        raise ValueError(f"{option} must be less than 1, but is {value!r}")
    return number


def parse_rates(**given: float | None) -> Rates:
    """Parse the fields of `Rates`. None means the default."""
    return Rates(**{name: parse_number(name, v) for name, v in given.items() if v is not None})


def ignored_option_message(
    options: Options, weight_decay: float, max_norm: float = 0.0
) -> str | None:
    """Return a message if the optimizer would ignore `weight_decay` or `max_norm`, else None."""
    optimizer, name = options.optimizer, options.optimizer_name
    if weight_decay and not optimizer.decays and options.rule is optimizer.rule:
        remedy = "weight_decay_mode='decouple' or 'l2'"
        if optimizer.l2_rule is None:
            remedy = f"Adam, LAMB, LARS, or optimizer='exact_row_wise_adagrad' with {remedy}"
        return (
            f"weight_decay={weight_decay:g} does nothing with {name}; leave it out, or use {remedy}"
        )
    if max_norm and not options.limits_norm:
        return (
            f"max_norm={max_norm:g} does nothing with {name}; "
            "leave it out, or use optimizer='exact_row_wise_adagrad'"
        )
    return None


def parse_specs(
    embedding_specs: Sequence[Spec], device: str | int | torch.device | None
) -> tuple[list[tuple[int, int]], list[Location], torch.device]:
    """Return each table's `(rows, dim)`, each table's location, and the module's device."""
    shapes, locations, kinds = [], [], set()
    for table, spec in enumerate(embedding_specs):
        if not isinstance(spec, Sequence) or len(spec) not in (2, 4):
            raise ValueError(
                f"embedding_specs[{table}] is {spec!r}; "
                "expected (rows, dim) or (rows, dim, location, compute_device)"
            )
        rows, dim, *placement = spec
        shapes.append((rows, dim))
        locations.append(Location.DEVICE)
        if placement:
            kind, locations[-1] = _parse_placement(table, *placement)
            kinds.add(kind)
    if device is None:
        default = torch.get_default_device().type
        if default == "cpu" and torch.cuda.is_available():
            default = "cuda"
        device = next(iter(kinds), default)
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
    return shapes, locations, device


def _parse_placement(table: int, location: Choice, compute_device: Choice) -> tuple[str, Location]:
    """Return the compute device of a table's spec, "cpu" or "cuda", and the table's location."""
    kind = _choose(f"table {table}'s compute device", compute_device, "cuda", _COMPUTE_DEVICES)
    offered = _LOCATIONS[kind]
    memory = _choose(f"table {table}'s location", location, next(iter(offered)), _FBGEMM_LOCATIONS)
    if memory not in offered:
        raise UnsupportedOption(
            f"table {table}'s location={memory} is not supported on {kind}; "
            f"choose from {', '.join(offered)}"
        )
    return kind, offered[memory]


def parse_cache_size(
    options: Options,
    load_factor: float | None = None,
    sets: int | None = None,
    reserved_memory: float | None = None,
    precision: Choice = None,
) -> CacheSize:
    """Parse FBGEMM's `cache_*` arguments. None means the default."""
    fraction = 0.2 if load_factor is None else parse_number("cache_load_factor", load_factor)
    if not fraction:
        raise ValueError("cache_load_factor must be above 0; a MANAGED table has no cache")
    dtype = _parse_dtype("cache_precision", precision or options.weights_dtype)
    reserved = parse_number("cache_reserved_memory", reserved_memory or 0)
    return CacheSize(
        fraction, int(parse_number("cache_sets", sets or 0)), int(reserved), dtype.itemsize
    )
