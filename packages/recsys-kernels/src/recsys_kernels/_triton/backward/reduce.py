"""The backward over the sorted keys: sum each run's gradients, and update its row once.

The keys are cut into equal chunks, as `chunks.py` shows, so a hot row delays no program. No
operation is atomic, so results repeat bit for bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from recsys_kernels._optimizers import Rule
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TableTensors
from recsys_kernels._triton.backward.fix_up import fix_up, merge_heads
from recsys_kernels._triton.backward.gradients import OutputGradient
from recsys_kernels._triton.backward.walk import walk_windows
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan, ReducePass


class _PassLayout(NamedTuple):
    """How one pass cuts up the sorted keys, and where its partial sums go."""

    reduce_pass: ReducePass
    window: int
    windows: int
    merged: int  # `MERGED_CHUNKS`, or 1 where heads are not merged.
    heads: tuple[Tensor, int]  # The buffer of partial sums, and its first element for this pass.
    to_tails: int
    joins: bool  # It may overlap the previous pass.


def reduce_and_update(
    plan: Plan,
    passes: tuple[ReducePass, ...],
    rule: Rule,
    tables: TableTensors,
    keys: Tensor,
    payload: Tensor,
    gradients: OutputGradient,
) -> None:
    """Sum the gradients of each key, and apply `rule` once to its row.

    Args:
        plan: The module's plan.
        passes: The width classes to cover.
        rule: The optimizer's update rule.
        tables: The module's tensors.
        keys: `[ids]`, sorted.
        payload: `[ids]`, sorted along with the keys. See `find_gradient`.
        gradients: Where each id's gradient is.
    """
    ids, traits, pdl = keys.numel(), plan.traits, plan.pdl
    layouts = _lay_out(passes, keys, plan.all_features.features)
    states = traits.momentum1, traits.momentum2
    depth = tiles.REDUCE_DEPTH_WITH_WIDE_STATE if "element" in states else tiles.REDUCE_DEPTH

    for reduce_pass, window, windows, _, heads, to_tails, joins in layouts:
        shared = (keys, tables, reduce_pass.first_keys, *heads, to_tails, ids, window)
        chunk = window * min(reduce_pass.widths[-1], tiles.WARP_ELEMENTS) // tiles.WARP_ELEMENTS
        shift, last_shift, last = tiles.window_parts(windows, chunk, reduce_pass.warps)
        launch(
            walk_windows,
            (((windows - last) << shift) + (last << last_shift), 1),
            (*shared, chunk, shift, last_shift, last, payload, *gradients),
            (rule, traits, reduce_pass.widths, reduce_pass.elements, pdl, joins, depth),
            reduce_pass.warps,
            pdl=pdl,
            registers=tiles.walk_registers(reduce_pass.widths[0], states),
        )

    for reduce_pass, window, windows, merged, heads, _, _ in layouts:
        if merged > 1:
            grid = (tiles.ceil_div(windows, merged), reduce_pass.elements // tiles.WARP_ELEMENTS)
            widths = (reduce_pass.first_keys, reduce_pass.widths_on_device, len(reduce_pass.widths))
            arguments = (keys, *widths, *heads, reduce_pass.elements, ids, window)
            launch(merge_heads, grid, arguments, (pdl,), warps=1, pdl=pdl)

    for reduce_pass, window, windows, merged, heads, to_tails, joins in layouts:
        per_program = max(1, tiles.FIX_UP_WARPS // reduce_pass.warps)
        launch(
            fix_up,
            (tiles.ceil_div(windows, per_program), 1),
            (keys, tables, reduce_pass.first_keys, *heads, to_tails, ids, window, merged),
            (rule, traits, reduce_pass.widths, reduce_pass.elements, pdl, joins, per_program),
            per_program * reduce_pass.warps,
            pdl=pdl,
        )


def _lay_out(passes: tuple[ReducePass, ...], keys: Tensor, features: int) -> list[_PassLayout]:
    """Allocate the partial sums, and return each pass's layout, the widest first.

    The widest pass is the slowest, so the others overlap it. Any pass may have all the ids, and
    yet they share a buffer sized for one. That is safe because each writes only the sums of its
    own keys, and a wider pass has later keys and no less space for each.
    """
    ids, first_head, placed = keys.numel(), -passes[0].elements, []
    for reduce_pass in passes:
        window = tiles.window(ids, reduce_pass.elements, reduce_pass.widths[0], features)
        windows = tiles.ceil_div(ids, window)
        first_head += reduce_pass.elements  # Its first window may start among the last pass's keys.
        placed.append((reduce_pass, window, windows, first_head))
        # A window on the border between two classes is walked once for each, into separate sums.
        first_head += len(reduce_pass.widths) * reduce_pass.elements
    to_tails = first_head + windows * reduce_pass.elements
    partials = keys.new_empty(2 * to_tails, dtype=torch.float32)

    layouts: list[_PassLayout] = []
    for reduce_pass, window, windows, first_head in reversed(placed):
        merged = tiles.MERGED_CHUNKS if windows >= tiles.WINDOWS_TO_MERGE else 1
        heads = partials, first_head
        layouts.append(
            _PassLayout(reduce_pass, window, windows, merged, heads, to_tails, joins=bool(layouts))
        )
    return layouts
