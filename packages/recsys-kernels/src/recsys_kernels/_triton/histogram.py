"""The forward and backward of small tables with long bags, which need no gather and no sort.

The forward counts each bag's ids into a matrix C of bags by rows, and the output is C × table. The
backward reuses C: the table's gradient is Cᵀ × the output's gradient. Both products run on tensor
cores. The backward's is long and narrow, so its bags are cut into splits that different programs
sum (split-K).
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import Gradient, Saved
from recsys_kernels._batch import Shape
from recsys_kernels._optimizers import Rule
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TableTensors
from recsys_kernels._triton.backward.update import load_rows, update_rows
from recsys_kernels._triton.bounds import check_ids, report_faults
from recsys_kernels._triton.language import (
    Mask,
    OptionalPointer,
    Pointer,
    Scalar,
    Tile,
    aligned,
    follow_previous_kernel,
    round_down,
    tile_columns,
)
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import BIN_ALIGN, HistogramPlan, Plan
from recsys_kernels._triton.records import (
    COLUMN,
    DIM,
    FEATURE,
    FIRST_BIN,
    FIRST_ELEMENT,
    FIRST_KEY,
    FIRST_SUM,
    RECORD,
    ROWS,
    feature_dim,
)

# Both sides of a product's tile.
TILE = tl.constexpr(64)
# bfloat16 represents integers exactly up to here.
LARGEST_EXACT_COUNT = tl.constexpr(256)
# Triton's interpreter has no bfloat16 product. The terms are the same numbers in either type.
_OPERAND = tl.constexpr(tl.float32 if triton.knobs.runtime.interpret else tl.bfloat16)
_ID_BLOCK = tl.constexpr(64)
# The size of the tile in which a program adds up one row's splits.
_SUM_ELEMENTS = 4096
_MAX_SPLITS = tl.constexpr(tiles.MAX_SPLITS)


class CountMatrix(NamedTuple):
    """One feature's C."""

    rows: Scalar  # Of its table.
    bins: Scalar  # Per bag: one for each row, and padding.
    counts: Pointer  # [samples, bins]
    lengths: Pointer  # [samples], of its bags. Kept only for a mean.


@triton.jit
def count_matrix(record: Pointer, all_counts: Pointer, samples: Scalar) -> CountMatrix:
    """Return the C of the feature that `record` describes."""
    rows = tl.load(record + ROWS).to(tl.int32)
    bins = round_down(rows + BIN_ALIGN - 1, BIN_ALIGN)
    counts = all_counts + round_down(tl.load(record + FIRST_BIN), BIN_ALIGN) * samples
    return CountMatrix(rows, bins, counts, counts + bins.to(tl.int64) * samples)


@triton.jit
def mean_divisor(lengths: Pointer, sample: Tile, live: Mask) -> Tile:
    """Return each bag's length as a float32, or 1 for an empty bag."""
    return tl.maximum(tl.load(lengths + sample, live, 0), 1).to(tl.float32)


@triton.jit
def as_operand(counts: Tile) -> Tile:
    """Convert counts for `product`. One that bfloat16 cannot represent exactly becomes NaN."""
    return tl.where(counts > LARGEST_EXACT_COUNT, float("nan"), counts.to(tl.float32)).to(_OPERAND)


