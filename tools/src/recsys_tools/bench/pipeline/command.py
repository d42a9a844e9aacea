"""The `recsys bench pipeline` command."""

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from recsys_tools.bench.common import options, output
from recsys_tools.bench.common.dlrm_shape import ROWS
from recsys_tools.bench.common.output import ChartOption, check_chart, draw_chart
from recsys_tools.bench.pipeline import report
from recsys_tools.bench.pipeline.processes import Failure, run_jobs
from recsys_tools.bench.pipeline.results import (
    GPU_MODELS,
    LARGE_MODELS,
    Job,
    Model,
    Result,
    Settings,
    sides,
    typical,
)
from recsys_tools.errors import UserError, describe, one_line_errors, say
from recsys_tools.locations import require_local
from recsys_tools.stack import start_torch

_DEFAULT_STEPS = {"cuda": 50, "cpu": 10}
_GPU_BATCH_SIZES = {
    Model.dlrm: [2048, 16384],
    Model.cross: [2048, 16384],
    Model.sequence: [4096, 16384],
    Model.mlperf: [6912],
}
_MOST_PROCESSES = 12


def command(
    device: options.TrainingDevice = None,
    ranks: Annotated[int, typer.Option(min=1, max=len(ROWS), help="Ranks on this host.")] = 1,
    batch_size: Annotated[
        list[int] | None,
        typer.Option(
            min=2,
            max=2**18,
            show_default="each model's own; 256 on a CPU",
            help="Samples on each rank; may be repeated.",
        ),
    ] = None,
    max_rows: Annotated[
        int | None,
        typer.Option(
            min=1,
            show_default="10 million; mlperf: as many as fit; 20,000 on a CPU",
            help="Cap on each table.",
        ),
    ] = None,
    model: Annotated[
        list[Model] | None,
        typer.Option(
            metavar="NAME",
            show_default="all; mixed-plan only on several ranks, raw-ids-* and mlperf on a GPU",
            help=f"What to train; may be repeated: {', '.join(each.value for each in Model)}.",
        ),
    ] = None,
    ragged: Annotated[
        bool, typer.Option("--ragged/--fixed", help="Whether the bags' lengths vary.")
    ] = True,
    steps: Annotated[
        int | None,
        typer.Option(min=1, max=100_000, show_default="50; 10 on a CPU", help="Steps in a round."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="Turns that each variant takes.")] = 2,
    trace: Annotated[
        Path | None, typer.Option(help="Write each variant's profiler trace into this folder.")
    ] = None,
    chart: ChartOption = None,
    as_json: options.AsJson = False,
    host_cache: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            max=1,
            metavar="SHARE",
            help="Time the large tables in host memory, with this share of their rows cached.",
        ),
    ] = None,
    breakdown: Annotated[
        bool | None,
        typer.Option(
            "--breakdown/--no-breakdown",
            show_default="for dlrm, cross and sequence",
            help="Also time a plain loop, and add our features one at a time.",
        ),
    ] = None,
    compile: Annotated[
        bool | None,
        typer.Option(
            "--compile/--no-compile",
            show_default="for mlperf",
            help="Also time both sides with their dense layers compiled.",
        ),
    ] = None,
    bfloat16: Annotated[
        bool | None,
        typer.Option(
            "--bfloat16/--float32",
            show_default="for mlperf",
            help="Whether forward runs under autocast.",
        ),
    ] = None,
    bfloat16_lookups: Annotated[
        bool, typer.Option("--bfloat16-lookups", help="Have both sides' lookups write bfloat16.")
    ] = False,
    timeout: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=10**6,
            show_default="600, and 2 for each timed step",
            help="Seconds that a job may take to start, to warm up, or to be timed.",
        ),
    ] = None,
) -> None:
    """Step time and memory of typical training jobs, in TorchRec's pipeline and in ours."""
    kind = options.choose_device(device)
    jobs = dict.fromkeys(
        Job(each, size)
        for each in model or (LARGE_MODELS if host_cache else _default_models(kind, ranks))
        for size in batch_size or (_GPU_BATCH_SIZES.get(each, [4096]) if kind == "cuda" else [256])
    )
    settings = Settings(
        device=kind,
        ranks=ranks,
        cases=tuple(jobs),
        batch_sizes=tuple(dict.fromkeys(job.batch_size for job in jobs)),
        max_rows=max_rows or 0,
        ragged=ragged,
        steps=steps or _DEFAULT_STEPS[kind],
        rounds=rounds,
        trace=trace and trace.absolute(),
        host_cache=host_cache,
        breakdown=breakdown,
        compile=compile,
        bfloat16=bfloat16,
        bfloat16_lookups=bfloat16_lookups,
    )
    with one_line_errors():
        if host_cache and any(job.model not in LARGE_MODELS for job in jobs):
            raise UserError("--host-cache is for the models dlrm, cross and sequence")
        others = {job.model for job in jobs} - {*LARGE_MODELS, Model.mlperf}
        if bfloat16_lookups and (others or bfloat16 is False):
            raise UserError(
                "--bfloat16-lookups is for dlrm, cross, sequence and mlperf in bfloat16"
            )
        if host_cache and compile:
            raise UserError("--host-cache and --compile cannot be combined")
        if (host_cache or bfloat16_lookups) and kind != "cuda":
            raise UserError(f"{'--host-cache' if host_cache else '--bfloat16-lookups'} needs a GPU")
        if kind != "cuda" and any(job.model in GPU_MODELS for job in jobs):
            raise UserError("the raw-ids models need a GPU")
        if trace is not None:
            _check_writable(trace)
        if chart is not None:
            check_chart(chart)
        ran_on, by_job, errors = _run(settings, timeout or 600 + 2 * settings.steps * rounds)
        if as_json:
            results = [result for own in by_job.values() for result in own]
            found = {"results": results, "gain": report.overall_gain(by_job), "errors": errors}
            output.print_json({"machine": ran_on, "settings": settings, **found})
        else:
            report.print_results(ran_on, by_job, settings)
        if chart is not None and by_job:
            _draw(chart, by_job, ragged)
        if errors:
            raise UserError(f"{len(errors)} job(s) failed, as shown above: {'; '.join(errors)}")


