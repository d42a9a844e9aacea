"""Times and id counts of an embedding module, told to any FBGEMM `TBEStatsReporter`.

A reporting step queues its counting and timing on the device and goes on. A later step finds the
results ready and hands them to the reporter, so no step waits.
"""

import atexit
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

_logger = logging.getLogger("recsys_kernels")

_FORWARD_TIME = "tbe.forward_time"
_BACKWARD_TIME = "tbe.backward_time"
_COUNTS = ("tbe.ids", "tbe.distinct_rows", "tbe.out_of_range_ids")
_SIZES = ("tbe.table_bytes", "tbe.optimizer_bytes")
# The reporter interface has no field for a feature, so it travels in the event's name.
_FEATURE_OUT_OF_RANGE = "tbe.feature_out_of_range_ids[{}]"
# Sizes never change. They are repeated only for a sink that was down at the first report.
_REPORTS_PER_SIZE_REPORT = 10


class StepReporter:
    """Counts a module's steps, and measures those that its reporter asks for.

    `feature_table_map` and `feature_names` have one entry per feature, the other sequences one per
    table. Tables of one name are column-wise shards: they see the same ids, so they are reported
    as one table.
    """

    def __init__(
        self,
        reporter: Any,
        *,
        module_id: str,
        table_names: Sequence[str],
        rows: Sequence[int],
        feature_table_map: Sequence[int],
        table_bytes: Sequence[int],
        optimizer_bytes: Sequence[int],
        feature_names: Sequence[str] | None = None,
    ) -> None:
        if len(table_names) != len(rows):
            raise ValueError(f"table_names has {len(table_names)} names for {len(rows)} tables")
        features = range(len(feature_table_map)) if feature_names is None else feature_names
        if len(features) != len(feature_table_map):
            raise ValueError(
                f"feature_names has {len(features)} names for {len(feature_table_map)} features"
            )
        self._reporter = reporter
        self._module_id = module_id
        self._counter = _IdCounter(rows, feature_table_map)
        self._shards: dict[str, list[int]] = {}
        for table, name in enumerate(table_names):
            self._shards.setdefault(name, []).append(table)
        self._sizes = [
            (event, name, sum(sizes[table] for table in shards))
            for name, shards in self._shards.items()
            for event, sizes in zip(_SIZES, (table_bytes, optimizer_bytes), strict=True)
        ]
        self._features = [
            (_FEATURE_OUT_OF_RANGE.format(feature), table_names[table])
            for feature, table in zip(features, feature_table_map, strict=True)
        ]
        self._features_with_bad_ids: dict[tuple[str, str], int] = {}
        # FBGEMM's spelling of "these tables", which reporters already expect.
        names = sorted(self._shards)
        self._all_tables = names[0] if len(names) == 1 else f"<{len(names)} tables>: {names}"
        self._step = 0
        self._reports = 0
        self._has_warned = False
        if reporter is not None:
            feature_events = dict.fromkeys(event for event, _ in self._features)
            for event in (_FORWARD_TIME, _BACKWARD_TIME, *_COUNTS, *_SIZES, *feature_events):
                reporter.register_stats(event)

    def begin(
        self, indices: Tensor, offsets: Tensor, bags_per_feature: Sequence[int]
    ) -> "StepProbe | None":
        """Start a step with the caller's unrepaired tensors. Returns None between reports."""
        self._step += 1
        if _in_flight:
            _deliver(wait=False)
        if self._reporter is None or not self._reporter.should_report(self._step):
            return None
        if indices.device.type not in ("cpu", "cuda"):
            return None
        # Counting needs scratch memory that a nearly full device may not have.
        with self._surviving_failure():
            if indices.is_cuda and hasattr(self._reporter, "before_flush"):
                self._reporter.before_flush(_deliver_all)
            marks = self._counter.launch(indices, offsets, bags_per_feature)
            report = partial(self._report_counts, self._step, marks)
            if indices.is_cuda:
                _in_flight.append((_record_event(indices.device), self, report))
            else:
                report()
        return StepProbe(self, self._step, indices.device)

    def _report_counts(self, step: int, marks: Tensor) -> None:
        per_table, bad_per_feature = self._counter.read(marks)
        amounts: list[tuple[str, str, int]] = []
        for name, shards in self._shards.items():
            counts = max(per_table[table] for table in shards)
            amounts += zip(_COUNTS, (name, name, name), counts, strict=True)
        # A feature stays in the reports after its first bad id, so that a gauge falls back to 0.
        culprits = dict.fromkeys(self._features_with_bad_ids, 0)
        for feature, count in zip(self._features, bad_per_feature, strict=True):
            if count:
                culprits[feature] = count
        self._features_with_bad_ids = culprits
        amounts += [(event, name, count) for (event, name), count in culprits.items()]
        if self._reports % _REPORTS_PER_SIZE_REPORT == 0:
            amounts += self._sizes
        self._reports += 1
        for event, name, amount in amounts:
            self._reporter.report_data_amount(
                iteration_step=step,
                event_name=event,
                data_bytes=amount,
                embedding_id=name,
                tbe_id=self._module_id,
            )

    def _report_time(self, step: int, event: str, milliseconds: float) -> None:
        self._reporter.report_duration(
            iteration_step=step,
            event_name=event,
            duration_ms=milliseconds,
            embedding_id=self._all_tables,
            tbe_id=self._module_id,
        )

    @contextmanager
    def _timing(self, step: int, event: str, device: torch.device) -> Iterator[None]:
        if device.type == "cpu":
            started = time.perf_counter()
            yield
            with self._surviving_failure():
                self._report_time(step, event, (time.perf_counter() - started) * 1e3)
        elif torch.cuda.is_current_stream_capturing():
            yield
        else:
            start = _record_event(device)
            yield
            end = _record_event(device)
            _in_flight.append(
                (end, self, lambda: self._report_time(step, event, start.elapsed_time(end)))
            )

    @contextmanager
    def _surviving_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                _logger.warning(
                    "Embedding statistics of module %r were lost, and training goes on: %r",
                    self._module_id,
                    error,
                )


