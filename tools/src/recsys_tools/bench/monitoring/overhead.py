"""Times training steps with and without statistics."""

import itertools
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

import torch

from recsys_kernels import TableBatchedEmbeddingBags, accelerate
from recsys_monitoring import StatsReporterConfig
from recsys_tools.bench.common.timing import current_device, synchronize
from recsys_tools.bench.monitoring.calls import make_sink
from recsys_tools.bench.monitoring.settings import Settings

ROWS, DIM = 100_000, 64
DLRM_ROWS = {"cuda": 1_000_000, "cpu": 1_000}
_STEPS_TO_CAPTURE = 4

Step = Callable[[], object]
MakeStep = Callable[[StatsReporterConfig | None], Step]


def lookup_alone(device: str, batch_size: int, tables: int, bag: int) -> MakeStep:
    """Make steps of one lookup and its update, where statistics cost the largest share."""
    generator = torch.Generator().manual_seed(0)
    indices = torch.randint(ROWS, (tables * batch_size * bag,), generator=generator).to(device)
    offsets = torch.arange(0, len(indices) + 1, bag, device=device)
    gradient = torch.randn(batch_size, tables * DIM, generator=generator).to(device)
    weights = torch.zeros(tables * ROWS * DIM, device=device)

    def make(config: StatsReporterConfig | None) -> Step:
        module = TableBatchedEmbeddingBags(
            [(ROWS, DIM)] * tables,
            optimizer="exact_row_wise_adagrad",
            device=device,
            stats_reporter_config=config,
        )
        module.weights = weights  # the same memory, so that only the reports differ
        return lambda: module(indices, offsets).backward(gradient)

    return make


def full_dlrm(device: str, batch_size: int, cuda_graphs: bool) -> MakeStep:
    """Make steps of the DLRM of `recsys bench pipeline`. It needs a process group."""
    from recsys_pipeline import TrainPipeline
    from recsys_tools.bench.common import dlrm

    target = current_device(device)
    dlrm.use_tf32_on_a_gpu(target)
    batches = dlrm.make_batches(DLRM_ROWS[device], batch_size, target)

    def make(config: StatsReporterConfig | None) -> Step:
        model, optimizer = dlrm.build(DLRM_ROWS[device], target, stats_reporter_config=config)
        accelerate(model)
        pipeline = TrainPipeline(model, optimizer, target, cuda_graphs=cuda_graphs)
        iterator = itertools.cycle(batches)
        if cuda_graphs:
            for _ in range(_STEPS_TO_CAPTURE):
                pipeline.progress(iterator)
            if (report := pipeline.report()).why_no_graph:
                raise RuntimeError(f"the DLRM was not captured: {report.why_no_graph}")
        return lambda: pipeline.progress(iterator)

    return make


_WARM_UP_STEPS = 10
# A host's speed drifts by more than the overhead, so the two sides take short turns.
_TURN_STEPS = 10
# Sooner than a sink's thread would wake by itself, perhaps during the silent side's turn.
_FLUSH_SECONDS = 0.45


@dataclass(frozen=True)
class Overhead:
    step: str
    batch_size: int
    step_ms: float
    overhead: float  # The time that statistics add, as a share of the time without them.
    standard_error: float
    written_bytes: int


def measure_overhead(make: MakeStep, batch_size: int, settings: Settings) -> Overhead:
    with tempfile.TemporaryDirectory() as folder:
        config = StatsReporterConfig(settings.interval, [make_sink(settings.sink, Path(folder))])
        times = _time_intervals(make(None), make(config), config, settings)
        written = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    seconds = fmean(without for without, _ in times)
    shares = [(with_ - without) / seconds for without, with_ in times]
    return Overhead(
        "dlrm" if settings.lookup is None else "lookup",
        batch_size,
        step_ms=1000 * seconds / settings.interval,
        overhead=fmean(shares),
        standard_error=stdev(shares) / len(shares) ** 0.5,
        written_bytes=written,
    )


def _time_intervals(
    silent: Step, reporting: Step, config: StatsReporterConfig, settings: Settings
) -> list[tuple[float, float]]:
    """Time each interval without statistics, and with them and their sink's work."""

    def run(step: Step, steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize(settings.device)
        return time.perf_counter() - start

    def flush() -> float:
        start = time.perf_counter()
        if not config.flush():
            raise TimeoutError("the sink did not take its events")
        return time.perf_counter() - start

    interval = settings.interval
    for side in (silent, reporting):
        # Reports then fall in mid-interval, so that later steps collect them as in training.
        run(side, -(-_WARM_UP_STEPS // interval) * interval + interval // 2)
    flush()
    times: list[dict[Step, float]] = []
    started = flushed = time.perf_counter()
    while len(times) < 2 or time.perf_counter() < started + settings.seconds:
        times.append({silent: 0.0, reporting: 0.0})
        for turn, done in enumerate(range(0, interval, _TURN_STEPS), len(times)):
            for side in (silent, reporting) if turn % 2 else (reporting, silent):
                times[-1][side] += run(side, min(_TURN_STEPS, interval - done))
            if time.perf_counter() > flushed + _FLUSH_SECONDS:
                times[-1][reporting] += flush()
                flushed = time.perf_counter()
    times[-1][reporting] += flush()
    return [(each[silent], each[reporting]) for each in times]
