"""What each rank of a job runs: every variant, on its own copy of the same model."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torchrec.datasets.utils import Batch
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist

import recsys_kernels
from recsys_monitoring import format_size
from recsys_pipeline import TrainPipeline, batch_nbytes
from recsys_tools.bench.common import dlrm, machine
from recsys_tools.bench.common.timing import current_device, highest, synchronize
from recsys_tools.bench.pipeline import jobs, meters
from recsys_tools.bench.pipeline.processes import Memory
from recsys_tools.bench.pipeline.results import (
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
_LOSS_TOLERANCE = 1e-3
# A generous guess at what a rank needs beside its tables.
_BYTES_A_RANK, _BYTES_A_SAMPLE = 2**30, 2**17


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
        fused_params = on_host if variant.on_host else {}
        self._model, self._optimizer = jobs.build(job, settings.max_rows, device, **fused_params)
        self.skipped = recsys_kernels.accelerate(self._model).skipped if variant.kernels else {}
        self._batches, self._device = jobs.repeat(job.model, batches), device
        self.pipeline: Any = None
        if variant.is_ours:
            self.pipeline = TrainPipeline(
                self._model,
                self._optimizer,
                device,
                cuda_graphs=variant.cuda_graphs,
                inplace_copy=variant.inplace_copy,
            )
        elif variant.name == "stock":
            self.pipeline = TrainPipelineSparseDist(self._model, self._optimizer, device)

    def step(self) -> Any:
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
        count = _WARM_UP_STEPS[device.type] + settings.steps + 4 if settings.host_cache else None
        self._batches = jobs.make_batches(job, settings.max_rows, device, settings.ragged, count)
        _log_sizes(self._batches[: dlrm.BATCHES], job.batch_size)
        self._readings = {variant: _Readings() for variant in settings.variants(job.model)}
        self._built: dict[Variant, _Training] = {}
        meters.release_memory(device)
        self._without_models = meters.memory_in_use(device)

    def warm_up(self) -> None:
        """Compile the kernels, and warm up the models that stay in memory."""
        variants = list(self._readings)
        for variant in variants if self._keeps_models else variants[-1:]:
            self._warm(variant)
        synchronize(self._device.type)

    def measure(self) -> list[Result]:
        settings = self._settings
        # Variants take turns, so that a slow spell of the host does not fall on one of them.
        for _, variant in itertools.product(range(settings.rounds), self._readings):
            self._time(variant)
        expected = next(iter(self._readings.values())).losses[0]
        results = [_summarize(self._job, *each, expected) for each in self._readings.items()]
        compare_with_stock(results)
        # Last, because launches stay slower in a process that has run the profiler.
        if (self._device.type == "cuda" and not settings.host_cache) or settings.trace:
            for variant, result in zip(self._readings, results, strict=True):
                result.gpu_busy_ms, result.launches = self._profile(variant)
        return results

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
        losses = [float(training.step()[0]) for _ in range(_COMPARED_STEPS)]
        # The host runs ahead in these, as it does in the timed steps, which takes more memory.
        for _ in range(_WARM_UP_STEPS[self._device.type] - _COMPARED_STEPS):
            training.step()
        peaks = meters.read_peaks(self._device)
        for name, in_use in before.items():  # Leave out the other variant's model.
            peaks[name] -= in_use - self._without_models[name]
        self._readings[variant].losses.append(losses)
        self._readings[variant].peaks.append(peaks)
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
    tables, free = jobs.table_bytes(job.model, settings.max_rows), _free_bytes(settings, device)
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


def _summarize(job: Job, variant: Variant, readings: _Readings, expected: list[float]) -> Result:
    errors = (torch.tensor(readings.losses) / torch.tensor(expected) - 1).abs()
    if not (error := float(errors.max())) <= _LOSS_TOLERANCE:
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
        **peaks,
        **readings.coverage,
    )
