"""Tables that lie end to end in a buffer are joined, so that one copy serves them all."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys_sharding._adapters import torch_core
from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._all_reduce import Piece
from recsys_sharding._common.contracts import HostRows, host_rows


@dataclass
class Run:
    """Neighbouring tables' weights, or one of their states, seen as a single tensor."""

    tensor: Tensor
    tables: range  # Among those of all kernels.
    array: int  # 0 for the weights, and then each state.
    kernel: ShardedTBE
    first_table: int  # Both within the kernel.
    first_row: int

    @property
    def is_state(self) -> bool:
        return self.array > 0

    def whole(self, start: int, stop: int) -> Piece:
        return self._piece(self.tensor[start:stop], None, start)

    def chosen(self, rows: Tensor) -> Piece:
        return self._piece(self.tensor, rows, 0)

    def first_column(self, rows: Tensor) -> Tensor:
        if not len(self.tensor):  # Row-wise sharding can leave a shard with no rows.
            return self.tensor.new_zeros(len(rows))
        values = self.tensor.new_empty(len(rows), self.tensor.shape[1])
        self.chosen(rows).copy_to(values)
        return values[:, 0]

    def _piece(self, tensor: Tensor, rows: Tensor | None, start: int) -> Piece:
        # Asked each time, since `accelerate` comes later. State per row is on the device.
        host = host_rows(self.kernel.module)
        if host is None or tensor.dim() == 1 or not host.holds(self.first_table):
            return Piece(tensor, rows)
        return _HostPiece(tensor, rows, host=host, array=self.array, first=self.first_row + start)


@dataclass(kw_only=True)
class _HostPiece(Piece):
    """Rows that may be in a cache, so that `tensor` gives only their shape."""

    host: HostRows
    array: int
    first: int  # The number of the tensor's row 0, in its kernel.

    @property
    def is_contiguous(self) -> bool:
        return False

    def split(self, limit: int) -> Iterator[Piece]:
        first = self.first
        for part in super().split(limit):
            yield dataclasses.replace(self, tensor=part.tensor, rows=part.rows, first=first)
            first += len(part.tensor) if part.rows is None else 0

    def copy_to(self, packed: Tensor) -> None:
        self.host.read(self.array, self._numbers(), packed)

    def copy_from(self, packed: Tensor) -> None:
        self.host.write(self.array, self._numbers(), packed)

    def _numbers(self) -> Tensor:
        if self.rows is not None:
            return self.rows + self.first
        return torch.arange(self.first, self.first + len(self.tensor), device=self.tensor.device)


def find_runs(kernels: list[ShardedTBE]) -> list[Run]:
    runs: list[Run] = []
    table = 0
    for kernel in kernels:
        latest: dict[int, Run] = {}
        row = 0
        for own_table, views in enumerate(kernel.tensors()):
            for array, view in enumerate(views):
                if (run := latest.get(array)) and _follows(run.tensor, view):
                    shape = (len(run.tensor) + len(view), *view.shape[1:])
                    run.tensor = run.tensor.as_strided(shape, view.stride())
                    run.tables = range(run.tables.start, table + 1)
                else:
                    # Writes through .data are hidden from autograd, as the kernels' own are.
                    run = Run(view.data, range(table, table + 1), array, kernel, own_table, row)
                    runs.append(run)
                    latest[array] = run
            table, row = table + 1, row + len(views[0])
    return runs


def _follows(earlier: Tensor, later: Tensor) -> bool:
    return bool(
        torch_core.storage_id(earlier) == torch_core.storage_id(later)
        and earlier.shape[1:] == later.shape[1:]
        and earlier.storage_offset() + earlier.numel() == later.storage_offset()
    )
