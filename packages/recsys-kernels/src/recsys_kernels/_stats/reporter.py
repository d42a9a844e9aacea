"""Decides which steps are measured, times them, and turns the results into a reporter's events."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import compress
from typing import TypeVar

import torch
from torch import Tensor

from recsys_kernels._backend import BAD_IDS, COUNTS
from recsys_kernels._batch import Shape
from recsys_kernels._common.contracts import BatchedReporter, NamingReporter, Reporter, StepCounter
from recsys_kernels._dynamic.maps import IdMaps
from recsys_kernels._engine import Engine
from recsys_kernels._stats import dynamic
from recsys_kernels._stats.in_flight import (
    PendingReport,
    deliver_all,
    deliver_ready,
    enqueue,
    pending,
)
from recsys_kernels._stats.traffic import FETCHED, HIT_RATE, WRITTEN, Traffic

_logger = logging.getLogger("recsys_kernels")

FORWARD_TIME = "tbe.forward_time"
BACKWARD_TIME = "tbe.backward_time"
_COUNTS = ("tbe.ids", "tbe.distinct_rows", "tbe.out_of_range_ids")
_SIZES = ("tbe.table_bytes", "tbe.optimizer_bytes")
# The reporter interface has no field for a feature, so the feature is part of the event's name.
_FEATURE_OUT_OF_RANGE = "tbe.feature_out_of_range_ids[{}]"
# Sizes never change. They are repeated only for a sink that was down at the first report.
_REPORTS_PER_SIZE_REPORT = 10

Subject = tuple[str, str]  # An event name and a table name.
Result = TypeVar("Result")


class StepReporter(StepCounter):
    """Counts a module's steps, and measures those that its reporter asks for.

    Tables with the same name are column-wise shards. They see the same ids, so they are reported
    as one. Stored pickles have this class's attributes by name, so do not rename them.
    """

    # Defaults for pickles that lack these.
    _is_prepared = False  # Whether `Engine.prepare_to_count` has run.
    _traffic: Traffic | None = None
    _turnover: dynamic.Turnover | None = None

    def __init__(
        self,
        reporter: Reporter,
        engine: Engine,
        module_id: str,
        table_names: Sequence[str] | None = None,
        feature_names: Sequence[str] | None = None,
    ) -> None:
        tables = engine.geometry.feature_tables
        table_names = table_names or [f"table_{t}" for t in range(len(engine.geometry.rows))]
        self._reporter = reporter
        self.engine = engine
        self._module_id = module_id
        shards: dict[str, list[int]] = {}
        for table, name in enumerate(table_names):
            shards.setdefault(name, []).append(table)
        self._shards = list(shards.values()) if len(shards) < len(table_names) else None
        self._count_subjects = tuple((event, name) for name in shards for event in _COUNTS)
        self._size_subjects = tuple((event, name) for name in shards for event in _SIZES)
        self._sizes = [size for parts in shards.values() for size in _sizes_of(engine, parts)]
        # For each per-feature count, its index among the per-table counts.
        self._table_slots = [COUNTS * table + at for table in tables for at in range(COUNTS)]
        self._is_one_to_one = tables == tuple(range(len(shards)))  # Features and table names.
        self._feature_subjects = [
            (_FEATURE_OUT_OF_RANGE.format(feature), table_names[table])
            for feature, table in zip(feature_names or range(len(tables)), tables, strict=True)
        ]
        self._culprits: dict[Subject, int] = {}  # The features that have had out-of-range ids.
        # Times are reported for all tables together, under FBGEMM's spelling of such a list.
        names = sorted(shards)
        self._all_tables = names[0] if len(names) == 1 else f"<{len(names)} tables>: {names}"
        self.step = 0
        self._quiet_until = 0  # No step before this one has anything to report or collect.
        self._reports = 0
        self._has_warned = False
        feature_events = dict.fromkeys(event for event, _ in self._feature_subjects)
        for event in (FORWARD_TIME, BACKWARD_TIME, *_COUNTS, *_SIZES, *feature_events):
            reporter.register_stats(event)
        if engine.geometry.host_locations:
            self._traffic = Traffic(engine, shards)
            for event in (HIT_RATE, FETCHED, WRITTEN):
                reporter.register_stats(event)

    def watch(self, maps: IdMaps) -> None:
        """Report on the module's dynamic tables too."""
        self._turnover = dynamic.Turnover(maps)
        for event in (dynamic.FILL, *dynamic.EVENTS):
            self._reporter.register_stats(event)

    def claim_name(self, path: str) -> str:
        """Ask the reporter for a name that is the same in every run, and return the name in use.

        `path` is the module's path in its model, or "". FBGEMM's reporters give no such names.
        """
        if isinstance(self._reporter, NamingReporter):
            tables = [table for _, table in self._size_subjects]
            self._module_id = self._reporter.name_module(path, tables)
        return self._module_id

    def resume_from(self, step: int) -> None:
        """Set the step count, so that the next forward is step `step + 1`."""
        self.step = step
        self._quiet_until = 0

    @cached_property
    def _batched(self) -> BatchedReporter | None:
        """The reporter if it is a `BatchedReporter`. Cached, since the check is slow."""
        return self._reporter if isinstance(self._reporter, BatchedReporter) else None

    def begin(self, shape: Shape, indices: Tensor, offsets: Tensor) -> "StepProbe | None":
        """Count a step. If it is to be reported, start counting its ids and return its probe.

        `indices` and `offsets` are the caller's tensors, before any repair.
        """
        self.step += 1
        if self.step < self._quiet_until:
            return None
        on_gpu = indices.is_cuda
        if on_gpu and torch.cuda.is_current_stream_capturing():
            return None
        self._collect()
        is_due, read_counts = self._reporter.should_report(self.step), None
        try:
            if is_due:
                read_counts = self.engine.count_ids(shape, indices, offsets)
            elif not self._is_prepared:
                self._is_prepared = True
                self.engine.prepare_to_count(shape, indices, offsets)
        except Exception as error:  # Counting needs memory that a nearly full device may not have.
            self._warn_of_loss(error)
        if not is_due:
            return None
        if on_gpu and self._batched is not None:
            self._batched.before_flush(deliver_all)
        return StepProbe(self, on_gpu, read_counts)

    def count_replayed_step(self) -> None:
        """Count a forward that a CUDA graph replayed, for which `begin` did not run."""
        self.step += 1
        if self.step >= self._quiet_until:
            self._collect()

    def reports_within(self, steps: int) -> bool:
        """Return whether any of the next `steps` steps is reported, and so cannot be replayed."""
        return any(map(self._reporter.should_report, range(self.step + 1, self.step + steps + 1)))

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Restore the step count on exit, since the forwards of a graph's capture are not steps."""
        step = self.step
        try:
            yield
        finally:
            self.resume_from(step)

    def submit(self, report: Callable[[], None], ready: torch.Event | None) -> None:
        """Call `report` once the GPU has reached `ready`, or at once if that is None."""
        if ready is not None:
            enqueue(PendingReport(ready, report, self._warn_of_loss))
            self._quiet_until = 0
            return
        try:
            report()
        except Exception as error:
            self._warn_of_loss(error)

    def _collect(self) -> None:
        """Deliver the reports that are ready, and find how long later steps may skip this."""
        if pending:
            deliver_ready()
        # FBGEMM's reporters must be asked at every step. A batched one says when to ask again.
        if not pending and self._batched is not None:
            self._quiet_until = self._batched.next_report_step(self.step)

    def report_counts(self, step: int, per_feature: list[int]) -> None:
        """Report a step's id counts, as `Backend.count_ids` gave them, and at times the sizes."""
        self._report_amounts(step, self._count_subjects, self._per_table(per_feature))
        bad_ids = per_feature[BAD_IDS::COUNTS]
        if self._culprits or any(bad_ids):
            # A feature stays in the reports from then on, so that its gauge can fall back to 0.
            self._culprits = dict.fromkeys(self._culprits, 0)
            self._culprits.update(
                compress(zip(self._feature_subjects, bad_ids, strict=True), bad_ids)
            )
            for subject, count in self._culprits.items():
                self._report_amounts(step, (subject,), [count])
        if self._reports % _REPORTS_PER_SIZE_REPORT == 0:
            self._report_amounts(step, self._size_subjects, self._sizes)
        self._reports += 1

    def take_counters(self, step: int) -> Callable[[], None] | None:
        """Start reading the counters of caches and maps, and return a function that reports them.

        Call that function after the stream has done the read. Without such counters there is none.
        """
        if not (reads := [each.take() for each in (self._traffic, self._turnover) if each]):
            return None

        def report() -> None:
            amounts = {subject: amount for read in reads for subject, amount in read().items()}
            self._report_amounts(step, tuple(amounts), list(amounts.values()))

        return report

    def _report_amounts(
        self, step: int, subjects: tuple[Subject, ...], amounts: Sequence[float]
    ) -> None:
        if self._batched is not None:
            self._batched.report_data_amounts(step, subjects, amounts, self._module_id)
            return
        for (event, name), amount in zip(subjects, amounts, strict=True):
            self._reporter.report_data_amount(
                iteration_step=step,
                event_name=event,
                data_bytes=amount,
                embedding_id=name,
                tbe_id=self._module_id,
            )

    def _per_table(self, per_feature: list[int]) -> list[int]:
        """Add up the counts of each table's features. Column-wise shards count once."""
        if self._is_one_to_one:
            return per_feature
        sums = [0] * (COUNTS * len(self.engine.geometry.rows))
        for slot, count in zip(self._table_slots, per_feature, strict=True):
            sums[slot] += count
        if self._shards is None:
            return sums
        largest = (
            max(sums[COUNTS * t : COUNTS * (t + 1)] for t in shards) for shards in self._shards
        )
        return [count for counts in largest for count in counts]

    def report_time(self, step: int, event: str, milliseconds: float) -> None:
        """Report the time of a step's forward or backward, for all tables together."""
        self._reporter.report_duration(
            iteration_step=step,
            event_name=event,
            duration_ms=milliseconds,
            embedding_id=self._all_tables,
            tbe_id=self._module_id,
        )

    def _warn_of_loss(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            _logger.warning(
                "Embedding statistics of module %r were lost, and training goes on: %r",
                self._module_id,
                error,
            )


class StepProbe:
    """Times the forward and backward of one reported step. Its counts go out with the forward."""

    def __init__(
        self, reporter: StepReporter, on_gpu: bool, read_counts: Callable[[], list[int]] | None
    ) -> None:
        self._reporter = reporter
        self._step = reporter.step
        self._on_gpu = on_gpu
        self._read_counts = read_counts

    def time_forward(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call `function`, and report its time as the step's forward."""
        return self._time(FORWARD_TIME, function, arguments)

    def time_backward(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Call `function`, and report its time as the step's backward, unless it is captured."""
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return function(*arguments)
        return self._time(BACKWARD_TIME, function, arguments)

    def _time(
        self, event: str, function: Callable[..., Result], arguments: tuple[object, ...]
    ) -> Result:
        def report() -> None:
            if read_counts is not None:
                self._reporter.report_counts(self._step, read_counts())
            if report_counters is not None:
                report_counters()
            if start is None or end is None:
                milliseconds = (end_time - start_time) * 1e3
            else:
                milliseconds = start.elapsed_time(end)
            self._reporter.report_time(self._step, event, milliseconds)

        read_counts, self._read_counts = self._read_counts, None
        with self._reporter.engine.on_device():
            start, start_time = self._record_event(), time.perf_counter()
            try:
                return function(*arguments)
            finally:
                # Report after a failure too: the counts may show the ids that caused it.
                end, end_time = self._record_event(), time.perf_counter()
                is_forward = event == FORWARD_TIME
                report_counters = self._reporter.take_counters(self._step) if is_forward else None
                ready = end if report_counters is None else self._record_event()
                self._reporter.submit(report, ready)

    def _record_event(self) -> torch.Event | None:
        if not self._on_gpu:
            return None
        # Unlike `torch.cuda.Event`, it finds the current stream without slow Python code.
        event = torch.Event("cuda", enable_timing=True)
        event.record()
        return event


def _sizes_of(engine: Engine, tables: list[int]) -> tuple[int, int]:
    """Return the bytes of these tables, and the bytes of their optimizer state."""
    geometry, options = engine.geometry, engine.options
    rows = sum(geometry.rows[table] for table in tables)
    elements = sum(geometry.rows[table] * geometry.dims[table] for table in tables)
    kinds = (options.optimizer.momentum1, options.optimizer.momentum2)
    states = kinds.count("row") * rows + kinds.count("element") * elements
    return elements * options.weights_dtype.itemsize, 4 * states
