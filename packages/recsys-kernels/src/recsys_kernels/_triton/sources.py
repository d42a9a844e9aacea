"""For each id, where its bag's gradient starts and the factor that the id's share carries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._batch import Shape, VariableLayout
from recsys_kernels._triton.common import Value, feature_bags
from recsys_kernels._triton.plan import COLUMN, FEATURE, RECORD, GatherPlan, Plan

_BAGS = tl.constexpr(64)
_DEPTH = tl.constexpr(8)


def find_sources(
    plan: Plan,
    gather: GatherPlan,
    shape: Shape,
    layout: VariableLayout | None,
    offsets: Tensor,
    grad: Tensor,
    per_sample_weights: Tensor | None,
    wanted: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Element offsets into `grad`, and factors or None for all ones. Features that are not
    `wanted` get the factor 0. Entries of ids outside the plan's bags are not written."""
    reach = grad.stride(0) * (len(grad) - 1) + grad.shape[-1]
    sources = offsets.new_empty(shape.ids, dtype=torch.int32 if reach < 2**31 else torch.int64)
    factors = None
    if plan.style.mean or wanted is not None:
        factors = offsets.new_empty(shape.ids, dtype=torch.float32)
    _find_sources[(triton.cdiv(shape.samples, _BAGS.value), gather.features)](
        *(gather.records, offsets, *(layout or (None, None)), sources, factors),
        *(None if factors is None else per_sample_weights, wanted, shape.samples, grad.stride(0)),
        MEAN=plan.style.mean,
    )
    return sources, per_sample_weights if factors is None else factors


@triton.jit(do_not_specialize=["scales", "wanted", "samples", "grad_stride"])
def _find_sources(
    records: Value,
    offsets: Value,
    first_bags: Value,
    bag_outputs: Value,
    sources: Value,
    factors: Value,
    scales: Value,
    wanted: Value,
    samples: Value,
    grad_stride: Value,
    MEAN: tl.constexpr,
) -> None:
    record = records + tl.program_id(1) * RECORD
    feature = tl.load(record + FEATURE)
    first_bag, bags = feature_bags(feature, samples, first_bags)
    sample = tl.program_id(0) * _BAGS + tl.arange(0, _BAGS)[:, None]
    start = tl.load(offsets + first_bag + sample, sample < bags, 0)
    length = tl.load(offsets + first_bag + sample + 1, sample < bags, 0) - start
    if bag_outputs is None:
        source = sample.to(tl.int64) * grad_stride + tl.load(record + COLUMN)
    else:
        source = tl.load(bag_outputs + first_bag + sample, sample < bags, 0)
    factor = tl.full(length.shape, 1.0, tl.float32)
    if MEAN:
        factor /= tl.maximum(length, 1).to(tl.float32)
    if wanted is not None:
        factor = tl.where(tl.load(wanted + feature) != 0, factor, 0.0)

    for first in range(0, tl.max(length), _DEPTH):
        place = first + tl.arange(0, _DEPTH)[None, :]
        at, inside = start + place, place < length
        tl.store(sources + at, source, inside)
        if scales is not None:
            tl.store(factors + at, factor * tl.load(scales + at, inside, 0.0), inside)
        elif factors is not None:
            tl.store(factors + at, factor, inside)
