"""Where a row lies, in a module that has tables in host memory.

An address is an element's number within one memory, with that memory's number in its top bits. A
row's home is its address in its table. While it has a slot, kernels use the slot's address instead.
A row that has none is read and written at home, so no result depends on which rows have one.

`places` has an int32 for each key: -1, or twice the row's slot, plus 1 if home is out of date.
`memories` has a record for each memory: how far its weights and two states lie from the device
tables', in units of 16 bytes, and then the width of its rows' slots.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._geometry import Location
from recsys_kernels._triton.language import Mask, OptionalPointer, Pointer, Scalar, Tile, aligned
from recsys_kernels._triton.plan import MEMORY_SHIFT, Page

# The memories are the `Location`s, and then the slots of each location on the host.
TO_SLOTS = tl.constexpr(len(Location) - 1)
UNIT_BYTES = tl.constexpr(16)
WEIGHTS, MOMENTUM1, MOMENTUM2, _LINE, _RECORD = map(tl.constexpr, range(5))
_WITHIN = tl.constexpr((1 << MEMORY_SHIFT.value) - 1)
PAGE = tl.constexpr(len(Page._fields))
ELEMENT_BASE = tl.constexpr(Page._fields.index("element_base"))
_ROW_BASE = tl.constexpr(Page._fields.index("row_base"))
PAGE_DIM = tl.constexpr(Page._fields.index("dim"))
PAGE_TABLE = tl.constexpr(Page._fields.index("table"))


class Tables(NamedTuple):
    """What an update reads and writes, as one kernel argument. The host fills it with tensors."""

    weights: Pointer
    momentum1: OptionalPointer
    momentum2: OptionalPointer
    page_table: OptionalPointer
    page_shift: Scalar
    scalars: Pointer  # `Saved.scalars`
    seed: OptionalPointer  # For stochastic rounding.
    places: OptionalPointer = None  # With tables in host memory; see `addresses.py`.
    memories: OptionalPointer = None


@triton.jit
def within_memory(address: Tile, TRAITS: tl.constexpr) -> Tile:
    return aligned(address & _WITHIN, TRAITS)


@triton.jit
def offset_of(
    array: Pointer, memories: Pointer, address: Tile, ARRAY: tl.constexpr, TRAITS: tl.constexpr
) -> Tile:
    """The elements from the device tables' `array` to that array's value at `address`."""
    if TRAITS.on_host:
        units = tl.load(memories + (address >> MEMORY_SHIFT) * _RECORD + ARRAY)
        per_unit: tl.constexpr = 8 * UNIT_BYTES // array.dtype.element_ty.primitive_bitwidth
        address = within_memory(address, TRAITS) + units * per_unit
    return address


@triton.jit
def is_on_host(home: Tile) -> Mask:
    return home >> MEMORY_SHIFT != 0


@triton.jit
def slots_of(memories: Pointer, home: Tile, TRAITS: tl.constexpr) -> tuple[Tile, Tile]:
    """The address of the first slot for rows of this home, and the width of each."""
    memory = home >> MEMORY_SHIFT
    line = tl.load(memories + memory * _RECORD + _LINE).to(tl.int32)
    return (memory + TO_SLOTS) << MEMORY_SHIFT, aligned(line, TRAITS)


@triton.jit
def current_address(
    places: Pointer,
    memories: Pointer,
    key: Tile,
    home: Tile,
    live: Mask,
    TRAITS: tl.constexpr,
    WRITES: tl.constexpr,
) -> Tile:
    """A row's slot, or else its home. A row that is not live gets an address that is in range."""
    home = tl.where(live, home, 0)
    place = tl.load(places + key, is_on_host(home), -1)
    if WRITES:
        tl.store(places + key, place | 1, (place & 1) == 0)
    first, line = slots_of(memories, home, TRAITS)
    return tl.where(place >= 0, first + (place >> 1).to(tl.int64) * line, home)


@triton.jit
def row_dim(tables: Tables, key: Tile, live: Mask, TRAITS: tl.constexpr) -> Tile:
    if TRAITS.dim:
        dim = TRAITS.dim
    else:
        page = tables.page_table + (key >> tables.page_shift) * PAGE
        dim = aligned(tl.load(page + PAGE_DIM, live, 0).to(tl.int32), TRAITS)
    return dim


@triton.jit
def home_of(
    tables: Tables, key: Tile, dim: Tile, live: Mask, TRAITS: tl.constexpr
) -> tuple[Tile, Tile]:
    """A row's first element in its table, and its number among all rows."""
    row = key.to(tl.int64)
    element = row * dim
    if TRAITS.on_host or not TRAITS.dim:
        page = tables.page_table + (key >> tables.page_shift) * PAGE
        element += aligned(tl.load(page + ELEMENT_BASE, live, 0), TRAITS)
        row += tl.load(page + _ROW_BASE, live, 0)
    return element, row


@triton.jit
def locate(
    tables: Tables, key: Tile, dim: Tile, live: Mask, TRAITS: tl.constexpr, WRITES: tl.constexpr
) -> tuple[Tile, Tile]:
    """The same, but in its slot if it has one."""
    element, row = home_of(tables, key, dim, live, TRAITS)
    if TRAITS.on_host:
        places, memories = tables.places, tables.memories
        element = current_address(places, memories, key, element, live, TRAITS, WRITES)
    return element, row