@triton.jit
def _leading_bits(values: Tile) -> Tile:
    return (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def product(counts: Tile, values: Tile, SOURCE_DTYPE: tl.constexpr) -> Tile:
    """Return counts × values to float32 accuracy, or else something that is not finite.

    Three bfloat16 terms carry all 24 bits of a float32, at any magnitude, so no scale is needed and
    small rows survive beside large ones. Tensor cores truncate as they add: the small terms go
    first, and the caller adds up the results.
    """
    high = _leading_bits(values)
    total = tl.zeros([counts.shape[0], values.shape[1]], tl.float32)
    if tl.bfloat16 != SOURCE_DTYPE:
        middle = _leading_bits(values - high)
        if tl.float32 == SOURCE_DTYPE:
            total = tl.dot(counts, (values - high - middle).to(_OPERAND), total)
        total = tl.dot(counts, middle.to(_OPERAND), total)
    return tl.dot(counts, high.to(_OPERAND), total)


@triton.jit
def has_non_finite(total: Tile) -> Scalar:
    """Return whether a product has an infinity or a NaN.

    It comes from a large count, or from such a value in the input, which a count of 0 spreads to
    bags that never read it. The caller then adds up `outer_product`s, which is slow and exact.
    """
    return tl.max(tl.where(tl.abs(total) < float("inf"), 0, 1)) > 0


@triton.jit
def outer_product(counts: Tile, values: Tile) -> Tile:
    """Return the outer product, with 0 wherever the count is 0, even for an infinite value."""
    return tl.where(counts[:, None] > 0, counts[:, None].to(tl.float32) * values[None, :], 0.0)


def count_and_pool(
    plan: Plan,
    histogram: HistogramPlan,
    shape: Shape,
    weights: Tensor,
    indices: Tensor,
    offsets: Tensor,
    faults: Tensor,
    alarm: Tensor,
    output: Tensor,
    saved: Saved,
) -> None:
    """Count and pool the features of `histogram`, and write their columns of the output.

    Args:
        plan: The module's plan.
        histogram: The features to count.
        shape: The batch's sizes.
        weights: The flat tensor of all tables on the device.
        indices: `[ids]`.
        offsets: `[bags + 1]`, repaired.
        faults: `[1]`. The number of out-of-range ids is added to it.
        alarm: `[1]`, set if there is any.
        output: `[samples, sum of widths]`.
        saved: Its `counts`, `[samples × histogram.bins]`, are written. In its `keys`, if any,
            these features' ids get `no_key`, so that the sort sets them aside.
    """
    samples, bags = shape.samples, tiles.counted_bags(shape.samples * histogram.features)
    records, counts = histogram.records, saved.counts
    launch(
        _count_bags,
        (tiles.ceil_div(samples, bags), histogram.features),
        (records, indices, offsets, counts, saved.keys, faults, alarm, samples, bags, plan.no_key),
        (max(32, tiles.width_class(histogram.most_rows)), plan.traits.mean, plan.pdl),
        warps=1,
        pdl=plan.pdl,
    )
    column_tiles = tiles.ceil_div(histogram.widest, TILE.value)
    launch(
        _pool_counts,
        (tiles.ceil_div(samples, TILE.value) * column_tiles, histogram.features),
        (records, weights, counts, output, samples, shape.output[-1], column_tiles),
        (plan.traits, plan.pdl),
        stages=1,
        registers=tiles.MULTIPLY_REGISTERS,
        pdl=plan.pdl,
    )


@triton.jit(do_not_specialize=["indices", "faults", "alarm", "samples", "bags", "no_key"])
def _count_bags(
    records: Pointer,
    indices: Pointer,
    offsets: Pointer,
    all_counts: Pointer,
    keys: OptionalPointer,
    faults: Pointer,
    alarm: Pointer,
    samples: Scalar,
    bags: Scalar,
    no_key: Scalar,
    BINS: tl.constexpr,
    MEAN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program counts the ids of `bags` bags of one feature."""
    follow_previous_kernel(PDL)
    record = records + tl.program_id(1) * RECORD
    rows, bins, counts, lengths = count_matrix(record, all_counts, samples)
    offsets += tl.load(record + FEATURE) * samples
    bad_ids = tl.zeros([_ID_BLOCK], tl.int32)
    sample = tl.program_id(0) * bags
    stop = tl.minimum(sample + bags, samples)
    first, end = tl.load(offsets + sample), tl.load(offsets + sample + 1)
    start, last = first, tl.load(offsets + stop)
    lanes, bin_numbers = tl.arange(0, _ID_BLOCK), tl.arange(0, BINS)
    counted = tl.zeros([BINS], tl.int32)
    # A round counts up to a block of one bag, while the next round's ids are loaded.
    next_ids = tl.load(indices + first + lanes, first + lanes < last, -1)
    while sample < stop:
        at, ids = first + lanes, next_ids
        first = tl.minimum(first + _ID_BLOCK, end)
        next_ids = tl.load(indices + first + lanes, first + lanes < last, -1)
        next_end = tl.load(offsets + tl.minimum(sample + 2, stop))
        row, reads, bad = check_ids(ids, rows)
        counted += tl.histogram(row.to(tl.int32), BINS, reads & (at < end))
        bad_ids += (bad & (at < end)).to(tl.int32)
        if keys is not None:
            tl.store(keys + at, no_key, at < end)
        if first == end:
            tl.store(counts + sample.to(tl.int64) * bins + bin_numbers, counted, bin_numbers < bins)
            if MEAN:
                tl.store(lengths + sample, end - start)
            counted = tl.zeros([BINS], tl.int32)
            sample, start, end = sample + 1, end, next_end
    report_faults(faults, alarm, tl.sum(bad_ids))


@triton.jit(do_not_specialize=["samples", "output_width", "column_tiles"])
def _pool_counts(
    records: Pointer,
    weights: Pointer,
    all_counts: Pointer,
    output: Pointer,
    samples: Scalar,
    output_width: Scalar,
    column_tiles: Scalar,
    TRAITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program computes a tile of one feature's C × table."""
    follow_previous_kernel(PDL)
    record = records + tl.program_id(1) * RECORD
    rows, bins, counts, lengths = count_matrix(record, all_counts, samples)
    dim = feature_dim(record, TRAITS)
    weights += aligned(tl.load(record + FIRST_ELEMENT), TRAITS)
    first_column = tl.program_id(0) % column_tiles * TILE
    sample = tl.program_id(0) // column_tiles * TILE + tl.arange(0, TILE)
    live = sample < samples
    bag_counts = counts + sample.to(tl.int64) * bins
    first_outputs = sample.to(tl.int64) * output_width + tl.load(record + COLUMN)
    outputs = output + aligned(first_outputs, TRAITS)

    if first_column < dim:
        columns = first_column + tl.arange(0, TILE)
        total = tl.zeros([TILE, TILE], tl.float32)
        for first_row in range(0, rows, TILE):
            row = first_row + tl.arange(0, TILE)
            counted = tl.load(bag_counts[:, None] + row, live[:, None] & (row < bins), 0)
            inside = (row < rows)[:, None] & (columns < dim)
            table = tl.load(weights + row[:, None] * dim + columns, inside, 0.0)
            total += product(as_operand(counted), table.to(tl.float32), table.dtype)
        if has_non_finite(total):
            total = tl.zeros([TILE, TILE], tl.float32)
            for one_row in range(rows):
                values = tl.load(weights + one_row * dim + columns, columns < dim, 0.0)
                row_counts = tl.load(bag_counts + one_row, live, 0)
                total += outer_product(row_counts, values.to(tl.float32))
        if TRAITS.mean:
            total /= mean_divisor(lengths, sample, live)[:, None]
        tl.store(outputs[:, None] + columns, total, live[:, None] & (columns < dim))


def update_from_counts(
    plan: Plan,
    histogram: HistogramPlan,
    shape: Shape,
    rule: Rule,
    tables: TableTensors,
    counts: Tensor,
    grad: Tensor,
) -> None:
    """Apply the optimizer to the rows that the features of `histogram` read.

    Args:
        plan: The module's plan.
        histogram: The features that the forward counted.
        shape: The batch's sizes.
        rule: The optimizer's update rule.
        tables: The module's tensors.
        counts: `[samples × histogram.bins]`, from the forward.
        grad: `[samples, sum of widths]`, the output's gradient.
    """
    sums, seen, splits = _sum_by_split(plan, histogram, shape, counts, grad)
    width = tiles.width_class(histogram.widest)
    launch(
        _apply_sums,
        (histogram.most_rows, histogram.tables),
        (histogram.records, tables, histogram.first_features, sums, seen, splits),
        (rule, plan.traits, width, max(1, min(tiles.MAX_SPLITS, _SUM_ELEMENTS // width)), plan.pdl),
        pdl=plan.pdl,
    )


def gradient_from_counts(
    plan: Plan, histogram: HistogramPlan, shape: Shape, counts: Tensor, grad: Tensor
) -> Gradient:
    """Return the gradient that `update_from_counts` would apply for the same arguments, with one
    id for each split of each row that was read."""
    sums, seen, splits = _sum_by_split(plan, histogram, shape, counts, grad)
    keys = torch.full_like(seen, plan.no_key, dtype=plan.key_dtype)
    sources = torch.empty_like(seen, dtype=torch.int32 if len(sums) < 2**31 else torch.int64)
    grid = (histogram.most_rows, histogram.features)
    launch(_list_sums, grid, (histogram.records, seen, keys, sources, splits), warps=1)
    return Gradient(keys, sources, sums)


def _sum_by_split(
    plan: Plan, histogram: HistogramPlan, shape: Shape, counts: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor, int]:
    """Return each row's gradient in each split, whether that split read it, and the splits."""
    splits = tiles.splits(shape.samples)
    # For each feature: [rows, splits, dim] of sums, and [rows, splits] of whether a bag read it.
    sums = grad.new_empty(splits * histogram.elements, dtype=torch.float32)
    seen = counts.new_empty(splits * histogram.bins)

    row_tiles = tiles.ceil_div(histogram.most_rows, TILE.value)
    column_tiles = tiles.ceil_div(histogram.widest, TILE.value)
    sizes = (shape.samples, grad.stride(0), splits, row_tiles, column_tiles)
    launch(
        _sum_gradients,
        (column_tiles * row_tiles * splits, histogram.features),
        (histogram.records, counts, grad, sums, seen, *sizes),
        (plan.traits, plan.pdl),
        pdl=plan.pdl,
    )
    return sums, seen, splits


@triton.jit(do_not_specialize=["samples", "grad_stride", "splits", "row_tiles", "column_tiles"])
def _sum_gradients(
    records: Pointer,
    all_counts: Pointer,
    grad: Pointer,
    sums: Pointer,
    seen: Pointer,
    samples: Scalar,
    grad_stride: Scalar,
    splits: Scalar,
    row_tiles: Scalar,
    column_tiles: Scalar,
    TRAITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each program sums a tile of a table's gradient over one split, and marks the rows read."""
    follow_previous_kernel(PDL)
    record = records + tl.program_id(1) * RECORD
    rows, bins, counts, lengths = count_matrix(record, all_counts, samples)
    dim = feature_dim(record, TRAITS)
    first_column = tl.program_id(0) % column_tiles * TILE
    first_row = tl.program_id(0) // column_tiles % row_tiles * TILE
    split = tl.program_id(0) // (column_tiles * row_tiles)
    if (first_column >= dim) | (first_row >= rows):
        return
    columns, row = first_column + tl.arange(0, TILE), first_row + tl.arange(0, TILE)
    grad += aligned(tl.load(record + COLUMN), TRAITS)
    grad_stride = aligned(grad_stride, TRAITS).to(tl.int64)
    bags_per_split = tl.cdiv(samples, splits)
    start, stop = split * bags_per_split, tl.minimum((split + 1) * bags_per_split, samples)

    total = tl.zeros([TILE, TILE], tl.float32)
    reads = tl.zeros([TILE, TILE], tl.int32)
    for first in range(start, stop, TILE):
        sample = first + tl.arange(0, TILE)[:, None]
        live = sample < stop
        counted = tl.load(counts + sample.to(tl.int64) * bins + row, live & (row < bins), 0)
        grads = tl.load(grad + sample * grad_stride + columns, live & (columns < dim), 0.0)
        reads |= counted
        if TRAITS.mean:
            shares = grads.to(tl.float32) / mean_divisor(lengths, sample, live)
            total += product(tl.trans(as_operand(counted)), shares, tl.float32)
        else:
            total += product(tl.trans(as_operand(counted)), grads.to(tl.float32), grads.dtype)
    if first_column == 0:
        marks = seen + tl.load(record + FIRST_BIN) * splits + row * splits + split
        tl.store(marks, tl.max(reads, 0), row < rows)

    if has_non_finite(total):
        total = tl.zeros([TILE, TILE], tl.float32)
        for bag in range(start, stop):
            values = tl.load(grad + bag * grad_stride + columns, columns < dim, 0.0).to(tl.float32)
            if TRAITS.mean:
                values /= mean_divisor(lengths, bag, bag < stop)
            bag_counts = counts + tl.cast(bag, tl.int64) * bins
            total += outer_product(tl.load(bag_counts + row, row < bins, 0), values)
    sums += aligned(tl.load(record + FIRST_SUM), TRAITS) * splits
    pointers = sums + (row[:, None] * splits + split) * dim + columns
    tl.store(pointers, total, (row < rows)[:, None] & (columns < dim))


@triton.jit(do_not_specialize=["splits"])
def _apply_sums(
    records: Pointer,
    tables: TableTensors,
    first_features: Pointer,
    sums: Pointer,
    seen: Pointer,
    splits: Scalar,
    RULE: tl.constexpr,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Add one row's sums over the splits and the features that share its table, and update it."""
    follow_previous_kernel(PDL)
    row, table = tl.program_id(0), tl.program_id(1)
    first, stop = tl.load(first_features + table), tl.load(first_features + table + 1)
    record = records + first * RECORD
    if row >= tl.load(record + ROWS):
        return
    dim = feature_dim(record, TRAITS)
    columns = tile_columns(WIDTH)
    total = tl.zeros([SPLITS, WIDTH], tl.float32)
    reads = tl.zeros([SPLITS, 1], tl.int32)
    for feature in range(first, stop):
        marks = seen + (tl.load(records + feature * RECORD + FIRST_BIN) + row) * splits
        first_sum = aligned(tl.load(records + feature * RECORD + FIRST_SUM), TRAITS)
        parts = sums + (first_sum + row * dim) * splits
        for first_split in range(0, splits, SPLITS):
            split = first_split + tl.arange(0, SPLITS)[:, None]
            reads |= tl.load(marks + split, split < splits, 0)
            total += tl.load(parts + split * dim + columns, (split < splits) & (columns < dim), 0.0)

    key = tl.zeros([1, 1], tl.int64) + tl.load(record + FIRST_KEY) + row
    live = tl.max(reads, 0, keep_dims=True) > 0
    loaded = load_rows(tables, key, columns, live, TRAITS)
    update_rows(tables, loaded, columns, tl.sum(total, 0, keep_dims=True), RULE, TRAITS)


@triton.jit(do_not_specialize=["splits"])
def _list_sums(
    records: Pointer, seen: Pointer, keys: Pointer, sources: Pointer, splits: Scalar
) -> None:
    """Write the key and the source of each split of one row, if that split read the row."""
    row, record = tl.program_id(0), records + tl.program_id(1) * RECORD
    split, dim = tl.arange(0, _MAX_SPLITS), tl.load(record + DIM)
    at = (tl.load(record + FIRST_BIN) + row) * splits + split
    is_read = tl.load(seen + at, (split < splits) & (row < tl.load(record + ROWS)), 0) > 0
    first_sum = (tl.load(record + FIRST_SUM) + row * dim) * splits
    tl.store(keys + at, tl.load(record + FIRST_KEY) + row, is_read)
    tl.store(sources + at, first_sum + split * dim, is_read)