class StepProbe:
    """Times the two passes of one reporting step."""

    def __init__(self, owner: StepReporter, step: int, device: torch.device) -> None:
        self._owner = owner
        self._step = step
        self._device = device

    def forward(self) -> AbstractContextManager[None]:
        return self._owner._timing(self._step, _FORWARD_TIME, self._device)

    def backward(self) -> AbstractContextManager[None]:
        return self._owner._timing(self._step, _BACKWARD_TIME, self._device)


class _IdCounter:
    """Counts ids, distinct rows and out-of-range ids with one sort and no host synchronisation.

    Each id becomes a key: its row among all tables' rows if it is in range, a key past the last row
    that names its feature if not, and -1 for padding. In the sorted keys every count is a
    difference between two marks, and only the marks are copied to the host.
    """

    def __init__(self, rows: Sequence[int], feature_table_map: Sequence[int]) -> None:
        self._feature_table_map = list(feature_table_map)
        *first_rows, self._total_rows = accumulate(rows, initial=0)
        # Slot 0 holds the ids before the first offset, which no bag reads; feature f is slot f + 1.
        slots = len(feature_table_map) + 1
        limits = [0, *(rows[table] for table in feature_table_map)]
        bases = [0, *(first_rows[table] for table in feature_table_map)]
        marked_keys = [
            *(first + row for first in first_rows for row in (0, 1)),
            *(self._total_rows + slot for slot in range(slots + 1)),
        ]
        self._tables = len(rows)
        self._lengths = [slots, slots, len(marked_keys)]
        # 32-bit keys halve the sort's passes.
        dtype = torch.int32 if self._total_rows + slots < 2**31 else torch.int64
        self._constants = torch.tensor([*limits, *bases, *marked_keys], dtype=dtype, device="cpu")

    def launch(self, indices: Tensor, offsets: Tensor, bags_per_feature: Sequence[int]) -> Tensor:
        """Queue the counting. The host tensor returned is valid once the stream gets this far."""
        device, count = indices.device, indices.numel()
        indices = indices.reshape(-1)
        limits, bases, marked_keys = _upload(self._constants, device).split(self._lengths)
        narrow = count < 2**31 - 1
        position_type = torch.int32 if narrow else torch.int64
        starts = _feature_starts(offsets.reshape(-1), bags_per_feature).clamp(0, count)
        starts = starts.cummax(0).values.to(position_type)
        positions = torch.arange(count, dtype=position_type, device=device)
        slots = torch.searchsorted(starts, positions, right=True, out_int32=narrow)
        del positions

        in_range = (indices >= 0).logical_and_(indices < limits.index_select(0, slots))
        rows = bases.index_select(0, slots).add_(indices)
        keys = torch.where(in_range, rows, slots.to(rows.dtype).add_(self._total_rows))
        del in_range, rows, slots
        keys = keys.masked_fill_(indices == -1, -1).sort().values

        runs = torch.ones(count + 1, dtype=position_type, device=device)
        torch.ne(keys[1:], keys[:-1], out=runs[1:count])
        keys_before = torch.searchsorted(keys, marked_keys, out_int32=narrow)
        runs_before = runs.cumsum_(0).index_select(0, keys_before)
        return torch.stack([keys_before, runs_before]).to("cpu", non_blocking=True)

    def read(self, marks: Tensor) -> tuple[list[tuple[int, int, int]], list[int]]:
        """Each table's (ids, distinct rows, out-of-range ids), and each feature's out-of-range."""
        keys_before, runs_before = marks.tolist()
        features = keys_before[2 * self._tables + 1 :]
        bad_per_feature = [features[f + 1] - features[f] for f in range(len(features) - 1)]
        bad_per_table = [0] * self._tables
        for table, bad in zip(self._feature_table_map, bad_per_feature, strict=True):
            bad_per_table[table] += bad
        per_table = []
        for table, bad in enumerate(bad_per_table):
            first, second, end = keys_before[2 * table : 2 * table + 3]
            distinct = runs_before[2 * table + 2] - runs_before[2 * table]
            only_bad_ids_read_row_0 = bad > 0 and first == second
            per_table.append((end - first + bad, distinct + only_bad_ids_read_row_0, bad))
        return per_table, bad_per_feature


