"""For each id, where its bag's gradient starts and the factor that the id's share carries."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._batch import Shape, VariableLayout
from recsys_kernels._triton.bounds import BAGS_PER_FLOOR, floors_after, repair_block
from recsys_kernels._triton.common import Value, feature_bags
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import COLUMN, FEATURE, RECORD, GatherPlan, Plan
from recsys_kernels._triton.tiles import ceil_div

_DEPTH = tl.constexpr(8)


def find_sources(
    plan: Plan,
    gather: GatherPlan,
    shape: Shape,
    layout: VariableLayout | None,
    offsets: Tensor,
    scalars: Tensor,
    grad: Tensor,
    per_sample_weights: Tensor | None,
    wanted: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Element offsets into `grad`, and factors or None for all ones. Features that are not
    `wanted` get the factor 0. Entries of ids outside the plan's bags are not written."""
    stride = grad.stride(0)
    reach = stride * (grad.shape[0] - 1) + grad.shape[-1]
    sources = scalars.new_empty(shape.ids, dtype=torch.int32 if reach < 2**31 else torch.int64)
    factors = None
    if plan.style.mean or wanted is not None:
        factors = scalars.new_empty(shape.ids, dtype=torch.float32)
    scales = None if factors is None else per_sample_weights
    batch = (offsets, scalars, *(layout or (None, None)), shape.samples, shape.bags, shape.ids)
    # Blocks start at a floor, so a feature's bags may reach into one more.
    blocks = ceil_div(shape.samples - 1, BAGS_PER_FLOOR.value) + 1
    arguments = (gather.records, *batch, sources, factors, scales, wanted, stride)
    launch(_find_sources, (blocks, gather.features), arguments, (plan.style.mean,), warps=2)
    return sources, per_sample_weights if factors is None else factors


@triton.jit(
    do_not_specialize=["offsets", "samples", "all_bags", "ids", "scales", "wanted", "grad_stride"]
)
def _find_sources(
    records: Value,
    offsets: Value,
    scalars: Value,
    first_bags: Value,
    bag_outputs: Value,
    samples: Value,
    all_bags: Value,
    ids: Value,
    sources: Value,
    factors: Value,
    scales: Value,
    wanted: Value,
    grad_stride: Value,
    MEAN: tl.constexpr,
) -> None:
    record = records + tl.program_id(1) * RECORD
    feature = tl.load(record + FEATURE)
    first_bag, bags = feature_bags(feature, samples, first_bags)
    block = first_bag // BAGS_PER_FLOOR + tl.program_id(0)
    if block * BAGS_PER_FLOOR >= first_bag + bags:
        return
    bag = block * BAGS_PER_FLOOR + tl.arange(0, BAGS_PER_FLOOR)
    floor = tl.load(floors_after(scalars) + block)
    start = repair_block(tl.load(offsets + bag, bag < all_bags, ids), floor, ids)
    end = tl.minimum(tl.load(offsets + bag + 1, bag + 1 < all_bags, ids), ids)
    sample = bag - first_bag
    live = (sample >= 0) & (sample < bags)
    length = tl.where(live, tl.maximum(end, start).to(tl.int32) - start, 0)[:, None]
    if bag_outputs is None:
        source = sample.to(tl.int64) * grad_stride + tl.load(record + COLUMN)
    else:
        source = tl.load(bag_outputs + bag, live, 0)
    start, source = start[:, None], source.to(sources.dtype.element_ty)[:, None]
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
