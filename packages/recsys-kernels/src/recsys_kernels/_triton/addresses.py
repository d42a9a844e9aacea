"""Where a row lies, in a module that has tables in host memory.

An address is an element's number within one memory, with that memory's number in its top bits. A
row's home is its address in its table. While it has a slot, kernels use the slot's address instead.
A row that has none is read and written at home, so no result depends on which rows have one.

`places` has an int32 for each key: -1, or twice the row's slot, plus 1 if home is out of date.
`memories` has a record for each memory: how far its weights and two states lie from the device
tables', in units of 16 bytes, and then the width of its rows' slots.
"""

import triton
import triton.language as tl

from recsys_kernels._geometry import Location
from recsys_kernels._triton.kinds import Mask, Pointer, Tile
from recsys_kernels._triton.layout import aligned

# The memories are the `Location`s, and then the slots of each location on the host.
TO_SLOTS = tl.constexpr(len(Location) - 1)
MEMORY_SHIFT = tl.constexpr(56)
UNIT_BYTES = tl.constexpr(16)
WEIGHTS, MOMENTUM1, MOMENTUM2, _LINE, _RECORD = map(tl.constexpr, range(5))
_WITHIN = tl.constexpr((1 << MEMORY_SHIFT.value) - 1)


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
