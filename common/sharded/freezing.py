"""Makes `requires_grad` of a sharded table's weight freeze and unfreeze that table.

A fused kernel spares the tables whose positions are in its `frozen_tables`. A dense one needs
nothing: optimizers pass over a parameter whose `grad` is None.
"""

from collections.abc import Callable
from typing import Any

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice

# Called with a fused kernel that has no `frozen_tables`, and the name of the table to freeze.
# It gives the kernel that attribute, or says why it cannot.
Fallback = Callable[[Any, str], None]

_SLICE_GRAD = vars(TableBatchedEmbeddingSlice)["grad"]


class TableWeight(TableBatchedEmbeddingSlice):
    """TorchRec's view of one table. Torch's own flag will not do: nothing reads it, and on a CPU
    it cannot be set."""

    table: tuple[str, Any, frozenset[int], Fallback]  # Name, kernel, and positions in the kernel.
    is_frozen = False

    @property
    def requires_grad(self) -> bool:
        return not self.is_frozen

    @requires_grad.setter
    def requires_grad(self, trains: bool) -> None:
        if bool(trains) != self.is_frozen:
            return
        name, kernel, positions, fallback = self.table
        if isinstance(kernel, DenseTableBatchedEmbeddingBagsCodegen):
            if trains and (gathered_while_frozen := _SLICE_GRAD.fget(self)) is not None:
                gathered_while_frozen.zero_()
        else:
            if not hasattr(kernel, "frozen_tables"):
                fallback(kernel, name)
            if (frozen := getattr(kernel, "frozen_tables", None)) is None:
                return
            kernel.frozen_tables = frozen - positions if trains else frozen | positions
        self.is_frozen = not trains

    def requires_grad_(self, requires_grad: bool = True) -> "TableWeight":
        self.requires_grad = requires_grad
        return self

    @property
    def grad(self) -> Tensor | None:
        return None if self.is_frozen else _SLICE_GRAD.fget(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _SLICE_GRAD.fset(self, value)


def make_freezable(
    weight: Any, name: str, kernel: Any, names: list[str], fallback: Fallback
) -> None:
    """`names` are the kernel's tables. Column-wise shards of one table share a name."""
    if type(weight) is TableBatchedEmbeddingSlice:
        weight.__class__ = TableWeight  # In place, since optimizers may hold it already.
        positions = frozenset(at for at, each in enumerate(names) if each == name)
        weight.table = name, kernel, positions, fallback
