"""Average one rank's tables or their gradients with its replicas', for the rows that changed."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_sharding._adapters import torch_core
from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._adapters.torch_core import AllReduceHook
from recsys_sharding._all_reduce import Piece, reduce_pieces
from recsys_sharding._common.contracts import host_rows
from recsys_sharding._sync.checksums import checksums
from recsys_sharding._sync.gradients import HeldGradients
from recsys_sharding._sync.runs import Run, find_runs
from recsys_sharding._sync.spot_check import SpotCheck
from recsys_sharding._sync.touched_rows import PACKING_COST, TouchedRows
from recsys_sharding._sync.union import RowUnion

# What a replica tells the others, below the mask of its kernels that hold a new gradient.
_WITH_STATE, _IS_LAST, _FLAG_BITS = 1, 2, 2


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
    """Keeps some kernels' tables in step across one group of replicas.

    Where a kernel holds its gradient it averages that, and otherwise the weights and their state.
    """

    def __init__(
        self,
        kernels: list[ShardedTBE],
        group: dist.ProcessGroup,
        device: torch.device,
        touched_rows: bool,
        on_drift: Callable[[], None],
        seed: int,
    ) -> None:
        """`seed`, the same on all replicas, gives the noise of their updates' rounding."""
        self.touched = TouchedRows(kernels, device, touched_rows, on_drift)
        self._noise = random.Random(seed)
        self._updated = torch.empty(0, dtype=torch.int64, device=device)  # After the last exchange.
        self._kernels = kernels
        self._group = group
        self._device = device
        self._bounds = self.touched.bounds
        self._sizes = [end - start for start, end in itertools.pairwise(self._bounds)]
        self._union = RowUnion(self.touched, group, device)
        # Fully sharded tables change in every row at every step, and are averaged whole as they do.
        self._checks_spots = touched_rows and not any(k.is_fully_sharded for k in kernels)
        self._find_runs()

    def sync(
        self, with_state: bool, hook: AllReduceHook | None, is_last: bool
    ) -> tuple[SyncStats, bool]:
        """Average once. Returns what moved, and whether every replica has said `is_last`."""
        self._reach_tables()
        try:
            result = self._average(with_state, hook, is_last)
        except BaseException:
            self.touched.mark_whole()  # the record of changed rows is spent
            self.touched.trained = True
            raise
        if self._spots:
            self._spots.remember()
        self.touched.keep_held_rows()
        return result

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

    def mark_differences(self) -> bool:
        """Count each table that differs between replicas as changed. Returns whether any does."""
        self._reach_tables()
        places = [(run, table) for run in self._runs for table in run.tables]
        own = checksums([self._whole(run, t, t + 1) for run, t in places], self._device)
        differs = (self._union.gather(own) != own).any(0).tolist()
        self.touched.mark_whole(table for _, table in itertools.compress(places, differs))
        return any(differs)

    def _reach_tables(self) -> None:
        for kernel in self._kernels:
            if host_rows(kernel.module) is None:  # Or its rows are reached where they lie.
                kernel.expose_tables()
        if self._storages != self._current_storages():
            self._find_runs()
            self.touched.follow_new_buffers()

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

    def _average(
        self, with_state: bool, hook: AllReduceHook | None, is_last: bool
    ) -> tuple[SyncStats, bool]:
        touched, gradients = self.touched, HeldGradients(self.touched.watches)
        expected = touched.expected
        is_early = touched.are_all_expected and gradients.were_expected(expected.passes)
        with self._agreeing(is_early):
            held = expected.rows_of(gradients.held) if is_early else gradients.rows()
            trained, whole = touched.take()
            own = touched.distinct_among([trained, *held]) if held else trained
            changed = _merged(trained, self._updated)
            flag = gradients.mask << _FLAG_BITS | _WITH_STATE * with_state | _IS_LAST * is_last
            union = self._union.agree(own, whole, self._overwritten(changed, is_early), flag)
            masks = [flag >> _FLAG_BITS for flag in union.flags]
            if any(masks):
                # Without state there is only SGD, which a row's zero gradient does not move.
                exactly = bool(union.written) or any(run.is_state for run in self._runs)
                union = self._union.complete(union, gradients.tables, own, exactly)
            cuts = self._union.cuts(union.rows)
        states = {flag & _WITH_STATE for flag in union.flags if flag & _IS_LAST}
        if len(states) > 1:
            raise ValueError("the replicas disagree on include_optimizer_state")
        self._join_step(is_early, changed, union.rows)

        counts = [stop - start for start, stop in itertools.pairwise(cuts)]
        by_weights = set(range(len(counts))) - gradients.tables
        crowded = {t for t in by_weights if counts[t] * PACKING_COST > self._sizes[t]}
        dense = union.unlisted & by_weights | union.written | crowded
        pieces: list[Piece] = []
        for run in self._runs:
            if run.tables.start in gradients.tables:
                pieces += self._pieces(run, dense, union.rows, [0] * len(cuts))
            elif 0 not in states or not run.is_state:
                pieces += self._pieces(run, dense, union.rows, cuts)
        if any(masks):
            pieces += gradients.sums(union.rows, cuts, masks, self._group, self._noise)
            self._updated = union.rows
        reduce_pieces(pieces, self._group, dist.ReduceOp.AVG, hook)
        stats = SyncStats(
            rows=sum(self._sizes[t] if t in dense else count for t, count in enumerate(counts)),
            dense_tables=len(dense),
            nbytes=union.nbytes + sum(piece.nbytes for piece in pieces),
        )
        return stats, all(flag & _IS_LAST for flag in union.flags)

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
        return [torch_core.storage_id(kernel.flat_weights()) for kernel in self._kernels]

    def _find_runs(self) -> None:
        self._storages, self._runs = self._current_storages(), find_runs(self._kernels)
        weights = [run for run in self._runs if not run.is_state]
        self._spots = SpotCheck(weights, self._bounds, self._device) if self._checks_spots else None


def _merged(first: Tensor, second: Tensor) -> Tensor:
    """Two ascending lists as one."""
    if not (len(first) and len(second)):
        return first if len(first) else second
    return torch.cat([first, second]).sort().values
