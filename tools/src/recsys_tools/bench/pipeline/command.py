"""The `recsys bench pipeline` command."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from recsys_tools.bench.common import machine, options, output
from recsys_tools.bench.common.dlrm_shape import ROWS
from recsys_tools.bench.pipeline.results import Result, Settings
from recsys_tools.errors import UserError, describe, one_line_errors
from recsys_tools.ranks import passing_on_user_errors, run_ranks
from recsys_tools.stack import start_torch

# Batch sizes, rows in the largest table, and timed steps in each round.
_DEFAULTS = {"cuda": ([2048, 16384], max(ROWS), 50), "cpu": ([256], 20_000, 10)}


def command(
    device: options.TrainingDevice = None,
    ranks: Annotated[int, typer.Option(min=1, max=len(ROWS), help="Ranks on this host.")] = 1,
    batch_size: Annotated[
        list[int] | None,
        typer.Option(
            min=2,
            max=2**18,
            show_default="2048 and 16384; 256 on a CPU",
            help="Samples on each rank; may be repeated.",
        ),
    ] = None,
    max_rows: Annotated[
        int | None,
        typer.Option(min=1, show_default="10 million; 20,000 on a CPU", help="Cap on each table."),
    ] = None,
    ragged: Annotated[bool, typer.Option("--ragged", help="Vary the bags' lengths.")] = False,
    steps: Annotated[
        int | None,
        typer.Option(min=1, max=100_000, show_default="50; 10 on a CPU", help="Steps in a round."),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, max=100, help="Turns that each variant takes.")] = 2,
    trace: Annotated[
        Path | None, typer.Option(help="Write each variant's profiler trace into this folder.")
    ] = None,
    as_json: options.AsJson = False,
) -> None:
    """Step time and memory of a DLRM in a plain loop, TorchRec's pipeline and ours."""
    kind = options.choose_device(device)
    sizes, rows, default_steps = _DEFAULTS[kind]
    settings = Settings(
        device=kind,
        ranks=ranks,
        batch_sizes=tuple(dict.fromkeys(batch_size or sizes)),
        max_rows=max_rows or rows,
        ragged=ragged,
        steps=steps or default_steps,
        rounds=rounds,
        trace=trace and trace.absolute(),
    )
    with one_line_errors():
        if trace is not None:
            _check_writable(trace)
        with passing_on_user_errors():
            by_rank = run_ranks(_measure, ranks, settings, device=kind, timeout=24 * 3600)
    ran_on, results = by_rank[0][0], _worst_memory([results for _, results in by_rank])
    if as_json:
        output.print_json({"machine": ran_on, "settings": settings, "results": results})
        return
    output.print_text(ran_on)
    for size in settings.batch_sizes:
        output.print_text(_table(size, [result for result in results if result.batch_size == size]))
    output.print_text(
        "Each + row adds a feature to the row above; share is its part of the gain over stock.\n"
        "Times are rank 0's. Memory is the highest rank's peak. Losses matched the plain loop's."
    )


def _check_writable(folder: Path) -> None:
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


def _table(size: int, results: list[Result]) -> Table:
    columns = (
        ("P50 ms", "p50_ms", 1, "{:.2f}"),
        ("P90 ms", "p90_ms", 1, "{:.2f}"),
        ("GPU busy ms", "gpu_busy_ms", 1, "{:.2f}"),
        ("speed-up", "speedup", 1, "{:.2f}×"),
        ("share", "share_of_gain", 1, "{:.0%}"),
        ("allocated MB", "peak_allocated_bytes", 2**20, "{:,.0f}"),
        ("reserved MB", "peak_reserved_bytes", 2**20, "{:,.0f}"),
        ("retries", "allocation_retries", 1, "{:.0f}"),
        ("RSS MB", "peak_rss_bytes", 2**20, "{:,.0f}"),
    )
    table = output.make_table(f"batch {size:,}", (heading for heading, *_ in columns), compact=True)
    for result in results:
        cells = [
            "-" if (value := getattr(result, name)) is None else form.format(value / unit)
            for _, name, unit, form in columns
        ]
        table.add_row(result.variant, *cells)
    return table
