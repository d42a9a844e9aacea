"""The Triton kernels: one operation to a file, each beside its launcher."""

from recsys_kernels._triton.backend import TritonBackend

__all__ = ["TritonBackend"]
