"""Pooled forward: one warp sums several bags of one feature, checking ids as it loads them."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from recsys_kernels._batch import Shape, VariableLayout
from recsys_kernels._triton import tiles
from recsys_kernels._triton.common import (
    Value,
    aligned,
    check_ids,
    column_of,
    feature_bags,
    feature_dim,
    report,
    tile_columns,
)
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import (
    COLUMN,
    FEATURE,
    FIRST_ELEMENT,
    FIRST_KEY,
    RECORD,
    ROWS,
    GatherPlan,
    Plan,
)


def pool(
    plan: Plan,
    gather: GatherPlan,
    shape: Shape,
    layout: VariableLayout | None,
    weights: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    faults: Tensor,
    alarm: Tensor,
    output: Tensor,
    keys: Tensor | None,
) -> None:
    elements = tiles.WARP_ELEMENTS
    # The grid suits the widest class. Narrower ones take more bags a program, and leave some idle.
    bags_per_group = elements // gather.widths[-1]
    groups = tiles.forward_groups(shape.samples * gather.features, bags_per_group)
    grid = (tiles.ceil_div(shape.samples, groups * bags_per_group), gather.features)
    inputs = (gather.records, weights, indices, offsets, per_sample_weights)
    outputs = (output, keys, *(layout or (None, None)), faults, alarm)
    sizes = (shape.samples, shape.output[-1], groups, plan.no_key)
    tile = (gather.widths, elements, plan.widest > elements)
    depths = (tiles.MAX_GROUPS, tiles.SHORT_BAG_DEPTH, tiles.LONG_BAG_DEPTH)
    constants = (plan.style, plan.no_key >= 2**31, *tile, *depths, plan.starts_early)
    launch(_pool, grid, (*inputs, *outputs, *sizes), constants, warps=1, early=plan.starts_early)


@triton.jit(
    do_not_specialize=[
        *("indices", "scales", "faults", "alarm"),
        *("samples", "output_width", "groups", "no_key"),
    ]
)
def _pool(
    records: Value,
    weights: Value,
    indices: Value,
    offsets: Value,
    scales: Value,
    output: Value,
    keys: Value,
    first_bags: Value,
    bag_outputs: Value,
    faults: Value,
    alarm: Value,
    samples: Value,
    output_width: Value,
    groups: Value,
    no_key: Value,
    STYLE: tl.constexpr,
    WIDE_KEYS: tl.constexpr,
    WIDTHS: tl.constexpr,
    ELEMENTS: tl.constexpr,
    TOO_WIDE: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
    SHORT_DEPTH: tl.constexpr,
    LONG_DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    key_type: tl.constexpr = tl.int64 if WIDE_KEYS else tl.int32
    record = records + tl.program_id(1) * RECORD
    feature, output_column = tl.load(record + FEATURE), tl.load(record + COLUMN)
    dim = feature_dim(record, STYLE)
    table = (
        weights + aligned(tl.load(record + FIRST_ELEMENT), STYLE),
        tl.load(record + ROWS).to(key_type),
        tl.load(record + FIRST_KEY).to(key_type),
        no_key,
    )
    if EARLY:
        gdc_wait()  # Up to here only the plan was read.
    first_bag, bags = feature_bags(feature, samples, first_bags)
    batch = (indices, offsets + first_bag, scales, keys, faults, alarm)
    target = (output, bag_outputs, first_bag, output_width, output_column)

    for c in tl.static_range(len(WIDTHS)):
        first = tl.program_id(0) * groups * (ELEMENTS // WIDTHS[c])
        in_class = first < bags
        if c > 0:
            in_class &= dim > WIDTHS[c - 1]
        if c < len(WIDTHS) - 1:
            in_class &= dim <= WIDTHS[c]
        if in_class:
            stop = tl.minimum(first + groups * (ELEMENTS // WIDTHS[c]), bags)
            for column in range(0, dim if TOO_WIDE else 1, WIDTHS[c]):
                _pool_groups(
                    *(table, batch, target, dim, column, first, stop, groups, STYLE),
                    *(WIDTHS[c], ELEMENTS // WIDTHS[c], MAX_GROUPS, SHORT_DEPTH, LONG_DEPTH),
                )


@triton.jit
def _pool_groups(
    table: Value,
    batch: Value,
    target: Value,
    dim: Value,
    column: Value,
    first: Value,
    stop: Value,
    groups: Value,
    STYLE: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    MAX_GROUPS: tl.constexpr,
    SHORT_DEPTH: tl.constexpr,
    LONG_DEPTH: tl.constexpr,
) -> None:
    """Keep eight loads in flight: across all groups if bags are short, else along each bag."""
    samples = first + tl.arange(0, MAX_GROUPS * GROUP)[:, None]
    starts, lengths = _bags(batch[1], samples, stop)
    if tl.max(lengths) <= SHORT_DEPTH * groups:
        bags = (samples, stop, starts, lengths)
        _pool_bags(table, batch, target, dim, column, bags, STYLE, WIDTH, SHORT_DEPTH)
    else:
        for group in range(first, stop, GROUP):
            members = group + tl.arange(0, GROUP)[:, None]
            group_starts, group_lengths = _bags(batch[1], members, stop)
            group_bags = (members, stop, group_starts, group_lengths)
            _pool_bags(table, batch, target, dim, column, group_bags, STYLE, WIDTH, LONG_DEPTH)


@triton.jit
def _bags(offsets: Value, samples: Value, stop: Value) -> tuple[Value, Value]:
    starts = tl.load(offsets + samples, samples < stop, 0)
    return starts, tl.load(offsets + samples + 1, samples < stop, 0) - starts


@triton.jit
def _pool_bags(
    table: Value,
    batch: Value,
    target: Value,
    dim: Value,
    column: Value,
    bags: Value,
    STYLE: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    weights, rows, first_key, no_key = table
    samples, stop, starts, lengths = bags
    # Ids are loaded and checked a span at a time, at least one to a thread.
    SPAN: tl.constexpr = max(DEPTH, 32 // samples.shape[0])
    columns = column + tile_columns(WIDTH)
    at = starts + tl.arange(0, SPAN)[None, :]
    left = lengths - tl.arange(0, SPAN)[None, :]
    longest = tl.max(lengths)
    total = tl.zeros([samples.shape[0], WIDTH], tl.float32)
    bad_ids = tl.zeros(at.shape, tl.int32)

    ids = tl.load(batch[0] + at, left > 0, -1)
    if batch[2] is not None:
        next_scales = tl.load(batch[2] + at, left > 0, 0.0)
    for done in range(0, longest, SPAN):
        row, reads, bad = check_ids(ids, rows)
        row = tl.where(reads, row.to(rows.dtype), -1)
        ids = tl.load(batch[0] + at + SPAN, left > SPAN, -1)
        if batch[2] is not None:
            scales = tl.where(reads, next_scales, 0.0)
            next_scales = tl.load(batch[2] + at + SPAN, left > SPAN, 0.0)
        if batch[3] is not None:
            tl.store(batch[3] + at, tl.where(reads, first_key + row, no_key), left > 0)
        for first in range(0, SPAN if SPAN == DEPTH else tl.minimum(longest - done, SPAN), DEPTH):
            picks: Value = ()
            factors: Value = ()
            loaded: Value = ()
            for i in tl.static_range(DEPTH):
                picks += (column_of(row, first + i),)
                if batch[2] is not None:
                    factors += (column_of(scales, first + i),)
            for i in tl.static_range(DEPTH):
                pointers = weights + picks[i].to(tl.int64) * dim + columns
                loaded += (tl.load(pointers, (picks[i] >= 0) & (columns < dim), 0.0),)
            for i in tl.static_range(DEPTH):
                if batch[2] is None:
                    total += loaded[i].to(tl.float32)
                else:
                    total += loaded[i].to(tl.float32) * factors[i]
        bad_ids += bad.to(tl.int32)
        at += SPAN
        left -= SPAN

    if STYLE.mean:
        total /= tl.maximum(lengths, 1).to(tl.float32)
    if target[1] is None:
        first_outputs = samples.to(tl.int64) * target[3] + target[4]
    else:
        first_outputs = tl.load(target[1] + target[2] + samples, samples < stop, 0)
    outputs = target[0] + aligned(first_outputs, STYLE) + columns
    tl.store(outputs, total, (samples < stop) & (columns < dim))
    report(batch[4], batch[5], tl.where(column == 0, tl.sum(bad_ids), 0))
