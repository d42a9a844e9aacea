"""What each rank runs: every variant on a fresh copy of the same model."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torchrec.datasets.utils import Batch
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

import recsys_kernels
from recsys_monitoring import format_size
from recsys_pipeline import TrainPipeline, batch_nbytes
from recsys_tools.bench.common import dlrm, machine
from recsys_tools.bench.common.timing import current_device
from recsys_tools.bench.pipeline import meters, models
from recsys_tools.bench.pipeline.results import (
    HOST_VARIANTS,
    VARIANTS,
    Model,
    Result,
    Settings,
    Variant,
    compare_with_stock,
)
from recsys_tools.errors import UserError, say
from recsys_tools.memory_cap import available_bytes

_WARM_UP_STEPS = {"cuda": 10, "cpu": 3}
_STEPS_TO_FILL_A_CACHE = 80
_PROFILED_STEPS = 10
# A graph is first replayed at the fourth step, so these losses cover replays too. Later ones prove
# nothing: under TF32, a last-bit change to the tables can grow to 1% of the ninth loss.
_COMPARED_STEPS = 5
_LOSS_TOLERANCE = 1e-3


@dataclass(eq=False)
class _Case:
    model: Model
    size: int
    batches: list[Batch]


@dataclass
class _Run:
    losses: list[float]
    times: list[float]
    peaks: dict[str, Any]


def measure(settings: Settings) -> list[Result]:
    on_gpu = settings.device == "cuda"
    device = current_device(settings.device)
    dlrm.use_tf32_on_a_gpu(device)
    _check_tables_fit(settings, device)
    variants = [each for each in VARIANTS if on_gpu or not each.cuda_graphs]
    count = dlrm.BATCHES
    if settings.host_cache:  # A batch that came twice would find all its rows in the cache.
        variants, count = list(HOST_VARIANTS), _STEPS_TO_FILL_A_CACHE + settings.steps + 4
    cases = [
        _Case(
            model,
            size,
            models.make_batches(model, settings.max_rows, size, device, settings.ragged, count),
        )
        for model, size in settings.cases
    ]
    results = {}
    for case in cases:
        _log_sizes(case.batches[: dlrm.BATCHES], case.size)
        runs: dict[Variant, list[_Run]] = {variant: [] for variant in variants}
        # Rounds take turns, so that a slow spell of the host does not fall on one variant.
        for _, variant in itertools.product(range(settings.rounds), variants):
            runs[variant].append(_run(variant, settings, case, device))
        for variant in variants:
            results[case, variant] = _summarize(case, variant, runs[variant], runs[variants[0]][0])
        compare_with_stock([results[case, variant] for variant in variants])
    # Last, because launches stay slower in a process that has run the profiler.
    if (on_gpu and not settings.host_cache) or settings.trace:
        for (case, variant), result in results.items():
            model = "" if case.model is Model.dlrm else f"{case.model.value}-"
            name = f"{model}{variant.name.lstrip('+')}-batch{case.size}-rank{dist.get_rank()}.json"
            step, _ = _warmed_up(variant, settings, case, device)
            steps = min(settings.steps, _PROFILED_STEPS)
            trace = settings.trace and settings.trace / name
            result.gpu_busy_ms, result.launches = meters.profile_steps(step, steps, device, trace)
            del step
    return list(results.values())


def _check_tables_fit(settings: Settings, device: torch.device) -> None:
    needed = max(models.table_bytes(model, settings.max_rows) for model, _ in settings.cases)
    if device.type == "cuda":
        free = torch.cuda.mem_get_info(device)[0] * min(settings.ranks, torch.cuda.device_count())
    else:
        free = machine.host_memory_bytes()
    if settings.host_cache:
        free = min(free, available_bytes())
    if needed > free:
        raise UserError(
            f"the tables need {format_size(needed)}, and only {format_size(free)} is free:"
            " lower --max-rows"
        )


def _log_sizes(batches: list[Batch], size: int) -> None:
    sizes = [batch_nbytes(batch) for batch in batches]
    each, total = ", ".join(map(format_size, sizes)), format_size(sum(sizes))
    say(f"rank {dist.get_rank()}: batches of {size:,} samples take {each}; {total} in total")


def _run(variant: Variant, settings: Settings, case: _Case, device: torch.device) -> _Run:
    step, losses = _warmed_up(variant, settings, case, device)
    dist.barrier()
    return _Run(losses, meters.step_times(step, settings.steps, device), meters.read_peaks(device))


def _warmed_up(
    variant: Variant, settings: Settings, case: _Case, device: torch.device
) -> tuple[Callable[[], Any], list[float]]:
    """Return a function that trains one step, and the losses of the first steps, run here."""
    meters.release_memory(device)
    on_host = {"cache_load_factor": settings.host_cache, "uvm_host_mapped": True}
    fused_params = on_host if variant.on_host else {}
    model, optimizer = models.build(case.model, settings.max_rows, device, **fused_params)
    if variant.kernels and (skipped := recsys_kernels.accelerate(model).skipped):
        raise UserError(f"recsys-kernels skipped tables: {skipped}")
    meters.reset_peaks(device)
    iterator = itertools.cycle(case.batches)
    pipeline: Any = None
    if variant.is_ours:
        options = {"inplace_copy": variant.inplace_copy, "cuda_graphs": variant.cuda_graphs}
        pipeline = TrainPipeline(model, optimizer, device, pad_sequences=True, **options)  # type: ignore[arg-type]
    elif variant.name == "stock":
        pipeline = TrainPipelineSparseDist(model, optimizer, device)

    def step() -> Any:
        if pipeline is not None:
            return pipeline.progress(iterator)
        optimizer.zero_grad()
        loss, output = model(next(iterator).to(device, non_blocking=True))
        loss.backward()
        optimizer.step()
        return output

    steps = _STEPS_TO_FILL_A_CACHE if settings.host_cache else _WARM_UP_STEPS[device.type]
    losses = [float(step()[0]) for _ in range(steps)]
    if variant.cuda_graphs and (why := pipeline.report().why_no_graph):
        raise UserError(f"CUDA graphs are not in use: {why}")
    return step, losses[:_COMPARED_STEPS]


def _summarize(case: _Case, variant: Variant, runs: list[_Run], plain: _Run) -> Result:
    losses, expected = torch.tensor([run.losses for run in runs]), torch.tensor(plain.losses)
    error = float((losses / expected - 1).abs().max())
    if not error <= _LOSS_TOLERANCE:
        raise UserError(
            f"for {case.model.value} at batch size {case.size}, the losses of {variant.name!r}"
            f" differ from the first row's by {error:.2%}, so its time is not reported"
        )
    times = torch.tensor([time for run in runs for time in run.times], dtype=torch.float64)
    peaks: dict[str, Any] = {
        name: None if value is None else max(run.peaks[name] for run in runs)
        for name, value in runs[0].peaks.items()
    }
    p50, p90 = (float(times.quantile(q)) for q in (0.5, 0.9))
    figures = p50, p90, float(times.mean())
    return Result(
        case.size, variant.name, *figures, **peaks, loss_error=error, model=case.model.value
    )
