"""Type names and small device functions that many kernels use.

The type names are for the reader: to Triton each is a `tl.tensor`. A named tuple with such fields
is made of tensors and ints on the host, and arrives in the kernel as pointers and scalars.

Most of the functions only write a value in a form that leads the compiler to wide loads and few
shuffles between threads.
"""

from typing import TypeAlias

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

Pointer: TypeAlias = tl.tensor  # To an array in device memory.
# Or None, which compiles a variant without its code. Triton evaluates a parameter's annotation as
# kernel code, where `Pointer | None` does not compile.
OptionalPointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor  # One number for the whole program.
Tile: TypeAlias = tl.tensor  # A block of numbers, spread over the program's threads.
Mask: TypeAlias = tl.tensor  # A tile of booleans.
Unrolled: TypeAlias = tl.tuple  # One entry for each pass of a `tl.static_range`.


@triton.jit
def follow_previous_kernel(PDL: tl.constexpr, JOINS: tl.constexpr = False) -> None:
    """Under `PDL`, wait for the previous kernel, and then let the next one start.

    With `JOINS` the kernel does not wait. It needs only what the previous kernel has itself waited
    for, and fills the GPU as that one drains. It must end with `outlast_previous_kernel`.
    """
    if PDL:
        if not JOINS:
            gdc_wait()
        gdc_launch_dependents()


@triton.jit
def outlast_previous_kernel(PDL: tl.constexpr, JOINS: tl.constexpr) -> None:
    """Keep a kernel that `JOINS` from ending before the previous one, so that whatever waits for
    this kernel waits for both."""
    if PDL and JOINS and tl.program_id(0) == tl.num_programs(0) - 1:
        gdc_wait()


@triton.jit
def larger(a: Scalar, b: Scalar) -> Scalar:
    """The combining function of a running maximum."""
    return tl.maximum(a, b)


@triton.jit
def round_down(x: Tile, UNIT: tl.constexpr) -> Tile:
    """Return x rounded down to a multiple of 1, 2, 4 or 8. It shifts, because Triton infers
    alignment from a shift."""
    bits: tl.constexpr = (UNIT > 1) + (UNIT > 2) + (UNIT > 4)
    return x >> bits << bits


@triton.jit
def aligned(x: Tile, TRAITS: tl.constexpr) -> Tile:
    """Return x, which is a sum of widths, in a form that lets the compiler use wide loads."""
    return round_down(x, TRAITS.align)


@triton.jit
def tile_columns(WIDTH: tl.constexpr, PER_THREAD: tl.constexpr = 4) -> Tile:
    """Return a tile's column numbers, `[1, WIDTH]`, with `PER_THREAD` to a thread for any dtype.

    If float16 rows were spread eight to a thread and their float32 gradients four, every step
    would shuffle one layout into the other.
    """
    return tl.max_contiguous(tl.arange(0, WIDTH), PER_THREAD)[None, :]


@triton.jit
def column_of(tile: Tile, index: Scalar) -> Tile:
    """Return `tile[:, index, None]`.

    Each thread works out one id of a tile, and this one shuffle passes it to the threads that
    load its row. Call it before the loads whose results it meets: Triton gives a mixed expression
    the layout of its last source, and in this one's layout rows would pass through shared memory.
    """
    return tl.gather(tile, tl.full([tile.shape[0], 1], index, tl.int32), 1)


@triton.jit
def set_bits(bitmap: Pointer, key: Tile, mask: Mask) -> Mask:
    """Set each key's bit in an int32 bitmap, and return whether this lane was the first to."""
    word, bit = bitmap + (key >> 5), (1 << (key & 31)).to(tl.int32)
    # Atomics on one address run one by one, so a bit that is already set gets only a load.
    unset = mask & (tl.load(word, mask, 0, cache_modifier=".cg") & bit == 0)
    return unset & (tl.atomic_or(word, bit, unset, sem="relaxed") & bit == 0)
