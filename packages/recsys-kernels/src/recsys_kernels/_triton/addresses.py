"""How a kernel finds a row from its key, on the device or in host memory.

An address is an element's number within one memory, with that memory's number in its top bits. In
a module with no table in host memory those bits are zero, and the address is a plain offset.

While a row of a host table has a slot on the GPU, kernels use the slot's address instead of its
address in the table. A row with no slot is read and written in host memory, so no result depends
on which rows have one. Two arrays describe the slots:

- `slot_map` has an int32 for each key: -1, or twice the row's slot, plus 1 if the row has changed
  there (its dirty bit).
- `memories` has a record for each memory: how far its weights and two optimizer states lie from
  those of the device's tables, in units of 16 bytes, and then the width of its slots.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._geometry import Location
from recsys_kernels._triton.language import Mask, OptionalPointer, Pointer, Scalar, Tile, aligned
from recsys_kernels._triton.plan import MEMORY_SHIFT, Page

# The memories are the `Location`s, and then the slots of each location in host memory.
TO_SLOTS = tl.constexpr(len(Location) - 1)
UNIT_BYTES = tl.constexpr(16)
WEIGHTS, MOMENTUM1, MOMENTUM2, _SLOT_WIDTH, _RECORD = map(tl.constexpr, range(5))
_WITHIN = tl.constexpr((1 << MEMORY_SHIFT.value) - 1)
# A kernel reads a field of a `Page` as `tl.load(page_table + i * PAGE + PAGE_DIM)`.
PAGE = tl.constexpr(len(Page._fields))
ELEMENT_BASE = tl.constexpr(Page._fields.index("element_base"))
_ROW_BASE = tl.constexpr(Page._fields.index("row_base"))
PAGE_DIM = tl.constexpr(Page._fields.index("dim"))
PAGE_TABLE = tl.constexpr(Page._fields.index("table"))


class TableTensors(NamedTuple):
    """A module's tensors, as one kernel argument."""

    weights: Pointer
    momentum1: OptionalPointer
    momentum2: OptionalPointer
    page_table: OptionalPointer
    page_shift: Scalar
    scalars: Pointer  # `Saved.scalars`
    seed: OptionalPointer  # For stochastic rounding.
    slot_map: OptionalPointer = None  # These two only with tables in host memory.
    memories: OptionalPointer = None


@triton.jit
def within_memory(address: Tile, TRAITS: tl.constexpr) -> Tile:
    """Return an address without its memory's number."""
    return aligned(address & _WITHIN, TRAITS)


@triton.jit
def offset_of(
    array: Pointer, memories: Pointer, address: Tile, ARRAY: tl.constexpr, TRAITS: tl.constexpr
) -> Tile:
    """Return the offset from the device's `array` at which the element of `address` lies. `ARRAY`
    says which array that is: `WEIGHTS`, `MOMENTUM1` or `MOMENTUM2`."""
    if TRAITS.on_host:
        units = tl.load(memories + (address >> MEMORY_SHIFT) * _RECORD + ARRAY)
        per_unit: tl.constexpr = 8 * UNIT_BYTES // array.dtype.element_ty.primitive_bitwidth
        address = within_memory(address, TRAITS) + units * per_unit
    return address


@triton.jit
def is_on_host(in_table: Tile) -> Mask:
    """Return whether each address in a table is in host memory."""
    return in_table >> MEMORY_SHIFT != 0


@triton.jit
def slots_of(memories: Pointer, in_table: Tile, TRAITS: tl.constexpr) -> tuple[Tile, Tile]:
    """Return the address of the first slot that a table's rows use, and the width of a slot."""
    memory = in_table >> MEMORY_SHIFT
    slot_width = tl.load(memories + memory * _RECORD + _SLOT_WIDTH).to(tl.int32)
    return (memory + TO_SLOTS) << MEMORY_SHIFT, aligned(slot_width, TRAITS)


@triton.jit
def _current_address(
    slot_map: Pointer,
    memories: Pointer,
    key: Tile,
    in_table: Tile,
    live: Mask,
    TRAITS: tl.constexpr,
    WRITES: tl.constexpr,
) -> Tile:
    """Return the address of each row's slot, or else `in_table`. With `WRITES`, set its dirty bit.
    A row that is not live gets some address that is in range."""
    in_table = tl.where(live, in_table, 0)
    entry = tl.load(slot_map + key, is_on_host(in_table), -1)
    if WRITES:
        tl.store(slot_map + key, entry | 1, (entry & 1) == 0)
    first, slot_width = slots_of(memories, in_table, TRAITS)
    return tl.where(entry >= 0, first + (entry >> 1).to(tl.int64) * slot_width, in_table)


@triton.jit
def row_dim(tables: TableTensors, key: Tile, live: Mask, TRAITS: tl.constexpr) -> Tile:
    """Return the width of each key's row."""
    if TRAITS.dim:
        dim = TRAITS.dim
    else:
        page = tables.page_table + (key >> tables.page_shift) * PAGE
        dim = aligned(tl.load(page + PAGE_DIM, live, 0).to(tl.int32), TRAITS)
    return dim


@triton.jit
def locate_in_table(
    tables: TableTensors, key: Tile, dim: Tile, live: Mask, TRAITS: tl.constexpr
) -> tuple[Tile, Tile]:
    """Return the address of each row in its table, and its number among all rows."""
    row = key.to(tl.int64)
    element = row * dim
    if TRAITS.on_host or not TRAITS.dim:
        page = tables.page_table + (key >> tables.page_shift) * PAGE
        element += aligned(tl.load(page + ELEMENT_BASE, live, 0), TRAITS)
        row += tl.load(page + _ROW_BASE, live, 0)
    return element, row


@triton.jit
def locate(
    tables: TableTensors,
    key: Tile,
    dim: Tile,
    live: Mask,
    TRAITS: tl.constexpr,
    WRITES: tl.constexpr,
) -> tuple[Tile, Tile]:
    """Return what `locate_in_table` does, but with the address of the row's slot if it has one.
    With `WRITES`, mark that slot as changed."""
    element, row = locate_in_table(tables, key, dim, live, TRAITS)
    if TRAITS.on_host:
        slot_map, memories = tables.slot_map, tables.memories
        element = _current_address(slot_map, memories, key, element, live, TRAITS, WRITES)
    return element, row
