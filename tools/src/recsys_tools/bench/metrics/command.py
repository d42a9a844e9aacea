"""The `recsys bench metrics` command."""

import dataclasses
import json
import os
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from recsys_tools.bench.device import Device
from recsys_tools.doctor import require_working_stack
from recsys_tools.ranks import RankFailure, run_ranks
from recsys_tools.stack import start_torch

if TYPE_CHECKING:
    from recsys_tools.bench.metrics.measure import Comparison

_MAX_RANKS = 64
_MAX_WINDOW_ROWS = 2**26


class Part(str, Enum):
    compute = "compute"
    update = "update"


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str
    batch_size: int
    window_batches: int
    repeats: int


def command(
    ranks: Annotated[
        list[int] | None,
        typer.Option(min=1, max=_MAX_RANKS, show_default="2 and 4", help="Ranks; may be repeated."),
    ] = None,
    device: Annotated[Device, typer.Option(help="cpu uses gloo, cuda uses NCCL.")] = Device.cpu,
    only: Annotated[Part | None, typer.Option(help="Measure one of the two calls.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, max=2**20, help="Rows on each rank.")] = 1024,
    window_batches: Annotated[
        int, typer.Option(min=1, max=10_000, help="Batches in each rank's window.")
    ] = 10,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed rounds.")] = 9,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
) -> None:
    """Collectives, bytes and time of metric compute and update, beside stock TorchRec."""
    if batch_size * window_batches > _MAX_WINDOW_ROWS:
        raise typer.BadParameter(
            f"--batch-size times --window-batches must be at most {_MAX_WINDOW_ROWS:,}"
        )
    require_working_stack(device.value)
    import torch
    import torchrec

    settings = Settings(device.value, batch_size, window_batches, repeats)
    launches = [(Part.compute, count) for count in ranks or (2, 4)]
    results: dict[str, list[Comparison]] = {}
    for part, count in [*launches, (Part.update, 1)]:
        if only in (None, part):
            try:
                found = run_ranks(
                    _measure, count, part, settings, device=device.value, timeout=3600
                )
            except RankFailure as failure:
                typer.echo(f"Error: {failure}", err=True)
                raise typer.Exit(1) from None
            results.setdefault(part.value, []).extend(found[0])

    if device is Device.cuda:
        hardware = f"NCCL, {torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    else:
        hardware = f"gloo on loopback, {len(os.sched_getaffinity(0))} cores"
    machine = f"{hardware}, torch {torch.__version__}, TorchRec {torchrec.__version__}"
    if as_json:
        report = {"machine": machine, "settings": settings, **results}
        typer.echo(json.dumps(report, default=dataclasses.asdict, indent=2))
        return
    console = Console(highlight=False, markup=False, width=100)
    console.print(f"{machine}\n{batch_size:,} rows a batch, {window_batches:,} batches a window")
    if device is Device.cuda and "compute" in results:
        console.print("Ranks that share a GPU talk over loopback sockets, not NVLink.")
    for call, comparisons in results.items():
        console.print(_table(call, comparisons))
    console.print("Values matched stock's. Bytes are the collectives' results on one rank.")


def _measure(part: Part, settings: Settings) -> list["Comparison"]:
    start_torch(settings.device)
    from recsys_tools.bench.metrics.measure import measure_compute, measure_update

    return (measure_compute if part is Part.compute else measure_update)(settings)


def _table(call: str, comparisons: list["Comparison"]) -> Table:
    table = Table(f"{call}()", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("ranks", "module", "collectives", "bytes", "operators", "ms", "speed-up"):
        table.add_column(heading, justify="right")
    for row in comparisons:
        speedup = f"{row.stock.milliseconds / row.packed.milliseconds:.1f}×"
        for cost, lead, last in (
            (row.stock, (row.title, str(row.ranks), "stock"), ""),
            (row.packed, ("", "", "packed"), speedup),
        ):
            counts = (f"{count:,.0f}" for count in (cost.collectives, cost.nbytes, cost.operators))
            table.add_row(*lead, *counts, f"{cost.milliseconds:.3f}", last)
    return table
