"""Times log calls that emit nothing, and each sink's work on a report."""

import logging
import os
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from statistics import median
from unittest import mock

from recsys_monitoring import (
    Event,
    JsonLinesSink,
    LoggingSink,
    StatsReporterConfig,
    TensorBoardSink,
    one_time_logger,
    one_time_rank0_logger,
)
from recsys_tools.bench.monitoring.settings import Sink

_CALLS = 10_000
_REPEATS = 5


def measure_calls() -> dict[str, float]:
    """Return the nanoseconds that a call takes in each case, as the best of a few runs."""
    plain = logging.getLogger(__name__)
    plain.setLevel(logging.WARNING)
    plain.propagate = False
    plain.handlers = [logging.NullHandler()]
    cases = {
        "one_time_logger, after its one emission": one_time_logger(__name__).warning,
        "one_time_rank0_logger, on another rank": one_time_rank0_logger(__name__).warning,
        "one_time_logger, below its level": one_time_logger(__name__).debug,
        "a plain logger, below its level": plain.debug,
        "a plain logger, with a NullHandler": plain.warning,
    }
    timers = {
        case: timeit.Timer("log('step %d', 1)", globals={"log": log}) for case, log in cases.items()
    }
    with mock.patch.dict(os.environ, RANK="1"):
        return {
            case: min(timer.repeat(_REPEATS, _CALLS)) / _CALLS * 1e9
            for case, timer in timers.items()
        }


_COUNTS = ("tbe.ids", "tbe.distinct_rows", "tbe.out_of_range_ids")
_FLUSHES = 100


def make_sink(kind: Sink, folder: Path) -> Callable[[Event], object]:
    if kind is Sink.jsonl:
        return JsonLinesSink(folder / "stats.jsonl")
    if kind is Sink.tensorboard:
        return TensorBoardSink(folder)
    logger = logging.Logger("stats")
    logger.addHandler(logging.FileHandler(folder / "stats.log"))
    return LoggingSink(logger)


def measure_sinks(tables: int) -> dict[str, float]:
    """Return the median microseconds to queue one report and flush it, by sink."""
    with tempfile.TemporaryDirectory() as folder:
        return {kind.value: _time_reports(make_sink(kind, Path(folder)), tables) for kind in Sink}


def _time_reports(sink: Callable[[Event], object], tables: int) -> float:
    config = StatsReporterConfig(1, [sink])
    reporter = config.create_reporter()
    names = [f"table_{table}" for table in range(tables)]
    counts = tuple((count, name) for name in names for count in _COUNTS)
    all_tables = f"<{tables} tables>: {names}"
    times = []
    for step in range(1, _FLUSHES + 1):
        start = time.perf_counter()
        reporter.report_data_amounts(step, counts, [80_000, 5_000, 0] * tables, "bench")
        for event in ("tbe.forward_time", "tbe.backward_time"):
            reporter.report_duration(step, event, 0.5, all_tables, "bench")
        if not config.flush():
            raise TimeoutError("the sink did not take its events")
        times.append(time.perf_counter() - start)
    return median(times) * 1e6
