"""Finds each id's part of the output's gradient.

An id's source is the element of `grad` at which its bag's gradient starts. Its factor multiplies
that gradient: its per-sample weight, divided by its bag's length under a mean.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._batch import Shape, VariableLayout
from recsys_kernels._triton.forward.bounds import BAGS_PER_CARRY, carries_after, repair_block
from recsys_kernels._triton.kinds import OptionalPointer, Pointer, Scalar
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import GatherPlan, Plan
from recsys_kernels._triton.records import COLUMN, FEATURE, RECORD, feature_bags
from recsys_kernels._triton.tiles import ceil_div

_IDS_PER_STORE = tl.constexpr(8)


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
    """Return the sources and the factors, both `[ids]`; None stands for factors of all ones.
    Entries of ids outside the bags of `gather` are not written.

    offsets             [bags + 1], as the caller gave them
    scalars             `Saved.scalars`, for its carries
    grad                [samples, sum of widths], or flat for a variable batch
    per_sample_weights  [ids]
    wanted              [features]; a feature with a 0 gets the factor 0
    """
    stride = grad.stride(0)
    reach = stride * (grad.shape[0] - 1) + grad.shape[-1]
    sources = scalars.new_empty(shape.ids, dtype=torch.int32 if reach < 2**31 else torch.int64)
    factors = None
    if plan.traits.mean or wanted is not None:
        factors = scalars.new_empty(shape.ids, dtype=torch.float32)
    scales = None if factors is None else per_sample_weights
    batch = (offsets, scalars, *(layout or (None, None)), shape.samples, shape.bags, shape.ids)
    # Blocks start at a carry, so a feature's bags may reach into one more.
    blocks = ceil_div(shape.samples - 1, BAGS_PER_CARRY.value) + 1
    arguments = (gather.records, *batch, sources, factors, scales, wanted, stride)
    launch(_find_sources, (blocks, gather.features), arguments, (plan.traits.mean,), warps=2)
    return sources, per_sample_weights if factors is None else factors


@triton.jit(
    do_not_specialize=["offsets", "samples", "all_bags", "ids", "scales", "wanted", "grad_stride"]
)
def _find_sources(
    records: Pointer,
    offsets: Pointer,
    scalars: Pointer,
    first_bags: OptionalPointer,
    bag_outputs: OptionalPointer,
    samples: Scalar,
    all_bags: Scalar,
    ids: Scalar,
    sources: Pointer,
    factors: OptionalPointer,
    scales: OptionalPointer,
    wanted: OptionalPointer,
    grad_stride: Scalar,
    MEAN: tl.constexpr,
) -> None:
    """A program takes one feature's bags among the 64 that follow a carry."""
    record = records + tl.program_id(1) * RECORD
    feature = tl.load(record + FEATURE)
    first_bag, bags = feature_bags(feature, samples, first_bags)
    block = first_bag // BAGS_PER_CARRY + tl.program_id(0)
    if block * BAGS_PER_CARRY >= first_bag + bags:
        return
    bag = block * BAGS_PER_CARRY + tl.arange(0, BAGS_PER_CARRY)
    carry = tl.load(carries_after(scalars) + block)
    start = repair_block(tl.load(offsets + bag, bag < all_bags, ids), carry, ids)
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

    for first in range(0, tl.max(length), _IDS_PER_STORE):
        place = first + tl.arange(0, _IDS_PER_STORE)[None, :]
        at, inside = start + place, place < length
        tl.store(sources + at, source, inside)
        if scales is not None:
            tl.store(factors + at, factor * tl.load(scales + at, inside, 0.0), inside)
        elif factors is not None:
            tl.store(factors + at, factor, inside)
