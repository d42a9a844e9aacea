"""The collectives of one sync between a rank and its replicas.

1. The replicas all-gather each table's count of changed rows.
2. They form the union of those rows.
3. They all-reduce the union's gradients, or its weights and optimizer state.

Every choice depends only on gathered numbers, so all replicas run the same collectives.
"""

import contextlib
import functools
import itertools
import operator
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._adapters.torch_core import AllReduceHook, all_gather_into, storage_id
from recsys_sharding._all_reduce import Piece, reduce_pieces
from recsys_sharding._common.contracts import host_rows
from recsys_sharding._sync.blocks import Block, SpotCheck, checksums, find_blocks
from recsys_sharding._sync.touched_rows import PACKING_COST, TouchedRows
from recsys_sharding._sync.tracking import TrackedTBE

# Each replica sends an int64 of flags with its counts: these two, and above them a bit for each
# TBE that has a new held gradient.
_WITH_STATE, _IS_LAST, _TBE_BITS_START = 1, 2, 2
_LAST_TBE_BIT = 59  # All further TBEs share this bit.


@dataclass(frozen=True)
class SyncStats:
    """What one sync exchanged on this rank."""

    rows: int = 0
    """The rows that were averaged, including those of `dense_tables`."""
    dense_tables: int = 0
    """The table shards that were all-reduced in full."""
    nbytes: int = 0
    """Size of the collectives' results: counts, row numbers, and weights and state or gradients."""

    def __add__(self, other: "SyncStats") -> "SyncStats":
        return SyncStats(
            self.rows + other.rows,
            self.dense_tables + other.dense_tables,
            self.nbytes + other.nbytes,
        )


