"""Average one rank's tables with its replicas', moving only the rows that changed."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_sharding._adapters import storage
from recsys_sharding._adapters.collectives import AllReduceHook
from recsys_sharding._adapters.kernel import Kernel
from recsys_sharding._all_reduce import SCRATCH_BYTES, Piece, reduce_pieces
from recsys_sharding._sync.runs import Run, find_runs
from recsys_sharding._sync.spot_check import SpotCheck
from recsys_sharding._sync.touched_rows import PACKING_COST, TouchedRows
from recsys_sharding._sync.union import RowUnion


@dataclass(frozen=True)
class SyncStats:
    """What one sync exchanged on this rank."""

    rows: int = 0
    """Rows averaged, those of whole tables included."""
    dense_tables: int = 0
    """Table shards that were all-reduced whole."""
    nbytes: int = 0
    """Size of the collectives' results: counts, row numbers, and weights and state or gradients."""

    def __add__(self, other: "SyncStats") -> "SyncStats":
        return SyncStats(
            self.rows + other.rows,
            self.dense_tables + other.dense_tables,
            self.nbytes + other.nbytes,
        )


class RowExchange:
    """Keeps some kernels' tables in step across one group of replicas."""

    _logs_backward = True

    def __init__(
        self,
        kernels: list[Kernel],
        group: dist.ProcessGroup,
        device: torch.device,
        touched_rows: bool,
        on_drift: Callable[[], None],
    ) -> None:
        self.touched = TouchedRows(kernels, device, touched_rows, on_drift, self._logs_backward)
        self._kernels = kernels
        self._group = group
        self._device = device
        self._bounds = self.touched.bounds
        self._sizes = [end - start for start, end in itertools.pairwise(self._bounds)]
        self._union = RowUnion(self.touched, group, device)
        # Fully sharded tables change in every row at every step, and are averaged whole as they do.
        self._checks_spots = touched_rows and not any(k.is_fully_sharded for k in kernels)
        self._find_runs()

    def sync(self, with_state: bool, hook: AllReduceHook | None) -> SyncStats:
        for kernel in self._kernels:
            if kernel.host_rows is None:  # Or its rows are reached where they lie.
                kernel.expose_tables()
        if self._storages != self._current_storages():
            self._find_runs()
            self.touched.follow_new_buffers()
        try:
            stats = self._average(with_state, hook)
        except BaseException:
            self.touched.mark_whole()  # the record of changed rows is spent
            self.touched.trained = True
            raise
        if self._spots:
            self._spots.remember()
        self.touched.keep_held_rows()
        return stats

    def assume_replicas_equal(self) -> None:
        self.touched.forget()
        self.touched.keep_held_rows()
        if self._spots:
            self._spots.start_afresh()

    def copy_first_replica(self) -> None:
        """Give every replica the weights of the first. Optimizer state starts equal."""
        for kernel in self._kernels:
            kernel.expose_tables()
        for run in self._runs:
            if not run.is_state and run.tensor.numel():
                dist.broadcast(run.tensor, group=self._group, group_src=0)
        self.assume_replicas_equal()

    def mark_differences(self) -> None:
        """Count each table that differs from the first replica's as changed."""
        for kernel in self._kernels:
            kernel.expose_tables()
        is_first = dist.get_rank(self._group) == 0
        for run in self._runs:
            for table in run.tables:
                for part in self._whole(run, table, table + 1).split(SCRATCH_BYTES):
                    first = part.tensor if is_first else torch.empty_like(part.tensor)
                    if first.numel():
                        dist.broadcast(first, group=self._group, group_src=0)
                    if not torch.equal(first, part.tensor):
                        self.touched.mark_whole([table])

    def _agreeing(self, is_early: bool) -> contextlib.AbstractContextManager[None]:
        """With `is_early` the host waits at most for the last sync, and not for this step."""
        return self.touched.expected.aside() if is_early else contextlib.nullcontext()

    def _overwritten(self, changed: Tensor, is_early: bool) -> list[Tensor]:
        """Flags of the tables that changed outside these rows, as far as that is known by now."""
        if not self._spots:
            return []
        late = self._spots.take_late()
        now = None if is_early and changed.is_cuda else self._spots.overwritten(changed)
        return [flags for flags in (late, now) if flags is not None]

    def _join_step(self, is_early: bool, changed: Tensor, agreed: Tensor) -> None:
        """Back on the step's stream, where the tables may be read."""
        if is_early and changed.is_cuda:
            for rows in (changed, agreed):
                rows.record_stream(torch.cuda.current_stream())
            if self._spots:
                self._spots.check_later(changed)

    def _average(self, with_state: bool, hook: AllReduceHook | None) -> SyncStats:
        is_early, tables = self.touched.are_all_expected, range(len(self._sizes))
        with self._agreeing(is_early):
            own, whole = self.touched.take()
            union = self._union.agree(own, whole, self._overwritten(own, is_early), with_state)
            cuts = self._union.cuts(union.rows)
        if len(set(union.flags)) > 1:
            raise ValueError("the replicas disagree on include_optimizer_state")
        self._join_step(is_early, own, union.rows)
        crowded = {t for t in tables if (cuts[t + 1] - cuts[t]) * PACKING_COST > self._sizes[t]}
        dense = union.unlisted | crowded
        runs = [run for run in self._runs if with_state or not run.is_state]
        pieces = [piece for run in runs for piece in self._pieces(run, dense, union.rows, cuts)]
        reduce_pieces(pieces, self._group, dist.ReduceOp.AVG, hook)
        return SyncStats(
            rows=sum(self._sizes[t] if t in dense else cuts[t + 1] - cuts[t] for t in tables),
            dense_tables=len(dense),
            nbytes=union.nbytes + sum(piece.nbytes for piece in pieces),
        )

    def _pieces(self, run: Run, dense: set[int], rows: Tensor, cuts: list[int]) -> Iterator[Piece]:
        for is_dense, neighbours in itertools.groupby(run.tables, dense.__contains__):
            tables = list(neighbours)
            first, stop = tables[0], tables[-1] + 1
            if is_dense:
                yield self._whole(run, first, stop)
            elif cuts[stop] > cuts[first]:
                start = self._bounds[run.tables.start]
                chosen = rows[cuts[first] : cuts[stop]]
                yield run.chosen(chosen - start if start else chosen)

    def _whole(self, run: Run, first: int, stop: int) -> Piece:
        start = self._bounds[run.tables.start]
        return run.whole(self._bounds[first] - start, self._bounds[stop] - start)

    def _current_storages(self) -> list[int]:
        return [storage.storage_id(kernel.flat_weights()) for kernel in self._kernels]

    def _find_runs(self) -> None:
        self._storages, self._runs = self._current_storages(), find_runs(self._kernels)
        weights = [run for run in self._runs if not run.is_state]
        self._spots = SpotCheck(weights, self._bounds, self._device) if self._checks_spots else None