def _default_models(device: str, ranks: int) -> list[Model]:
    return [
        each
        for each in Model
        if (device == "cuda" or each not in (*GPU_MODELS, Model.mlperf))
        and (ranks > 1 or each is not Model.mixed_plan)
    ]


def _run(settings: Settings, timeout: int) -> tuple[str, dict[Job, list[Result]], dict[str, str]]:
    """Run the jobs. Return the machine's description, each job's results, and the errors."""
    # On a CPU, one job uses all the cores.
    processes = min(_MOST_PROCESSES, len(os.sched_getaffinity(0)))
    at_once = max(1, processes // settings.ranks) if settings.device == "cuda" else 1
    ran_on, by_job, errors = "", {}, {}
    for job, outcome in run_jobs(
        functools.partial(_stages, settings),
        settings.cases,
        ranks=settings.ranks,
        device=settings.device,
        at_once=at_once,
        timeout=timeout,
    ):
        if isinstance(outcome, Failure):
            errors[str(job)] = outcome.message
            typer.echo(f"{job} failed: {outcome.message}", err=True)
        else:
            ran_on, by_job[job] = outcome[0][0], _worst_memory([own for _, own in outcome])
            say(report.progress_line(job, by_job[job]))
    return ran_on, {job: by_job[job] for job in settings.cases if job in by_job}, errors


def _stages(settings: Settings, job: Job) -> Iterator[object]:
    start_torch(settings.device)
    from recsys_tools.bench.pipeline.measure import stages

    return stages(settings, job)


def _worst_memory(by_rank: list[list[Result]]) -> list[Result]:
    names = ("peak_rss_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "allocation_retries")
    for first, *others in zip(*by_rank, strict=True):
        for name in names:
            if getattr(first, name) is not None:
                setattr(first, name, max(getattr(each, name) for each in (first, *others)))
    return by_rank[0]


def _check_writable(folder: Path) -> None:
    require_local(folder, "--trace")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write traces to {folder}: {describe(error)}") from None


def _draw(path: Path, by_job: dict[Job, list[Result]], ragged: bool) -> None:
    pairs = {str(job): sides(by_job[job]) for job in typical(by_job)}
    bars = [(name, stock.step_ms, ours.step_ms) for name, (stock, ours) in pairs.items()]
    labels = "TrainPipelineSparseDist", "recsys-pipeline and recsys-kernels"
    draw_chart(path, bars, labels, f"A step with {'ragged' if ragged else 'fixed'} lengths")