class RowExchange:
    """Keeps some TBEs equal across one group of replicas.

    For a TBE that holds its gradient it averages that, and for any other the weights and state.
    """

    def __init__(
        self,
        tbes: list[ShardedTBE],
        group: dist.ProcessGroup,
        device: torch.device,
        touched_rows: bool,
        on_backward: Callable[[], None],
        seed: int,
    ) -> None:
        """Start recording the TBEs' changes.

        Args:
            tbes: this rank's TBEs, in the same order on every replica.
            group: the ranks that hold the same shards.
            device: this rank's device.
            touched_rows: if False, every sync moves every row.
            on_backward: called at each backward pass that the program must follow with a sync.
            seed: seeds the stochastic rounding of updates, and must be equal on all replicas.
        """
        self.touched = TouchedRows(tbes, device, touched_rows, on_backward)
        self._tbes, self._group, self._device = tbes, group, device
        self._row_offsets, self._sizes = self.touched.row_offsets, self.touched.table_sizes
        self._rounding_seeds = random.Random(seed)
        # The rows of the last averaged gradient. They change after its exchange, on all replicas.
        self._updated_rows = torch.empty(0, dtype=torch.int64, device=device)
        self._agreement = _RowAgreement(self.touched, group, device)
        # The rows of fully sharded tables all change at every step, when they are averaged.
        self._uses_spot_check = touched_rows and not any(tbe.is_fully_sharded for tbe in tbes)
        self._find_blocks()

    def sync(
        self, with_state: bool, hook: AllReduceHook | None, is_last: bool
    ) -> tuple[SyncStats, bool]:
        """Average once. Collective.

        Args:
            with_state: whether to average optimizer state along with weights.
            hook: replaces the all-reduce of the rows.
            is_last: False if this replica has not reached the program's own sync yet.

        Returns:
            What moved, and whether every replica passed `is_last`.
        """
        self._expose_tables()
        try:
            result = self._average(with_state, hook, is_last)
        except BaseException:
            self.touched.mark_full()  # The record of changed rows has been cleared.
            self.touched.has_trained = True
            raise
        if self._spot_check:
            self._spot_check.sample()
        self.touched.mark_deferred_rows()
        return result

    def assume_replicas_equal(self) -> None:
        """Forget all changes so far, as after every replica has loaded the same checkpoint."""
        self.touched.clear()
        self.touched.mark_deferred_rows()
        if self._spot_check:
            self._spot_check.reset()

    def copy_first_replica(self) -> None:
        """Give every replica the first one's weights. Optimizer state starts equal. Collective."""
        for tbe in self._tbes:
            tbe.expose_tables()
        for block in self._blocks:
            if not block.is_state and block.tensor.numel():
                dist.broadcast(block.tensor, group=self._group, group_src=0)
        self.assume_replicas_equal()

    def mark_differences(self) -> bool:
        """Mark the tables whose checksums differ between replicas as fully changed. Collective.

        Returns whether there are any.
        """
        self._expose_tables()
        checked = [(block, table) for block in self._blocks for table in block.tables]
        own = checksums([self._full_tables(b, t, t + 1) for b, t in checked], self._device)
        differs = (_all_gather(own, self._group) != own).any(0).tolist()
        self.touched.mark_full(table for _, table in itertools.compress(checked, differs))
        return any(differs)

    def _average(
        self, with_state: bool, hook: AllReduceHook | None, is_last: bool
    ) -> tuple[SyncStats, bool]:
        touched, gradients = self.touched, _HeldGradients(self.touched.tbes)
        # An early sync agrees on the rows while the step is still running on the GPU.
        is_early = touched.are_all_expected and gradients.were_expected(touched.expected.passes)
        with self._agreement_stream(is_early):
            held = touched.expected.rows_of(gradients.held) if is_early else gradients.rows()
            trained, full_tables = touched.take()
            own = touched.union_of([trained, *held]) if held else trained
            changed = _merge_sorted(trained, self._updated_rows)
            overwritten = self._overwritten_tables(changed, is_early)
            own_flags = _WITH_STATE * with_state | _IS_LAST * is_last
            own_flags |= gradients.tbe_bits << _TBE_BITS_START
            union = self._agreement.agree(own, full_tables, overwritten, own_flags)
            tbe_bits = [flags >> _TBE_BITS_START for flags in union.flags]
            if any(tbe_bits):
                # A zero gradient leaves a row alone only under SGD, which has no state.
                exactly = bool(union.written) or any(block.is_state for block in self._blocks)
                union = self._agreement.list_rows(union, gradients.tables, own, exactly)
            starts = self._agreement.table_starts(union.rows)
        with_states = {flags & _WITH_STATE for flags in union.flags if flags & _IS_LAST}
        if len(with_states) > 1:
            raise ValueError("the replicas disagree on include_optimizer_state")
        if is_early and changed.is_cuda:
            self._return_to_step_stream(changed, union.rows)

        counts = [stop - start for start, stop in itertools.pairwise(starts)]
        by_weights = set(range(len(counts))) - gradients.tables
        crowded = {t for t in by_weights if counts[t] * PACKING_COST > self._sizes[t]}
        dense = union.unlisted & by_weights | union.written | crowded
        pieces: list[Piece] = []
        for block in self._blocks:
            if block.tables.start in gradients.tables:  # Only its dense tables, and no other rows.
                pieces += self._pieces(block, dense, union.rows, [0] * len(starts))
            elif 0 not in with_states or not block.is_state:
                pieces += self._pieces(block, dense, union.rows, starts)
        if any(tbe_bits):
            seeds = self._rounding_seeds
            pieces += gradients.sums(union.rows, starts, tbe_bits, self._group, seeds)
            self._updated_rows = union.rows
        reduce_pieces(pieces, self._group, dist.ReduceOp.AVG, hook)
        stats = SyncStats(
            rows=sum(self._sizes[t] if t in dense else count for t, count in enumerate(counts)),
            dense_tables=len(dense),
            nbytes=union.nbytes + sum(piece.nbytes for piece in pieces),
        )
        return stats, all(flags & _IS_LAST for flags in union.flags)

    def _agreement_stream(self, is_early: bool) -> contextlib.AbstractContextManager[None]:
        """On the side stream, the host waits at most for the previous sync, not for this step."""
        return self.touched.expected.side_stream() if is_early else contextlib.nullcontext()

    def _overwritten_tables(self, changed: Tensor, is_early: bool) -> list[Tensor]:
        """Return the spot checks' flags. An early sync has only those that the last one queued."""
        # A dynamic table starts rows afresh on every replica, for the ids of any.
        if not self._spot_check or any(tbe.is_dynamic for tbe in self._tbes):
            return []
        queued = self._spot_check.take_queued_result()
        now = None if is_early and changed.is_cuda else self._spot_check.overwritten(changed)
        return [flags for flags in (queued, now) if flags is not None]

    def _return_to_step_stream(self, changed: Tensor, agreed: Tensor) -> None:
        """Pass the side stream's rows to the step's stream, where the tables may be read."""
        for rows in (changed, agreed):
            rows.record_stream(torch.cuda.current_stream())
        if self._spot_check:
            self._spot_check.queue_check(changed)

    def _pieces(
        self, block: Block, dense: set[int], rows: Tensor, starts: list[int]
    ) -> Iterator[Piece]:
        """Yield the block's `dense` tables, and `rows[starts[t] : starts[t + 1]]` of each other."""
        for is_dense, adjacent in itertools.groupby(block.tables, dense.__contains__):
            tables = list(adjacent)
            first, stop = tables[0], tables[-1] + 1
            if is_dense:
                yield self._full_tables(block, first, stop)
            elif starts[stop] > starts[first]:
                offset = self._row_offsets[block.tables.start]
                selected = rows[starts[first] : starts[stop]]
                yield block.select(selected - offset if offset else selected)

    def _full_tables(self, block: Block, first: int, stop: int) -> Piece:
        offset = self._row_offsets[block.tables.start]
        return block.row_range(self._row_offsets[first] - offset, self._row_offsets[stop] - offset)

    def _expose_tables(self) -> None:
        for tbe in self._tbes:
            if host_rows(tbe.module) is None:  # Host rows are reached through their cache.
                tbe.expose_tables()
        if self._storages != self._current_storages():
            self._find_blocks()
            self.touched.follow_new_buffers()

    def _current_storages(self) -> list[int]:
        return [storage_id(tbe.flat_weights()) for tbe in self._tbes]

    def _find_blocks(self) -> None:
        self._storages, self._blocks = self._current_storages(), find_blocks(self._tbes)
        weights = [block for block in self._blocks if not block.is_state]
        self._spot_check = (
            SpotCheck(weights, self._row_offsets, self._device) if self._uses_spot_check else None
        )


