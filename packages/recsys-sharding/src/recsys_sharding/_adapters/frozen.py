"""Keeps tables frozen in FBGEMM's fused kernel, which updates every row that it looks up."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from recsys_sharding._adapters import autograd


def keep_frozen_rows(kernel: Any, table: str) -> None:
    """Have the kernel honour `frozen_tables`, as an accelerated one does by itself."""
    if kernel.lxu_cache_weights.numel() > 0:
        raise ValueError(
            f"table {table!r} cannot be frozen, since its rows are trained in a cache; plan it "
            "with compute_kernel='fused'"
        )
    kernel.frozen_tables = frozenset()
    _RowKeeper(kernel)


class _RowKeeper:
    """Copies the frozen rows that a forward reads, and writes them back after its backward."""

    def __init__(self, kernel: Any) -> None:
        self._hook = kernel.register_forward_hook(self._after_forward, with_kwargs=True)

    def _after_forward(self, kernel: Any, _args: Any, given: Any, output: Tensor) -> None:
        if "frozen_tables" not in vars(kernel):  # `accelerate` has taken it over.
            self._hook.remove()
        elif kernel.frozen_tables and output.grad_fn is not None:
            copies = list(_copy_frozen_rows(kernel, given))
            write_back = functools.partial(_write_back, copies)
            output.grad_fn.register_prehook(lambda _: autograd.after_backward(write_back))


def _copy_frozen_rows(kernel: Any, given: dict[str, Any]) -> Iterator[tuple[Tensor, ...]]:
    ids, offsets, tables = given["indices"], given["offsets"], kernel.feature_table_map
    sizes = given.get("batch_size_per_feature_per_rank")
    bags = map(sum, sizes) if sizes else [(len(offsets) - 1) // len(tables)] * len(tables)
    starts = offsets[list(itertools.accumulate(bags, initial=0))].tolist()
    weights, states = kernel.split_embedding_weights(), kernel.split_optimizer_states()
    for table, (start, end) in zip(tables, itertools.pairwise(starts), strict=True):
        if table in kernel.frozen_tables and len(weights[table]):
            rows = ids[start:end].long()
            rows = rows.where((rows >= 0) & (rows < len(weights[table])), 0)
            for tensor in (weights[table], *(states[table] if states else ())):
                # Through .data, so that neither autograd nor the sync takes it for a change.
                yield tensor.data, rows, tensor.data[rows]


def _write_back(copies: list[tuple[Tensor, ...]]) -> None:
    for tensor, rows, values in copies:
        tensor[rows] = values
