"""Replicas agree on the union of their rows: they gather each table's count, then the rows.

Every choice rests on gathered numbers, so all replicas choose alike.
"""

import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_sharding._adapters import torch_core
from recsys_sharding._sync.touched_rows import PACKING_COST, TouchedRows


class Union(NamedTuple):
    rows: Tensor  # Ascending, of the tables that are listed.
    written: set[int]  # Tables that some replica changed whole.
    unlisted: set[int]  # Those, and the ones in which a replica has too many rows to list.
    flags: list[int]  # Each replica's.
    nbytes: int


class RowUnion:
    def __init__(
        self, touched: TouchedRows, group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self._touched, self._group, self._device = touched, group, device
        self._bounds = touched.bounds
        self._sizes = [end - start for start, end in itertools.pairwise(self._bounds)]
        self._bounds_on_device = torch.tensor(self._bounds, device=device)
        self._row_dtype = torch.int32 if self._bounds[-1] < 2**31 else torch.int64

    def agree(self, rows: Tensor, whole: set[int], overwritten: list[Tensor], flag: int) -> Union:
        """`rows` ascend. `whole` and the flags in `overwritten` mark tables that changed whole."""
        tables = range(len(self._sizes))
        mine = torch.searchsorted(rows, self._bounds_on_device).diff()
        if whole:
            mine[sorted(whole)] = -1
        for flags in overwritten:
            mine.masked_fill_(flags, -1)
        mine = torch.cat([mine, mine.new_full((1,), flag)])
        gathered = self.gather(mine).cpu()
        counts, nbytes = gathered[:, :-1], gathered.nbytes
        lowest, highest = (column.tolist() for column in counts.aminmax(dim=0))
        written = {table for table in tables if lowest[table] < 0}
        # These would go whole even if all replicas changed the same rows, the best case.
        unlisted = written | {t for t in tables if highest[t] * PACKING_COST > self._sizes[t]}

        counts[:, sorted(unlisted)] = 0
        longest = int(counts.sum(1).max())
        if longest and unlisted:
            keep = torch.tensor([table not in unlisted for table in tables], device=self._device)
            rows = rows[keep[torch.bucketize(rows, self._bounds_on_device[1:], right=True)]]
        listed = len(counts) * longest * self._row_dtype.itemsize
        if not longest:
            rows = rows[:0]
        elif listed <= 2 * self._bounds[-1]:  # An all-gather sends a byte once, all-reduce twice.
            rows, nbytes = self._of_lists(rows, counts.sum(1).tolist()), nbytes + listed
        else:
            rows, nbytes = self._of_masks(rows), nbytes + self._bounds[-1]
        return Union(rows, written, unlisted, gathered[:, -1].tolist(), nbytes)

    def complete(self, union: Union, tables: set[int], own: Tensor, exactly: bool) -> Union:
        """List the rows of `tables` too: all of them, or `exactly` those of the replicas."""
        if not (missing := union.unlisted & tables):
            return union
        spans = (self._bounds[table : table + 2] for table in sorted(missing))
        rows, nbytes = torch.cat([torch.arange(*span, device=self._device) for span in spans]), 0
        if exactly and len(rows):
            is_own = torch.searchsorted(own, rows) != torch.searchsorted(own, rows, right=True)
            dist.all_reduce(is_own.view(torch.uint8), dist.ReduceOp.MAX, self._group)
            rows, nbytes = rows[is_own], len(rows)
        rows = torch.cat([union.rows, rows]).sort().values
        return union._replace(
            rows=rows, unlisted=union.unlisted - tables, nbytes=union.nbytes + nbytes
        )

    def cuts(self, rows: Tensor) -> list[int]:
        """Where each table's rows begin among the ascending `rows`, and where the last end."""
        return torch.searchsorted(rows, self._bounds_on_device).tolist()

    def _of_masks(self, rows: Tensor) -> Tensor:
        """A byte a row, however many replicas there are."""
        mask = rows.new_zeros(self._bounds[-1], dtype=torch.uint8).index_fill_(0, rows, 1)
        dist.all_reduce(mask, dist.ReduceOp.MAX, self._group)
        return mask.nonzero().squeeze(1)

    def _of_lists(self, rows: Tensor, lengths: list[int]) -> Tensor:
        padded = rows.new_zeros(max(lengths), dtype=self._row_dtype)
        padded[: len(rows)] = rows
        gathered = self.gather(padded)
        # Repeating one real row over the padding is cheaper than cutting each replica's off.
        filler = gathered[lengths.index(max(lengths)), 0]
        limits = torch.tensor(lengths, device=self._device)[:, None]
        is_real = torch.arange(max(lengths), device=self._device) < limits
        return self._touched.distinct(torch.where(is_real, gathered, filler).view(-1).long())

    def gather(self, part: Tensor) -> Tensor:
        """Each replica's `part`, as a row."""
        gathered = part.new_empty(self._group.size() * len(part))
        torch_core.all_gather_into(gathered, part, self._group)
        return gathered.view(-1, len(part))