class _RowUnion(NamedTuple):
    """The rows that changed on any replica."""

    rows: Tensor  # Ascending. Those of `unlisted` tables are left out.
    written: set[int]  # The tables that some replica marked as fully changed.
    unlisted: set[int]  # Those, and the tables in which a replica has too many rows to list.
    flags: list[int]  # Each replica's.
    nbytes: int  # The size of the collectives' results so far.


class _RowAgreement:
    """The collectives by which replicas form a `_RowUnion`."""

    def __init__(
        self, touched: TouchedRows, group: dist.ProcessGroup, device: torch.device
    ) -> None:
        self._touched, self._group, self._device = touched, group, device
        self._row_offsets, self._sizes = touched.row_offsets, touched.table_sizes
        self._row_offsets_on_device = torch.tensor(self._row_offsets, device=device)
        self._total_rows = self._row_offsets[-1]
        self._row_dtype = torch.int32 if self._total_rows < 2**31 else torch.int64

    def agree(
        self, rows: Tensor, full_tables: set[int], overwritten: list[Tensor], flags: int
    ) -> _RowUnion:
        """Return the union of all replicas' rows. Collective.

        Args:
            rows: this replica's changed rows, ascending.
            full_tables: its fully changed tables.
            overwritten: boolean tensors, with an entry for each table, that mark more of those.
            flags: a number to pass to the other replicas.
        """
        tables = range(len(self._sizes))
        own = torch.searchsorted(rows, self._row_offsets_on_device).diff()
        if full_tables:
            own[sorted(full_tables)] = -1
        for is_overwritten in overwritten:
            own.masked_fill_(is_overwritten, -1)
        gathered = _all_gather(torch.cat([own, own.new_full((1,), flags)]), self._group).cpu()
        counts, nbytes = gathered[:, :-1], gathered.nbytes
        lowest, highest = (column.tolist() for column in counts.aminmax(dim=0))
        written = {table for table in tables if lowest[table] < 0}
        # These would be sent in full even in the best case, if all replicas changed the same rows.
        unlisted = written | {t for t in tables if highest[t] * PACKING_COST > self._sizes[t]}

        counts[:, sorted(unlisted)] = 0
        longest = int(counts.sum(1).max())
        if longest and unlisted:
            keep = torch.tensor([table not in unlisted for table in tables], device=self._device)
            rows = rows[keep[torch.bucketize(rows, self._row_offsets_on_device[1:], right=True)]]
        list_bytes = len(counts) * longest * self._row_dtype.itemsize
        if not longest:
            rows = rows[:0]
        elif list_bytes <= 2 * self._total_rows:  # All-gather sends a byte once, all-reduce twice.
            rows, nbytes = self._union_of_lists(rows, counts.sum(1).tolist()), nbytes + list_bytes
        else:
            rows, nbytes = self._union_of_masks(rows), nbytes + self._total_rows
        return _RowUnion(rows, written, unlisted, gathered[:, -1].tolist(), nbytes)

    def list_rows(
        self, union: _RowUnion, tables: set[int], own: Tensor, exactly: bool
    ) -> _RowUnion:
        """Return `union` with rows for the unlisted ones among `tables` too. Collective.

        With `exactly` it adds the union of the replicas' `own` rows, and otherwise every row.
        """
        if not (missing := union.unlisted & tables):
            return union
        spans = (self._row_offsets[table : table + 2] for table in sorted(missing))
        rows, nbytes = torch.cat([torch.arange(*span, device=self._device) for span in spans]), 0
        if exactly and len(rows):
            changed = torch.searchsorted(own, rows) != torch.searchsorted(own, rows, right=True)
            dist.all_reduce(changed.view(torch.uint8), dist.ReduceOp.MAX, self._group)
            rows, nbytes = rows[changed], len(rows)
        rows = torch.cat([union.rows, rows]).sort().values
        return union._replace(
            rows=rows, unlisted=union.unlisted - tables, nbytes=union.nbytes + nbytes
        )

    def table_starts(self, rows: Tensor) -> list[int]:
        """Return the position in the ascending `rows` where each table starts, then their count."""
        return torch.searchsorted(rows, self._row_offsets_on_device).tolist()

    def _union_of_masks(self, rows: Tensor) -> Tensor:
        """All-reduce a byte for each row. That size does not grow with the replicas."""
        mask = rows.new_zeros(self._total_rows, dtype=torch.uint8).index_fill_(0, rows, 1)
        dist.all_reduce(mask, dist.ReduceOp.MAX, self._group)
        return mask.nonzero().squeeze(1)

    def _union_of_lists(self, rows: Tensor, lengths: list[int]) -> Tensor:
        """All-gather the replicas' row numbers, of which `lengths` gives the counts."""
        buffer = rows.new_zeros(max(lengths), dtype=self._row_dtype)
        buffer[: len(rows)] = rows
        gathered = _all_gather(buffer, self._group)
        # Filling the unused entries with a real row is cheaper than cutting off each replica's.
        filler = gathered[lengths.index(max(lengths)), 0]
        limits = torch.tensor(lengths, device=self._device)[:, None]
        is_used = torch.arange(max(lengths), device=self._device) < limits
        return self._touched.distinct(torch.where(is_used, gathered, filler).view(-1).long())


