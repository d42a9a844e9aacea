"""`vbe_output`: one output that several modules fill, as TorchRec has for variable batches."""

from typing import Any

import torch
from torch import Tensor

from recsys_kernels._engine import Engine


def check_shared_output(
    engine: Engine,
    device: torch.device,
    sizes: list[int] | None,
    output: Tensor | None,
    block_offsets: Tensor | None,
) -> None:
    if sizes is None or output is None or block_offsets is None:
        raise ValueError(
            "vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank go together"
        )
    if output.dtype != engine.options.output_dtype or not output.is_contiguous():
        raise TypeError(f"vbe_output must be a contiguous {engine.options.output_dtype} tensor")
    if output.device != device or block_offsets.device != device:
        raise ValueError(f"vbe_output and vbe_output_offsets must be on {device}")
    if block_offsets.numel() != len(sizes):
        raise ValueError(
            f"vbe_output_offsets has {block_offsets.numel()} entries "
            f"for {len(sizes)} pairs of rank and feature"
        )


class FillSharedOutput(torch.autograd.Function):
    """Writes one module's values into the shared output."""

    @staticmethod
    def forward(ctx: Any, shared: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        ctx.save_for_backward(positions)
        # Through `.data`, so that the other modules' results do not look modified to autograd.
        result = shared.data
        result.view(-1).index_copy_(0, positions, values)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (positions,) = ctx.saved_tensors
        shared_needs_grad, _, _ = ctx.needs_input_grad
        passed_on = grad if shared_needs_grad else None
        return passed_on, grad.reshape(-1).index_select(0, positions), None
