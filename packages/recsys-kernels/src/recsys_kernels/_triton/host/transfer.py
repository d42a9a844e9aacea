"""The kernels that move rows over PCIe.

Their speed is bound by the translation of host addresses, which is quickest while all rows in
flight lie close together. So a few large programs walk an ascending list side by side, and leave
the rest of the GPU to the step that runs meanwhile.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import (
    TableTensors,
    locate,
    locate_in_table,
    offset_of,
    row_dim,
    within_memory,
)
from recsys_kernels._triton.host.interrupts import Launch, is_repeat
from recsys_kernels._triton.language import (
    Mask,
    OptionalPointer,
    Pointer,
    Scalar,
    Tile,
    aligned,
    tile_columns,
)
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan


class Moves(NamedTuple):
    """A list of slots to write back and to fill, as one kernel argument."""

    count: Pointer  # The length of the list.
    slots: OptionalPointer  # None means the first `count` slots.
    leaving: OptionalPointer  # The key of the row that each slot is written to, or -1 for none.
    arriving: OptionalPointer  # The key of the row that it is then filled from.


def move_rows(plan: Plan, moves: Moves, host_array: Tensor, slots: Tensor, few_rows: int) -> Launch:
    """Return the launch that carries out `moves` for the weights or for one optimizer state.

    Args:
        plan: The module's plan.
        moves: The slots and their keys, in ascending order of keys.
        host_array: The flat tensor in host memory.
        slots: `[slots, width]`, on the GPU.
        few_rows: With up to this many rows to move, only half of the programs work.
    """
    slot_width = slots.shape[1]
    tables = TableTensors(host_array, None, None, plan.page_table, plan.page_shift, None, None)
    constants = plan.traits, *tiles.pcie_tile(slot_width, plan.traits.align)
    arguments = slots, slot_width, few_rows, tables, moves
    return Launch(_move_rows, (tiles.PCIE_PROGRAMS, 1), arguments, constants, tiles.PCIE_WARPS)


def copy_rows(
    plan: Plan, tables: TableTensors, array: int, keys: Tensor, values: Tensor, writes: bool
) -> None:
    """Read or write rows wherever they are now: in a slot, or in their table.

    Args:
        plan: The module's plan.
        tables: The module's tensors.
        array: 0 for the weights, and 1 or 2 for an optimizer state that is kept per element.
        keys: `[rows]`, distinct.
        values: `[rows, dim]`, contiguous.
        writes: Copy from `values` to the rows, instead of the other way.
    """
    rows, width = tiles.pcie_tile(values.shape[1], plan.traits.align)
    # Most rows have a slot, so PCIe is not the only limit.
    grid = min(tiles.ceil_div(len(keys), rows), 4 * tiles.PCIE_PROGRAMS), 1
    arguments = keys, tables[array], tables, values, *values.shape
    constants = plan.traits, rows, width, array, writes
    launch(_copy_current_rows, grid, arguments, constants, tiles.PCIE_WARPS)


@triton.jit
def _in_host_array(
    tables: TableTensors, keys: Pointer, at: Tile, count: Scalar, TRAITS: tl.constexpr
) -> tuple[Tile, Tile]:
    """Return each listed row's first element in the host array, and its width, or 0 for no row."""
    key = tl.load(keys + at, at < count, -1)
    live: Mask = key >= 0
    dim = row_dim(tables, key, live, TRAITS)
    address, _ = locate_in_table(tables, key, dim, live, TRAITS)
    return within_memory(address, TRAITS), aligned(tl.where(live, dim, 0), TRAITS)


@triton.jit(do_not_specialize=["slot_width", "few_rows", "ticket"])
def _move_rows(
    slots: Pointer,
    slot_width: Scalar,
    few_rows: Scalar,
    tables: TableTensors,
    moves: Moves,
    progress: OptionalPointer,
    ticket: Scalar,
    TRAITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write old rows back and fetch new ones in one pass, which uses both directions of PCIe."""
    count, slot_width = tl.load(moves.count), aligned(slot_width, TRAITS)
    if progress is not None:  # A reload has none, because it is safe to repeat.
        count = tl.where(is_repeat(progress, ticket), 0, count)
    programs = tl.where(count <= few_rows, tl.num_programs(0) // 2, tl.num_programs(0))
    if tl.program_id(0) >= programs:
        return
    for first in range(tl.program_id(0) * ROWS, count, programs * ROWS):
        at = first + tl.arange(0, ROWS)[:, None]
        number = at if moves.slots is None else tl.load(moves.slots + at, at < count, 0)
        slot = slots + number.to(tl.int64) * slot_width
        if moves.leaving is not None:
            old_start, old_dim = _in_host_array(tables, moves.leaving, at, count, TRAITS)
        if moves.arriving is not None:
            new_start, new_dim = _in_host_array(tables, moves.arriving, at, count, TRAITS)
        for column in range(0, slot_width, WIDTH):
            columns = column + tl.arange(0, WIDTH)[None, :]
            if moves.arriving is not None:
                new = tl.load(tables.weights + new_start + columns, columns < new_dim)
            if moves.leaving is not None:
                old = tl.load(slot + columns, columns < old_dim)
                tl.store(tables.weights + old_start + columns, old, columns < old_dim)
            if moves.arriving is not None:
                tl.debug_barrier()  # Every warp has read the old rows.
                tl.store(slot + columns, new, columns < new_dim)


@triton.jit(do_not_specialize=["keys", "count"])
def _copy_current_rows(
    keys: Pointer,
    array: Pointer,
    tables: TableTensors,
    values: Pointer,
    count: Scalar,
    dim: Scalar,
    TRAITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ARRAY: tl.constexpr,
    WRITES: tl.constexpr,
) -> None:
    dim = aligned(dim, TRAITS)
    for first in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        at = first + tl.arange(0, ROWS)[:, None]
        key = tl.load(keys + at, at < count, 0)
        address, _ = locate(tables, key, dim, at < count, TRAITS, WRITES)
        rows = array + offset_of(array, tables.memories, address, ARRAY, TRAITS)
        for column in range(0, dim, WIDTH):
            columns = column + tile_columns(WIDTH)
            packed, mask = values + at.to(tl.int64) * dim + columns, (at < count) & (columns < dim)
            if WRITES:
                tl.store(rows + columns, tl.load(packed, mask), mask)
            else:
                tl.store(packed, tl.load(rows + columns, mask), mask)
