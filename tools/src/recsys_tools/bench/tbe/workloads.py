"""The shapes to time: a built-in suite, or the user's own from a JSON file."""

import json
import math
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from typing import Any

from recsys_tools.bench.common import dlrm_shape
from recsys_tools.errors import UserError, describe, quoted

WIDEST = 2048
_MAX_FILE_BYTES = 1 << 24
_MAX_TABLES = 65_535
_MAX_IDS = 2_000_000_000


class Optimizer(str, Enum):
    """The optimizers that both TBEs have, by FBGEMM's names."""

    exact_sgd = "exact_sgd"
    exact_adagrad = "exact_adagrad"
    exact_row_wise_adagrad = "exact_row_wise_adagrad"
    adam = "adam"
    partial_row_wise_adam = "partial_row_wise_adam"
    lamb = "lamb"
    partial_row_wise_lamb = "partial_row_wise_lamb"
    lars_sgd = "lars_sgd"


class Output(str, Enum):
    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"


class Call(str, Enum):
    """The ways in which a program reaches the kernels."""

    step = "step"
    evaluation = "evaluation"
    variable_batch = "variable-batch"
    weight_gradients = "weight-gradients"
    sharded = "sharded"


def fbgemm_choices(device_type: str) -> tuple[list[Optimizer], list[Output]]:
    if device_type == "cuda":
        return list(Optimizer), list(Output)
    optimizers = [Optimizer.exact_sgd, Optimizer.exact_adagrad, Optimizer.exact_row_wise_adagrad]
    return optimizers, [Output.fp32, Output.fp16]


