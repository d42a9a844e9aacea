"""Copies segments of rows whose positions and sizes are known only on the device."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("recsys_pipeline::move_segments", mutates_args=())
def move_segments(
    source: Tensor, starts: Tensor, counts: Tensor, targets: Tensor, size: int, fill: int
) -> Tensor:
    """Return `size` rows, with `source[starts[i]:][:counts[i]]` at row `targets[i]` for each `i`.

    All other rows are `fill`. A segment is cut off where it would leave either tensor. The gradient
    is right only if no two segments share a row of `source`.
    """
    result = source.new_full((size, *source.shape[1:]), fill)
    if not (source.numel() and result.numel() and counts.numel()):
        return result
    spans = [span.long().contiguous() for span in (starts, counts, targets)]
    if source.is_cuda:
        from recsys_pipeline._graphs import copy_kernels  # CPU builds of torch lack Triton.

        with torch.cuda.device(source.device):
            copy_kernels.copy_segments(result, source.contiguous(), *spans)
    else:
        _copy_with_torch(result, source, *spans)
    return result


def _copy_with_torch(
    result: Tensor, source: Tensor, starts: Tensor, counts: Tensor, targets: Tensor
) -> None:
    counts = counts.minimum(len(source) - starts).minimum(len(result) - targets).clamp(min=0)
    counts *= (starts >= 0) & (targets >= 0)
    segment = torch.repeat_interleave(counts)
    within = torch.arange(len(segment), device=source.device) - (counts.cumsum(0) - counts)[segment]
    result[targets[segment] + within] = source[starts[segment] + within]


@move_segments.register_fake
def _allocate(
    source: Tensor, starts: Tensor, counts: Tensor, targets: Tensor, size: int, fill: int
) -> Tensor:
    return source.new_empty((size, *source.shape[1:]))


def _save_spans(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.size = len(inputs[0])
    ctx.save_for_backward(*inputs[1:4])


def _move_back(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    starts, counts, targets = ctx.saved_tensors
    return move_segments(grad, targets, counts, starts, ctx.size, 0), *[None] * 5


move_segments.register_autograd(_move_back, setup_context=_save_spans)


def starts_of(counts: Tensor) -> Tensor:
    """Return where segments of `counts` rows start when laid end to end, along the last axis."""
    return counts.cumsum(-1) - counts


def zero_from(rows: Tensor, count: Tensor) -> Tensor:
    """Return `rows` with zeros from row `count` on. `count` has one element."""
    first = torch.zeros_like(count)
    return move_segments(rows, first, count, first, len(rows), 0)
