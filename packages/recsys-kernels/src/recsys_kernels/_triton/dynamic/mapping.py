"""Launches the kernels that map a batch. Their grids depend only on its size."""

import torch
from torch import Tensor

from recsys_kernels._id_layout import MapTensors, Pins, RawBatch
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import TableTensors
from recsys_kernels._triton.dynamic import misses, probe, victims
from recsys_kernels._triton.dynamic.probe import AREAS, STEP, SUMMARY, TILE, Work
from recsys_kernels._triton.dynamic.rows import place
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan

_CLEARING_PROGRAMS = 64  # For each table.


def look_up(
    maps: MapTensors, batch: RawBatch, rows: Tensor, counts_unknown: bool, pdl: bool = False
) -> None:
    """Do what `_cpu.maps.look_up` does."""
    _probe(pdl, maps, batch, rows, None, counts_unknown, False)


def assign(
    plan: Plan,
    tables: TableTensors,
    first_keys: Tensor,
    maps: MapTensors,
    batch: RawBatch,
    rows: Tensor,
    pins: Pins,
    counts_times: bool,
) -> None:
    """Do what `_cpu.maps.assign` does.

    Args:
        plan: The module's plan.
        tables: The module's tensors.
        first_keys: The key of each table's row 0.
        maps: The module's maps.
        batch: The ids.
        rows: Gets their rows.
        pins: Which rows must be kept.
        counts_times: Whether any table needs to know how often a new id occurs.
    """
    work, grid = _probe(plan.pdl, maps, batch, rows, pins, True, counts_times)
    ids, pdl = batch.ids, plan.pdl
    launch(misses.join_pieces, grid, (rows, work), (pdl,), warps=1, pdl=pdl)
    launch(misses.collect, grid, (ids, work), (pdl,), warps=1, pdl=pdl)
    if counts_times:
        launch(misses.count_times, grid, (ids, work), warps=1)
    launch(misses.admit, grid, (ids, maps, work), (pdl,), warps=1, pdl=pdl)
    if counts_times:
        launch(misses.clear_sketches, (_CLEARING_PROGRAMS, maps.specs.shape[0]), (rows, maps, work))
    launch(victims.choose, grid, (rows, maps, work), (pdl,), pdl=pdl, registers=64)
    arguments = ids, rows, maps, work, tables, first_keys
    launch(place, grid, arguments, (plan.traits, counts_times, pdl), warps=1, pdl=pdl)


def _probe(
    pdl: bool,
    maps: MapTensors,
    batch: RawBatch,
    rows: Tensor,
    pins: Pins | None,
    counts_unknown: bool,
    counts_times: bool,
) -> tuple[Work, tuple[int, int]]:
    """Find the rows of the ids that have one. Return the scratch memory and the blocks' grid."""
    ids, offsets, first_bags, samples, features = batch
    segments, tables = features.tables.numel(), maps.specs.shape[0]
    piece_ids, pieces = tiles.mapped_pieces(ids.numel(), TILE.value)
    block_ids = piece_ids * pieces
    blocks = ids.numel() // block_ids + segments
    sizes = 2 * segments + 2, tables * STEP.value
    step_sizes = blocks * SUMMARY.value, blocks * block_ids * AREAS.value
    work = Work(
        piece_ids,
        block_ids,
        blocks * block_ids,
        *(rows.new_empty(size, dtype=torch.int32) for size in sizes),
        *(pins and rows.new_empty(size, dtype=torch.int32) for size in step_sizes),
    )
    bags = first_bags, samples, offsets.numel() - 1, ids.numel()
    arguments = offsets, *bags, features, segments, maps, tables, work, *(pins or (0, None))
    launch(probe.plan, (1, 1), arguments, (pdl,), warps=1, pdl=pdl)
    if pins and (shares := tiles.scouts(ids.numel(), segments, TILE.value)):
        grid = segments, shares
        launch(probe.scout, grid, (ids, features, maps, work), (pdl,), warps=1, pdl=pdl)
    constants = counts_unknown, counts_times, torch.iinfo(rows.dtype).max, pdl
    arguments = ids, rows, features, segments, maps, work
    launch(probe.probe, (blocks * pieces, 1), arguments, constants, warps=1, pdl=pdl)
    return work, (blocks, 1)
