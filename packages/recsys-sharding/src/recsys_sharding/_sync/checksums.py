"""Checksums of tables on their device, by which replicas find where they differ."""

from collections.abc import Sequence

import torch
from torch import Tensor

from recsys_sharding._all_reduce import Piece

# The products take 8 bytes an element. On a CPU they should fit its cache.
_CHUNK_ELEMENTS = {"cpu": 2**17, "cuda": 2**23}
_INTEGERS = {2: torch.int16, 4: torch.int32}
_ODD = 0x5851F42D4C957F2D


def checksums(pieces: Sequence[Piece], device: torch.device) -> Tensor:
    """An int64 for each piece. Two that differ in any bit agree about once in 2**32 at worst."""
    size = min(_CHUNK_ELEMENTS[device.type], max(piece.numel for piece in pieces) or 1)
    factors = torch.arange(1, size + 1, device=device)
    for _ in range(3):
        factors.mul_(_ODD).bitwise_xor_(factors >> 31)
    factors.bitwise_or_(1)
    totals = factors.new_zeros(len(pieces))
    for total, piece in zip(totals, pieces, strict=True):
        for part in piece.split(size * piece.tensor.element_size()):
            values = part.tensor
            if not part.is_contiguous:
                part.copy_to(values := torch.empty(part.shape, dtype=values.dtype, device=device))
            bits = values.view(-1).view(_INTEGERS[values.element_size()])
            total.mul_(_ODD).add_((bits * factors[: len(bits)]).sum())
    return totals
