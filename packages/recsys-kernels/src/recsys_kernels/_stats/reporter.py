"""Decides which steps are measured, and words their results as events."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from recsys_kernels._backend import BAD_IDS, COUNTS
from recsys_kernels._batch import Shape
from recsys_kernels._common.contracts import BatchedReporter, NamingReporter, Reporter
from recsys_kernels._engine import Engine
from recsys_kernels._stats.in_flight import Pending, deliver_all, deliver_ready, pending
from recsys_kernels._stats.probe import BACKWARD_TIME, FORWARD_TIME, StepProbe
from recsys_kernels._stats.traffic import FETCHED, HIT_RATE, WRITTEN, Traffic

_logger = logging.getLogger("recsys_kernels")

_COUNTS = ("tbe.ids", "tbe.distinct_rows", "tbe.out_of_range_ids")
_SIZES = ("tbe.table_bytes", "tbe.optimizer_bytes")
# The reporter interface has no field for a feature, so it travels in the event's name.
_FEATURE_OUT_OF_RANGE = "tbe.feature_out_of_range_ids[{}]"
# Sizes never change. They are repeated only for a sink that was down at the first report.
_REPORTS_PER_SIZE_REPORT = 10

Subject = tuple[str, str]  # An event's name, and its table's.


class StepReporter:
    """Counts a module's steps, and measures those that its reporter asks for.

    Tables of one name are column-wise shards: they see the same ids, so they are reported as one.
    A pickled module holds these attributes by name.
    """

    _is_prepared = False  # to count ids
    _traffic: Traffic | None = None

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
        self._sizes = [size for own in shards.values() for size in _sizes_of(engine, own)]
        self._table_slots = [COUNTS * table + at for table in tables for at in range(COUNTS)]
        self._is_one_to_one = tables == tuple(range(len(shards)))
        self._feature_subjects = [
            (_FEATURE_OUT_OF_RANGE.format(feature), table_names[table])
            for feature, table in zip(feature_names or range(len(tables)), tables, strict=True)
        ]
        self._culprits: dict[Subject, int] = {}
        # FBGEMM's spelling of "these tables", which reporters already expect.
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

    def take_name(self, place: str) -> str:
        """Report under a name that the next run will use too, if the reporter gives one."""
        if isinstance(self._reporter, NamingReporter):
            tables = [table for _, table in self._size_subjects]
            self._module_id = self._reporter.name_module(place, tables)
        return self._module_id

    def go_on_from(self, step: int) -> None:
        self.step = step
        self._quiet_until = 0

    @cached_property
    def _batched(self) -> BatchedReporter | None:
        """The reporter, if it is of that kind. The check is too slow for every step."""
        return self._reporter if isinstance(self._reporter, BatchedReporter) else None

    def begin(self, shape: Shape, indices: Tensor, offsets: Tensor) -> StepProbe | None:
        """Start a step with the caller's unrepaired tensors. Returns None between reports."""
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
        """Count a forward that a CUDA graph replayed, and that so ran no `begin`."""
        self.step += 1
        if self.step >= self._quiet_until:
            self._collect()

    def reports_within(self, steps: int) -> bool:
        """Whether any of the next `steps` reports, and so cannot be replayed."""
        return any(map(self._reporter.should_report, range(self.step + 1, self.step + steps + 1)))

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Forwards inside leave the step count as it was: a graph's capture is not a step."""
        step = self.step
        try:
            yield
        finally:
            self.go_on_from(step)

    def submit(self, report: Callable[[], None], ready: torch.Event | None) -> None:
        """Call `report` now, or from a step that finds the device past `ready`."""
        if ready is not None:
            pending.append(Pending(ready, report, self._warn_of_loss))
            self._quiet_until = 0
            return
        try:
            report()
        except Exception as error:
            self._warn_of_loss(error)

    def _collect(self) -> None:
        if pending:
            deliver_ready()
        # FBGEMM's reporters must be asked at every step. A batched one says when to ask again.
        if not pending and self._batched is not None:
            self._quiet_until = self._batched.next_report_step(self.step)

    def report_counts(self, step: int, per_feature: list[int]) -> None:
        self._report_amounts(step, self._count_subjects, self._per_table(per_feature))
        bad_ids = per_feature[BAD_IDS::COUNTS]
        if self._culprits or any(bad_ids):
            # A feature stays in the reports after its first bad id, so that a gauge falls to 0.
            self._culprits = dict.fromkeys(self._culprits, 0)
            self._culprits.update(
                compress(zip(self._feature_subjects, bad_ids, strict=True), bad_ids)
            )
            for subject, count in self._culprits.items():
                self._report_amounts(step, (subject,), [count])
        if self._reports % _REPORTS_PER_SIZE_REPORT == 0:
            self._report_amounts(step, self._size_subjects, self._sizes)
        self._reports += 1

    def take_traffic(self, step: int) -> Callable[[], None] | None:
        """Call the result when the stream has got this far."""
        if self._traffic is None:
            return None
        read = self._traffic.take()

        def report() -> None:
            amounts = read()
            self._report_amounts(step, tuple(amounts), list(amounts.values()))

        return report

    def _report_amounts(self, step: int, subjects: tuple[Subject, ...], amounts: list[Any]) -> None:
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
        if self._is_one_to_one:
            return per_feature
        sums = [0] * (COUNTS * len(self.engine.geometry.rows))
        for slot, count in zip(self._table_slots, per_feature, strict=True):
            sums[slot] += count
        if self._shards is None:
            return sums
        largest = (max(sums[COUNTS * t : COUNTS * (t + 1)] for t in own) for own in self._shards)
        return [count for counts in largest for count in counts]

    def report_time(self, step: int, event: str, milliseconds: float) -> None:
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


def _sizes_of(engine: Engine, tables: list[int]) -> tuple[int, int]:
    """The bytes of these tables, and of their optimizer state."""
    geometry, options = engine.geometry, engine.options
    rows = sum(geometry.rows[table] for table in tables)
    elements = sum(geometry.rows[table] * geometry.dims[table] for table in tables)
    kinds = (options.optimizer.momentum1, options.optimizer.momentum2)
    states = kinds.count("row") * rows + kinds.count("element") * elements
    return elements * options.weights_dtype.itemsize, 4 * states
