"""Small tables need no gather and no sort.

Forward counts each bag's ids into a matrix C of bags by rows, and the output is C × table. Backward
reuses it: the table's gradient is Cᵀ × the output's gradient. Both products run on tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import Saved
from recsys_kernels._batch import Shape
from recsys_kernels._triton import tiles
from recsys_kernels._triton.common import (
    Value,
    aligned,
    check_ids,
    feature_dim,
    report,
    tile_columns,
    whole,
)
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import (
    BIN_ALIGN,
    COLUMN,
    FEATURE,
    FIRST_BIN,
    FIRST_ELEMENT,
    FIRST_KEY,
    FIRST_SUM,
    RECORD,
    ROWS,
    HistogramPlan,
    Plan,
)
from recsys_kernels._triton.rows import Tables, update_rows

_IDS = tl.constexpr(128)
_TILE = tl.constexpr(64)
# bfloat16 holds whole numbers exactly up to here.
LARGEST_EXACT_COUNT = tl.constexpr(256)
# Triton's interpreter has no bfloat16 product. The terms are the same numbers in either type.
_OPERAND = tl.constexpr(tl.float32 if triton.knobs.runtime.interpret else tl.bfloat16)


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
    samples, bags = shape.samples, tiles.COUNTED_BAGS_PER_PROGRAM
    counted = (histogram.records, indices, offsets, saved.counts)
    keys = saved.keys
    launch(
        _count,
        (tiles.ceil_div(samples, bags), histogram.features),
        (*counted, keys, faults, alarm, samples, plan.no_key),
        (bags, max(32, tiles.width_class(histogram.most_rows)), plan.style.mean),
        warps=1,
    )
    launch(
        _multiply,
        (tiles.ceil_div(samples, _TILE.value), histogram.features),
        (histogram.records, weights, saved.counts, output, samples, shape.output[1]),
        (plan.style,),
        stages=1,
    )


def update_from_counts(
    plan: Plan,
    histogram: HistogramPlan,
    shape: Shape,
    rule: Value,
    tables: Tables,
    saved: Saved,
    grad: Tensor,
) -> None:
    splits = tiles.splits(shape.samples)
    sums = grad.new_empty(splits * histogram.elements, dtype=torch.float32)
    seen = saved.counts.new_empty(splits * histogram.bins)
    row_tiles = tiles.ceil_div(histogram.most_rows, _TILE.value)
    column_tiles = tiles.ceil_div(histogram.widest, _TILE.value)
    sizes = (shape.samples, grad.stride(0), splits, row_tiles, column_tiles)
    launch(
        _sum_gradients,
        (column_tiles * row_tiles * splits, histogram.features),
        (histogram.records, saved.counts, grad, sums, seen, *sizes),
        (plan.style,),
    )
    width = tiles.width_class(histogram.widest)
    launch(
        _apply_sums,
        (histogram.most_rows, histogram.tables),
        (histogram.records, tables, histogram.first_features, sums, seen, splits),
        (rule, plan.style, width, max(1, min(tiles.MAX_SPLITS, 4096 // width))),
    )


@triton.jit
def _feature_counts(record: Value, counts: Value, samples: Value) -> Value:
    """A feature's rows, its bins per bag, its counts, and for a mean its bags' lengths."""
    rows = tl.load(record + ROWS).to(tl.int32)
    bins = whole(rows + BIN_ALIGN - 1, BIN_ALIGN)
    counts += whole(tl.load(record + FIRST_BIN), BIN_ALIGN) * samples
    return rows, bins, counts, counts + bins.to(tl.int64) * samples


@triton.jit(do_not_specialize=["indices", "faults", "alarm", "samples", "no_key"])
def _count(
    records: Value,
    indices: Value,
    offsets: Value,
    counts: Value,
    keys: Value,
    faults: Value,
    alarm: Value,
    samples: Value,
    no_key: Value,
    BAGS: tl.constexpr,
    BINS: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    record = records + tl.program_id(1) * RECORD
    rows, bins, counts, lengths = _feature_counts(record, counts, samples)
    offsets += tl.load(record + FEATURE) * samples
    bad_ids = tl.zeros([_IDS], tl.int32)
    first_sample = tl.program_id(0) * BAGS
    for sample in range(first_sample, tl.minimum(first_sample + BAGS, samples)):
        start, end = tl.load(offsets + sample), tl.load(offsets + sample + 1)
        if MEAN:
            tl.store(lengths + sample, end - start)
        counted = tl.zeros([BINS], tl.int32)
        for first in range(start, end, _IDS):
            at = first + tl.arange(0, _IDS)
            row, reads, bad = check_ids(tl.load(indices + at, at < end, -1), rows)
            counted += tl.histogram(tl.where(reads, row, 0).to(tl.int32), BINS, mask=reads)
            bad_ids += bad.to(tl.int32)
            if keys is not None:
                tl.store(keys + at, no_key, at < end)
        slots = tl.arange(0, BINS)
        tl.store(counts + tl.cast(sample, tl.int64) * bins + slots, counted, slots < bins)
    report(faults, alarm, tl.sum(bad_ids))


@triton.jit
def _leading_bits(values: Value) -> Value:
    return (values.to(tl.int32, bitcast=True) & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _operand(counts: Value) -> Value:
    """A count that bfloat16 cannot hold becomes NaN, and spoils the product."""
    return tl.where(counts > LARGEST_EXACT_COUNT, float("nan"), counts.to(tl.float32)).to(_OPERAND)


@triton.jit
def _product(counts: Value, values: Value, SOURCE: tl.constexpr) -> Value:
    """counts × values to float32 accuracy, or not finite.

    Three bfloat16 terms hold all 24 bits of a float32, at any magnitude, so no scale is needed and
    small rows survive beside large ones. Tensor cores truncate as they add: the small terms go
    first, and the caller adds up the results.
    """
    high = _leading_bits(values)
    total = tl.zeros([counts.shape[0], values.shape[1]], tl.float32)
    if tl.bfloat16 != SOURCE:
        middle = _leading_bits(values - high)
        if tl.float32 == SOURCE:
            total = tl.dot(counts, (values - high - middle).to(_OPERAND), total)
        total = tl.dot(counts, middle.to(_OPERAND), total)
    return tl.dot(counts, high.to(_OPERAND), total)


@triton.jit
def _is_spoilt(total: Value) -> Value:
    """By a large count, or by an infinity or NaN, which 0 × spreads to bags that never read it."""
    return tl.max(tl.where(tl.abs(total) < float("inf"), 0, 1)) > 0


@triton.jit
def _outer(counts: Value, values: Value) -> Value:
    return tl.where(counts[:, None] > 0, counts[:, None].to(tl.float32) * values[None, :], 0.0)


@triton.jit
def _bag_lengths(lengths: Value, sample: Value, live: Value) -> Value:
    return tl.maximum(tl.load(lengths + sample, live, 0), 1).to(tl.float32)


@triton.jit(do_not_specialize=["samples", "output_width"])
def _multiply(
    records: Value,
    weights: Value,
    counts: Value,
    output: Value,
    samples: Value,
    output_width: Value,
    STYLE: tl.constexpr,
) -> None:
    record = records + tl.program_id(1) * RECORD
    rows, bins, counts, lengths = _feature_counts(record, counts, samples)
    dim = feature_dim(record, STYLE)
    weights += aligned(tl.load(record + FIRST_ELEMENT), STYLE)
    sample = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    live = sample < samples
    bag_counts = counts + sample.to(tl.int64) * bins
    outputs = output + aligned(sample.to(tl.int64) * output_width + tl.load(record + COLUMN), STYLE)

    for first_column in range(0, dim, _TILE):
        columns = first_column + tl.arange(0, _TILE)
        total = tl.zeros([_TILE, _TILE], tl.float32)
        for first_row in range(0, rows, _TILE):
            row = first_row + tl.arange(0, _TILE)
            left = tl.load(bag_counts[:, None] + row, live[:, None] & (row < bins), 0)
            inside = (row < rows)[:, None] & (columns < dim)
            right = tl.load(weights + row[:, None] * dim + columns, inside, 0.0)
            total += _product(_operand(left), right.to(tl.float32), right.dtype)
        if _is_spoilt(total):
            total = tl.zeros([_TILE, _TILE], tl.float32)
            for one_row in range(rows):
                values = tl.load(weights + one_row * dim + columns, columns < dim, 0.0)
                total += _outer(tl.load(bag_counts + one_row, live, 0), values.to(tl.float32))
        if STYLE.mean:
            total /= _bag_lengths(lengths, sample, live)[:, None]
        tl.store(outputs[:, None] + columns, total, live[:, None] & (columns < dim))


@triton.jit(do_not_specialize=["samples", "grad_stride", "splits", "row_tiles", "column_tiles"])
def _sum_gradients(
    records: Value,
    counts: Value,
    grad: Value,
    sums: Value,
    seen: Value,
    samples: Value,
    grad_stride: Value,
    splits: Value,
    row_tiles: Value,
    column_tiles: Value,
    STYLE: tl.constexpr,
) -> None:
    """One tile of a table's gradient, over one split of the bags, and which rows they read."""
    record = records + tl.program_id(1) * RECORD
    rows, bins, counts, lengths = _feature_counts(record, counts, samples)
    dim = feature_dim(record, STYLE)
    first_column = tl.program_id(0) % column_tiles * _TILE
    first_row = tl.program_id(0) // column_tiles % row_tiles * _TILE
    split = tl.program_id(0) // (column_tiles * row_tiles)
    if (first_column >= dim) | (first_row >= rows):
        return
    columns, row = first_column + tl.arange(0, _TILE), first_row + tl.arange(0, _TILE)
    grad += aligned(tl.load(record + COLUMN), STYLE)
    grad_stride = aligned(grad_stride, STYLE).to(tl.int64)
    share = tl.cdiv(samples, splits)
    start, stop = split * share, tl.minimum((split + 1) * share, samples)

    total = tl.zeros([_TILE, _TILE], tl.float32)
    reads = tl.zeros([_TILE, _TILE], tl.int32)
    for first in range(start, stop, _TILE):
        sample = first + tl.arange(0, _TILE)[:, None]
        live = sample < stop
        left = tl.load(counts + sample.to(tl.int64) * bins + row, live & (row < bins), 0)
        right = tl.load(grad + sample * grad_stride + columns, live & (columns < dim), 0.0)
        reads |= left
        if STYLE.mean:
            shares = right.to(tl.float32) / _bag_lengths(lengths, sample, live)
            total += _product(tl.trans(_operand(left)), shares, tl.float32)
        else:
            total += _product(tl.trans(_operand(left)), right.to(tl.float32), right.dtype)
    if first_column == 0:
        marks = seen + tl.load(record + FIRST_BIN) * splits + row * splits + split
        tl.store(marks, tl.max(reads, 0), row < rows)

    if _is_spoilt(total):
        total = tl.zeros([_TILE, _TILE], tl.float32)
        for bag in range(start, stop):
            values = tl.load(grad + bag * grad_stride + columns, columns < dim, 0.0).to(tl.float32)
            if STYLE.mean:
                values /= _bag_lengths(lengths, bag, bag < stop)
            bag_counts = counts + tl.cast(bag, tl.int64) * bins
            total += _outer(tl.load(bag_counts + row, row < bins, 0), values)
    sums += aligned(tl.load(record + FIRST_SUM), STYLE) * splits
    pointers = sums + (row[:, None] * splits + split) * dim + columns
    tl.store(pointers, total, (row < rows)[:, None] & (columns < dim))


