"""The Triton kernels that copy spans whose places only the device knows."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WIDE_BLOCK = 1024, 16384
# The host does not know the spans' sizes, so each gets its share of a grid that fills a GPU.
_PROGRAMS, _FEWEST_SHARES = 4096, 32


@triton.jit(do_not_specialize=["source_rows", "result_rows"])
def _copy_segments(
    result: tl.tensor,
    source: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    targets: tl.tensor,
    source_rows: tl.tensor,
    result_rows: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    segment = tl.program_id(0)
    start, target = tl.load(starts + segment), tl.load(targets + segment)
    rows = tl.minimum(tl.load(counts + segment), source_rows - start)
    rows = tl.minimum(rows, result_rows - target)
    elements = tl.where((start >= 0) & (target >= 0), rows, 0) * WIDTH
    first = tl.program_id(1).to(tl.int64) * BLOCK
    while first < elements:
        index = first + tl.arange(0, BLOCK)
        values = tl.load(source + start * WIDTH + index, mask=index < elements)
        tl.store(result + target * WIDTH + index, values, mask=index < elements)
        first += tl.num_programs(1) * BLOCK


def copy_segments(
    result: Tensor, source: Tensor, starts: Tensor, counts: Tensor, targets: Tensor
) -> None:
    """Copy the segments of `source` into `result`. All five are contiguous and not empty."""
    shares = min(max(_PROGRAMS // len(counts), 1), triton.cdiv(result.numel(), _BLOCK))
    sizes = len(source), len(result), result.numel() // len(result)
    _copy_segments[len(counts), shares](result, source, starts, counts, targets, *sizes, _BLOCK)


@triton.jit
def _copy_span(
    target: tl.tensor, source: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, UNIT: tl.constexpr
) -> None:
    """Copy this program's share of `size` bytes. All three numbers are multiples of `UNIT`."""
    target = tl.multiple_of(target.to(tl.pointer_type(tl.int8)), UNIT)
    source = tl.multiple_of(source.to(tl.pointer_type(tl.int8)), UNIT)
    first = tl.program_id(1).to(tl.int64) * BLOCK
    while first < size:
        index = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        tl.store(target + index, tl.load(source + index, mask=index < size), mask=index < size)
        first += tl.num_programs(1).to(tl.int64) * BLOCK


@triton.jit(do_not_specialize_on_alignment=["table"])
def _copy_bytes(table: tl.tensor, WIDE_BLOCK: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = table + 3 * tl.program_id(0)
    target, source, size = tl.load(row), tl.load(row + 1), tl.load(row + 2)
    wide = tl.where((target | source) % 16 == 0, size, 0) >> 4 << 4
    _copy_span(target, source, wide, WIDE_BLOCK, 16)
    _copy_span(target + wide, source + wide, size - wide, BLOCK, 1)


def copy_bytes(table: Tensor, most_bytes: int) -> None:
    """Copy what each row of `table` gives: a target's address, a source's, and a size in bytes."""
    shares = min(max(_PROGRAMS // len(table), _FEWEST_SHARES), triton.cdiv(most_bytes, _WIDE_BLOCK))
    _copy_bytes[len(table), shares](table, _WIDE_BLOCK, _BLOCK)
