"""Record which rows of a rank's tables have changed since the last sync."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recsys_sharding._adapters import autograd, storage
from recsys_sharding._adapters.kernel import Kernel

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


@dataclass
class _Lookup:
    ids: Tensor
    feature_starts: Tensor  # where each feature's ids begin


class _ReplayableHook(functools.partial[None]):
    is_replayable = True  # recsys-pipeline may put it in a CUDA graph.


class _Watch:
    """One kernel's features, logged lookups and write counts."""

    def __init__(self, kernel: Kernel, first_table: int, bounds: list[int], device: Any) -> None:
        self.kernel = kernel
        self.tables = range(first_table, first_table + len(kernel.table_names))
        self.features = [
            (bounds[first_table + table], bounds[first_table + table + 1])
            for table in kernel.feature_tables
        ]
        self.first_rows = torch.tensor([start for start, _ in self.features], device=device)
        self.sizes = torch.tensor([end - start for start, end in self.features], device=device)
        self.log: list[_Lookup] = []
        self.spared: frozenset[int] | None = None  # Frozen at every update since the last sync.
        self.find_buffers()

    def find_buffers(self) -> None:
        views = itertools.chain.from_iterable(self.kernel.tensors())
        self._buffers = list({storage.storage_id(view): view for view in views}.values())
        self.accept_writes()

    def accept_writes(self) -> None:
        self._write_counts = [storage.write_count(buffer) for buffer in self._buffers]

    def was_written(self) -> bool:
        return self._write_counts != [storage.write_count(buffer) for buffer in self._buffers]


