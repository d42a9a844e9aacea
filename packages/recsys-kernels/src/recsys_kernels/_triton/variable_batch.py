"""Finds where the bags of a variable batch start."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton.language import Pointer, Scalar, follow_previous_kernel
from recsys_kernels._triton.launch import launch

_BAGS = tl.constexpr(1024)


class VariableLayout(NamedTuple):
    """Where the bags of a variable batch start, in the input and in the output."""

    first_bags: Tensor  # Each feature's first bag, followed by the number of bags.
    bag_outputs: Tensor  # For each bag, the index in the flat output at which it starts.


def lay_out(blocks: Tensor, features: int, bags: int, pdl: bool) -> VariableLayout:
    """Return a batch's layout, given what `blocks_of` returns for it."""
    layout = VariableLayout(
        blocks.new_empty(features + 1, dtype=torch.int32), blocks.new_empty(bags)
    )
    count = blocks.shape[1]
    grid = count, min(bags // (count * _BAGS.value) + 1, 1024)
    launch(_lay_out_blocks, grid, (blocks, *layout, (count - 1) // features), (pdl,), pdl=pdl)
    return layout


@triton.jit(do_not_specialize=["ranks"])
def _lay_out_blocks(
    blocks: Pointer, first_bags: Pointer, bag_outputs: Pointer, ranks: Scalar, PDL: tl.constexpr
) -> None:
    """The grid is `[blocks, shares]`."""
    follow_previous_kernel(PDL)
    block, field = tl.program_id(0), tl.num_programs(0)
    bags, first_bag = tl.load(blocks + block), tl.load(blocks + field + block)
    first_output, dim = tl.load(blocks + 2 * field + block), tl.load(blocks + 3 * field + block)
    tl.store(first_bags + block // ranks, first_bag, block % ranks == 0)
    for first in range(tl.program_id(1) * _BAGS, bags, tl.num_programs(1) * _BAGS):
        sample = first + tl.arange(0, _BAGS)
        tl.store(bag_outputs + first_bag + sample, first_output + sample * dim, sample < bags)
