"""FBGEMM's reporter interface, on top of the sinks' queues."""

import operator
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from recsys_monitoring import _delivery, _fbgemm
from recsys_monitoring._event import Event, Report, Subject
from recsys_monitoring._fbgemm import TBEStatsReporter, TBEStatsReporterConfig, parse_subjects
from recsys_monitoring._rank import current_rank
from recsys_monitoring._restarts import claim_name
from recsys_monitoring._sinks.log import LoggingSink

_DEFAULT_SINKS = (LoggingSink(),)


@dataclass(frozen=True, init=False)
class StatsReporterConfig(TBEStatsReporterConfig):
    """Sends an embedding module's statistics to `sinks` every `interval` steps.

    A sink is any callable that takes an `Event`. Each runs on a thread of its own, behind a queue
    of at most `queue_size` events.
    """

    interval: int
    sinks: tuple[Callable[[Event], object], ...]
    queue_size: int

    def __init__(
        self,
        interval: int,
        sinks: Iterable[Callable[[Event], object]] = _DEFAULT_SINKS,
        *,
        queue_size: int = 20_000,
    ) -> None:
        object.__setattr__(self, "interval", _positive_integer("interval", interval))
        object.__setattr__(self, "sinks", _checked_sinks(sinks))
        object.__setattr__(self, "queue_size", _positive_integer("queue_size", queue_size))

    def create_reporter(self) -> "StatsReporter":
        reporter = StatsReporter(self)
        # FBGEMM's constructor calls this, and offers no other way to its module.
        _fbgemm.rename(sys._getframe(1).f_locals.get("self"), reporter.name_module)
        return reporter

    def flush(self, timeout: float = 60.0) -> bool:
        """Wait until the sinks have had every event so far. False if `timeout` seconds pass."""
        return _delivery.flush(map(_delivery.channel_for, self.sinks), timeout)

    def __hash__(self) -> int:
        # TorchRec hashes `fused_params` to group tables, and a callable need not be hashable.
        return hash((self.interval, len(self.sinks)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "StatsReporterConfig":
        # A copy of a sink that collects events would collect them where its owner never looks.
        return self


class StatsReporter(TBEStatsReporter):
    """Turns a module's reports into events and queues them. It never waits for a sink."""

    def __init__(self, config: StatsReporterConfig) -> None:
        self._config = config
        self._channels = [_delivery.channel_for(sink) for sink in config.sinks]
        self._rank = current_rank()

    def __reduce__(self) -> tuple[Any, ...]:
        return StatsReporter, (self._config,)

    def name_module(self, place: str, tables: Sequence[str]) -> str:
        """A name that is the same in every run, for a module at `place` in its model, or at ""."""
        return claim_name(self._config, place, tables)

    def should_report(self, iteration_step: int) -> bool:
        if iteration_step % self._config.interval:
            return False
        # The step's results may arrive as late as exit, when the process group is gone and no
        # thread can be started.
        self._rank = current_rank()
        for channel in self._channels:
            channel.start()
        return True

    def next_report_step(self, step: int) -> int:
        """The first step from `step` on that reports, so that those before it need not ask."""
        return step + -step % self._config.interval

    def register_stats(self, stats_name: str, amplifier: int = 1) -> None:
        """Every name is accepted, so there is nothing to register."""

    def before_flush(self, deliver: Callable[[], None]) -> None:
        """Have each flush call `deliver` first: recsys-kernels holds results still on a device."""
        _delivery.before_flush.add(deliver)

    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str = "",
        tbe_id: str = "",
        time_unit: str = "ms",
        enable_tb_metrics: bool = False,
    ) -> None:
        self._queue(iteration_step, event_name, duration_ms, time_unit, embedding_id, tbe_id)

    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: float,
        embedding_id: str = "",
        tbe_id: str = "",
        enable_tb_metrics: bool = False,
    ) -> None:
        self._queue(iteration_step, event_name, data_bytes, None, embedding_id, tbe_id)

    def report_data_amounts(
        self, step: int, names: tuple[tuple[str, str], ...], amounts: list[int], tbe_id: str
    ) -> None:
        """Many amounts for the cost of one, each with its event name and embedding id.

        `names` are cached whole, so a caller passes the same few tuples every time.
        """
        self._put(step, parse_subjects(names, tbe_id), amounts)

    def _queue(
        self, step: int, name: str, value: float, unit: str | None, embedding_id: str, tbe_id: str
    ) -> None:
        value = value if type(value) is int else float(value)
        self._put(step, parse_subjects(((name, embedding_id),), tbe_id, unit), (value,))

    def _put(self, step: int, subjects: tuple[Subject, ...], values: Sequence[float]) -> None:
        report = Report(subjects, values, step, self._rank, time.time())
        for channel in self._channels:
            channel.put(report, self._config.queue_size)


def _positive_integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a positive integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return operator.index(value)


def _checked_sinks(sinks: Any) -> tuple[Callable[[Event], object], ...]:
    if callable(sinks) or isinstance(sinks, str) or not isinstance(sinks, Iterable):
        sinks = [sinks]
    sinks = tuple(sinks)
    if not sinks:
        raise ValueError("sinks is empty, so the statistics would go nowhere")
    for sink in sinks:
        if isinstance(sink, type):
            raise TypeError(f"a sink must be an instance: write {sink.__name__}(...)")
        if not callable(sink):
            raise TypeError(
                "a sink must be a LoggingSink, JsonLinesSink, TensorBoardSink, PrometheusSink or "
                f"another callable that takes an Event, not {sink!r}"
            )
    return sinks
