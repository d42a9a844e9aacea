"""The Triton kernel of `move_segments`."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024
# The host does not know the segments' sizes, so each gets this share of a grid that fills a GPU.
_PROGRAMS = 4096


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
