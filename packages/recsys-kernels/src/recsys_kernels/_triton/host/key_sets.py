"""Sets of keys that are listed in ascending order, with no sort.

Rows must cross PCIe in address order: in random order they move at a third of the speed. A set is
a bitmap, cut into `SEGMENTS`. Each segment counts its keys, and the counts of the earlier segments
say where its keys start in the list.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton.host.interrupts import Launch, is_repeat
from recsys_kernels._triton.language import Mask, Pointer, Scalar, Tile, set_bits

SEGMENTS = tl.constexpr(1024)
_WORDS = tl.constexpr(512)


class KeySet(NamedTuple):
    """A set of keys on the device, as one kernel argument."""

    bits: Pointer  # int32s, all zero while the set is empty.
    counts: Pointer  # [SEGMENTS]
    shift: Scalar  # A key's segment is `key >> shift`.


def segment_shift(no_key: int) -> int:
    """Return log2 of the keys in a segment, for keys below `no_key`."""
    return max((no_key // SEGMENTS.value).bit_length(), (32 * _WORDS.value - 1).bit_length())


def segments(no_key: int) -> int:
    """Return how many segments the keys below `no_key` take."""
    return (no_key >> segment_shift(no_key)) + 1


def words(no_key: int) -> int:
    """Return the length of `KeySet.bits`."""
    return segments(no_key) << segment_shift(no_key) >> 5


def list_keys(keys: KeySet, no_key: int, listed: Tensor) -> Launch:
    """Return the launch that writes the keys to the start of `listed`, and clears their bits."""
    return Launch(_list_keys, (segments(no_key), 1), (listed, keys))


@triton.jit
def add_keys(keys: KeySet, key: Tile, mask: Mask) -> None:
    """Add the masked keys to the set. They may repeat."""
    is_new = set_bits(keys.bits, key, mask)
    tl.atomic_add(keys.counts + (key >> keys.shift), 1, is_new, sem="relaxed")


@triton.jit
def size_of(counts: Pointer) -> Scalar:
    """Return the number of keys in a set, given its `counts`."""
    return tl.sum(tl.load(counts + tl.arange(0, SEGMENTS)))


@triton.jit
def _count_bits(word: Tile) -> Tile:
    word -= (word >> 1) & 0x55555555
    word = (word & 0x33333333) + ((word >> 2) & 0x33333333)
    return ((((word + (word >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@triton.jit(do_not_specialize=["ticket"])
def _list_keys(listed: Pointer, keys: KeySet, progress: Pointer, ticket: Scalar) -> None:
    """Each program lists one segment."""
    if is_repeat(progress, ticket):
        return
    segment = tl.program_id(0)
    if tl.load(keys.counts + segment) == 0:
        return
    earlier = tl.arange(0, SEGMENTS)
    done = tl.sum(tl.load(keys.counts + earlier, earlier < segment, 0))
    length = 1 << (keys.shift - 5)
    for first in range(0, length, _WORDS):
        at = segment.to(tl.int64) * length + first + tl.arange(0, _WORDS)
        word = tl.load(keys.bits + at).to(tl.uint32, bitcast=True)
        count = _count_bits(word)
        tl.debug_barrier()  # Several threads may load one word, and all must before it is cleared.
        tl.store(keys.bits + at, 0, count > 0)
        start = done + tl.cumsum(count, 0) - count
        for taken in range(tl.max(count)):
            rest = word & (word - 1)
            tl.store(listed + start + taken, at * 32 + _count_bits((word ^ rest) - 1), word != 0)
            word = rest
        done += tl.sum(count)
