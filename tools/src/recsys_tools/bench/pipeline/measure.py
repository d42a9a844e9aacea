"""What each rank of a job runs: every variant, on its own copy of the same model."""

import itertools
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import SparseType
from torchrec.datasets.utils import Batch
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

import recsys_kernels
from recsys_monitoring import format_size
from recsys_pipeline import TrainPipeline, batch_nbytes
from recsys_tools.bench.common import dlrm, dlrm_shape, machine
from recsys_tools.bench.common.timing import current_device, highest, synchronize
from recsys_tools.bench.pipeline import jobs, meters
from recsys_tools.bench.pipeline.processes import Memory
from recsys_tools.bench.pipeline.results import (
    COMPILED_STOCK,
    Job,
    Model,
    Result,
    Settings,
    Variant,
    compare_with_stock,
)
from recsys_tools.errors import UserError, say
from recsys_tools.memory_cap import available_bytes

# On a GPU these see each batch several times, so that graphs are captured and caches are full.
_WARM_UP_STEPS = {"cuda": 80, "cpu": 5}
_PROFILED_STEPS = 10
# A graph is first replayed at the fourth step, so these losses cover replays too. Later ones prove
# nothing: under TF32, a last-bit change to the tables can grow to 1% of the ninth loss.
_COMPARED_STEPS = 5
_LOSS_TOLERANCE, _BFLOAT16_LOSS_TOLERANCE = 1e-3, 1e-2
# A generous guess at what a rank needs beside its tables.
_BYTES_A_RANK, _BYTES_A_SAMPLE = 2**30, 2**17
_BYTES_BESIDE_THE_LARGEST_TABLES = 10 * 2**30
_CPU_ROWS = 20_000


class _Training:
    """One variant's model, optimizer and pipeline."""

    def __init__(
        self,
        variant: Variant,
        settings: Settings,
        job: Job,
        batches: list[Batch],
        device: torch.device,
    ) -> None:
        on_host = {"cache_load_factor": settings.host_cache, "uvm_host_mapped": True}
        fused_params: dict[str, object] = dict(on_host) if variant.on_host else {}
        if settings.bfloat16_lookups:
            fused_params["output_dtype"] = SparseType.BF16
        if job.model is Model.raw_ids_dynamic:
            built = jobs.build_on_full_tables(job, settings.max_rows, device, variant.kernels)
        else:
            built = jobs.build(job, settings.max_rows, device, **fused_params)
        self._model, self._optimizer = built
        self.skipped = recsys_kernels.accelerate(self._model).skipped if variant.kernels else {}
        self._batches, self._device = jobs.repeat(job.model, batches), device
        self._autocast = torch.bfloat16 if settings.autocasts(job.model) else None
        self._is_ours, self._is_to_compile = variant.is_ours, variant == COMPILED_STOCK
        self.pipeline: Any = None
        if variant.is_ours:
            self.pipeline = TrainPipeline(
                self._model,
                self._optimizer,
                device,
                cuda_graphs=variant.cuda_graphs,
                compile=variant.compiles,
                autocast=self._autocast,
                inplace_copy=variant.inplace_copy,
            )
        elif variant.name.startswith("stock"):
            self.pipeline = TrainPipelineSparseDist(self._model, self._optimizer, device)

    def step(self) -> Any:
        if self._is_ours or self._autocast is None:
            output = self._step()
        else:
            with torch.autocast(self._device.type, self._autocast):
                output = self._step()
        if self._is_to_compile:  # Not before the first step, whose trace refuses compiled modules.
            self._is_to_compile = False
            jobs.compile_dense_modules(self._model.module)  # type: ignore[arg-type]
        return output

    def _step(self) -> Any:
        if self.pipeline is not None:
            return self.pipeline.progress(self._batches)
        self._optimizer.zero_grad()
        loss, output = self._model(next(self._batches).to(self._device, non_blocking=True))
        loss.backward()
        self._optimizer.step()
        return output


@dataclass
class _Readings:
    """One variant's first losses and peaks from each warm-up, and step times from each round."""

    losses: list[list[float]] = field(default_factory=list)
    peaks: list[dict[str, Any]] = field(default_factory=list)
    times: list[list[float]] = field(default_factory=list)
    start_seconds: float = 0.0
    coverage: dict[str, Any] = field(default_factory=dict)  # The last fields of a `Result`.


