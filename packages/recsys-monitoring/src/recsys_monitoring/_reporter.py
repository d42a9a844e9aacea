"""FBGEMM's reporter interface: turns a TBE's reports into events, and queues them for the sinks.

A TBE is a table-batched embedding module, FBGEMM's or recsys-kernels'.
"""

import operator
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from recsys_monitoring import _delivery, _fbgemm
from recsys_monitoring._event import Report, Sink
from recsys_monitoring._fbgemm import Labels, TBEStatsReporter, TBEStatsReporterConfig, parse_series
from recsys_monitoring._loggers import current_rank
from recsys_monitoring._restarts import NameRequest, namer_of
from recsys_monitoring._sinks.log import LoggingSink

_DEFAULT_SINKS = (LoggingSink(),)


@dataclass(frozen=True, init=False)
class StatsReporterConfig(TBEStatsReporterConfig):
    """Sends the statistics of each TBE that gets it as `stats_reporter_config` to `sinks`.

    Args:
        interval: Report every this many forward calls of a TBE.
        sinks: Callables that take an `Event`. Each runs on a thread of its own.
        queue_size: The most events that may wait for one sink. Further ones are dropped.

    Raises:
        TypeError: If a sink is not callable, or a number is not an integer.
        ValueError: If there is no sink, or a number is not positive.
    """

    interval: int
    sinks: tuple[Sink, ...]
    queue_size: int

    def __init__(
        self, interval: int, sinks: Iterable[Sink] = _DEFAULT_SINKS, *, queue_size: int = 20_000
    ) -> None:
        object.__setattr__(self, "interval", _positive_integer("interval", interval))
        object.__setattr__(self, "sinks", _checked_sinks(sinks))
        object.__setattr__(self, "queue_size", _positive_integer("queue_size", queue_size))

    def create_reporter(self) -> "StatsReporter":
        """Return a new reporter. Each TBE's constructor calls this."""
        return StatsReporter(self)

    def flush(self, timeout: float = 60.0) -> bool:
        """Wait until the sinks have received every event so far.

        Returns:
            False if `timeout` seconds passed first, and True otherwise.
        """
        return _delivery.flush(map(_delivery.channel_for, self.sinks), timeout)

    def __hash__(self) -> int:
        # TorchRec hashes `fused_params` to group tables, and a callable need not be hashable.
        return hash((self.interval, len(self.sinks)))

    def __deepcopy__(self, memo: dict[int, object]) -> "StatsReporterConfig":
        # A copy of a sink that collects events would collect them where its owner never looks.
        return self


