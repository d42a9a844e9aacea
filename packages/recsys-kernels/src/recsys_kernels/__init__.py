"""Table-batched embeddings in Triton, a drop-in for FBGEMM's training module."""

from recsys_kernels._accelerate import accelerate
from recsys_kernels._defer_updates import defer_updates
from recsys_kernels._module import TableBatchedEmbeddingBags
from recsys_kernels._options.dynamic_ids import DynamicIds

__all__ = ["DynamicIds", "TableBatchedEmbeddingBags", "accelerate", "defer_updates"]
