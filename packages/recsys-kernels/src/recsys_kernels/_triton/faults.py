"""How kernels find and tell of faults: ids outside their table, and offsets that need repair.

They add them to a module's counter, `faults`, and set the `alarm`: a flag in pinned memory that
the host reads without waiting. The process has one alarm and never frees it, so a kernel cannot
outlive it.
"""

import ctypes

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._triton.kinds import Mask, Pointer, Scalar, Tile

_alarm: Tensor | None = None
_alarm_value = ctypes.c_int64(0)


def shared_alarm() -> Tensor:
    global _alarm, _alarm_value
    if _alarm is None:
        _alarm = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        _alarm_value = ctypes.c_int64.from_address(_alarm.data_ptr())
    return _alarm


def alarm_is_set() -> bool:
    return _alarm_value.value != 0


@triton.jit
def check_ids(ids: Tile, rows: Scalar) -> tuple[Tile, Mask, Mask]:
    """Each id's row or 0, whether it reads a row, and whether it is bad: outside its table, but
    not the padding id -1."""
    reads = (ids >= 0) & (ids < rows)
    return tl.where(reads, ids, 0), reads, (ids < -1) | (ids >= rows)


@triton.jit
def report_faults(faults: Pointer, alarm: Pointer, count: Scalar) -> None:
    if count > 0:
        tl.atomic_add(faults, count.to(tl.int64), sem="relaxed")
        tl.store(alarm, 1)
