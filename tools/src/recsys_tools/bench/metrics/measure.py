"""Run TorchRec's metric module and ours on the same batches, compare values, and time them."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import cycle, islice

import torch
import torch.distributed as dist
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import MetricsConfig, RecMetricDef, RecMetricEnum, RecTaskInfo

from recsys_metrics import PackedMetricModule
from recsys_tools.bench.common.timing import highest, seconds_when_idle
from recsys_tools.bench.common.traffic import Traffic
from recsys_tools.bench.metrics.settings import Settings

NINE = ("ne", "calibration", "ctr", "mse", "mae", "accuracy", "precision", "recall", "weighted_avg")
UPDATES_BETWEEN_COMPUTES = 4
_UPDATES_PER_REPEAT = 32
_DISTINCT_BATCHES = 7


@dataclass(frozen=True)
class MetricSet:
    title: str
    metrics: tuple[str, ...]
    tasks: int


EIGHT_TASKS = MetricSet("9 metrics, 8 tasks", NINE, 8)
COMPUTE_SETS = (EIGHT_TASKS, MetricSet("9 metrics and AUC, 1 task", (*NINE, "auc"), 1))
UPDATE_SETS = (
    MetricSet("NE, calibration, CTR, AUC", ("ne", "calibration", "ctr", "auc"), 1),
    MetricSet("NE, calibration, CTR, MSE", ("ne", "calibration", "ctr", "mse"), 1),
    EIGHT_TASKS,
)


@dataclass(frozen=True)
class Cost:
    """The cost of one call."""

    collectives: float
    nbytes: float
    operators: float
    milliseconds: float


@dataclass(frozen=True)
class Comparison:
    title: str
    ranks: int
    stock: Cost
    packed: Cost


def measure_compute(settings: Settings) -> list[Comparison]:
    """Time `compute` on each rank. A time is the median, over repeats, of the slowest rank's."""
    return [_compare_compute(metric_set, settings) for metric_set in COMPUTE_SETS]


def measure_update(settings: Settings) -> list[Comparison]:
    """Time `update` on one rank. A time is the median, over repeats, of a run's mean."""
    return [_compare_update(metric_set, settings) for metric_set in UPDATE_SETS]


def _compare_compute(metric_set: MetricSet, settings: Settings) -> Comparison:
    modules, batches = _prepare(metric_set, settings)
    counts, seconds = [], torch.zeros(2, settings.repeats, dtype=torch.float64, device="cpu")
    # The two untimed rounds agree on the layout, and count collectives.
    for repeat in range(-2, settings.repeats):
        inputs, values = list(islice(batches, UPDATES_BETWEEN_COMPUTES)), []
        for side, module in enumerate(modules):
            for batch in inputs:
                module.update(batch)
            if repeat < 0:
                with Traffic() as traffic:
                    values.append(module.compute())
                counts.append(traffic)
                continue
            dist.barrier()
            start = seconds_when_idle(settings.device)
            values.append(module.compute())
            seconds[side, repeat] = seconds_when_idle(settings.device) - start
        _require_same(metric_set, *values)
    costs = map(_cost, counts[-2:], highest(seconds.tolist()).tolist())
    return Comparison(metric_set.title, dist.get_world_size(), *costs)


def _compare_update(metric_set: MetricSet, settings: Settings) -> Comparison:
    modules, batches = _prepare(metric_set, settings)

    def run(module: RecMetricModule, inputs: list[dict[str, torch.Tensor]]) -> None:
        for batch in inputs:
            module.update(batch)
        for metric in module.rec_metrics.rec_metrics:
            metric.unsync()  # does nothing but touch the states, which applies buffered updates

    counts, seconds = [], ([], [])  # type: ignore[var-annotated]
    for repeat in range(-1, settings.repeats):
        inputs = list(islice(batches, _UPDATES_PER_REPEAT))
        for side, module in enumerate(modules):
            if repeat < 0:
                with Traffic() as traffic:
                    run(module, inputs)
                counts.append(traffic)
                continue
            start = seconds_when_idle(settings.device)
            run(module, inputs)
            seconds[side].append(seconds_when_idle(settings.device) - start)
    _require_same(metric_set, *(module.local_compute() for module in modules))
    costs = (
        _cost(*measured, _UPDATES_PER_REPEAT) for measured in zip(counts, seconds, strict=True)
    )
    return Comparison(metric_set.title, 1, *costs)


def _prepare(
    metric_set: MetricSet, settings: Settings
) -> tuple[list[RecMetricModule], Iterator[dict[str, torch.Tensor]]]:
    """Build both modules with full windows, as in a long run, and endless batches."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tasks = [
        RecTaskInfo(f"task{i}", f"label{i}", f"prediction{i}", f"weight{i}")
        for i in range(metric_set.tasks)
    ]
    window = settings.window_batches * settings.batch_size * ranks
    definitions = {
        RecMetricEnum(name): RecMetricDef(rec_tasks=tasks, window_size=window)
        for name in metric_set.metrics
    }
    config = MetricsConfig(rec_tasks=tasks, rec_metrics=definitions)
    device = torch.device(settings.device)
    modules = [
        generate_metric_module(kind, config, settings.batch_size, ranks, rank, {}, device)
        for kind in (RecMetricModule, PackedMetricModule)
    ]

    generator = torch.Generator().manual_seed(rank)
    distinct = []
    for _ in range(_DISTINCT_BATCHES):
        batch = {}
        for task in tasks:
            scores, draws, weights = torch.rand(3, settings.batch_size, generator=generator)
            batch[task.prediction_name] = scores.to(device)
            batch[task.label_name] = (draws < scores).float().to(device)
            batch[task.weight_name] = weights.to(device)
        distinct.append(batch)
    batches = cycle(distinct)
    for batch in islice(batches, settings.window_batches):
        for module in modules:
            module.update(batch)
    return modules, batches


def _cost(traffic: Traffic, seconds: list[float], calls: int = 1) -> Cost:
    totals = (traffic.collectives, traffic.nbytes, traffic.operators)
    return Cost(*(total / calls for total in (*totals, 1000 * statistics.median(seconds))))


def _require_same(
    metric_set: MetricSet, stock: Mapping[str, torch.Tensor], ours: Mapping[str, torch.Tensor]
) -> None:
    torch.testing.assert_close(
        dict(ours),
        dict(stock),
        rtol=1e-6,
        atol=0,
        equal_nan=True,
        msg=lambda text: f"{metric_set.title}: the values differ from TorchRec's: {text}",
    )
