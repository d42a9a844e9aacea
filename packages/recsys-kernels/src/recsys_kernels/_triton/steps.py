"""The allocations and launches of a forward and of its update, in order.

Unless a table is in host memory, these functions run as scripts, and so keep to what
`launch.Scripted` allows.
"""

import math
from functools import partial

import torch
from torch import Tensor

from recsys_kernels._backend import SCALARS, Saved, Storage
from recsys_kernels._batch import Shape
from recsys_kernels._optimizers import Rule
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TableTensors
from recsys_kernels._triton.backward.gradients import OutputGradient
from recsys_kernels._triton.backward.reduce import reduce_and_update
from recsys_kernels._triton.backward.sort import KeySorter
from recsys_kernels._triton.bounds import allocate_offsets, begin_forward, check_sequence_ids
from recsys_kernels._triton.forward import copy_rows, pool
from recsys_kernels._triton.histogram import count_and_pool, update_from_counts
from recsys_kernels._triton.host.slots import Ids
from recsys_kernels._triton.host.tables import HostTables, tables_of
from recsys_kernels._triton.launch import call
from recsys_kernels._triton.plan import FrozenTables, Plan, Route
from recsys_kernels._triton.variable_batch import lay_out


def route_of(plan: Plan, shape: Shape, weighted: bool) -> Route:
    """Choose which features to count. Counts cannot carry per-sample weights, and need the same
    batch size for every feature."""
    counts = plan.may_count and not weighted and shape.sizes is None
    route = plan.routes[tiles.histogram_tier(shape.ids, shape.bags) if counts else 0]
    if route.gather and route.histogram:
        elements = shape.ids // plan.all_features.features * route.histogram.columns
        if elements < tiles.FEWEST_COUNTED_ELEMENTS:
            return plan.routes[0]
    return route


def sorts_early(plan: Plan, shape: Shape) -> bool:
    """Return whether a training forward saves its keys sorted, and their positions as sources."""
    if plan.traits.pooled or plan.traits.on_host or shape.is_deferred:
        return False
    return tiles.sorts_beside_copy(shape.ids, plan.widest * plan.output_dtype.itemsize)


def allocate(
    plan: Plan, like: Tensor, shape: Shape, weighted: bool, training: bool
) -> tuple[Tensor, Saved]:
    """Allocate a forward's output and what it saves, on the device of `like`."""
    route, pooled = route_of(plan, shape, weighted), plan.traits.pooled
    scalars = like.new_empty(SCALARS, dtype=torch.float32)
    keys = sources = shares = counts = offsets = None
    if route.gather and (training or not pooled):
        keys = like.new_empty(shape.ids, dtype=plan.key_dtype)
    if route.gather and training and pooled:
        elements = math.prod(shape.output)
        sources = like.new_empty(shape.ids, dtype=torch.int32 if elements < 2**31 else torch.int64)
        if plan.traits.mean:
            shares = scalars.new_empty(elements // (1 << plan.share_shift))
        if weighted:
            offsets = allocate_offsets(shape, like)
    if training and sorts_early(plan, shape):
        sources = like.new_empty(shape.ids, dtype=torch.int32)
    if route.histogram:
        counts = like.new_empty(shape.samples * route.histogram.bins, dtype=torch.int32)
    output = like.new_empty(shape.output, dtype=plan.output_dtype)
    return output, Saved(scalars, keys, sources, shares, counts, offsets)


def forward(
    plan: Plan,
    host: HostTables | None,
    sorter: KeySorter,
    storage: Storage,
    shape: Shape,
    blocks: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    rates: Tensor,
    checks: tuple[Tensor, Tensor],
    training: bool,
) -> tuple[Tensor, Saved]:
    """Do `Backend.forward`. Only a variable batch has `blocks`. `checks` are the count of faults
    and the alarm."""
    weighted, features = per_sample_weights is not None, plan.all_features.features
    layout = None if blocks is None else lay_out(blocks, features, shape.bags, plan.pdl)
    output, saved = allocate(plan, rates, shape, weighted, training)
    route, tables = route_of(plan, shape, weighted), tables_of(plan, storage, host, saved.scalars)
    sorts = training and sorts_early(plan, shape)
    keys = saved.keys.new_empty(shape.ids) if sorts else saved.keys
    unsorted = saved._replace(keys=keys)
    offsets = begin_forward(plan, shape, offsets, rates, storage.step, *checks, unsorted)
    if not output.numel():
        return output, saved
    if host:
        ids = Ids(shape, indices, offsets, layout.first_bags if layout else None)
        host.begin_forward(storage, saved.scalars, ids)
    if not plan.traits.pooled:
        check_sequence_ids(plan, shape, indices, offsets, *checks, keys)
        if sorts:
            call(_copy_and_sort, plan, sorter, tables, keys, output, saved)
        else:
            copy_rows(plan, tables, keys, output)
        return output, saved
    if route.gather:
        inputs = layout, tables, indices, offsets, per_sample_weights
        for pool_pass in route.gather.pool_passes:
            pool(plan, pool_pass, shape, *inputs, *checks, output, saved)
    if route.histogram:
        counted = storage.weights, indices, offsets
        count_and_pool(plan, route.histogram, shape, *counted, *checks, output, saved)
    return output, saved


def _copy_and_sort(
    plan: Plan, sorter: KeySorter, tables: TableTensors, keys: Tensor, output: Tensor, saved: Saved
) -> None:
    copy = partial(copy_rows, plan, tables, keys, output)
    sorter.sort_beside(copy, keys, saved.keys, saved.sources)


def update(
    plan: Plan,
    host: HostTables | None,
    rule: Rule,
    sorter: KeySorter,
    frozen: FrozenTables | None,
    storage: Storage,
    shape: Shape,
    saved: Saved,
    grad: Tensor,
    per_sample_weights: Tensor | None,
    seed: Tensor | None,
) -> None:
    """Do `Backend.update`. The frozen tables' keys must be `no_key` already."""
    route = route_of(plan, shape, per_sample_weights is not None)
    tables = tables_of(plan, storage, host, saved.scalars, seed)
    if route.histogram:
        histogram = frozen.histogram(route) if frozen else route.histogram
        update_from_counts(plan, histogram, shape, rule, tables, saved.counts, grad)
    if route.gather:
        sources = saved.sources if plan.traits.pooled else None
        if sorts_early(plan, shape):
            keys, payload = saved.keys, saved.sources
            if frozen:  # Their `no_key`s are out of order.
                keys, payload = sorter.sort(keys, payload)
        elif sources is not None and per_sample_weights is None and sources.dtype == torch.int32:
            (keys, payload), sources = sorter.sort(saved.keys, sources), None
        else:
            keys, payload = sorter.sort(saved.keys)
        gradients = output_gradient(plan, saved, grad, sources, per_sample_weights)
        passes = route.gather.reduce_passes
        kernels = partial(reduce_and_update, plan, passes, rule, tables, keys, payload, gradients)
        if host is None:
            kernels()
        else:
            host.backward(storage, saved.scalars, kernels, writes=True)


def output_gradient(
    plan: Plan, saved: Saved, grad: Tensor, sources: Tensor | None, weights: Tensor | None
) -> OutputGradient:
    *rows, width = grad.shape
    gap = grad.stride(0) - width if rows else 0
    shares = saved.shares if plan.traits.mean else None
    return OutputGradient(grad, width, gap, sources, weights, shares, plan.share_shift)