@triton.jit(do_not_specialize=["splits"])
def _apply_sums(
    records: Value,
    tables: Tables,
    first_features: Value,
    sums: Value,
    seen: Value,
    splits: Value,
    RULE: tl.constexpr,
    STYLE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Add one row's sums over the splits and the features that share its table, and update it."""
    row, table = tl.program_id(0), tl.program_id(1)
    first, stop = tl.load(first_features + table), tl.load(first_features + table + 1)
    record = records + first * RECORD
    if row >= tl.load(record + ROWS):
        return
    dim = feature_dim(record, STYLE)
    columns = tile_columns(WIDTH)
    total = tl.zeros([SPLITS, WIDTH], tl.float32)
    reads = tl.zeros([SPLITS, 1], tl.int32)
    for feature in range(first, stop):
        marks = seen + (tl.load(records + feature * RECORD + FIRST_BIN) + row) * splits
        first_sum = aligned(tl.load(records + feature * RECORD + FIRST_SUM), STYLE)
        parts = sums + (first_sum + row * dim) * splits
        for first_split in range(0, splits, SPLITS):
            split = first_split + tl.arange(0, SPLITS)[:, None]
            reads |= tl.load(marks + split, split < splits, 0)
            total += tl.load(parts + split * dim + columns, (split < splits) & (columns < dim), 0.0)

    key = tl.zeros([1, 1], tl.int64) + tl.load(record + FIRST_KEY) + row
    live = tl.max(reads, 0, keep_dims=True) > 0
    update_rows(tables, key, columns, live, tl.sum(total, 0, keep_dims=True), RULE, STYLE)
