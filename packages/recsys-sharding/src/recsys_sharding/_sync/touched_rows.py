"""Record which rows of a rank's tables have changed since the last sync."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._adapters.torch_core import after_backward
from recsys_sharding._common.contracts import dynamic_rows, held_gradient
from recsys_sharding._sync.tracking import ExpectedRows, FeatureIds, TrackedTBE

# A step only copies its ids to a log. Turning ids into rows takes a dozen launches however few
# there are, so that waits for the sync, or for the log to reach one of these sizes.
_MAX_LOGGED_IDS = 2**20
_MAX_LOGGED_IDS_ON_CPU = 2**17  # Here the cost grows with the ids, so a long log slows the sync.
_MAX_LOGGED_CALLS = 1024
# Sorting an id costs about as much as scanning this many bytes of the mask.
_SORT_COST = 64
# From this many ids a feature, a CPU slices the ids by feature faster than it searches for each.
_MIN_IDS_TO_SLICE = 1024
# A selected row is copied out and back as well as sent, so it costs about two rows sent in place.
PACKING_COST = 2

_FORWARD_ARGUMENTS = ("indices", "offsets", "weights", "grads", "batch_size_per_feature_per_rank")


class _ReplayableHook(functools.partial[None]):
    is_replayable = True  # See `contracts.ReplayableHook`.


class _ForwardInputs(NamedTuple):
    ids: Tensor
    offsets: Tensor
    batch_sizes: list[list[int]] | None  # Per feature and rank, if they vary.


class TouchedRows:
    """Records the rows of some TBEs that change between syncs.

    Fused TBEs update their rows in backward, so a hook logs the ids there, unless they are in
    `expected` already. A long log is folded into a mask with a byte for each row. Any other write
    that torch sees, such as loading a checkpoint, marks all of the TBE's tables as fully changed.
    A TBE that holds its gradient until the sync knows its own rows, and needs no record.

    Attributes:
        row_offsets: the number of each table's first row, and then the count of all rows.
        table_sizes: each table's count of rows.
        has_trained: whether a TBE may have applied a gradient of its own since the last sync.
    """

    def __init__(
        self,
        tbes: list[ShardedTBE],
        device: torch.device,
        record_ids: bool,
        on_backward: Callable[[], None],
    ) -> None:
        """Hook into `tbes`.

        Args:
            tbes: the TBEs, whose order numbers the tables and rows.
            device: where their ids arrive.
            record_ids: if False, every table always counts as fully changed.
            on_backward: called at each backward pass that the program must follow with a sync.
        """
        self._on_backward = on_backward
        self.table_sizes = [len(weights) for tbe in tbes for weights, *_ in tbe.tensors()]
        self.row_offsets = list(itertools.accumulate(self.table_sizes, initial=0))
        self.has_trained = False
        rows = self.row_offsets[-1]
        self._record_ids = record_ids = record_ids and rows > 0
        self._is_captured = False
        # `_marks` is the mask and one more entry, which ids that train no row set.
        self._marks = torch.zeros(rows * record_ids + 1, dtype=torch.bool, device=device)
        self._mask = self._marks[:-1]
        self._mask_in_use = False
        self._full_tables: set[int] = set()
        self._logged_ids = self._logged_calls = 0
        self.tbes: list[TrackedTBE] = []
        first_table = 0
        for tbe in tbes:
            tracked = TrackedTBE(tbe, first_table, self.row_offsets, device)
            hook = _ReplayableHook(self._after_forward, tracked, record_ids and tbe.is_fused)
            tbe.module.register_forward_hook(hook, with_kwargs=True)
            self.tbes.append(tracked)
            first_table = tracked.tables.stop
        recorded = [tracked for tracked in self.tbes if record_ids and tracked.tbe.is_fused]
        self.expected = ExpectedRows(recorded, device, self._note_update)

    @property
    def are_all_expected(self) -> bool:
        """Whether `take` needs only the expected rows, and so need not wait for a step."""
        return bool(self.expected.passes) and not (self._mask_in_use or self._logged_ids)

    def mark_full(self, tables: Iterable[int] | None = None) -> None:
        """Count every row of `tables` as changed. The default is all tables."""
        self._full_tables.update(range(len(self.table_sizes)) if tables is None else tables)

    def distrust_expected_rows(self) -> None:
        """Call after a sync inside a step: its expected rows cover passes before and after it."""
        for tracked in self.tbes:
            tracked.has_unexpected_pass |= self.expected.is_in_step

    def follow_new_buffers(self) -> None:
        """Call after a TBE's weights have moved to another buffer."""
        for tracked in self.tbes:
            tracked.find_buffers()
        self.mark_full()

    def take(self) -> tuple[Tensor, set[int]]:
        """Return the changed rows, ascending, and the fully changed tables. Clears the record."""
        full_tables = self._find_full_tables()
        expected = self.expected.rows_of(t for t in self.tbes if t.has_local_update)
        ids = self._logged_ids + sum(map(len, expected))
        frozen = [t.tables[table] for t in self.tbes for table in t.always_frozen or ()]
        if len(full_tables) == len(self.table_sizes) or not (ids or self._mask_in_use):
            rows = self._mask.new_empty(0, dtype=torch.int64)
        elif frozen or self._mask_in_use or ids * _SORT_COST >= len(self._mask):
            self._move_log_to_mask()
            for part in expected:
                self._marks.index_fill_(0, part, True)
            for table in frozen:
                self._mask[self.row_offsets[table] : self.row_offsets[table + 1]] = False
            if self._mask.is_cpu:
                self._move_crowded_tables_to(full_tables)
            rows = self._mask.nonzero().squeeze(1)
        else:
            logged = [tracked.rows(tracked.log) for tracked in self.tbes if tracked.log]
            rows = self.union_of([*logged, *expected])
        self.clear()
        return rows, full_tables

    def mark_deferred_rows(self) -> None:
        """Record the rows of deferred updates that will only be applied after this sync."""
        for tracked in self.tbes:
            held = held_gradient(tracked.tbe.module)
            if held and held.average is None and held.passes and not held.is_applied:
                self.has_trained = True
                if self._record_ids:
                    self._mask_in_use = True
                    self._marks.index_fill_(0, tracked.held_rows(held), True)

    def clear(self) -> None:
        """Clear the record, taking the tables as they are now to be equal on all replicas."""
        if self._mask_in_use:
            self._mask.zero_()
        for tracked in self.tbes:
            tracked.log.clear()
            tracked.accept_writes()
            tracked.has_unexpected_pass = tracked.has_local_update = False
            if not self._is_captured:
                tracked.always_frozen = None
        self.expected.clear()
        self._full_tables = set()
        self._logged_ids = self._logged_calls = 0
        self._mask_in_use = self.has_trained = self._is_captured

    def union_of(self, parts: list[Tensor]) -> Tensor:
        """Return the distinct rows of `parts`, ascending, without `no_row`."""
        rows = torch.cat(parts or [self._mask.new_empty(0, dtype=torch.int64)]).unique()
        return rows[rows < self.row_offsets[-1]]

    def distinct(self, rows: Tensor) -> Tensor:
        """Return the distinct `rows`, ascending. Call it right after `take`: it uses the mask."""
        if rows.numel() * _SORT_COST < len(self._mask):
            return rows.unique()
        found = self._mask.index_fill_(0, rows, True).nonzero().squeeze(1)
        self._mask.zero_()
        return found

    def _find_full_tables(self) -> set[int]:
        for tracked in self.tbes:
            is_recorded = self._record_ids and tracked.tbe.is_fused
            # It trained on FBGEMM, and then `accelerate` switched it to averaging gradients.
            was_switched = tracked.has_local_update and tracked.gradient_to_average
            if tracked.was_written() or was_switched or not is_recorded:
                self.mark_full(tracked.tables)
        return self._full_tables

    def _move_crowded_tables_to(self, full_tables: set[int]) -> None:
        """Unmark the tables that will be sent in full, since listing rows is slow on a CPU."""
        for table, (start, end) in enumerate(itertools.pairwise(self.row_offsets)):
            marks = self._mask[start:end]
            if int(marks.count_nonzero()) * PACKING_COST > end - start:
                full_tables.add(table)
                marks.zero_()

    def _after_forward(
        self,
        tracked: TrackedTBE,
        record_ids: bool,
        _module: nn.Module,
        args: tuple[object, ...],
        kwargs: dict[str, Any],
        output: Tensor,
    ) -> None:
        if output.grad_fn is None:
            return
        inputs = None
        if record_ids and not tracked.gradient_to_average:
            given: dict[str, Any] = dict(zip(_FORWARD_ARGUMENTS, args, strict=False)) | kwargs
            batch_sizes = given.get("batch_size_per_feature_per_rank")
            maps = dynamic_rows(tracked.tbe.module)
            ids = given["indices"] if maps is None else maps.latest_rows()
            inputs = _ForwardInputs(ids, given["offsets"], batch_sizes)
        output.grad_fn.register_prehook(functools.partial(self._before_backward, tracked, inputs))

    def _note_update(self, tracked: TrackedTBE) -> None:
        if tracked.gradient_to_average:
            return
        self.has_trained = tracked.has_local_update = True
        frozen, so_far = tracked.tbe.frozen_tables, tracked.always_frozen
        tracked.always_frozen = frozen if so_far is None else so_far & frozen

    def _before_backward(
        self, tracked: TrackedTBE, inputs: _ForwardInputs | None, _gradients: object
    ) -> None:
        self._note_update(tracked)
        tbe, is_expected = tracked.tbe, self.expected.covers(tracked)
        tracked.has_unexpected_pass |= not is_expected
        trains = len(tbe.frozen_tables) < len(tracked.tables)
        # The pipeline syncs by itself, and fully sharded tables are averaged at every forward.
        if trains and not (is_expected or tbe.is_fully_sharded):
            self._on_backward()
        capturing = self._mask.is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing and not is_expected and not tracked.gradient_to_average:
            # A replay runs no Python, so from now on the tables may have been updated at any time.
            self._is_captured = self._mask_in_use = True
        if inputs is None:
            return
        if tracked.was_written():
            self.mark_full(tracked.tables)
        # A backward written in torch raises the write counts, but only for the rows logged here.
        after_backward(tracked.accept_writes)
        if not is_expected:
            self._log(tracked, inputs, capturing)

    def _log(self, tracked: TrackedTBE, inputs: _ForwardInputs, capturing: bool) -> None:
        ids, offsets, batch_sizes = inputs
        if ids.numel() == 0 or offsets.numel() < 2:
            return
        if batch_sizes is None:
            starts = offsets[: -1 : (offsets.numel() - 1) // len(tracked.feature_rows)].clone()
        else:
            starts = offsets[list(itertools.accumulate(map(sum, batch_sizes[:-1]), initial=0))]
        if capturing:  # A replay cannot append to the log, but it can set the mask.
            self._marks.index_fill_(0, tracked.rows([FeatureIds(ids, starts)]), True)
            return
        self._logged_ids += ids.numel()
        self._logged_calls += 1
        max_ids = _MAX_LOGGED_IDS_ON_CPU if ids.is_cpu else _MAX_LOGGED_IDS
        is_full = self._logged_ids >= max_ids or self._logged_calls >= _MAX_LOGGED_CALLS
        # Ids that stay in the log are copied, since the caller may reuse its buffer.
        tracked.log.append(FeatureIds(ids if is_full else ids.clone(), starts))
        if is_full:
            self._move_log_to_mask()

    def _move_log_to_mask(self) -> None:
        self._mask_in_use = True
        for tracked in self.tbes:
            log, features = tracked.log, len(tracked.feature_rows)
            ids = sum(call.ids.numel() for call in log)
            if self._mask.is_cpu and ids >= _MIN_IDS_TO_SLICE * len(log) * features:
                for call in log:
                    tracked.mark_by_feature(self._marks, call)
            elif log:
                self._marks.index_fill_(0, tracked.rows(log), True)
            log.clear()
        self._logged_ids = self._logged_calls = 0