class TouchedRows:
    """Numbers the rows of the kernels' tables end to end, and records those that change.

    Ids are recorded in backward, which is when rows change. Any other write that torch sees, such
    as a loaded checkpoint, makes the kernel's tables count as changed whole.
    """

    def __init__(
        self,
        kernels: list[Kernel],
        device: torch.device,
        record_ids: bool,
        on_drift: Callable[[], None],
    ) -> None:
        """`on_drift` is called at each update that moves the replicas' weights apart."""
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
        self._watches = []
        first_table = 0
        for kernel in kernels:
            watch = _Watch(kernel, first_table, self.bounds, device)
            hook = _ReplayableHook(self._after_forward, watch, record_ids and kernel.is_fused)
            kernel.module.register_forward_hook(hook, with_kwargs=True)
            self._watches.append(watch)
            first_table = watch.tables.stop

    def mark_whole(self, tables: Any = None) -> None:
        """Count the given tables, or all, as changed in every row."""
        self._whole_tables.update(range(len(self.bounds) - 1) if tables is None else tables)

    def follow_new_buffers(self) -> None:
        for watch in self._watches:
            watch.find_buffers()
        self.mark_whole()

    def take(self) -> tuple[Tensor, set[int]]:
        """Return and forget the changed rows, ascending, and the tables that changed whole."""
        for watch in self._watches:
            if watch.was_written() or not (self._record_ids and watch.kernel.is_fused):
                self.mark_whole(watch.tables)
        spared = [watch.tables[table] for watch in self._watches for table in watch.spared or ()]
        if len(self._whole_tables) == len(self.bounds) - 1:
            rows = self._mask.new_empty(0, dtype=torch.int64)
        elif spared or self._mask_in_use or self._logged_ids * _SORT_COST >= len(self._mask):
            self._move_log_to_mask()
            for table in spared:
                self._mask[self.bounds[table] : self.bounds[table + 1]] = False
            if self._mask.is_cpu:
                self._set_crowded_tables_aside()
            rows = self._mask.nonzero().squeeze(1)
        else:
            logged = [self._rows(watch, watch.log) for watch in self._watches if watch.log]
            rows = torch.cat(logged or [self._mask.new_empty(0, dtype=torch.int64)]).unique()
            rows = rows[rows < len(self._mask)]
        whole_tables = self._whole_tables
        self.forget()
        return rows, whole_tables

    def forget(self) -> None:
        """Take the tables as they are now to be the same on every replica."""
        if self._mask_in_use:
            self._mask.zero_()
        for watch in self._watches:
            watch.log.clear()
            watch.accept_writes()
            if not self._in_a_graph:
                watch.spared = None
        self._whole_tables = set()
        self._logged_ids = self._logged_lookups = 0
        self._mask_in_use = self.trained = self._in_a_graph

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
        self, watch: _Watch, record: bool, _module: Any, args: Any, kwargs: Any, output: Tensor
    ) -> None:
        if output.grad_fn is None:
            return
        inputs = None
        if record:
            names = ("indices", "offsets", "weights", "grads", "batch_size_per_feature_per_rank")
            given = dict(zip(names, args, strict=False)) | kwargs
            inputs = [given["indices"], given["offsets"], given.get(names[-1])]
        output.grad_fn.register_prehook(functools.partial(self._before_update, watch, inputs))

    def _before_update(self, watch: _Watch, inputs: list[Any] | None, _gradients: Any) -> None:
        self.trained = True
        frozen = watch.kernel.frozen_tables
        watch.spared = frozen if watch.spared is None else watch.spared & frozen
        if len(frozen) < len(watch.tables) and not watch.kernel.is_fully_sharded:
            self._on_drift()
        capturing = self._mask.is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing:
            # A replay runs no Python, so from now on any moment may follow an update.
            self._in_a_graph = self._mask_in_use = True
        if inputs is None:
            return
        if watch.was_written():
            self.mark_whole(watch.tables)
        # A kernel written in torch counts as a writer too, but its rows are the ones logged here.
        autograd.after_backward(watch.accept_writes)
        ids, offsets, batch_sizes = inputs
        if ids.numel() == 0 or offsets.numel() < 2:
            return
        if batch_sizes is None:
            starts = offsets[: -1 : (offsets.numel() - 1) // len(watch.features)].clone()
        else:
            starts = offsets[list(itertools.accumulate(map(sum, batch_sizes[:-1]), initial=0))]
        if capturing:
            self._marks.index_fill_(0, self._rows(watch, [_Lookup(ids, starts)]), True)
            return
        self._logged_ids += ids.numel()
        self._logged_lookups += 1
        most_ids = _LOG_IDS_ON_CPU if ids.is_cpu else _LOG_IDS
        full = self._logged_ids >= most_ids or self._logged_lookups >= _LOG_LOOKUPS
        # Ids that stay in the log are copied, since the caller may reuse its buffer.
        watch.log.append(_Lookup(ids if full else ids.clone(), starts))
        if full:
            self._move_log_to_mask()

    def _move_log_to_mask(self) -> None:
        self._mask_in_use = True
        for watch in self._watches:
            count = sum(lookup.ids.numel() for lookup in watch.log)
            if self._mask.is_cpu and count >= _IDS_TO_SLICE * len(watch.log) * len(watch.features):
                for lookup in watch.log:
                    _mark_by_feature(self._mask, watch, lookup)
            elif watch.log:
                self._marks.index_fill_(0, self._rows(watch, watch.log), True)
            watch.log.clear()
        self._logged_ids = self._logged_lookups = 0

    def _rows(self, watch: _Watch, lookups: list[_Lookup]) -> Tensor:
        ids = torch.cat([lookup.ids for lookup in lookups]) if lookups[1:] else lookups[0].ids
        rows = _rows(watch, lookups, ids).clamp_(0, self.bounds[-1] - 1)
        return rows.masked_fill_(ids == -1, self.bounds[-1]) if watch.kernel.skips_padding else rows


def _trained_rows(ids: Tensor, sizes: Any, first_rows: Any) -> Tensor:
    """Out-of-range ids train a table's row 0, except that FBGEMM lets -1 reach the row before."""
    return torch.where((ids < sizes) & (ids >= -1), ids, 0).add_(first_rows)


def _rows(watch: _Watch, lookups: list[_Lookup], ids: Tensor) -> Tensor:
    """The row of each of the lookups' joined `ids`, without waiting for the device."""
    starts = lookups[0].feature_starts
    sizes, first_rows = watch.sizes, watch.first_rows
    if len(lookups) > 1:
        positions = itertools.accumulate((lookup.ids.numel() for lookup in lookups), initial=0)
        shifts = torch.tensor(list(positions)[:-1]).to(ids.device, non_blocking=True)
        starts = torch.stack([lookup.feature_starts for lookup in lookups]) + shifts[:, None]
        sizes, first_rows = sizes.repeat(len(lookups)), first_rows.repeat(len(lookups))
    if len(watch.tables) == 1:
        start, end = watch.features[0]
        return _trained_rows(ids.long(), end - start, start)
    every_position = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
    feature = torch.bucketize(every_position, starts.view(-1)[1:].int(), right=True, out_int32=True)
    return _trained_rows(
        ids.long(), sizes.index_select(0, feature), first_rows.index_select(0, feature)
    )


def _mark_by_feature(mask: Tensor, watch: _Watch, lookup: _Lookup) -> None:
    parts = lookup.ids.long().tensor_split(lookup.feature_starts[1:].tolist())
    for ids, (start, end) in zip(parts, watch.features, strict=True):
        if ids.numel() == 0:
            continue
        lowest, highest = map(int, ids.aminmax())
        if lowest >= 0 and highest < end - start:
            mask[start:end].index_fill_(0, ids, True)
        else:
            real = ids[ids != -1] if watch.kernel.skips_padding else ids
            rows = _trained_rows(real, end - start, start)
            mask.index_fill_(0, rows.clamp_(0, len(mask) - 1), True)
