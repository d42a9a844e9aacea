"""Launches the kernels that map a batch. Their grids depend only on its size."""

from collections.abc import Callable

import torch
from torch import Tensor

from recsys_kernels._id_layout import MapTensors, Pins, RawBatch
from recsys_kernels._triton.addresses import TableTensors
from recsys_kernels._triton.dynamic import misses, probe
from recsys_kernels._triton.dynamic.probe import AREAS, BLOCK, STEP, SUMMARY, Work
from recsys_kernels._triton.dynamic.rows import make_room, start_rows
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.tiles import Traits, ceil_div

# The host does not know how many ids are new, so each table gets its share of a grid of this size.
_PROGRAMS, _FEWEST_SHARES = 2048, 16


def look_up(maps: MapTensors, batch: RawBatch, rows: Tensor, counts_unknown: bool) -> None:
    """Do what `_cpu_maps.look_up` does."""
    _probe(maps, batch, rows, None, counts_unknown, False)


def assign(
    maps: MapTensors, batch: RawBatch, rows: Tensor, pins: Pins, counts_times: bool
) -> Callable[[TableTensors, Tensor, Traits], None]:
    """Do what `_cpu_maps.assign` does, up to the start of the new rows.

    Args:
        maps: The module's maps.
        batch: The ids.
        rows: Gets their rows.
        pins: Which rows must be kept.
        counts_times: Whether any table needs to know how often a new id occurs.

    Returns:
        A function that starts them, given the tables, the key of each one's row 0, and the traits.
    """
    ids, (work, blocks) = batch.ids, _probe(maps, batch, rows, pins, True, counts_times)
    launch(misses.collect, (blocks, 1), (ids, work), warps=1)
    if counts_times:
        launch(misses.count_times, (blocks, 1), (ids, work), warps=1)
    launch(misses.admit, (blocks, 1), (ids, maps, work), warps=1)
    tables = len(maps.specs)
    shares = min(
        max(_PROGRAMS // tables, _FEWEST_SHARES), ceil_div(len(ids) + 1, misses.LANES.value)
    )
    launch(make_room, (shares, tables), (rows, maps, work, blocks), warps=8)
    launch(misses.place, (blocks, 1), (ids, rows, maps, work), warps=1)

    def start(weights: TableTensors, first_keys: Tensor, traits: Traits) -> None:
        arguments = ids, rows, maps, work, blocks, weights, first_keys
        launch(start_rows, (shares, tables - 1), arguments, (traits, counts_times), warps=1)

    return start


def _probe(
    maps: MapTensors,
    batch: RawBatch,
    rows: Tensor,
    pins: Pins | None,
    counts_unknown: bool,
    counts_times: bool,
) -> tuple[Work, int]:
    """Find the rows of the ids that have one. Return the scratch memory and its count of blocks."""
    ids, offsets, first_bags, samples, features = batch
    segments, tables = len(features.tables), len(maps.specs)
    blocks = len(ids) // BLOCK.value + segments
    sizes = 2 * segments + 2, tables * STEP.value
    step_sizes = (blocks + 1) * SUMMARY.value, blocks * BLOCK.value * AREAS.value
    work = Work(
        *(features.tables.new_empty(size) for size in sizes),
        *(pins and features.tables.new_empty(size) for size in step_sizes),
    )
    bags = first_bags, samples, len(offsets) - 1, len(ids)
    arguments = offsets, *bags, features, segments, maps, tables, work, *(pins or (0, None))
    launch(probe.plan, (1, 1), arguments, warps=1)
    constants = counts_unknown, counts_times, torch.iinfo(rows.dtype).max
    launch(probe.probe, (blocks, 1), (ids, rows, features, segments, maps, work), constants)
    return work, blocks
