"""Ways to write a value that lead the compiler to wide loads and few shuffles between threads."""

import triton
import triton.language as tl

from recsys_kernels._triton.kinds import Scalar, Tile


@triton.jit
def round_down(x: Tile, UNIT: tl.constexpr) -> Tile:
    """x rounded down to a multiple of 1, 2, 4 or 8. Triton's analysis sees that in a shift."""
    bits: tl.constexpr = (UNIT > 1) + (UNIT > 2) + (UNIT > 4)
    return x >> bits << bits


@triton.jit
def aligned(x: Tile, TRAITS: tl.constexpr) -> Tile:
    """x, which is a sum of widths, in a form that lets the compiler use wide loads."""
    return round_down(x, TRAITS.align)


@triton.jit
def tile_columns(WIDTH: tl.constexpr, PER_THREAD: tl.constexpr = 4) -> Tile:
    """A tile's columns, as many to a thread whatever the type. Were float16 rows spread eight to
    a thread and their float32 gradients four, every step would shuffle one into the other."""
    return tl.max_contiguous(tl.arange(0, WIDTH), PER_THREAD)[None, :]


@triton.jit
def column_of(tile: Tile, index: Scalar) -> Tile:
    """`tile[:, index, None]`. Each thread works out one id of a tile, and this one shuffle passes
    it to the threads that load its row.

    Call it before the loads whose results it meets. Triton gives a mixed expression the layout of
    its last source, and in this one's layout whole rows would pass through shared memory.
    """
    return tl.gather(tile, tl.full([tile.shape[0], 1], index, tl.int32), 1)
