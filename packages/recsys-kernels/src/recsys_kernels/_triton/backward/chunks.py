"""How the backward cuts up the sorted keys. `walk.py` and `fix_up.py` must agree on it.

    keys     3 3 5 7 | 7 7 7 7 | 7 8 8 9        a run is the ids of one key, which read one row
    chunk       0         1         2           chunks have equal lengths, whatever the runs' are
    key 7       tail     head    head

A run that lies inside a chunk is applied at once. One that crosses chunks leaves a partial sum in
each: a tail in the chunk where it starts, and a head in each later one. A window is the
neighbouring chunks that one program walks side by side, as many as fill one load of a warp.

Several programs may share a window. Each gets a part of every chunk, and walks the runs that begin
in its part to their end or to the chunk's. So the number of parts changes no sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._triton import tiles
from recsys_kernels._triton.language import Pointer, Scalar, Tile


class SortedKeys(NamedTuple):
    """A batch's sorted keys, and the range of them that a program works on."""

    keys: Pointer
    ids: Scalar  # How many there are.
    low: Scalar  # The range is from `low` up to `high`: one width class, or a part of it.
    high: Scalar


class Partials(NamedTuple):
    """The buffer of partial sums, with a head and a tail for each chunk."""

    heads: Pointer
    to_tails: Scalar  # How many elements after its head a chunk's tail lies.


@triton.constexpr_function
def chunks_per_window(width: int) -> int:
    """Return how many rows of this width class one load of a warp covers."""
    return max(1, tiles.WARP_ELEMENTS // width)


@triton.jit
def first_key(batch: SortedKeys, chunk: Tile, length: Scalar) -> Tile:
    """Return the key that a chunk starts with, or -1 past the end."""
    return tl.load(batch.keys + chunk * length, chunk * length < batch.ids, -1)


@triton.jit
def key_before(batch: SortedKeys, at: Tile) -> Tile:
    """Return the key before position `at`, or -1 at either end, where no run crosses."""
    return tl.load(batch.keys + at - 1, (at > 0) & (at < batch.ids), -1)


@triton.jit
def narrow_to_part(batch: SortedKeys, chunk_start: Tile, start: Scalar, stop: Scalar) -> SortedKeys:
    """Return `batch` with, for each chunk, only the keys whose runs begin between its ids `start`
    and `stop`. Where there are none, `high` is 0."""
    before = tl.load(
        batch.keys + chunk_start + start - 1, (start > 0) & (chunk_start + start <= batch.ids), -1
    )
    last = tl.load(batch.keys + tl.minimum(chunk_start + stop, batch.ids) - 1)
    low = tl.maximum(tl.minimum(before, batch.high - 1) + 1, batch.low)
    high = tl.minimum(last, batch.high - 1) + 1
    return SortedKeys(batch.keys, batch.ids, low, tl.where(low < high, high, 0))
