"""Time training steps with and without statistics."""

import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median, quantiles

import torch

from recsys_monitoring import JsonLinesSink, StatsReporterConfig
from recsys_tools.bench.monitoring.steps import MakeStep, Step

# One report in a hundred steps is near the timer's noise, so frequent reports are timed as well.
_SHORT_INTERVAL, _SHORT_RUN = 4, 20


@dataclass(frozen=True)
class Overhead:
    step: str
    batch_size: int
    step_ms: float
    report_ms: float  # what one report adds, its sink's work included
    overhead_quartiles: list[float]  # of runs of `interval` steps, over neighbouring silent runs
    events: int


def measure_overhead(
    kind: str, make: MakeStep, device: str, batch_size: int, interval: int, repeats: int
) -> Overhead:
    def run(step: Step, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        if device == "cuda":
            torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - start)

    def run_pairs(config: StatsReporterConfig, steps: int) -> list[tuple[float, float]]:
        reporting = make(config)
        # After the warm-up, reports fall mid-interval, and are delivered within the timed run.
        run(reporting, config.interval + config.interval // 2)
        pairs = []
        for repeat in range(repeats):
            order = (silent, reporting) if repeat % 2 else (reporting, silent)
            times = {side: run(side, steps) for side in order}
            pairs.append((times[silent], times[reporting]))
        config.flush()
        return pairs

    silent = make(None)
    run(silent, 2)
    with tempfile.TemporaryDirectory() as folder:
        short_file, file = Path(folder, "short"), Path(folder, "stats")
        short = run_pairs(
            StatsReporterConfig(_SHORT_INTERVAL, [JsonLinesSink(short_file)]), _SHORT_RUN
        )
        pairs = run_pairs(StatsReporterConfig(interval, [JsonLinesSink(file)]), interval)
        events = file.read_bytes().count(b"\n")
    return Overhead(
        kind,
        batch_size,
        step_ms=median(without for without, _ in pairs) / interval,
        report_ms=median(with_ - without for without, with_ in short)
        * _SHORT_INTERVAL
        / _SHORT_RUN,
        overhead_quartiles=quantiles(
            (with_ / without - 1 for without, with_ in pairs), method="inclusive"
        ),
        events=events,
    )
