"""The parts of `accelerate` that import FBGEMM and TorchRec, and use their private attributes."""

# Stored pickles import this class from here.
from recsys_kernels._fbgemm.accelerated import AcceleratedEmbeddingBags

__all__ = ["AcceleratedEmbeddingBags"]