class _Bench:
    """Builds, times and profiles the variants of one job.

    With `keeps_models`, each variant is built once and they stay in memory together. Otherwise one
    is built for each turn.
    """

    def __init__(
        self, settings: Settings, job: Job, device: torch.device, keeps_models: bool
    ) -> None:
        self._settings, self._job, self._device = settings, job, device
        self._keeps_models = keeps_models
        # With a cache, a batch that came twice would find all its rows there.
        is_fresh = settings.host_cache or job.model in (Model.mlperf, Model.raw_ids_dynamic)
        count = _WARM_UP_STEPS[device.type] + settings.steps + 4 if is_fresh else None
        self._batches = jobs.make_batches(job, settings.max_rows, device, settings.ragged, count)
        _log_sizes(self._batches[: dlrm.BATCHES], job.batch_size)
        self._readings = {variant: _Readings() for variant in settings.variants(job.model)}
        self._built: dict[Variant, _Training] = {}
        meters.release_memory(device)
        self._without_models = meters.memory_in_use(device)

    def warm_up(self) -> None:
        """Compile the kernels, and warm up the models that stay in memory."""
        variants = list(self._readings)
        slow_to_start = [variants[-1], *(each for each in variants[:-1] if each.compiles)]
        for variant in variants if self._keeps_models else slow_to_start:
            self._warm(variant)
        synchronize(self._device.type)

    def measure(self) -> list[Result]:
        settings = self._settings
        # Variants take turns, so that a slow spell of the host does not fall on one of them.
        for _, variant in itertools.product(range(settings.rounds), self._readings):
            self._time(variant)
        results = [
            _summarize(settings, self._job, variant, readings, self._expected_losses(variant))
            for variant, readings in self._readings.items()
        ]
        compare_with_stock(results)
        # Last, because launches stay slower in a process that has run the profiler.
        if (self._device.type == "cuda" and not settings.host_cache) or settings.trace:
            for variant, result in zip(self._readings, results, strict=True):
                result.gpu_busy_ms, result.launches = self._profile(variant)
        return results

    def _expected_losses(self, variant: Variant) -> list[float]:
        """Return the losses of the first variant that has the same model."""
        is_dynamic = self._job.model is Model.raw_ids_dynamic and variant.kernels
        first = next(each for each in self._readings if each.kernels or not is_dynamic)
        return self._readings[first].losses[0]

    def _warm(self, variant: Variant) -> _Training:
        """Return the variant's training, after building it and warming it up if need be."""
        if variant in self._built:
            return self._built[variant]
        if not self._keeps_models:
            self._built.clear()
        # The variant with CUDA graphs is built last, so no graph that is kept comes before this.
        meters.release_memory(self._device)
        before = meters.memory_in_use(self._device) if self._built else self._without_models
        training = _Training(variant, self._settings, self._job, self._batches, self._device)
        meters.reset_peaks(self._device)
        losses, start = [float(training.step()[0])], time.perf_counter()
        losses += [float(training.step()[0]) for _ in range(_COMPARED_STEPS - 1)]
        readings = self._readings[variant]
        readings.start_seconds = readings.start_seconds or time.perf_counter() - start
        # The host runs ahead in these, as it does in the timed steps, which takes more memory.
        for _ in range(_WARM_UP_STEPS[self._device.type] - _COMPARED_STEPS):
            training.step()
        peaks = meters.read_peaks(self._device)
        for name, in_use in before.items():  # Leave out the other variant's model.
            peaks[name] -= in_use - self._without_models[name]
        readings.losses.append(losses)
        readings.peaks.append(peaks)
        self._built[variant] = training
        return training

    def _time(self, variant: Variant) -> None:
        training, readings = self._warm(variant), self._readings[variant]
        if self._keeps_models and not readings.times:
            # The allocator's cache has been emptied, and the GPU has been idle.
            for _ in self._batches:
                training.step()
        synchronize(self._device.type)
        dist.barrier()
        replays = training.pipeline.report().graph_replays if variant.is_ours else 0
        readings.times.append(meters.step_times(training.step, self._settings.steps, self._device))
        if variant.is_ours:
            report = training.pipeline.report()
            # `step_times` runs one more step, to start its clock.
            share = (report.graph_replays - replays) / (self._settings.steps + 1)
            readings.coverage = {
                "why_no_graph": report.why_no_graph,
                "outside_graph": report.outside_graph,
                "graph_captures": report.graph_captures,
                "replayed_share": min(share, readings.coverage.get("replayed_share", 1)),
                "padding": report.padding,
                "skipped_tables": training.skipped,
                "not_compiled": report.not_compiled,
            }

    def _profile(self, variant: Variant) -> tuple[float | None, float | None]:
        model, size = self._job
        prefix = "" if model is Model.dlrm else f"{model.value}-"
        name = f"{prefix}{variant.name.lstrip('+')}-batch{size}-rank{dist.get_rank()}.json"
        trace = self._settings.trace and self._settings.trace / name
        steps = min(self._settings.steps, _PROFILED_STEPS)
        return meters.profile_steps(self._warm(variant).step, steps, self._device, trace)


