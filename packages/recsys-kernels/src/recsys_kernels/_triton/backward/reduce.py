"""Backward over the sorted keys: sum each run's gradients, and update its row once.

The keys are cut into equal chunks, as `chunks.py` shows, so a hot row holds up no program.
Nothing is atomic, so results repeat bit for bit.
"""

import torch
from torch import Tensor

from recsys_kernels._optimizers import Rule
from recsys_kernels._triton import tiles
from recsys_kernels._triton.backward.fix_up import fix_up
from recsys_kernels._triton.backward.merge import merge_heads
from recsys_kernels._triton.backward.sources import Gradients
from recsys_kernels._triton.backward.update import Tables
from recsys_kernels._triton.backward.walk import walk_windows
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan, ReducePass


def reduce_and_update(
    plan: Plan,
    classes: ReducePass,
    rule: Rule,
    tables: Tables,
    keys: Tensor,
    carried: Tensor,
    gradients: Gradients,
) -> None:
    """Update the rows of these width classes. `keys` are `[ids]`, sorted, and `carried` is what
    the sort has carried with them."""
    ids, traits, pdl, warps = keys.numel(), plan.traits, plan.pdl, classes.warps
    window = tiles.window(ids, classes.elements, classes.widths[0], plan.all_features.features)
    windows = tiles.ceil_div(ids, window)
    # A window on the border between two classes is walked once for each, into slots of its own.
    to_tails = (windows + len(classes.widths)) * classes.elements
    partials = keys.new_empty(2 * to_tails, dtype=torch.float32)
    shared = (keys, tables, classes.first_keys, partials, to_tails, ids, window)
    constants = (rule, traits, classes.widths, classes.elements, pdl)

    states = traits.momentum1, traits.momentum2
    depth = tiles.REDUCE_DEPTH_WITH_WIDE_STATE if "element" in states else tiles.REDUCE_DEPTH
    chunk = window * min(classes.widths[-1], tiles.WARP_ELEMENTS) // tiles.WARP_ELEMENTS
    shift, last_shift, last = tiles.parts(windows, chunk, warps)
    launch(
        walk_windows,
        (((windows - last) << shift) + (last << last_shift), 1),
        (*shared, chunk, shift, last_shift, last, carried, *gradients),
        (*constants, depth),
        warps,
        pdl=pdl,
        registers=tiles.walk_registers(classes.widths[0], states),
    )

    merged = tiles.MERGED_CHUNKS if windows >= tiles.WINDOWS_TO_MERGE else 1
    if merged > 1:
        grid = (tiles.ceil_div(windows, merged), classes.elements // tiles.WARP_ELEMENTS)
        widths = (classes.first_keys, classes.widths_on_device, len(classes.widths))
        heads = (partials, classes.elements, ids, window)
        launch(merge_heads, grid, (keys, *widths, *heads), (pdl,), warps=1, pdl=pdl)

    together = max(1, tiles.FIX_UP_WARPS // warps)
    grid = (tiles.ceil_div(windows, together), 1)
    launch(fix_up, grid, (*shared, merged), (*constants, together), together * warps, pdl=pdl)
