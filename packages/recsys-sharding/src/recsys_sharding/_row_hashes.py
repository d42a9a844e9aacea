"""A 64-bit hash of each row of a tensor, which is the same on every device and in every process.

A hash is the sum of the row's 32-bit words, each times a pseudo-random odd number. A change of one
word always changes it. Other changes go unseen with a probability of about 2**-60, and of 2**-32 if
they are only in the words' top bits.
"""

import functools

import torch
from torch import Tensor

MAX_ROW_BYTES = 2**17
# The products take 8 bytes a word. On a CPU they should fit in its cache.
_WORDS_AT_ONCE = {"cpu": 2**20, "cuda": 2**23}
_ODD_MULTIPLIER = 0x5851F42D4C957F2D


def hash_rows(tensor: Tensor) -> Tensor:
    """Return the int64 hash of each row of a tensor that has elements, on its device."""
    row_bytes = tensor.nbytes // len(tensor)
    word = next(t for t in (torch.int32, torch.int16, torch.int8) if row_bytes % t.itemsize == 0)
    factors = _factors(row_bytes // word.itemsize, tensor.device)
    size = min(max(_WORDS_AT_ONCE[tensor.device.type] // len(factors), 1), len(tensor))
    products, hashes = factors.new_empty(size, len(factors)), factors.new_empty(len(tensor))
    for part, own in zip(tensor.split(size), hashes.split(size), strict=True):
        if not part.is_contiguous() or part.storage_offset() * part.itemsize % word.itemsize:
            part = part.clone(memory_format=torch.contiguous_format)
        words = part.as_strided([part.numel()], [1]).view(word).view(len(part), -1)
        torch.sum(products[: len(part)].copy_(words).mul_(factors), 1, out=own)
    return hashes


def digest(hashes: Tensor, rows: Tensor) -> Tensor:
    """Return a sum over the rows with these numbers and hashes, which changes if a row moves."""
    return _mix(_mix(rows + 1).add_(hashes)).sum()


@functools.lru_cache(maxsize=64)
def _factors(count: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(1, count + 1, device="cpu")).bitwise_or_(1).to(device)


def _mix(values: Tensor) -> Tensor:
    for _ in range(3):
        values.mul_(_ODD_MULTIPLIER).bitwise_xor_(values >> 31)
    return values
