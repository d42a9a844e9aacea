"""Time training steps with and without statistics."""

import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

import torch

from recsys_monitoring import (
    Event,
    JsonLinesSink,
    LoggingSink,
    StatsReporterConfig,
    TensorBoardSink,
)
from recsys_tools.bench.monitoring.settings import Settings, Sink
from recsys_tools.bench.monitoring.steps import MakeStep, Step

_WARM_UP_STEPS = 10


@dataclass(frozen=True)
class Overhead:
    step: str
    batch_size: int
    step_ms: float
    overhead: float  # The time that statistics add, as a share of the time without them.
    standard_error: float
    written_bytes: int


def measure_overhead(make: MakeStep, batch_size: int, settings: Settings) -> Overhead:
    """Compare runs that take turns. Each ends when the device and the sink have finished."""
    interval, steps = settings.interval, settings.interval * settings.reports

    def run(step: Step, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if settings.device == "cuda":
            torch.cuda.synchronize()
        if not config.flush():
            raise TimeoutError("the sink did not take its events")
        return 1000 * (time.perf_counter() - start)

    with tempfile.TemporaryDirectory() as folder:
        config = StatsReporterConfig(interval, [_make_sink(settings.sink, Path(folder))])
        silent, reporting = make(None), make(config)
        for side in (silent, reporting):
            # Reports then fall in mid-interval, so that later steps collect them as in training.
            run(side, -(-_WARM_UP_STEPS // interval) * interval + interval // 2)
        pairs = []
        for repeat in range(settings.repeats):
            order = (silent, reporting) if repeat % 2 else (reporting, silent)
            times = {side: run(side, steps) for side in order}
            pairs.append((times[silent], times[reporting]))
        written = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    run_ms = fmean(without for without, _ in pairs)
    shares = [(with_ - without) / run_ms for without, with_ in pairs]
    return Overhead(
        "dlrm" if settings.lookup is None else "lookup",
        batch_size,
        step_ms=run_ms / steps,
        overhead=fmean(shares),
        standard_error=stdev(shares) / len(shares) ** 0.5,
        written_bytes=written,
    )


def _make_sink(kind: Sink, folder: Path) -> Callable[[Event], object]:
    if kind is Sink.jsonl:
        return JsonLinesSink(folder / "stats.jsonl")
    if kind is Sink.tensorboard:
        return TensorBoardSink(folder)
    logger = logging.Logger("stats")
    logger.addHandler(logging.FileHandler(folder / "stats.log"))
    return LoggingSink(logger)