def _feature_starts(offsets: Tensor, bags_per_feature: Sequence[int]) -> Tensor:
    *first_bags, bags = accumulate(bags_per_feature, initial=0)
    if offsets.numel() != bags + 1:
        raise ValueError(f"{offsets.numel()} offsets do not describe {bags} bags")
    if bags and len(set(bags_per_feature)) == 1:
        return offsets[: bags : bags_per_feature[0]]
    return offsets.index_select(0, _upload(torch.tensor(first_bags, device="cpu"), offsets.device))


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    # A copy from pageable memory may wait for the stream.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _record_event(device: torch.device) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(device))
    return event


# Reports that wait for the device, of all modules, so that none is lost with its module. Steps poll
# them because a watching thread's CUDA calls would break a graph capture elsewhere in the process.
_in_flight: deque[tuple[torch.cuda.Event, StepReporter, Callable[[], None]]] = deque()
_delivering = threading.Lock()


def _deliver(*, wait: bool) -> None:
    if not _delivering.acquire(blocking=wait):
        return
    try:
        while _in_flight and (wait or _in_flight[0][0].query()):
            event, owner, report = _in_flight.popleft()
            with owner._surviving_failure():
                if wait:
                    _await(event)
                report()
    finally:
        _delivering.release()


def _await(event: torch.cuda.Event, timeout: float = 10.0) -> None:
    # A stream stuck behind a dead peer's collective must not keep the process from exiting.
    deadline = time.monotonic() + timeout
    while not event.query():
        if time.monotonic() > deadline:
            _in_flight.clear()
            raise TimeoutError(f"the device did not finish a step within {timeout} s")
        time.sleep(0.001)


def _deliver_all() -> None:
    _deliver(wait=True)


def _forget_in_forked_child() -> None:
    global _delivering
    _delivering = threading.Lock()
    # Freeing the parent's events or pinned memory would call CUDA, which a forked child must not.
    _inherited.extend(_in_flight)
    _in_flight.clear()


_inherited: list[object] = []
atexit.register(_deliver_all)
os.register_at_fork(after_in_child=_forget_in_forked_child)
