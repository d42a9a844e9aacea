"""Record which rows of a rank's tables have changed since the last sync."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from recsys_sharding._adapters import torch_core
from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._common.contracts import held_gradient
from recsys_sharding._sync.expected import ExpectedRows
from recsys_sharding._sync.watch import Lookup, Watch

# A step only copies its ids to a log. Turning ids into rows takes a dozen launches however few
# there are, so that waits for the sync, or for the log to reach one of these sizes.
_LOG_IDS = 2**20
_LOG_IDS_ON_CPU = 2**17  # Here the cost is in the ids, and a long log would slow the sync.
_LOG_LOOKUPS = 1024
# Sorting an id costs about as much as scanning this many bytes of the mask.
_SORT_COST = 64
# From this many ids a feature, the CPU is faster slicing by feature than searching for each id's.
_IDS_TO_SLICE = 1024
# A chosen row is copied out and back as well as sent, so it costs about two rows sent in place.
PACKING_COST = 2


class _ReplayableHook(functools.partial[None]):
    is_replayable = True  # recsys-pipeline may put it in a CUDA graph.


class TouchedRows:
    """Numbers the rows of the kernels' tables end to end, and records those that change.

    Ids are recorded in backward, which is when rows change, unless they are `expected`. Any other
    write that torch sees, such as a loaded checkpoint, makes the kernel's tables change whole. A
    kernel that holds its gradient until the sync knows its rows, and needs no record.
    """

    def __init__(
        self,
        kernels: list[ShardedTBE],
        device: torch.device,
        record_ids: bool,
        on_drift: Callable[[], None],
    ) -> None:
        """`on_drift` is called at each backward pass that leaves work for a sync."""
        self._on_drift = on_drift
        sizes = [table[0].shape[0] for kernel in kernels for table in kernel.tensors()]
        self.bounds = list(itertools.accumulate(sizes, initial=0))
        self.trained = False
        self._record_ids = record_ids = record_ids and self.bounds[-1] > 0
        self._in_a_graph = False
        # Padding marks the one entry past the mask.
        self._marks = torch.zeros(self.bounds[-1] * record_ids + 1, dtype=torch.bool, device=device)
        self._mask = self._marks[:-1]
        self._mask_in_use = False
        self._whole_tables: set[int] = set()
        self._logged_ids = self._logged_lookups = 0
        self.watches = []
        first_table = 0
        for kernel in kernels:
            watch = Watch(kernel, first_table, self.bounds, device)
            hook = _ReplayableHook(self._after_forward, watch, record_ids and kernel.is_fused)
            kernel.module.register_forward_hook(hook, with_kwargs=True)
            self.watches.append(watch)
            first_table = watch.tables.stop
        self.expected = ExpectedRows(self.watches, device, record_ids, self._note_update)

    @property
    def are_all_expected(self) -> bool:
        """Whether `take` would read nothing that the steps themselves have written."""
        return bool(self.expected.passes) and not (self._mask_in_use or self._logged_ids)

    def mark_whole(self, tables: Any = None) -> None:
        """Count the given tables, or all, as changed in every row."""
        self._whole_tables.update(range(len(self.bounds) - 1) if tables is None else tables)

    def distrust_expected_rows(self) -> None:
        """After a sync inside a step, that step's expected rows no longer tell its passes apart."""
        for watch in self.watches:
            watch.has_unexpected_pass |= self.expected.is_in_a_step

    def follow_new_buffers(self) -> None:
        for watch in self.watches:
            watch.find_buffers()
        self.mark_whole()

    def take(self) -> tuple[Tensor, set[int]]:
        """Return and forget the changed rows, ascending, and the tables that changed whole."""
        whole_tables = self._find_whole_tables()
        early = self.expected.rows_of(watch for watch in self.watches if watch.has_drifted)
        ids = self._logged_ids + sum(map(len, early))
        spared = [watch.tables[table] for watch in self.watches for table in watch.spared or ()]
        if len(whole_tables) == len(self.bounds) - 1 or not (ids or self._mask_in_use):
            rows = self._mask.new_empty(0, dtype=torch.int64)
        elif spared or self._mask_in_use or ids * _SORT_COST >= len(self._mask):
            self._move_log_to_mask()
            for part in early:
                self._marks.index_fill_(0, part, True)
            for table in spared:
                self._mask[self.bounds[table] : self.bounds[table + 1]] = False
            if self._mask.is_cpu:
                self._set_crowded_tables_aside()
            rows = self._mask.nonzero().squeeze(1)
        else:
            logged = [watch.rows(watch.log) for watch in self.watches if watch.log]
            rows = self.distinct_among([*logged, *early])
        self.forget()
        return rows, whole_tables

    def _find_whole_tables(self) -> set[int]:
        for watch in self.watches:
            is_tracked = self._record_ids and watch.kernel.is_fused
            was_switched = watch.has_drifted and watch.averaged_gradient  # By a late `accelerate`.
            if watch.was_written() or was_switched or not is_tracked:
                self.mark_whole(watch.tables)
        return self._whole_tables

    def keep_held_rows(self) -> None:
        """A deferred update that is yet to be applied will change its rows after this sync."""
        for watch in self.watches:
            held = held_gradient(watch.kernel.module)
            if held and held.average is None and held.passes and not held.is_applied:
                self.trained = True
                if self._record_ids:
                    self._mask_in_use = True
                    self._marks.index_fill_(0, watch.held_rows(held), True)

    def forget(self) -> None:
        """Take the tables as they are now to be the same on every replica."""
        if self._mask_in_use:
            self._mask.zero_()
        for watch in self.watches:
            watch.log.clear()
            watch.accept_writes()
            watch.has_unexpected_pass = watch.has_drifted = False
            if not self._in_a_graph:
                watch.spared = None
        self.expected.clear()
        self._whole_tables = set()
        self._logged_ids = self._logged_lookups = 0
        self._mask_in_use = self.trained = self._in_a_graph

    def distinct_among(self, parts: list[Tensor]) -> Tensor:
        """Ascending, and without the number that stands for no row."""
        rows = torch.cat(parts or [self._mask.new_empty(0, dtype=torch.int64)]).unique()
        return rows[rows < self.bounds[-1]]

    def distinct(self, rows: Tensor) -> Tensor:
        """The distinct `rows`, ascending. It borrows the mask, so call it right after `take`."""
        if rows.numel() * _SORT_COST < len(self._mask):
            return rows.unique()
        found = self._mask.index_fill_(0, rows, True).nonzero().squeeze(1)
        self._mask.zero_()
        return found

    def _set_crowded_tables_aside(self) -> None:
        """Tables that will go whole need no list of rows, which is slow to make on the CPU."""
        for table, (start, end) in enumerate(itertools.pairwise(self.bounds)):
            marks = self._mask[start:end]
            if int(marks.count_nonzero()) * PACKING_COST > end - start:
                self._whole_tables.add(table)
                marks.zero_()

    def _after_forward(
        self, watch: Watch, record: bool, _module: Any, args: Any, kwargs: Any, output: Tensor
    ) -> None:
        if output.grad_fn is None:
            return
        inputs = None
        if record and not watch.averaged_gradient:
            names = ("indices", "offsets", "weights", "grads", "batch_size_per_feature_per_rank")
            given = dict(zip(names, args, strict=False)) | kwargs
            inputs = [given["indices"], given["offsets"], given.get(names[-1])]
        output.grad_fn.register_prehook(functools.partial(self._before_update, watch, inputs))

    def _note_update(self, watch: Watch) -> None:
        if watch.averaged_gradient:
            return
        self.trained = watch.has_drifted = True
        frozen = watch.kernel.frozen_tables
        watch.spared = frozen if watch.spared is None else watch.spared & frozen

    def _before_update(self, watch: Watch, inputs: list[Any] | None, _gradients: Any) -> None:
        self._note_update(watch)
        kernel, is_expected = watch.kernel, self.expected.covers(watch)
        watch.has_unexpected_pass |= not is_expected
        trains = len(kernel.frozen_tables) < len(watch.tables)
        if trains and not (is_expected or kernel.is_fully_sharded):  # The pipeline always syncs.
            self._on_drift()
        capturing = self._mask.is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing and not is_expected and not watch.averaged_gradient:
            # A replay runs no Python, so from now on any moment may follow an update.
            self._in_a_graph = self._mask_in_use = True
        if inputs is None:
            return
        if watch.was_written():
            self.mark_whole(watch.tables)
        # A kernel written in torch counts as a writer too, but its rows are the ones logged here.
        torch_core.after_backward(watch.accept_writes)
        ids, offsets, batch_sizes = inputs
        if is_expected or ids.numel() == 0 or offsets.numel() < 2:
            return
        if batch_sizes is None:
            starts = offsets[: -1 : (offsets.numel() - 1) // len(watch.features)].clone()
        else:
            starts = offsets[list(itertools.accumulate(map(sum, batch_sizes[:-1]), initial=0))]
        if capturing:
            self._marks.index_fill_(0, watch.rows([Lookup(ids, starts)]), True)
            return
        self._logged_ids += ids.numel()
        self._logged_lookups += 1
        most_ids = _LOG_IDS_ON_CPU if ids.is_cpu else _LOG_IDS
        full = self._logged_ids >= most_ids or self._logged_lookups >= _LOG_LOOKUPS
        # Ids that stay in the log are copied, since the caller may reuse its buffer.
        watch.log.append(Lookup(ids if full else ids.clone(), starts))
        if full:
            self._move_log_to_mask()

    def _move_log_to_mask(self) -> None:
        self._mask_in_use = True
        for watch in self.watches:
            count = sum(lookup.ids.numel() for lookup in watch.log)
            if self._mask.is_cpu and count >= _IDS_TO_SLICE * len(watch.log) * len(watch.features):
                for lookup in watch.log:
                    watch.mark_by_feature(self._marks, lookup)
            elif watch.log:
                self._marks.index_fill_(0, watch.rows(watch.log), True)
            watch.log.clear()
        self._logged_ids = self._logged_lookups = 0