def stages(settings: Settings, job: Job) -> Iterator[object]:
    """Run the three stages that `processes` describes. The result is the machine and `Result`s."""
    device = current_device(settings.device)
    dlrm.use_tf32_on_a_gpu(device)
    free = _free_bytes(settings, device)
    max_rows = settings.max_rows or _default_rows(settings, job.model, free)
    settings, tables = replace(settings, max_rows=max_rows), jobs.table_bytes(job.model, max_rows)
    if tables > free:
        raise UserError(
            f"the tables need {format_size(tables)}, and only {format_size(free)} is free:"
            " lower --max-rows"
        )
    one_model = tables + settings.ranks * (_BYTES_A_RANK + _BYTES_A_SAMPLE * job.batch_size)
    keeps_models = len(settings.variants(job.model)) == 2 and 2 * one_model <= free
    yield Memory(2 * one_model if keeps_models else one_model, free)
    bench = _Bench(settings, job, device, keeps_models)
    bench.warm_up()
    yield None
    yield _describe_machine(settings), bench.measure()


def _default_rows(settings: Settings, model: Model, free: int) -> int:
    if settings.device == "cpu":
        return _CPU_ROWS
    room = free - settings.ranks * _BYTES_BESIDE_THE_LARGEST_TABLES
    return jobs.most_rows_within(model, room) if model is Model.mlperf else dlrm_shape.USUAL_CAP


def _free_bytes(settings: Settings, device: torch.device) -> int:
    """Return the memory that is free for all ranks together. Every rank gets the same number."""
    free = available_bytes()
    if device.type == "cuda":
        gpus = min(settings.ranks, torch.cuda.device_count())
        on_gpus = torch.cuda.mem_get_info(device)[0] * gpus
        free = min(free, on_gpus) if settings.host_cache else on_gpus
    return -int(highest([-free]))


def _describe_machine(settings: Settings) -> str:
    hardware = f"{machine.cores()}, gloo"
    if settings.device == "cuda":
        gpus = min(settings.ranks, torch.cuda.device_count())
        link = " over loopback sockets" if gpus < settings.ranks else ""
        hardware = f"{machine.gpus(gpus)}, TF32, NCCL{link}"
    return f"{settings.ranks} rank(s) on {hardware}, {machine.versions()}"


def _log_sizes(batches: list[Batch], size: int) -> None:
    sizes = [batch_nbytes(batch) for batch in batches]
    each, total = ", ".join(map(format_size, sizes)), format_size(sum(sizes))
    say(f"rank {dist.get_rank()}: batches of {size:,} samples take {each}; {total} in total")


def _summarize(
    settings: Settings, job: Job, variant: Variant, readings: _Readings, expected: list[float]
) -> Result:
    errors = (torch.tensor(readings.losses) / torch.tensor(expected) - 1).abs()
    tolerance = _BFLOAT16_LOSS_TOLERANCE if settings.autocasts(job.model) else _LOSS_TOLERANCE
    if not (error := float(errors.max())) <= tolerance:
        found, wanted = (
            " ".join(f"{loss:.5f}" for loss in losses)
            for losses in (readings.losses[int(errors.amax(1).argmax())], expected)
        )
        raise UserError(
            f"the losses of {variant.name!r} differ from the first variant's by {error:.2%},"
            f" so no time is reported: {found} against {wanted}"
        )
    times = torch.tensor(readings.times, dtype=torch.float64)
    peaks: dict[str, Any] = {
        name: None if value is None else max(each[name] for each in readings.peaks)
        for name, value in readings.peaks[0].items()
    }
    return Result(
        job.model.value,
        job.batch_size,
        variant.name,
        step_ms=statistics.median(times.mean(1).tolist()),
        p50_ms=float(times.quantile(0.5)),
        p90_ms=float(times.quantile(0.9)),
        mean_ms=float(times.mean()),
        loss_error=error,
        table_bytes=jobs.table_bytes(job.model, settings.max_rows),
        start_seconds=readings.start_seconds,
        **peaks,
        **readings.coverage,
    )
