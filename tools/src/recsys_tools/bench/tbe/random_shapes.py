"""Workloads drawn at random, on which no kernel can have been tuned."""

import math
from random import Random
from typing import Any, NamedTuple

from recsys_tools.bench.tbe.workloads import WIDEST, Optimizer, Output, fbgemm_choices


class _Limits(NamedTuple):
    """The most that a shape may need."""

    table_bytes: int  # With optimizer state. The benchmark holds two copies.
    ids: int
    looked_up_elements: int
    output_elements: int


_LIMITS = {
    "cuda": _Limits(12 << 30, 1 << 25, 1 << 32, 1 << 28),
    "cpu": _Limits(1 << 26, 1 << 18, 1 << 21, 1 << 21),
}
_BATCHES = {"cuda": (256, 131_072), "cpu": (8, 8192)}
# The others have one.
_STATES_PER_ELEMENT = {
    Optimizer.exact_sgd: 0,
    Optimizer.exact_row_wise_adagrad: 0,
    Optimizer.adam: 2,
    Optimizer.lamb: 2,
}


def draw_shapes(count: int, seed: int, device_type: str) -> dict[str, dict[str, Any]]:
    """Draw `count` shapes, in the form of a workload file. A greater count only adds shapes."""
    random = Random(seed)
    return {f"random-{number + 1}": _draw(random, device_type) for number in range(count)}


def _draw(random: Random, device_type: str) -> dict[str, Any]:
    optimizers, outputs = fbgemm_choices(device_type)
    pooling = random.choices(["sum", "mean", "none"], [3, 1, 1])[0]
    takes_weights = pooling == "sum" or (pooling == "mean" and device_type == "cuda")
    has_one_width = pooling == "none" or random.random() < 0.5
    widths = [_width(random) for _ in range(1 if has_one_width else random.randint(2, 4))]
    kind = {
        "zipf": 0 if random.random() < 0.2 else round(random.uniform(0.5, 1.4), 2),
        "ragged": random.random() < 0.8,
        "weighted": takes_weights and random.random() < 0.25,
        "precision": random.choice(["fp32", "fp16"]),
        "pooling": pooling,
        "optimizer": random.choice(optimizers).value,
        "output": (Output.fp32 if random.random() < 0.4 else random.choice(outputs)).value,
    }
    # Only the sizes are drawn again, or wide rows and large optimizer states would come up less.
    while True:
        tables = _spread(random, len(widths), 500)
        sizes = {
            "tables": tables,
            "rows": _some(random, min(tables, 6), 4, 100_000_000),
            "dim": widths,
            "batch": _spread(random, *_BATCHES[device_type]),
            "bag": _some(random, min(tables, 4), 1, 300),
        }
        if _fits(sizes | kind, _LIMITS[device_type]):
            return sizes | kind


def _spread(random: Random, low: int, high: int) -> int:
    """Draw an integer from a log-uniform distribution."""
    return round(low * (high / low) ** random.random())


def _some(random: Random, most: int, low: int, high: int) -> list[int]:
    return [_spread(random, low, high) for _ in range(random.randint(1, most))]


def _width(random: Random) -> int:
    """Draw a width. Half are powers of two, as most real ones are, and the rest multiples of 4."""
    width = 4 * _spread(random, 1, WIDEST // 4)
    return 1 << round(math.log2(width)) if random.random() < 0.5 else width


def _fits(shape: dict[str, Any], limits: _Limits) -> bool:
    rows, dims, bags = (
        [shape[key][table % len(shape[key])] for table in range(shape["tables"])]
        for key in ("rows", "dim", "bag")
    )
    element_bytes = 4 if shape["precision"] == "fp32" else 2
    element_bytes += 4 * _STATES_PER_ELEMENT.get(Optimizer(shape["optimizer"]), 1)
    table_bytes = sum(n * (dim * element_bytes + 4) for n, dim in zip(rows, dims, strict=True))
    looked_up = shape["batch"] * sum(bag * dim for bag, dim in zip(bags, dims, strict=True))
    output = looked_up if shape["pooling"] == "none" else shape["batch"] * sum(dims)
    needs = _Limits(table_bytes, shape["batch"] * sum(bags), looked_up, output)
    return all(need <= most for need, most in zip(needs, limits, strict=True))
