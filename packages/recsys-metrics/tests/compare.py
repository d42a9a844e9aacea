"""What the tests share that needs no TorchRec."""

import functools

import torch

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0, equal_nan=True)