class StatsReporter(TBEStatsReporter):
    """Queues one TBE's reports for the sinks, and never waits for a sink.

    FBGEMM identifies a TBE by a random id, which the reporter replaces by a stable name. That name
    depends on the tables of the TBEs that were built earlier, and FBGEMM tells a TBE's tables only
    when it reports. So the first reports may be delayed until the end of their step.
    """

    def __init__(self, config: StatsReporterConfig) -> None:
        self._config = config
        self._channels = [_delivery.channel_for(sink) for sink in config.sinks]
        self._rank = current_rank()
        self._namer = namer_of(config)
        self._own_request = self._namer.request()  # Made now, to keep the order of construction.
        self._requests: dict[str, NameRequest] = {}  # by random id
        self._delayed_step: int | None = None

    def __reduce__(self) -> tuple[object, ...]:
        naming = {name: vars(self)[name] for name in ("_namer", "_own_request", "_requests")}
        return StatsReporter, (self._config,), naming

    def __deepcopy__(self, memo: dict[int, object]) -> "StatsReporter":
        # A copy of a TBE keeps its id, and reports under its name.
        return self

    def name_module(self, place: str, tables: Sequence[str]) -> str:
        """Return the `tbe_id` to report under, so that the events' names are the same in each run.

        Args:
            place: The path of the TBE's collection in the model, or "" if it is not known.
            tables: The names of the TBE's tables.
        """
        if not place:
            request = self._request_for(tables)
            if self._namer.is_certain(request):
                return self._namer.name(request)
            self._requests[tbe_id := str(uuid.uuid4())] = request
            return tbe_id
        if self._own_request.tables is None:  # Later TBEs need not wait for this one's report.
            self._own_request.set_tables(tables)
        request = self._namer.request(place)
        request.set_tables(tables)
        return self._namer.name(request)

    def should_report(self, iteration_step: int) -> bool:
        """Return whether the TBE should measure this step."""
        if self._delayed_step is not None and self._delayed_step != iteration_step:
            self._delayed_step = None
            _delivery.send_delayed()
        if iteration_step % self._config.interval:
            return False
        # The step's results may arrive as late as exit, when the process group is gone and no
        # thread can be started.
        self._rank = current_rank()
        for channel in self._channels:
            channel.start()
        return True

    def next_report_step(self, step: int) -> int:
        """Return the first step from `step` on that reports."""
        return step + -step % self._config.interval

    def register_stats(self, stats_name: str, amplifier: int = 1) -> None:
        """Do nothing, since every event name is accepted."""

    def before_flush(self, deliver: Callable[[], None]) -> None:
        """Make every flush start with `deliver`, which reports results still on the GPU."""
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
        """Queue a duration in `time_unit`. The other arguments are `report_data_amount`'s."""
        labels = ((event_name, embedding_id),)
        self._report(iteration_step, labels, (_number(duration_ms),), tbe_id, time_unit)

    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: float,
        embedding_id: str = "",
        tbe_id: str = "",
        enable_tb_metrics: bool = False,
    ) -> None:
        """Queue a size, a count or a ratio.

        Args:
            iteration_step: The step at which it was measured.
            event_name: What was measured. Its ending decides the unit.
            data_bytes: The value, whatever its unit.
            embedding_id: One table's name, or FBGEMM's string for several.
            tbe_id: The TBE's name, or its random id.
            enable_tb_metrics: Ignored.
        """
        self._report(iteration_step, ((event_name, embedding_id),), (_number(data_bytes),), tbe_id)

    def report_data_amounts(
        self, step: int, names: Labels, amounts: Sequence[float], tbe_id: str
    ) -> None:
        """Queue many amounts for the cost of one `report_data_amount`.

        Args:
            step: The step at which they were measured.
            names: Each amount's event name and embedding id. The tuple is parsed once and cached,
                so pass the same few tuples every time.
            amounts: The values. They are queued without a copy.
            tbe_id: The TBE's name, or its random id.
        """
        self._report(step, names, amounts, tbe_id)

    def _report(
        self,
        step: int,
        labels: Labels,
        values: Sequence[float],
        tbe_id: str,
        unit: str | None = None,
    ) -> None:
        request, rank, now = self._requests.get(tbe_id), self._rank, time.time()
        if request is None and _fbgemm.is_random_id(tbe_id):
            tables = [table for _, joined in labels for table in _fbgemm.parse_tables(joined)]
            request = self._requests[tbe_id] = self._request_for(tables)

        def send() -> None:
            module = tbe_id if request is None else self._namer.name(request)
            report = Report(parse_series(labels, module, unit), values, step, rank, now)
            for channel in self._channels:
                channel.put(report, self._config.queue_size)

        if (
            request is None
            or request.name is not None
            or (self._delayed_step is None and self._namer.is_certain(request))
        ):
            send()
        else:
            self._delayed_step = step
            _delivery.delayed.append(send)

    def _request_for(self, tables: Sequence[str]) -> NameRequest:
        """Return this reporter's own request, or a new one for a TBE that shares the reporter."""
        request = self._own_request if self._own_request.tables is None else self._namer.request()
        request.set_tables(tables)
        return request


def _number(value: float) -> float:
    return value if type(value) is int else float(value)


def _positive_integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a positive integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")
    return operator.index(value)


def _checked_sinks(sinks: Iterable[Sink] | Sink) -> tuple[Sink, ...]:
    if callable(sinks) or isinstance(sinks, str) or not isinstance(sinks, Iterable):
        sinks = [sinks]
    checked = tuple(sinks)
    if not checked:
        raise ValueError("sinks is empty, so the statistics would go nowhere")
    for sink in checked:
        if isinstance(sink, type):
            raise TypeError(f"a sink must be an instance: write {sink.__name__}(...)")
        if not callable(sink):
            raise TypeError(
                "a sink must be a LoggingSink, JsonLinesSink, TensorBoardSink, PrometheusSink or "
                f"another callable that takes an Event, not {sink!r}"
            )
    return checked
