"""A flag in pinned memory that kernels set on bad input, and the host reads without waiting.

There is one for the process and it is never freed, so a kernel cannot outlive it.
"""

import ctypes

import torch
from torch import Tensor

_flag: Tensor | None = None
_value = ctypes.c_int64(0)


def flag() -> Tensor:
    global _flag, _value
    if _flag is None:
        _flag = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        _value = ctypes.c_int64.from_address(_flag.data_ptr())
    return _flag


def rang() -> bool:
    return _value.value != 0
