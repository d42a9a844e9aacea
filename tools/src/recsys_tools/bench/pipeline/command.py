"""The `recsys bench pipeline` command."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from recsys_tools.bench.common import machine, options, output
from recsys_tools.bench.common.dlrm_shape import ROWS
from recsys_tools.bench.common.output import ChartOption, check_chart, draw_chart
from recsys_tools.bench.pipeline.results import Model, Result, Settings
from recsys_tools.errors import UserError, describe, one_line_errors
from recsys_tools.locations import require_local
from recsys_tools.ranks import run_ranks
from recsys_tools.stack import start_torch

# Batch sizes, rows in the largest table, and timed steps in each round.
_DEFAULTS = {"cuda": ([2048, 16384], max(ROWS), 50), "cpu": ([256], 20_000, 10)}
_SEQUENCE_SIZES = {"cuda": [4096, 16384], "cpu": [256]}
_TITLES = {Model.dlrm: "DLRM", Model.cross: "DLRM with cross layers", Model.sequence: "Sequences"}


def command(
    device: options.TrainingDevice = None,
    ranks: Annotated[int, typer.Option(min=1, max=len(ROWS), help="Ranks on this host.")] = 1,
    batch_size: Annotated[
        list[int] | None,
        typer.Option(
            min=2,
            max=2**18,
            show_default="2048 (sequence: 4096) and 16384; 256 on a CPU",
            help="Samples on each rank; may be repeated.",
        ),
    ] = None,
    max_rows: Annotated[
        int | None,
        typer.Option(min=1, show_default="10 million; 20,000 on a CPU", help="Cap on each table."),
    ] = None,
    model: Annotated[
        list[Model] | None, typer.Option(show_default="all", help="What to train; may be repeated.")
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
) -> None:
    """Step time and memory of three models in a plain loop, TorchRec's pipeline and ours."""
    kind = options.choose_device(device)
    sizes, rows, default_steps = _DEFAULTS[kind]
    cases = dict.fromkeys(
        (each, size)
        for each in model or Model
        for size in batch_size or (_SEQUENCE_SIZES[kind] if each is Model.sequence else sizes)
    )
    settings = Settings(
        device=kind,
        ranks=ranks,
        cases=tuple(cases),
        batch_sizes=tuple(dict.fromkeys(size for _, size in cases)),
        max_rows=max_rows or rows,
        ragged=ragged,
        steps=steps or default_steps,
        rounds=rounds,
        trace=trace and trace.absolute(),
        host_cache=host_cache,
    )
    with one_line_errors():
        if host_cache and kind != "cuda":
            raise UserError("--host-cache needs a GPU")
        if trace is not None:
            _check_writable(trace)
        if chart is not None:
            check_chart(chart)
        by_rank = run_ranks(_measure, ranks, settings, device=kind, timeout=24 * 3600)
    ran_on, results = by_rank[0][0], _worst_memory([results for _, results in by_rank])
    by_title = {
        f"{_TITLES[each]}, batch {size:,}": [
            r for r in results if (r.model, r.batch_size) == (each, size)
        ]
        for each, size in cases
    }
    if as_json:
        output.print_json({"machine": ran_on, "settings": settings, "results": results})
    else:
        _print_tables(ran_on, by_title, host_cache)
    if chart is not None:
        bars = [(title, own[1].p50_ms, own[-1].p50_ms) for title, own in by_title.items()]
        sides = "TrainPipelineSparseDist", "recsys-pipeline and recsys-kernels"
        with one_line_errors():
            draw_chart(chart, bars, sides, f"A step with {'ragged' if ragged else 'fixed'} lengths")


def _print_tables(ran_on: str, by_title: dict[str, list[Result]], host_cache: float | None) -> None:
    output.print_text(ran_on)
    for title, results in by_title.items():
        output.print_text(_table(title, results), width=112)
    rows = "Each + row adds a feature to the row above; share is its part of the gain over stock."
    if host_cache:
        rows = "The first row is ours with every table on the device."
    output.print_text(
        f"{rows}\n"
        "Times are rank 0's. Memory is the highest rank's peak. Losses matched the first row's."
    )


def _check_writable(folder: Path) -> None:
    require_local(folder, "--trace")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write traces to {folder}: {describe(error)}") from None


def _measure(settings: Settings) -> tuple[str, list[Result]]:
    start_torch(settings.device)
    import torch

    from recsys_tools.bench.pipeline.measure import measure

    hardware = f"{machine.cores()}, gloo"
    if settings.device == "cuda":
        gpus = min(settings.ranks, torch.cuda.device_count())
        link = " over loopback sockets" if gpus < settings.ranks else ""
        hardware = f"{machine.gpus(gpus)}, TF32, NCCL{link}"
    return f"{settings.ranks} rank(s) on {hardware}, {machine.versions()}", measure(settings)


def _worst_memory(by_rank: list[list[Result]]) -> list[Result]:
    names = ("peak_rss_bytes", "peak_allocated_bytes", "peak_reserved_bytes", "allocation_retries")
    for first, *others in zip(*by_rank, strict=True):
        for name in names:
            if getattr(first, name) is not None:
                setattr(first, name, max(getattr(each, name) for each in (first, *others)))
    return by_rank[0]


def _table(title: str, results: list[Result]) -> Table:
    columns = (
        ("P50 ms", "p50_ms", 1, "{:.2f}"),
        ("P90 ms", "p90_ms", 1, "{:.2f}"),
        ("GPU busy ms", "gpu_busy_ms", 1, "{:.2f}"),
        ("launches", "launches", 1, "{:.0f}"),
        ("speed-up", "speedup", 1, "{:.2f}×"),
        ("share", "share_of_gain", 1, "{:.0%}"),
        ("allocated MB", "peak_allocated_bytes", 2**20, "{:,.0f}"),
        ("reserved MB", "peak_reserved_bytes", 2**20, "{:,.0f}"),
        ("retries", "allocation_retries", 1, "{:.0f}"),
        ("RSS MB", "peak_rss_bytes", 2**20, "{:,.0f}"),
    )
    table = output.make_table("", (heading for heading, *_ in columns), compact=True)
    table.title = title
    for result in results:
        cells = [
            "-" if (value := getattr(result, name)) is None else form.format(value / unit)
            for _, name, unit, form in columns
        ]
        table.add_row(result.variant, *cells)
    return table
