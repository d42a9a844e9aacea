"""Turn the ids that a TBE receives into row numbers, during a step or ahead of it."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchrec.distributed.embedding_types import KJTList

from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._adapters.torch_core import storage_id, write_count
from recsys_sharding._common.contracts import HeldGradient, held_gradient

# If syncs are rare, duplicates are removed from the expected rows once there are this many.
_MAX_EXPECTED_ROWS = 2**22

# Sharded modules, each with the output of its `input_dist`.
DistributedIds = Sequence[tuple[nn.Module, KJTList]]
# Reports a sharded module that was given other ids than the expected ones.
Withdraw = Callable[[nn.Module], None]


@dataclass
class FeatureIds:
    """The ids of one call of a TBE, feature after feature."""

    ids: Tensor
    feature_starts: Tensor  # The position of each feature's first id.


class TrackedTBE:
    """A TBE, the numbers of its tables and rows, and what has happened to it since the last sync.

    Attributes:
        tables, own_rows: its tables and rows, numbered over all TBEs.
        no_row: the number after the last row of all TBEs. It stands for an id that trains no row.
        feature_rows: for each feature, the start and end of its table's rows.
        log: the ids of its backward passes that have not been turned into rows yet.
        always_frozen: its tables that were frozen at every update. None before the first update.
        has_unexpected_pass: whether it had a backward pass that `ExpectedRows` did not cover.
        has_local_update: whether it applied a gradient that was not averaged over the replicas.
    """

    def __init__(
        self, tbe: ShardedTBE, first_table: int, row_offsets: list[int], device: torch.device
    ) -> None:
        self.tbe = tbe
        self.tables = range(first_table, first_table + len(tbe.table_names))
        self.own_rows = range(row_offsets[self.tables.start], row_offsets[self.tables.stop])
        self.no_row = row_offsets[-1]
        self.feature_rows = spans = [
            (row_offsets[first_table + table], row_offsets[first_table + table + 1])
            for table in tbe.feature_tables
        ]
        self._first_rows = torch.tensor([start for start, _ in spans], device=device)
        self._sizes = torch.tensor([end - start for start, end in spans], device=device)
        self.log: list[FeatureIds] = []
        self.always_frozen: frozenset[int] | None = None
        self.has_unexpected_pass = False
        self.has_local_update = False
        self.find_buffers()

    @property
    def gradient_to_average(self) -> HeldGradient | None:
        """The TBE's held gradient, or None if the replicas average its weights instead."""
        held = held_gradient(self.tbe.module)
        return held if held is not None and held.average is not None else None

    def find_buffers(self) -> None:
        """Find the buffers of the weights and optimizer states, and start watching for writes."""
        views = itertools.chain.from_iterable(self.tbe.tensors())
        self._buffers = list({storage_id(view): view for view in views}.values())
        self.accept_writes()

    def accept_writes(self) -> None:
        self._write_counts = [write_count(buffer) for buffer in self._buffers]

    def was_written(self) -> bool:
        """Whether torch has changed a buffer in place since `accept_writes`."""
        return self._write_counts != [write_count(buffer) for buffer in self._buffers]

    def rows(self, calls: list[FeatureIds], skip_tables: frozenset[int] = frozenset()) -> Tensor:
        """Return the row that each id trains, without waiting for the device.

        Ids of `skip_tables`, which are numbered within the TBE, give `no_row`.
        """
        ids = torch.cat([call.ids for call in calls]) if len(calls) > 1 else calls[0].ids
        if len(self.tables) == 1:
            sizes, first_rows = self._sizes[:1], self._first_rows[:1]
        else:
            sizes, first_rows = self._table_of_each_id(calls, ids)
        rows = self._trained_rows(ids.long(), sizes, first_rows)
        for table in skip_tables:
            start, end = self.feature_rows[self.tbe.feature_tables.index(table)]
            rows.masked_fill_((rows >= start) & (rows < end), self.no_row)
        return rows

    def held_rows(self, held: HeldGradient) -> Tensor:
        """Return the row of each id in the TBE's held gradient."""
        rows = held.rows()
        return torch.where(rows < len(self.own_rows), rows + self.own_rows.start, self.no_row)

    def mark_by_feature(self, marks: Tensor, call: FeatureIds) -> None:
        """Set `marks[self.rows([call])]` one feature at a time, which suits many ids on a CPU."""
        by_feature = call.ids.long().tensor_split(call.feature_starts[1:].tolist())
        for ids, (start, end) in zip(by_feature, self.feature_rows, strict=True):
            if ids.numel() == 0:
                continue
            lowest, highest = map(int, ids.aminmax())
            if lowest >= 0 and highest < end - start:
                marks[start:end].index_fill_(0, ids, True)
            else:
                marks.index_fill_(0, self._trained_rows(ids, end - start, start), True)

    def _trained_rows(self, ids: Tensor, sizes: Tensor | int, first_rows: Tensor | int) -> Tensor:
        if self.tbe.skips_out_of_range_ids:
            return torch.where((ids >= 0) & (ids < sizes), ids + first_rows, self.no_row)
        # FBGEMM trains row 0 of the table for an out-of-range id, and the row before it for -1.
        rows = torch.where((ids >= -1) & (ids < sizes), ids, 0).add_(first_rows)
        return rows.clamp_(0, self.no_row - 1)

    def _table_of_each_id(self, calls: list[FeatureIds], ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the size and the first row of each id's table. `ids` joins those of `calls`."""
        starts, sizes, first_rows = calls[0].feature_starts, self._sizes, self._first_rows
        if len(calls) > 1:
            call_starts = itertools.accumulate((call.ids.numel() for call in calls), initial=0)
            shifts = torch.tensor(list(call_starts)[:-1]).to(ids.device, non_blocking=True)
            starts = torch.stack([call.feature_starts for call in calls]) + shifts[:, None]
            sizes, first_rows = sizes.repeat(len(calls)), first_rows.repeat(len(calls))
        positions = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
        feature = torch.bucketize(positions, starts.view(-1)[1:].int(), right=True, out_int32=True)
        return sizes.index_select(0, feature), first_rows.index_select(0, feature)


class ExpectedRows:
    """The rows of steps whose ids recsys-pipeline announced before it ran them.

    They are computed on a side stream that never waits for a step, so a sync that needs only these
    rows does not wait for the step either.

    Attributes:
        passes: how many steps were announced for each TBE since the last sync.
    """

    def __init__(
        self,
        tbes: list[TrackedTBE],
        device: torch.device,
        on_update: Callable[[TrackedTBE], None],
    ) -> None:
        """`on_update` is called for each announced TBE at the end of its step."""
        self._tbes, self._device, self._on_update = tbes, device, on_update
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        # During a step, the TBEs whose ids are known, each with its sharded module.
        self._covered: dict[TrackedTBE, nn.Module] | None = None
        self.clear()

    def clear(self) -> None:
        self.passes: Counter[TrackedTBE] = Counter()
        self._rows: dict[TrackedTBE, list[Tensor]] = {}
        self._count, self._max_count = 0, _MAX_EXPECTED_ROWS

    @property
    def is_in_step(self) -> bool:
        return self._covered is not None

    def covers(self, tracked: TrackedTBE) -> bool:
        """Whether the ids that the TBE receives in the running step are known."""
        return tracked in (self._covered or ())

    def rows_of(self, tbes: Iterable[TrackedTBE]) -> list[Tensor]:
        return [rows for tracked in tbes for rows in self._rows.get(tracked, ())]

    @contextlib.contextmanager
    def expecting(
        self, lookups: DistributedIds, ready: torch.cuda.Event | None
    ) -> Iterator[Withdraw]:
        """Record the rows of the step that runs inside. See `contracts.EarlySync`."""
        this_step = []
        # The step waits for the side stream, since the model may overwrite its ids or free them.
        with self.side_stream(ready):
            self._remove_duplicates()
            for (module, received), tracked in itertools.product(lookups, self._tbes):
                if found := tracked.tbe.ids_in(module, received):
                    ids, counts = found
                    starts = torch.tensor([0, *itertools.accumulate(counts[:-1])], device="cpu")
                    call = FeatureIds(ids, starts.to(self._device, non_blocking=True))
                    rows = tracked.rows([call], skip_tables=tracked.tbe.frozen_tables)
                    this_step.append((module, tracked, rows))
        self._covered = {tracked: module for module, tracked, _ in this_step}
        try:
            yield self._withdraw
        finally:
            for _, tracked, rows in this_step:
                self._on_update(tracked)
                self.passes[tracked] += 1
                self._rows.setdefault(tracked, []).append(rows)
                self._count += len(rows)
            self._covered = None

    @contextlib.contextmanager
    def side_stream(self, ready: torch.cuda.Event | None = None) -> Iterator[None]:
        """Run the block on the side stream, after `ready`. The current stream then waits for it."""
        if self._stream is None:
            yield
            return
        if ready is not None:
            self._stream.wait_event(ready)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _withdraw(self, module: nn.Module) -> None:
        """Have the module's backward log its ids. Its expected rows stay: extra ones do no harm."""
        covered = self._covered or {}
        self._covered = {tbe: owner for tbe, owner in covered.items() if owner is not module}

    def _remove_duplicates(self) -> None:
        if self._count > self._max_count:
            self._rows = {tbe: [torch.cat(parts).unique()] for tbe, parts in self._rows.items()}
            self._count = sum(len(rows) for [rows] in self._rows.values())
            self._max_count = max(_MAX_EXPECTED_ROWS, 2 * self._count)
