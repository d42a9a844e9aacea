"""A bit for each key, in int32s."""

import triton
import triton.language as tl

from recsys_kernels._triton.kinds import Mask, Pointer, Tile


@triton.jit
def set_bits(bitmap: Pointer, key: Tile, mask: Mask) -> Mask:
    """Returns whether each lane was the first to set its key's."""
    word, bit = bitmap + (key >> 5), (1 << (key & 31)).to(tl.int32)
    # Atomics on one address run one by one, so a bit that is already set gets only a load.
    unset = mask & (tl.load(word, mask, 0, cache_modifier=".cg") & bit == 0)
    return unset & (tl.atomic_or(word, bit, unset, sem="relaxed") & bit == 0)