@dataclass(frozen=True)
class Workload:
    """One feature per table. `rows`, `dims` and `bags` have one entry for each."""

    name: str
    rows: tuple[int, ...]
    dims: tuple[int, ...]
    bags: tuple[int, ...]  # Mean bag lengths: exact, or if `ragged` uniform from 0 to twice that.
    batch: int
    zipf: float
    ragged: bool
    weighted: bool
    precision: str
    pooling: str
    optimizer: str
    output: str  # The type of the output and of its gradient.
    location: str = "device"
    cache_load_factor: float = 0.2
    call: Call = Call.step

    @property
    def batch_sizes(self) -> list[int]:
        """Each feature's bags. In a variable batch, every other feature has an eighth as many."""
        share = 8 if self.call is Call.variable_batch else 1
        return [-(-self.batch // share ** (table % 2)) for table in range(len(self.rows))]


_MILLION = 1_000_000
# fmt: off
SUITE: dict[str, dict[str, Any]] = {
    "dlrm-multihot": {
        "tables": 26, "dim": dlrm_shape.WIDTH, "batch": 16384, "zipf": 1.05,
        "rows": dlrm_shape.capped_rows(dlrm_shape.USUAL_CAP), "bag": list(dlrm_shape.BAGS),
    },
    # The cardinalities of Criteo's Kaggle data.
    "criteo-onehot": {
        "tables": 26, "dim": 16, "batch": 65536, "zipf": 1.05, "bag": 1,
        "rows": [
            1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
            27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
        ],
    },
    "wide-uniform": {
        "tables": 32, "rows": 2 * _MILLION, "dim": 128, "batch": 8192, "bag": 20,
        "precision": "fp16",
    },
    "wide-skewed": {
        "tables": 32, "rows": 2 * _MILLION, "dim": 128, "batch": 8192, "bag": 20,
        "ragged": True, "zipf": 1.15, "precision": "fp16",
    },
    "mixed": {
        "tables": 100, "batch": 4096, "ragged": True, "zipf": 1.05, "precision": "fp16",
        "rows": [50, 1000, 30000, 400000, 2 * _MILLION, 200, 100000],
        "dim": [16, 32, 64, 96, 128, 256], "bag": [1, 2, 5, 20, 60],
    },
    "tiny-long": {
        "tables": 16, "rows": [64, 20, 48, 8], "dim": 128, "batch": 16384, "bag": 100,
        "ragged": True, "precision": "fp16",
    },
    "weighted": {
        "tables": 32, "rows": 500000, "dim": 64, "batch": 8192, "bag": 30,
        "ragged": True, "zipf": 1.05, "weighted": True,
    },
    "sequence": {
        "tables": 4, "rows": 5 * _MILLION, "dim": 128, "batch": 1024, "bag": 250,
        "ragged": True, "zipf": 1.05, "pooling": "none",
    },
    "small-batch": {
        "tables": 26, "rows": _MILLION, "dim": 64, "batch": 512, "bag": 5,
        "ragged": True, "zipf": 1.05,
    },
}
_WIDE = {"tables": 4, "rows": 8 * _MILLION, "dim": 128, "batch": 16384, "bag": 40, "zipf": 1.05}
_NARROW = {
    "tables": 8, "rows": 10 * _MILLION, "dim": 64, "batch": 8192, "bag": 20, "zipf": 1.15,
    "precision": "fp16",
}
_CACHED = {"location": "managed_caching"}
# Adam's state takes space in our cache. Both sides get the bytes for 20% and 5% of the rows.
HOST_SUITE: dict[str, dict[str, Any]] = {
    "wide-cached": {**_WIDE, **_CACHED, "cache_load_factor": 0.2},
    "narrow-cached": {**_NARROW, **_CACHED, "cache_load_factor": 0.05},
    "wide-adam": {
        **_WIDE, **_CACHED, "cache_load_factor": 0.6, "optimizer": "adam",
        "rows": 4 * _MILLION,
    },
    "narrow-adam": {
        **_NARROW, **_CACHED, "cache_load_factor": 0.25, "optimizer": "adam", "rows": 5 * _MILLION,
    },
    "wide-uncached": {**_WIDE, "location": "managed"},
    "narrow-uncached": {**_NARROW, "location": "managed"},
}
# The shape for which NVIDIA gives DynamicEmb's times: 1.05 million ids, of which 350,000 differ.
_UNPOOLED = {
    "tables": 1, "rows": 8 * _MILLION, "dim": 128, "batch": 65536, "bag": 16, "zipf": 0.99,
    "pooling": "none",
}
DYNAMIC_SUITE: dict[str, dict[str, Any]] = {
    "unpooled-sgd": {**_UNPOOLED, "optimizer": "exact_sgd"},
    "unpooled-adam": {**_UNPOOLED, "optimizer": "adam"},
    **SUITE,
}
# fmt: on

_REQUIRED = ("tables", "rows", "dim", "batch", "bag")
_OPTIONAL = {
    "zipf": 0,
    "ragged": False,
    "weighted": False,
    "precision": "fp32",
    "pooling": "sum",
    "optimizer": "exact_row_wise_adagrad",
    "output": "fp32",
    "location": "device",
    "cache_load_factor": 0.2,
    "note": "",
}
_CHOICES = {
    "ragged": (False, True),
    "weighted": (False, True),
    "precision": ("fp32", "fp16"),
    "pooling": ("sum", "mean", "none"),
    "optimizer": tuple(each.value for each in Optimizer),
    "output": tuple(each.value for each in Output),
    "location": ("device", "managed", "managed_caching"),
}


def load_workloads(
    source: Path | dict[str, Any], only: list[str], batch_scale: int = 1
) -> list[Workload]:
    described, prefix = (_read(source), f"{source}: ") if isinstance(source, Path) else (source, "")
    for name in only:
        if name not in described:
            raise UserError(f"there is no workload {quoted(name)}; there are {list(described)}")
    workloads = []
    for name in dict.fromkeys(only or described):
        try:
            workloads.append(_parse(name, described[name], batch_scale))
        except ValueError as error:
            raise UserError(f"{prefix}workload {quoted(name)}: {error}") from None
    return workloads


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
        if len(text) > _MAX_FILE_BYTES:
            raise UserError(f"{path} is larger than {_MAX_FILE_BYTES >> 20} MB")
        document = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: {describe(error)}") from None
    workloads = document.get("workloads") if isinstance(document, dict) else None
    if not workloads or not isinstance(workloads, dict):
        raise UserError(f'{path}: expected {{"workloads": {{"name": {{...}}}}}}')
    return workloads


def _parse(name: str, fields: Any, batch_scale: int) -> Workload:
    if not isinstance(fields, dict):
        raise ValueError("expected an object")
    if unknown := [key for key in fields if key not in (*_REQUIRED, *_OPTIONAL)]:
        raise ValueError(f"{quoted(unknown[0])} is not one of {[*_REQUIRED, *_OPTIONAL]}")
    if missing := [key for key in _REQUIRED if key not in fields]:
        raise ValueError(f"{missing[0]} is missing")
    fields = {**_OPTIONAL, **fields}
    for key, choices in _CHOICES.items():
        if fields[key] not in choices:
            raise ValueError(f"{key} must be one of {json.dumps(choices)}")
    if type(fields["zipf"]) not in (int, float) or not 0 <= fields["zipf"] < math.inf:
        raise ValueError("zipf must be a number, 0 or more")
    share = fields["cache_load_factor"]
    if type(share) not in (int, float) or not 0 < share <= 1:
        raise ValueError("cache_load_factor must be above 0 and at most 1")

    def count(key: str, value: object, most: int) -> int:
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(
                f"{key} must be a whole number from 1 to {most:,}, not {quoted(value)}"
            )
        return value

    tables = count("tables", fields["tables"], _MAX_TABLES)

    def per_table(key: str, most: int) -> tuple[int, ...]:
        values = fields[key] if isinstance(fields[key], list) and fields[key] else [fields[key]]
        if len(values) > tables:
            raise ValueError(f"{key} has {len(values)} values for {tables} tables")
        return tuple(count(key, values[table % len(values)], most) for table in range(tables))

    rows, dims, bags = (
        per_table("rows", 2**40),
        per_table("dim", WIDEST),
        per_table("bag", _MAX_IDS),
    )
    batch = count("batch", fields["batch"], _MAX_IDS) * batch_scale
    if any(dim % 4 for dim in dims):
        raise ValueError("FBGEMM needs every dim to be a multiple of 4")
    if fields["pooling"] == "none" and (len(set(dims)) > 1 or fields["weighted"]):
        raise ValueError("pooling none needs one dim, and no weights")
    if batch * sum(bags) > _MAX_IDS:
        raise ValueError(f"a batch would have more than {_MAX_IDS:,} ids")
    chosen = {key: fields[key] for key in _CHOICES}
    return Workload(
        name, rows, dims, bags, batch, fields["zipf"], **chosen, cache_load_factor=share
    )