class _HeldGradients:
    """The held gradients that one exchange averages.

    Attributes:
        held: the gradient of each TBE whose gradients the replicas average.
        tables: the tables of those TBEs.
        tbe_bits: a bit for each of them that has had a backward pass since it was last averaged.
    """

    def __init__(self, tbes: list[TrackedTBE]) -> None:
        self.held = {tbe: held for tbe in tbes if (held := tbe.gradient_to_average)}
        self.tables = {table for tbe in self.held for table in tbe.tables}
        self._bits = {tbe: 1 << min(index, _LAST_TBE_BIT) for index, tbe in enumerate(self.held)}
        self._new = {
            t: held for t, held in self.held.items() if held.passes and not held.is_averaged
        }
        self.tbe_bits = sum({self._bits[tbe] for tbe in self._new})

    def were_expected(self, passes: Mapping[TrackedTBE, int]) -> bool:
        """Whether the announced `passes` are exactly the held ones.

        An extra expected row would get a zero gradient, which changes it under most optimizers.
        """
        return all(
            passes.get(tbe, 0) == (tbe in self._new) * held.passes and not tbe.has_unexpected_pass
            for tbe, held in self.held.items()
        )

    def rows(self) -> list[Tensor]:
        """Return the row of each id that has a new gradient."""
        return [tbe.held_rows(held) for tbe, held in self._new.items()]

    def sums(
        self,
        rows: Tensor,
        starts: list[int],
        tbe_bits: list[int],
        group: dist.ProcessGroup,
        seeds: random.Random,
    ) -> Iterator[Piece]:
        """Sum each gradient by row, and yield the sums to be averaged in place. Collective.

        Args:
            rows: the union of the replicas' rows.
            starts: table t's rows are `rows[starts[t] : starts[t + 1]]`.
            tbe_bits: each replica's `tbe_bits`.
            group: the replicas.
            seeds: gives each update's rounding seed, the same on all replicas.
        """
        on_any_replica = functools.reduce(operator.or_, tbe_bits)
        for tbe, held in self.held.items():
            if not on_any_replica & self._bits[tbe]:
                continue
            has_pass = [bool(bits & self._bits[tbe]) for bits in tbe_bits]
            if not all(has_pass):  # A replica with no pass may have moved on to another rate.
                dist.broadcast(held.rates(), group=group, group_src=has_pass.index(True))
            tbe_rows = rows[starts[tbe.tables.start] : starts[tbe.tables.stop]]
            counts = [starts[table + 1] - starts[table] for table in tbe.tables]
            sums = held.sum_by_row(tbe_rows - tbe.own_rows.start, counts)
            held.seed = seeds.getrandbits(63)
            yield Piece(sums)


def _all_gather(own: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return each replica's vector as a row of a matrix."""
    gathered = own.new_empty(group.size() * len(own))
    all_gather_into(gathered, own, group)
    return gathered.view(-1, len(own))


def _merge_sorted(first: Tensor, second: Tensor) -> Tensor:
    if not (len(first) and len(second)):
        return first if len(first) else second
    return torch.cat([first, second]).sort().values
