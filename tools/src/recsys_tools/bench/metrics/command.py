"""The `recsys bench metrics` command."""

from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.table import Table

from recsys_tools.bench.common import machine, options, output
from recsys_tools.bench.metrics.settings import Settings
from recsys_tools.doctor import require_working_stack
from recsys_tools.errors import UserError
from recsys_tools.ranks import RankFailure, run_ranks
from recsys_tools.stack import start_torch

if TYPE_CHECKING:
    from recsys_tools.bench.metrics.grouped import GroupedTimes
    from recsys_tools.bench.metrics.measure import Comparison

_MAX_WINDOW_ROWS = 2**26


class Operation(str, Enum):
    compute = "compute"
    update = "update"
    grouped = "grouped"


def command(
    ranks: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=options.MAX_LOCAL_RANKS,
            show_default="2 and 4",
            help="Ranks; may be repeated.",
        ),
    ] = None,
    device: options.RanksDevice = options.Device.cpu,
    only: Annotated[Operation | None, typer.Option(help="Measure only this part.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, max=2**20, help="Rows on each rank.")] = 1024,
    window_batches: Annotated[
        int, typer.Option(min=1, max=10_000, help="Batches in each rank's window.")
    ] = 10,
    grouped_rows: Annotated[
        int | None,
        typer.Option(
            min=10,
            max=10**8,
            show_default="10,000,000; 1,000,000 on a CPU",
            help="Rows for the per-user metrics, ten for each user.",
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed rounds.")] = 9,
    as_json: options.AsJson = False,
) -> None:
    """Collectives, bytes and time of metric compute and update, beside stock TorchRec."""
    if batch_size * window_batches > _MAX_WINDOW_ROWS:
        raise typer.BadParameter(
            f"--batch-size times --window-batches must be at most {_MAX_WINDOW_ROWS:,}"
        )
    require_working_stack(device.value)
    import torch

    grouped_rows = grouped_rows or (10**7 if device is options.Device.cuda else 10**6)
    settings = Settings(device.value, batch_size, window_batches, repeats, grouped_rows)
    launches = [(Operation.compute, count) for count in ranks or (2, 4)]
    results: dict[str, list[Any]] = {}
    for part, count in [*launches, (Operation.update, 1), (Operation.grouped, 1)]:
        if only in (None, part):
            try:
                found = run_ranks(
                    _measure, count, part, settings, device=device.value, timeout=3600
                )
            except (RankFailure, UserError) as failure:
                typer.echo(f"Error: {failure}", err=True)
                raise typer.Exit(1) from None
            results.setdefault(part.value, []).extend(found[0])

    if device is options.Device.cuda:
        hardware = f"NCCL, {machine.gpus(torch.cuda.device_count())}"
    else:
        hardware = f"gloo on loopback, {machine.cores()}"
    ran_on = f"{hardware}, {machine.versions()}"
    if as_json:
        output.print_json({"machine": ran_on, "settings": settings, **results})
        return
    output.print_text(ran_on, f"{batch_size:,} rows a batch, {window_batches:,} batches a window")
    if device is options.Device.cuda and "compute" in results:
        output.print_text("Ranks that share a GPU talk over loopback sockets, not NVLink.")
    output.print_text(
        *(
            _grouped_table(rows) if part == "grouped" else _table(part, rows)
            for part, rows in results.items()
        ),
        "Values matched stock's. Bytes are the collectives' results on one rank.",
    )


def _measure(part: Operation, settings: Settings) -> list["Comparison"] | list["GroupedTimes"]:
    start_torch(settings.device)
    from recsys_tools.bench.metrics.grouped import measure_grouped
    from recsys_tools.bench.metrics.measure import measure_compute, measure_update

    if part is Operation.grouped:
        return measure_grouped(settings)
    return (measure_compute if part is Operation.compute else measure_update)(settings)


def _grouped_table(sizes: list["GroupedTimes"]) -> Table:
    headings = ("users", "NDCG ms", "AUC ms", "stock's AUC ms", "speed-up")
    table = output.make_table("per-user compute(), rows", headings, compact=True)
    for size in sizes:
        stock = size.stock_auc_ms
        compared = (f"{stock:,.1f}", f"{stock / size.auc_ms:,.0f}×") if stock else ("-", "-")
        times = f"{size.ndcg_ms:,.1f}", f"{size.auc_ms:,.1f}"
        table.add_row(f"{size.rows:,}", f"{size.users:,}", *times, *compared)
    return table


def _table(call: str, comparisons: list["Comparison"]) -> Table:
    headings = ("ranks", "module", "collectives", "bytes", "operators", "ms", "speed-up")
    table = output.make_table(f"{call}()", headings, compact=True)
    for row in comparisons:
        speedup = f"{row.stock.milliseconds / row.packed.milliseconds:.1f}×"
        for cost, lead, last in (
            (row.stock, (row.title, str(row.ranks), "stock"), ""),
            (row.packed, ("", "", "packed"), speedup),
        ):
            counts = (f"{count:,.0f}" for count in (cost.collectives, cost.nbytes, cost.operators))
            table.add_row(*lead, *counts, f"{cost.milliseconds:.3f}", last)
    return table
