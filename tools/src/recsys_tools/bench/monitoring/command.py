"""The `recsys bench monitoring` command."""

import platform
from typing import TYPE_CHECKING, Annotated

import typer

from recsys_tools.bench.common import machine, options, output
from recsys_tools.bench.common.dlrm_shape import BAGS
from recsys_tools.bench.monitoring.settings import Settings, Sink
from recsys_tools.ranks import run_ranks
from recsys_tools.stack import start_torch

if TYPE_CHECKING:
    from recsys_tools.bench.monitoring.overhead import Overhead

_MAX_IDS = 2**28


def command(
    device: options.TrainingDevice = None,
    tables: Annotated[int, typer.Option(min=1, max=100)] = 26,
    batch_size: Annotated[
        list[int] | None,
        typer.Option(min=1, show_default="512, and 8192 on a GPU", help="May be repeated."),
    ] = None,
    bag: Annotated[int, typer.Option(min=1, help="Ids in each bag.")] = 10,
    dlrm: Annotated[
        bool, typer.Option("--dlrm", help="Time a full DLRM step, not a lookup alone.")
    ] = False,
    cuda_graphs: Annotated[
        bool, typer.Option("--cuda-graphs", help="Replay the DLRM from CUDA graphs.")
    ] = False,
    sink: Annotated[
        Sink, typer.Option(help="Where the events go. Each writes a file.")
    ] = Sink.jsonl,
    interval: Annotated[int, typer.Option(min=1, max=10_000, help="Steps per report.")] = 100,
    seconds: Annotated[
        int, typer.Option(min=0, max=3600, help="Time each batch size so long, or for two reports.")
    ] = 30,
    as_json: options.AsJson = False,
) -> None:
    """The cost of a suppressed log call, and of embedding statistics in a training step."""
    if max(batch_size or [8192]) * (sum(BAGS) if dlrm else tables * bag) > _MAX_IDS:
        raise typer.BadParameter(f"a batch may have at most {_MAX_IDS:,} ids")
    kind = options.choose_device(device)
    import torch

    from recsys_tools.bench.monitoring.calls import measure_calls, measure_sinks
    from recsys_tools.bench.monitoring.overhead import DIM, DLRM_ROWS, ROWS

    on_gpu = kind == "cuda"
    if cuda_graphs and not (dlrm and on_gpu):
        raise typer.BadParameter("--cuda-graphs needs --dlrm and a GPU")
    hardware = torch.cuda.get_device_name() if on_gpu else machine.cores()
    ran_on = f"{hardware}, Python {platform.python_version()}, torch {torch.__version__}"
    calls, sinks = measure_calls(), measure_sinks(tables)
    sizes = batch_size or ([512, 8192] if on_gpu else [512])
    lookup = None if dlrm else (tables, bag)
    settings = Settings(kind, sizes, lookup, cuda_graphs, sink, interval, seconds)
    if dlrm:
        overheads = run_ranks(_measure, 1, settings, device=kind, timeout=None)[0]
        step = f"a full DLRM's, with at most {DLRM_ROWS[kind]:,} rows a table"
    else:
        overheads = _measure(settings)
        step = (
            f"a lookup and its update alone: {tables} tables of {ROWS:,} × {DIM}, {bag} ids a bag"
        )
    if as_json:
        report = {
            "machine": ran_on,
            "call_nanoseconds": calls,
            "sink_microseconds": sinks,
            "statistics": overheads,
        }
        output.print_json(report)
        return

    typer.echo(f"{ran_on}\n\nA log call that emits nothing")
    for case, nanoseconds in calls.items():
        typer.echo(f"  {case:<46}{nanoseconds:>7,.0f} ns")
    typer.echo(f"\nA report of {tables} tables, queued and flushed")
    for name, microseconds in sinks.items():
        typer.echo(f"  {name:<46}{microseconds:>7,.0f} µs")
    typer.echo(
        f"\nStatistics every {interval} steps, to the {sink.value} sink.\nA step is {step}.\n"
        f"  {'batch':>7}{'step ms':>9}   overhead ± standard error"
    )
    for row in overheads:
        typer.echo(
            f"  {row.batch_size:>7,}{row.step_ms:>9.3f}"
            f"{row.overhead:>+11.2%} ± {row.standard_error:.2%}"
        )


def _measure(settings: Settings) -> list["Overhead"]:
    device, lookup = settings.device, settings.lookup
    if lookup is None:
        start_torch(device)
    from recsys_tools.bench.monitoring.overhead import full_dlrm, lookup_alone, measure_overhead

    overheads = []
    for size in settings.batch_sizes:
        if lookup is None:
            make = full_dlrm(device, size, settings.cuda_graphs)
        else:
            make = lookup_alone(device, size, *lookup)
        overheads.append(measure_overhead(make, size, settings))
    return overheads
