"""Pooled forward of small tables: count each bag's ids, and multiply the counts by the table."""

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import Saved
from recsys_kernels._batch import Shape
from recsys_kernels._triton import tiles
from recsys_kernels._triton.count_matrix import (
    TILE,
    as_operand,
    count_matrix,
    is_spoilt,
    mean_divisor,
    outer_product,
    product,
)
from recsys_kernels._triton.faults import check_ids, report_faults
from recsys_kernels._triton.kinds import OptionalPointer, Pointer, Scalar
from recsys_kernels._triton.launch import follow_previous_kernel, launch
from recsys_kernels._triton.layout import aligned
from recsys_kernels._triton.plan import HistogramPlan, Plan
from recsys_kernels._triton.records import COLUMN, FEATURE, FIRST_ELEMENT, RECORD, feature_dim

_ID_BLOCK = tl.constexpr(64)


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
    """Pool the features of `histogram`.

    weights       [elements of all tables]
    indices       [ids]
    offsets       [bags + 1], repaired
    output        [samples, sum of widths]; these features' columns are written
    saved.counts  [samples × histogram.bins], written
    saved.keys    [ids] or None; these features' ids get `no_key`, so that the sort sets them aside
    """
    samples, bags = shape.samples, tiles.counted_bags(shape.samples * histogram.features)
    records, counts = histogram.records, saved.counts
    launch(
        _count,
        (tiles.ceil_div(samples, bags), histogram.features),
        (records, indices, offsets, counts, saved.keys, faults, alarm, samples, bags, plan.no_key),
        (max(32, tiles.width_class(histogram.most_rows)), plan.traits.mean, plan.pdl),
        warps=1,
        pdl=plan.pdl,
    )
    column_tiles = tiles.ceil_div(histogram.widest, TILE.value)
    launch(
        _multiply,
        (tiles.ceil_div(samples, TILE.value) * column_tiles, histogram.features),
        (records, weights, counts, output, samples, shape.output[-1], column_tiles),
        (plan.traits, plan.pdl),
        stages=1,
        registers=tiles.MULTIPLY_REGISTERS,
        pdl=plan.pdl,
    )


@triton.jit(do_not_specialize=["indices", "faults", "alarm", "samples", "bags", "no_key"])
def _count(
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
    """A program counts the ids of `bags` bags of one feature."""
    follow_previous_kernel(PDL)
    record = records + tl.program_id(1) * RECORD
    rows, bins, counts, lengths = count_matrix(record, all_counts, samples)
    offsets += tl.load(record + FEATURE) * samples
    bad_ids = tl.zeros([_ID_BLOCK], tl.int32)
    sample = tl.program_id(0) * bags
    stop = tl.minimum(sample + bags, samples)
    first, end = tl.load(offsets + sample), tl.load(offsets + sample + 1)
    start, last = first, tl.load(offsets + stop)
    places, slots = tl.arange(0, _ID_BLOCK), tl.arange(0, BINS)
    counted = tl.zeros([BINS], tl.int32)
    # A round counts up to a block of one bag, while the next round's ids are loaded.
    next_ids = tl.load(indices + first + places, first + places < last, -1)
    while sample < stop:
        at, ids = first + places, next_ids
        first = tl.minimum(first + _ID_BLOCK, end)
        next_ids = tl.load(indices + first + places, first + places < last, -1)
        next_end = tl.load(offsets + tl.minimum(sample + 2, stop))
        row, reads, bad = check_ids(ids, rows)
        counted += tl.histogram(row.to(tl.int32), BINS, reads & (at < end))
        bad_ids += (bad & (at < end)).to(tl.int32)
        if keys is not None:
            tl.store(keys + at, no_key, at < end)
        if first == end:
            tl.store(counts + sample.to(tl.int64) * bins + slots, counted, slots < bins)
            if MEAN:
                tl.store(lengths + sample, end - start)
            counted = tl.zeros([BINS], tl.int32)
            sample, start, end = sample + 1, end, next_end
    report_faults(faults, alarm, tl.sum(bad_ids))


@triton.jit(do_not_specialize=["samples", "output_width", "column_tiles"])
def _multiply(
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
    """A program works out a tile of one feature's C × table."""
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
        if is_spoilt(total):
            total = tl.zeros([TILE, TILE], tl.float32)
            for one_row in range(rows):
                values = tl.load(weights + one_row * dim + columns, columns < dim, 0.0)
                row_counts = tl.load(bag_counts + one_row, live, 0)
                total += outer_product(row_counts, values.to(tl.float32))
        if TRAITS.mean:
            total /= mean_divisor(lengths, sample, live)[:, None]
        tl.store(outputs[:, None] + columns, total, live[:, None] & (columns < dim))
