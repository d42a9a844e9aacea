"""One kernel as a sync sees it: which rows its ids train, and whether it was written to."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recsys_sharding._adapters import torch_core
from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._common.contracts import HeldGradient, held_gradient


@dataclass
class Lookup:
    ids: Tensor
    feature_starts: Tensor  # where each feature's ids begin


class Watch:
    """One kernel's features, logged lookups and write counts.

    Rows are numbered over all kernels' tables, and the number past the last stands for none.
    """

    def __init__(
        self, kernel: ShardedTBE, first_table: int, bounds: list[int], device: Any
    ) -> None:
        self.kernel = kernel
        self.tables = range(first_table, first_table + len(kernel.table_names))
        self.own_rows = range(bounds[self.tables.start], bounds[self.tables.stop])
        self.no_row = bounds[-1]
        self.features = [
            (bounds[first_table + table], bounds[first_table + table + 1])
            for table in kernel.feature_tables
        ]
        self.first_rows = torch.tensor([start for start, _ in self.features], device=device)
        self.sizes = torch.tensor([end - start for start, end in self.features], device=device)
        self.log: list[Lookup] = []
        self.spared: frozenset[int] | None = None  # Frozen at every update since the last sync.
        self.has_unexpected_pass = False  # Since the last sync.
        self.has_drifted = False  # Whether it has applied a gradient of its own since then.
        self.find_buffers()

    @property
    def averaged_gradient(self) -> HeldGradient | None:
        """What the kernel holds for the replicas to average. None if they average its weights."""
        held = held_gradient(self.kernel.module)
        return held if held is not None and held.average is not None else None

    def find_buffers(self) -> None:
        views = itertools.chain.from_iterable(self.kernel.tensors())
        self._buffers = list({torch_core.storage_id(view): view for view in views}.values())
        self.accept_writes()

    def accept_writes(self) -> None:
        self._write_counts = [torch_core.write_count(buffer) for buffer in self._buffers]

    def was_written(self) -> bool:
        return self._write_counts != [torch_core.write_count(buffer) for buffer in self._buffers]

    def rows(self, lookups: list[Lookup], without: frozenset[int] = frozenset()) -> Tensor:
        """The row of each id, without waiting for the device. Tables `without` give none."""
        ids = torch.cat([lookup.ids for lookup in lookups]) if lookups[1:] else lookups[0].ids
        if len(self.tables) == 1:
            sizes, first_rows = self.sizes[:1], self.first_rows[:1]
        else:
            sizes, first_rows = self._tables_of_ids(lookups, ids)
        rows = self._trained_rows(ids.long(), sizes, first_rows)
        for table in without:
            start, end = self.features[self.kernel.feature_tables.index(table)]
            rows.masked_fill_((rows >= start) & (rows < end), self.no_row)
        return rows

    def held_rows(self, held: HeldGradient) -> Tensor:
        """The row of each id whose gradient the kernel holds."""
        rows = held.rows()
        return torch.where(rows < len(self.own_rows), rows + self.own_rows.start, self.no_row)

    def mark_by_feature(self, marks: Tensor, lookup: Lookup) -> None:
        parts = lookup.ids.long().tensor_split(lookup.feature_starts[1:].tolist())
        for ids, (start, end) in zip(parts, self.features, strict=True):
            if ids.numel() == 0:
                continue
            lowest, highest = map(int, ids.aminmax())
            if lowest >= 0 and highest < end - start:
                marks[start:end].index_fill_(0, ids, True)
            else:
                marks.index_fill_(0, self._trained_rows(ids, end - start, start), True)

    def _trained_rows(self, ids: Tensor, sizes: Tensor | int, first_rows: Tensor | int) -> Tensor:
        if self.kernel.skips_out_of_range_ids:
            return torch.where((ids >= 0) & (ids < sizes), ids + first_rows, self.no_row)
        # FBGEMM sends them to the table's row 0, except that it lets -1 reach the row before.
        rows = torch.where((ids >= -1) & (ids < sizes), ids, 0).add_(first_rows)
        return rows.clamp_(0, self.no_row - 1)

    def _tables_of_ids(self, lookups: list[Lookup], ids: Tensor) -> tuple[Tensor, Tensor]:
        """The size and the first row of each id's table."""
        starts, sizes, first_rows = lookups[0].feature_starts, self.sizes, self.first_rows
        if len(lookups) > 1:
            positions = itertools.accumulate((lookup.ids.numel() for lookup in lookups), initial=0)
            shifts = torch.tensor(list(positions)[:-1]).to(ids.device, non_blocking=True)
            starts = torch.stack([lookup.feature_starts for lookup in lookups]) + shifts[:, None]
            sizes, first_rows = sizes.repeat(len(lookups)), first_rows.repeat(len(lookups))
        places = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
        feature = torch.bucketize(places, starts.view(-1)[1:].int(), right=True, out_int32=True)
        return sizes.index_select(0, feature), first_rows.index_select(0, feature)
