"""The sinks that write files, and the time that each takes over a report."""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from recsys_monitoring import (
    Event,
    JsonLinesSink,
    LoggingSink,
    StatsReporterConfig,
    TensorBoardSink,
)
from recsys_tools.bench.monitoring.settings import Sink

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
    """The median microseconds to queue one report and flush it, by sink."""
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
