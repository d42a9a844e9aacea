"""Sets of keys that come out in order, with no sort. The link needs rows in address order: in
random order they move at a third of the speed.

A set is a bitmap. It is cut into `STRETCHES`, whose counts say where each one's keys go in a list.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton.language import Mask, Pointer, Scalar, Tile, set_bits
from recsys_kernels._triton.launch import launch

STRETCHES = tl.constexpr(1024)
_WORDS = tl.constexpr(512)


class KeySet(NamedTuple):
    """The host fills it with tensors."""

    bits: Pointer  # int32s, all zero while the set is empty.
    counts: Pointer  # [STRETCHES]
    shift: Scalar  # A key's stretch is `key >> shift`.


def stretch_shift(no_key: int) -> int:
    return max((no_key // STRETCHES.value).bit_length(), (32 * _WORDS.value - 1).bit_length())


def stretches(no_key: int) -> int:
    return (no_key >> stretch_shift(no_key)) + 1


def words(no_key: int) -> int:
    return stretches(no_key) << stretch_shift(no_key) >> 5


def take_keys(keys: KeySet, no_key: int, listed: Tensor) -> None:
    """Write the keys to the start of `listed`, ascending, and clear their bits."""
    launch(_list_keys, (stretches(no_key), 1), (listed, keys))


@triton.jit
def add_keys(keys: KeySet, key: Tile, mask: Mask) -> None:
    is_new = set_bits(keys.bits, key, mask)
    tl.atomic_add(keys.counts + (key >> keys.shift), 1, is_new, sem="relaxed")


@triton.jit
def size_of(counts: Pointer) -> Scalar:
    return tl.sum(tl.load(counts + tl.arange(0, STRETCHES)))


@triton.jit
def _count_bits(word: Tile) -> Tile:
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit
def _list_keys(listed: Pointer, keys: KeySet) -> None:
    stretch = tl.program_id(0)
    if tl.load(keys.counts + stretch) == 0:
        return
    earlier = tl.arange(0, STRETCHES)
    done = tl.sum(tl.load(keys.counts + earlier, earlier < stretch, 0))
    length = 1 << (keys.shift - 5)
    for first in range(0, length, _WORDS):
        at = stretch.to(tl.int64) * length + first + tl.arange(0, _WORDS)
        word = tl.load(keys.bits + at).to(tl.uint32, bitcast=True)
        count = _count_bits(word)
        tl.debug_barrier()  # Several threads may have loaded one word.
        tl.store(keys.bits + at, 0, count > 0)
        start = done + tl.cumsum(count, 0) - count
        for taken in range(tl.max(count)):
            rest = word & (word - 1)
            tl.store(listed + start + taken, at * 32 + _count_bits((word ^ rest) - 1), word != 0)
            word = rest
        done += tl.sum(count)
