"""All that this package reads of TorchRec's and FBGEMM's private parts. Only this needs FBGEMM."""

# Stored pickles look for this class here.
from recsys_kernels._fbgemm.accelerated import AcceleratedEmbeddingBags

__all__ = ["AcceleratedEmbeddingBags"]
