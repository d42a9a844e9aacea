"""Makes `requires_grad` of a sharded table's weight freeze and unfreeze that table.

A fused TBE does not update the tables whose indices are in its `frozen_tables`. A dense TBE needs
no such list, because optimizers skip a parameter whose `grad` is None.
"""

from collections.abc import Callable

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    DenseTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice

from .bounds import FbgemmTBE

# Called with a fused TBE that has no `frozen_tables`, and the name of the table to freeze.
# It gives the TBE that attribute, or tells the user why it cannot.
Fallback = Callable[[FbgemmTBE, str], None]

_SLICE_GRAD = vars(TableBatchedEmbeddingSlice)["grad"]


class TableWeight(TableBatchedEmbeddingSlice):
    """TorchRec's view of one table, with a `requires_grad` that takes effect.

    No TBE reads torch's own flag, and on a CPU it cannot be set.
    """

    table: tuple[str, FbgemmTBE, frozenset[int], Fallback]  # Its name, TBE and indices there.
    is_frozen = False

    @property
    def requires_grad(self) -> bool:
        return not self.is_frozen

    @requires_grad.setter
    def requires_grad(self, trains: bool) -> None:
        if bool(trains) != self.is_frozen:
            return
        name, tbe, indices, fallback = self.table
        if isinstance(tbe, DenseTableBatchedEmbeddingBagsCodegen):
            if trains and (gathered_while_frozen := _SLICE_GRAD.fget(self)) is not None:
                gathered_while_frozen.zero_()
        else:
            if not hasattr(tbe, "frozen_tables"):
                fallback(tbe, name)
            if (frozen := getattr(tbe, "frozen_tables", None)) is None:
                return
            tbe.frozen_tables = frozen - indices if trains else frozen | indices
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
    weight: TableBatchedEmbeddingSlice,
    name: str,
    tbe: FbgemmTBE,
    names: list[str],
    fallback: Fallback,
) -> None:
    """Turn the weight of table `name` into a `TableWeight`.

    `names` are the TBE's tables, among which the column-wise shards of one table share a name.
    """
    if type(weight) is TableBatchedEmbeddingSlice:
        weight.__class__ = TableWeight  # In place, since optimizers may hold it already.
        indices = frozenset(index for index, other in enumerate(names) if other == name)
        weight.table = name, tbe, indices, fallback
