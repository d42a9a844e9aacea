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
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.layout import aligned
from recsys_kernels._triton.plan import HistogramPlan, Plan
from recsys_kernels._triton.records import COLUMN, FEATURE, FIRST_ELEMENT, RECORD, feature_dim

_ID_BLOCK = tl.constexpr(128)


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
    samples, bags = shape.samples, tiles.COUNTED_BAGS_PER_PROGRAM
    records, counts = histogram.records, saved.counts
    launch(
        _count,
        (tiles.ceil_div(samples, bags), histogram.features),
        (records, indices, offsets, counts, saved.keys, faults, alarm, samples, plan.no_key),
        (bags, max(32, tiles.width_class(histogram.most_rows)), plan.traits.mean),
        warps=1,
    )
    launch(
        _multiply,
        (tiles.ceil_div(samples, TILE.value), histogram.features),
        (records, weights, counts, output, samples, shape.output[-1]),
        (plan.traits,),
        stages=1,
    )


@triton.jit(do_not_specialize=["indices", "faults", "alarm", "samples", "no_key"])
def _count(
    records: Pointer,
    indices: Pointer,
    offsets: Pointer,
    all_counts: Pointer,
    keys: OptionalPointer,
    faults: Pointer,
    alarm: Pointer,
    samples: Scalar,
    no_key: Scalar,
    BAGS: tl.constexpr,
    BINS: tl.constexpr,
    MEAN: tl.constexpr,
) -> None:
    """A program counts the ids of `BAGS` bags of one feature."""
    record = records + tl.program_id(1) * RECORD
    rows, bins, counts, lengths = count_matrix(record, all_counts, samples)
    offsets += tl.load(record + FEATURE) * samples
    bad_ids = tl.zeros([_ID_BLOCK], tl.int32)
    first_sample = tl.program_id(0) * BAGS
    for sample in range(first_sample, tl.minimum(first_sample + BAGS, samples)):
        start, end = tl.load(offsets + sample), tl.load(offsets + sample + 1)
        if MEAN:
            tl.store(lengths + sample, end - start)
        counted = tl.zeros([BINS], tl.int32)
        for first in range(start, end, _ID_BLOCK):
            at = first + tl.arange(0, _ID_BLOCK)
            row, reads, bad = check_ids(tl.load(indices + at, at < end, -1), rows)
            counted += tl.histogram(tl.where(reads, row, 0).to(tl.int32), BINS, mask=reads)
            bad_ids += bad.to(tl.int32)
            if keys is not None:
                tl.store(keys + at, no_key, at < end)
        slots = tl.arange(0, BINS)
        tl.store(counts + tl.cast(sample, tl.int64) * bins + slots, counted, slots < bins)
    report_faults(faults, alarm, tl.sum(bad_ids))


@triton.jit(do_not_specialize=["samples", "output_width"])
def _multiply(
    records: Pointer,
    weights: Pointer,
    all_counts: Pointer,
    output: Pointer,
    samples: Scalar,
    output_width: Scalar,
    TRAITS: tl.constexpr,
) -> None:
    """A program works out C × table for `TILE` bags of one feature."""
    record = records + tl.program_id(1) * RECORD
    rows, bins, counts, lengths = count_matrix(record, all_counts, samples)
    dim = feature_dim(record, TRAITS)
    weights += aligned(tl.load(record + FIRST_ELEMENT), TRAITS)
    sample = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = sample < samples
    bag_counts = counts + sample.to(tl.int64) * bins
    first_outputs = sample.to(tl.int64) * output_width + tl.load(record + COLUMN)
    outputs = output + aligned(first_outputs, TRAITS)

    for first_column in range(0, dim, TILE):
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
