"""Pooled forward: one warp sums several bags of one feature, checking ids as it loads them.

One load of a warp holds a row for each of several bags, when rows are narrow: those bags are a
group. The depth is how many ids of each bag have their loads in flight together.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from recsys_kernels._batch import Shape, VariableLayout
from recsys_kernels._triton import tiles
from recsys_kernels._triton.faults import check_ids, report_faults
from recsys_kernels._triton.kinds import OptionalPointer, Pointer, Scalar, Tile, Unrolled
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.layout import aligned, column_of, tile_columns
from recsys_kernels._triton.plan import GatherPlan, Plan
from recsys_kernels._triton.records import (
    COLUMN,
    FEATURE,
    FIRST_ELEMENT,
    FIRST_KEY,
    RECORD,
    ROWS,
    feature_bags,
    feature_dim,
)

_WARP_ELEMENTS = tl.constexpr(tiles.WARP_ELEMENTS)
_MAX_GROUPS = tl.constexpr(tiles.MAX_GROUPS)
_SHORT_DEPTH = tl.constexpr(tiles.SHORT_BAG_DEPTH)
_LONG_DEPTH = tl.constexpr(tiles.LONG_BAG_DEPTH)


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
    """Pool the features of `gather`.

    weights             [elements of all tables]
    indices             [ids]
    offsets             [bags + 1], repaired
    per_sample_weights  [ids]
    output              [samples, sum of widths], or flat; these features' part is written
    keys                [ids], written for these features' ids; None if no backward follows
    """
    # The grid suits the widest class. Narrower ones take more bags a program, and leave some idle.
    bags_per_group = tiles.WARP_ELEMENTS // gather.widths[-1]
    groups = tiles.forward_groups(shape.samples * gather.features, bags_per_group)
    grid = (tiles.ceil_div(shape.samples, groups * bags_per_group), gather.features)
    inputs = (gather.records, weights, indices, offsets, per_sample_weights)
    outputs = (output, keys, *(layout or (None, None)), faults, alarm)
    sizes = (shape.samples, shape.output[-1], groups, plan.no_key)
    int64_keys, wider_than_a_tile = plan.no_key >= 2**31, plan.widest > tiles.WARP_ELEMENTS
    constants = (plan.traits, int64_keys, gather.widths, wider_than_a_tile, plan.pdl)
    launch(_pool, grid, (*inputs, *outputs, *sizes), constants, warps=1, pdl=plan.pdl)


class _Table(NamedTuple):
    weights: Pointer
    rows: Scalar
    dim: Scalar
    first_key: Scalar
    no_key: Scalar


class _Batch(NamedTuple):
    indices: Pointer
    offsets: Pointer  # From the feature's first bag on.
    per_sample_weights: OptionalPointer
    keys: OptionalPointer
    faults: Pointer
    alarm: Pointer


class _Output(NamedTuple):
    """A variable batch places a bag by `bag_outputs`, and any other by `width` and `column`."""

    pooled: Pointer
    bag_outputs: OptionalPointer
    first_bag: Scalar
    width: Scalar
    column: Scalar


class _Bags(NamedTuple):
    """Bags that are summed side by side. The tiles are `[bags, 1]`."""

    samples: Tile
    stop: Scalar  # Samples from here on are another program's.
    starts: Tile
    lengths: Tile


@triton.jit(
    do_not_specialize=[
        *("indices", "per_sample_weights", "faults", "alarm"),
        *("samples", "output_width", "groups", "no_key"),
    ]
)
def _pool(
    records: Pointer,
    weights: Pointer,
    indices: Pointer,
    offsets: Pointer,
    per_sample_weights: OptionalPointer,
    pooled: Pointer,
    keys: OptionalPointer,
    first_bags: OptionalPointer,
    bag_outputs: OptionalPointer,
    faults: Pointer,
    alarm: Pointer,
    samples: Scalar,
    output_width: Scalar,
    groups: Scalar,
    no_key: Scalar,
    TRAITS: tl.constexpr,
    INT64_KEYS: tl.constexpr,
    WIDTHS: tl.constexpr,
    WIDER_THAN_A_TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program pools `groups` groups of one feature, in the tile of that feature's width class."""
    key_type: tl.constexpr = tl.int64 if INT64_KEYS else tl.int32
    record = records + tl.program_id(1) * RECORD
    feature, output_column = tl.load(record + FEATURE), tl.load(record + COLUMN)
    dim = feature_dim(record, TRAITS)
    table = _Table(
        weights=weights + aligned(tl.load(record + FIRST_ELEMENT), TRAITS),
        rows=tl.load(record + ROWS).to(key_type),
        dim=dim,
        first_key=tl.load(record + FIRST_KEY).to(key_type),
        no_key=no_key,
    )
    if PDL:
        gdc_wait()  # Up to here only the plan was read.
    first_bag, bags = feature_bags(feature, samples, first_bags)
    batch = _Batch(indices, offsets + first_bag, per_sample_weights, keys, faults, alarm)
    output = _Output(pooled, bag_outputs, first_bag, output_width, output_column)

    for c in tl.static_range(len(WIDTHS)):
        first = tl.program_id(0) * groups * (_WARP_ELEMENTS // WIDTHS[c])
        in_class = first < bags
        if c > 0:
            in_class &= dim > WIDTHS[c - 1]
        if c < len(WIDTHS) - 1:
            in_class &= dim <= WIDTHS[c]
        if in_class:
            stop = tl.minimum(first + groups * (_WARP_ELEMENTS // WIDTHS[c]), bags)
            for column in range(0, dim if WIDER_THAN_A_TILE else 1, WIDTHS[c]):
                _pool_groups(table, batch, output, column, first, stop, groups, TRAITS, WIDTHS[c])


@triton.jit
def _pool_groups(
    table: _Table,
    batch: _Batch,
    output: _Output,
    first_column: Scalar,
    first_sample: Scalar,
    stop: Scalar,
    groups: Scalar,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Keep eight loads in flight: across all groups if bags are short, else along each bag."""
    GROUP: tl.constexpr = _WARP_ELEMENTS // WIDTH
    bags = _load_bags(batch, first_sample + tl.arange(0, _MAX_GROUPS * GROUP)[:, None], stop)
    if tl.max(bags.lengths) <= groups * _SHORT_DEPTH:
        _pool_bags(table, batch, output, first_column, bags, TRAITS, WIDTH, _SHORT_DEPTH)
    else:
        for first in range(first_sample, stop, GROUP):
            group = _load_bags(batch, first + tl.arange(0, GROUP)[:, None], stop)
            _pool_bags(table, batch, output, first_column, group, TRAITS, WIDTH, _LONG_DEPTH)


@triton.jit
def _load_bags(batch: _Batch, samples: Tile, stop: Scalar) -> _Bags:
    starts = tl.load(batch.offsets + samples, samples < stop, 0)
    ends = tl.load(batch.offsets + samples + 1, samples < stop, 0)
    return _Bags(samples, stop, starts, ends - starts)


@triton.jit
def _pool_bags(
    table: _Table,
    batch: _Batch,
    output: _Output,
    first_column: Scalar,
    bags: _Bags,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Sum `WIDTH` columns of each bag's rows, and store them."""
    BAGS: tl.constexpr = bags.samples.shape[0]
    # A span is the ids of each bag that are loaded and checked at once, at least one to a thread.
    SPAN: tl.constexpr = max(DEPTH, 32 // BAGS)
    columns = first_column + tile_columns(WIDTH)
    at = bags.starts + tl.arange(0, SPAN)[None, :]
    left = bags.lengths - tl.arange(0, SPAN)[None, :]
    longest = tl.max(bags.lengths)
    total = tl.zeros([BAGS, WIDTH], tl.float32)
    bad_ids = tl.zeros(at.shape, tl.int32)

    ids = tl.load(batch.indices + at, left > 0, -1)
    if batch.per_sample_weights is not None:
        next_scales = tl.load(batch.per_sample_weights + at, left > 0, 0.0)
    for done in range(0, longest, SPAN):
        row, reads, bad = check_ids(ids, table.rows)
        row = tl.where(reads, row.to(table.rows.dtype), -1)
        ids = tl.load(batch.indices + at + SPAN, left > SPAN, -1)
        if batch.per_sample_weights is not None:
            scales = tl.where(reads, next_scales, 0.0)
            next_scales = tl.load(batch.per_sample_weights + at + SPAN, left > SPAN, 0.0)
        if batch.keys is not None:
            keys = batch.keys + at
            tl.store(keys, tl.where(reads, table.first_key + row, table.no_key), left > 0)
        for first in range(0, SPAN if SPAN == DEPTH else tl.minimum(longest - done, SPAN), DEPTH):
            rows: Unrolled = ()
            factors: Unrolled = ()
            loaded: Unrolled = ()
            for i in tl.static_range(DEPTH):
                rows += (column_of(row, first + i),)
                if batch.per_sample_weights is not None:
                    factors += (column_of(scales, first + i),)
            for i in tl.static_range(DEPTH):
                pointers = table.weights + rows[i].to(tl.int64) * table.dim + columns
                loaded += (tl.load(pointers, (rows[i] >= 0) & (columns < table.dim), 0.0),)
            for i in tl.static_range(DEPTH):
                if batch.per_sample_weights is None:
                    total += loaded[i].to(tl.float32)
                else:
                    total += loaded[i].to(tl.float32) * factors[i]
        bad_ids += bad.to(tl.int32)
        at += SPAN
        left -= SPAN

    if TRAITS.mean:
        total /= tl.maximum(bags.lengths, 1).to(tl.float32)
    if output.bag_outputs is None:
        first_outputs = bags.samples.to(tl.int64) * output.width + output.column
    else:
        bag_outputs = output.bag_outputs + output.first_bag + bags.samples
        first_outputs = tl.load(bag_outputs, bags.samples < bags.stop, 0)
    outputs = output.pooled + aligned(first_outputs, TRAITS) + columns
    tl.store(outputs, total, (bags.samples < bags.stop) & (columns < table.dim))
    # A wide row takes several tiles, and only the first tells of a bad id.
    report_faults(batch.faults, batch.alarm, tl.where(first_column == 0, tl.sum(bad_ids), 0))
