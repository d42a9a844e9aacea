"""The kernels that move rows over the link.

The link's speed is bound by the translation of host addresses, which is quickest while all rows in
flight lie close together. So a few large programs walk an ascending list side by side, and leave
the rest of the GPU to the step that runs meanwhile.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import (
    Tables,
    home_of,
    locate,
    offset_of,
    row_dim,
    within_memory,
)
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
    """Slots that are written back and filled. The host fills it with tensors."""

    count: Pointer
    slots: OptionalPointer  # None for the first `count`.
    leaving: OptionalPointer  # The key whose home each slot is written to, or -1.
    arriving: OptionalPointer  # The key whose home it is then filled from.


def move_rows(plan: Plan, moves: Moves, home: Tensor, slots: Tensor, few: int) -> None:
    """For one array: `home` is flat, and `slots` is `[slots, line]`. Up to `few` rows get half of
    the programs."""
    line = slots.shape[1]
    tables = Tables(home, None, None, plan.page_table, plan.page_shift, None, None)
    constants = plan.traits, *tiles.link_tile(line, plan.traits.align)
    arguments = slots, line, few, tables, moves
    launch(_move_rows, (tiles.LINK_PROGRAMS, 1), arguments, constants, tiles.LINK_WARPS)


def copy_rows(
    plan: Plan, tables: Tables, array: int, keys: Tensor, values: Tensor, writes: bool
) -> None:
    """Read one array's rows into `values`, `[keys, dim]`, or write them, wherever they lie now."""
    rows, width = tiles.link_tile(values.shape[1], plan.traits.align)
    # Most rows have a slot, so the link is not the only limit.
    grid = min(tiles.ceil_div(len(keys), rows), 4 * tiles.LINK_PROGRAMS), 1
    arguments = keys, tables[array], tables, values, *values.shape
    constants = plan.traits, rows, width, array, writes
    launch(_copy_wherever, grid, arguments, constants, tiles.LINK_WARPS)


@triton.jit
def _at_home(
    tables: Tables, keys: Pointer, at: Tile, count: Scalar, TRAITS: tl.constexpr
) -> tuple[Tile, Tile]:
    """A listed row's first element in the host's array, and its width, or 0 for no row."""
    key = tl.load(keys + at, at < count, -1)
    live: Mask = key >= 0
    dim = row_dim(tables, key, live, TRAITS)
    home, _ = home_of(tables, key, dim, live, TRAITS)
    return within_memory(home, TRAITS), aligned(tl.where(live, dim, 0), TRAITS)


@triton.jit(do_not_specialize=["line", "few"])
def _move_rows(
    slots: Pointer,
    line: Scalar,
    few: Scalar,
    tables: Tables,
    moves: Moves,
    TRAITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    count, line = tl.load(moves.count), aligned(line, TRAITS)
    programs = tl.where(count <= few, tl.num_programs(0) // 2, tl.num_programs(0))
    if tl.program_id(0) >= programs:
        return
    for first in range(tl.program_id(0) * ROWS, count, programs * ROWS):
        at = first + tl.arange(0, ROWS)[:, None]
        number = at if moves.slots is None else tl.load(moves.slots + at, at < count, 0)
        slot = slots + number.to(tl.int64) * line
        if moves.leaving is not None:
            old_home, old_dim = _at_home(tables, moves.leaving, at, count, TRAITS)
        if moves.arriving is not None:
            new_home, new_dim = _at_home(tables, moves.arriving, at, count, TRAITS)
        for column in range(0, line, WIDTH):
            columns = column + tl.arange(0, WIDTH)[None, :]
            if moves.arriving is not None:
                new = tl.load(tables.weights + new_home + columns, columns < new_dim)
            if moves.leaving is not None:
                old = tl.load(slot + columns, columns < old_dim)
                tl.store(tables.weights + old_home + columns, old, columns < old_dim)
            if moves.arriving is not None:
                tl.debug_barrier()  # Every warp has read the old rows.
                tl.store(slot + columns, new, columns < new_dim)


@triton.jit(do_not_specialize=["keys", "count"])
def _copy_wherever(
    keys: Pointer,
    array: Pointer,
    tables: Tables,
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
