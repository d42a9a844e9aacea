"""Reads and checks the options that these kernels support."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from recsys_kernels._geometry import Location
from recsys_kernels._optimizers import OPTIMIZERS
from recsys_kernels._options.spelling import DTYPES, choose
from recsys_kernels._options.values import CacheSize, Options, Rates, UnsupportedOption

# Each mapping has FBGEMM's names in lower case, and where FBGEMM's enum is numeric, its numbers.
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
_PROCESSORS = {"cpu": "cpu", "cuda": "cuda", 0: "cpu", 1: "cuda"}
_MEMORIES = ("device", "managed", "managed_caching", "host")
_MEMORY_NAMES = {key: name for number, name in enumerate(_MEMORIES) for key in (name, number)}
# For each kind of device, the memories that it reads. The first is its own.
_LOCATIONS = {
    "cuda": dict(zip(_MEMORIES, Location, strict=False)),
    "cpu": {"host": Location.DEVICE},
}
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
    weights_dtype = _parse_dtype("weights_precision", weights_precision)
    optimizer_name = choose("optimizer", optimizer, "exact_sgd", _OPTIMIZER_NAMES)
    bounds_check = choose("bounds_check_mode", bounds_check_mode, "warning", _BOUNDS_CHECKS)
    if override := os.environ.get(_BOUNDS_VARIABLE):
        mode = int(override) if override.isdigit() else override
        bounds_check = choose(_BOUNDS_VARIABLE, mode, "warning", _BOUNDS_CHECKS)
    limit = 1.0 if max_gradient is None else parse_number("max_gradient", max_gradient)
    return Options(
        weights_dtype=weights_dtype,
        output_dtype=_parse_dtype("output_dtype", output_dtype),
        pooling=choose("pooling_mode", pooling_mode, "sum", _POOLINGS),
        optimizer_name=optimizer_name,
        weight_decay_mode=choose("weight_decay_mode", weight_decay_mode, "none", _DECAY_MODES),
        limits_norm=max_norm > 0 and OPTIMIZERS[optimizer_name].l2_rule is not None,
        max_gradient=limit if gradient_clipping else None,
        stochastic_rounding=(stochastic_rounding is None or bool(stochastic_rounding))
        and weights_dtype != torch.float32,
        bounds_check=bounds_check,
    )


def _parse_dtype(option: str, value: Any) -> torch.dtype:
    return choose(option, value, "fp32", DTYPES)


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


def why_unread(options: Options, weight_decay: float, max_norm: float = 0.0) -> str | None:
    """If the optimizer would ignore one of these, a message with the cause and the cure."""
    optimizer, name = options.optimizer, options.optimizer_name
    if weight_decay and not optimizer.decays and options.rule is optimizer.rule:
        cure = "weight_decay_mode='decouple' or 'l2'"
        if optimizer.l2_rule is None:
            cure = f"Adam, LAMB, LARS, or optimizer='exact_row_wise_adagrad' with {cure}"
        return (
            f"weight_decay={weight_decay:g} does nothing with {name}; leave it out, or use {cure}"
        )
    if max_norm and not options.limits_norm:
        return (
            f"max_norm={max_norm:g} does nothing with {name}; "
            "leave it out, or use optimizer='exact_row_wise_adagrad'"
        )
    return None


def parse_specs(
    embedding_specs: Sequence[Sequence[Any]], device: Any
) -> tuple[list[tuple[int, int]], list[Location], torch.device]:
    """Each table's (rows, width) and location, and the device that reads all of them."""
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
    return shapes, locations, device


def _parse_placement(table: int, location: Any, compute_device: Any) -> tuple[str, Location]:
    """The kind of device, "cpu" or "cuda", that a table's spec asks for, and where it lies."""
    kind = choose(f"table {table}'s compute device", compute_device, "cuda", _PROCESSORS)
    offered = _LOCATIONS[kind]
    memory = choose(f"table {table}'s location", location, next(iter(offered)), _MEMORY_NAMES)
    if memory not in offered:
        raise UnsupportedOption(
            f"table {table}'s location={memory} is not supported on {kind}; "
            f"choose from {', '.join(offered)}"
        )
    return kind, offered[memory]


def parse_cache_size(
    options: Options, load_factor: Any, sets: Any, reserved_memory: Any, precision: Any
) -> CacheSize:
    share = 0.2 if load_factor is None else parse_number("cache_load_factor", load_factor)
    if not share:
        raise ValueError("cache_load_factor must be above 0; a MANAGED table has no cache")
    dtype = _parse_dtype("cache_precision", precision or options.weights_dtype)
    reserved = parse_number("cache_reserved_memory", reserved_memory or 0)
    return CacheSize(
        share, int(parse_number("cache_sets", sets or 0)), int(reserved), dtype.itemsize
    )
