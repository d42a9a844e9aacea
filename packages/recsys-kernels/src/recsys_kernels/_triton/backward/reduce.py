"""Backward over the sorted keys: sum each run's gradients, and update its row once.

The keys are cut into equal chunks, as `chunks.py` shows, so a hot row holds up no program.
Nothing is atomic, so results repeat bit for bit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from recsys_kernels._optimizers import Rule
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import Tables
from recsys_kernels._triton.backward.fix_up import fix_up, merge_heads
from recsys_kernels._triton.backward.gradients import Gradients
from recsys_kernels._triton.backward.walk import walk_windows
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan, ReducePass


class _Cut(NamedTuple):
    """How one pass cuts up the sorted keys."""

    classes: ReducePass
    window: int
    windows: int
    merged: int  # `MERGED_CHUNKS`, or 1 where heads are not merged.
    heads: Tensor
    to_tails: int
    joins: bool  # It runs beside the pass before.


def reduce_and_update(
    plan: Plan,
    passes: tuple[ReducePass, ...],
    rule: Rule,
    tables: Tables,
    keys: Tensor,
    carried: Tensor,
    gradients: Gradients,
) -> None:
    """Update the rows of these passes' width classes. `keys` are `[ids]`, sorted, and `carried` is
    what the sort has carried with them."""
    ids, traits, pdl = keys.numel(), plan.traits, plan.pdl
    cuts = _cut(passes, keys, plan.all_features.features)
    states = traits.momentum1, traits.momentum2
    depth = tiles.REDUCE_DEPTH_WITH_WIDE_STATE if "element" in states else tiles.REDUCE_DEPTH

    for classes, window, windows, _, heads, to_tails, joins in cuts:
        shared = (keys, tables, classes.first_keys, heads, to_tails, ids, window)
        chunk = window * min(classes.widths[-1], tiles.WARP_ELEMENTS) // tiles.WARP_ELEMENTS
        shift, last_shift, last = tiles.parts(windows, chunk, classes.warps)
        launch(
            walk_windows,
            (((windows - last) << shift) + (last << last_shift), 1),
            (*shared, chunk, shift, last_shift, last, carried, *gradients),
            (rule, traits, classes.widths, classes.elements, pdl, joins, depth),
            classes.warps,
            pdl=pdl,
            registers=tiles.walk_registers(classes.widths[0], states),
        )

    for classes, window, windows, merged, heads, _, _ in cuts:
        if merged > 1:
            grid = (tiles.ceil_div(windows, merged), classes.elements // tiles.WARP_ELEMENTS)
            widths = (classes.first_keys, classes.widths_on_device, len(classes.widths))
            arguments = (keys, *widths, heads, classes.elements, ids, window)
            launch(merge_heads, grid, arguments, (pdl,), warps=1, pdl=pdl)

    for classes, window, windows, merged, heads, to_tails, joins in cuts:
        together = max(1, tiles.FIX_UP_WARPS // classes.warps)
        launch(
            fix_up,
            (tiles.ceil_div(windows, together), 1),
            (keys, tables, classes.first_keys, heads, to_tails, ids, window, merged),
            (rule, traits, classes.widths, classes.elements, pdl, joins, together),
            together * classes.warps,
            pdl=pdl,
        )


def _cut(passes: tuple[ReducePass, ...], keys: Tensor, features: int) -> list[_Cut]:
    """Each pass's cut. The widest is the slowest, so it comes first and the others join it.

    Any pass may have all the ids, and yet their partial sums share the room of one. Each writes
    only the slots of its own keys, and a wider one has later keys and no less room for each.
    """
    ids, first_head, places = keys.numel(), -passes[0].elements, []
    for classes in passes:
        window = tiles.window(ids, classes.elements, classes.widths[0], features)
        windows = tiles.ceil_div(ids, window)
        first_head += classes.elements  # Its first window may start among the last pass's keys.
        places.append((classes, window, windows, first_head))
        # A window on the border between two classes is walked once for each, into slots of its own.
        first_head += len(classes.widths) * classes.elements
    to_tails = first_head + windows * classes.elements
    partials = keys.new_empty(2 * to_tails, dtype=torch.float32)

    cuts: list[_Cut] = []
    for classes, window, windows, first_head in reversed(places):
        merged = tiles.MERGED_CHUNKS if windows >= tiles.WINDOWS_TO_MERGE else 1
        heads = partials[first_head:] if first_head else partials
        cuts.append(_Cut(classes, window, windows, merged, heads, to_tails, joins=bool(cuts)))
    return cuts
