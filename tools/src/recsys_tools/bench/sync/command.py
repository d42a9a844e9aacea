"""The `recsys bench sync` command."""

import dataclasses
from typing import TYPE_CHECKING, Annotated

import typer
from rich.table import Table

from recsys_tools.bench.common import launch, options, output
from recsys_tools.doctor import require_working_stack
from recsys_tools.errors import UserError, one_line_errors

if TYPE_CHECKING:
    from recsys_tools.bench.sync.gradients import GradientSync
    from recsys_tools.bench.sync.measure import Comparison

# Up to three models, a copy for checking ours, the rows' gradients, and gloo's buffers.
_COPIES = 7
# Two models hold the gradient of every step between syncs, each in up to twice its size.
_HELD_COPIES = 4


def command(
    ranks: options.Ranks = None,
    sharding_group_size: options.GroupSize = 2,
    device: options.RanksDevice = options.Device.cpu,
    inter_host: options.InterHost = False,
    rows: Annotated[int, typer.Option(min=1, help="Rows on each rank.")] = 1_000_000,
    tables: Annotated[int, typer.Option(min=1, max=4096, help="Tables that share them.")] = 1,
    dim: Annotated[int, typer.Option(min=4, max=2048, help="Embedding width.")] = 32,
    batch_size: Annotated[int, typer.Option(min=1, max=2**20, help="Examples a rank.")] = 512,
    ids_per_bag: Annotated[int, typer.Option(min=1, max=2**16, help="Uniform random ids.")] = 2,
    steps: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=100_000, show_default="1, 10", help="Steps between syncs; may be repeated."
        ),
    ] = None,
    percent: Annotated[
        list[float] | None,
        typer.Option(
            show_default="10, 30, 100", help="Rows that each replica touches; may be repeated."
        ),
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Timed syncs.")] = 9,
    as_json: options.AsJson = False,
) -> None:
    """Bytes and time of both kinds of sync, beside dense. Also runs under torchrun."""
    if not steps and not percent:
        steps, percent = [1, 10], [10, 30, 100]
    with one_line_errors():
        if dim % 4:
            raise UserError(f"--dim must be a multiple of 4, not {dim}")
        if tables > rows:
            raise UserError(f"--rows {rows} is too few for {tables} tables")
        if not all(0 < share <= 100 for share in percent or []):
            raise UserError("--percent must be above 0 and at most 100")
        world = launch.world_size(ranks, sharding_group_size)
        a_batch = tables * sharding_group_size * batch_size * (8 * ids_per_bag + 4 * dim)
        needed = (rows * (4 * dim + 8 * sharding_group_size) + a_batch) * _COPIES
        needed += _HELD_COPIES * max(steps or [0]) * a_batch
        launch.require_memory(needed, world, device, "lower --rows, --dim, --steps or the batch")
        require_working_stack(device.value)
        from recsys_tools.bench.sync.measure import measure
        from recsys_tools.bench.sync.workload import Settings

        shape = (tables, rows, dim, batch_size, ids_per_bag)
        settings = Settings(
            sharding_group_size, inter_host, *shape, steps or [], percent or [], repeats
        )
        if (outcome := launch.launch(measure, settings, world, device)) is None:
            return
    report, machine = outcome
    if as_json:
        output.print_json({"machine": machine, "settings": settings, **dataclasses.asdict(report)})
        return
    output.print_text(
        f"{machine}\n{world // sharding_group_size} replicas; {rows:,} × {dim} on each rank in "
        f"{tables} table(s); batch {batch_size:,}, {ids_per_bag} ids a bag\n\nAveraging weights",
        _table(report.comparisons),
        "Each sync equalled the dense average. MB are the collectives' results on one rank; dense "
        f"is {report.comparisons[0].dense_nbytes / 1e6:,.1f} MB.\n"
        "Stock is DMPCollection's coalesced all-reduce, and in place is one all-reduce a tensor.\n"
        "The speed-up is over the faster of the two.\n"
        f"Tracking adds {report.tracking_ms:.3f} ms to a step of {report.step_ms:.2f} ms "
        f"({report.tracking_ms / report.step_ms:.1%}).\n"
        f"Fully sharded, a rank frees {report.freed_bytes / 1e6:,.1f} MB of its "
        f"{report.table_bytes / 1e6:,.1f} MB of tables between forward and backward.\n\n"
        "Averaging gradients",
        _gradients_table(report.gradients),
        "Each sync equalled 1D sharding's update. Its time includes the tables' update, and the "
        "steps before it accumulate.",
        width=110,
    )


def _table(comparisons: list["Comparison"]) -> Table:
    counts = ("rows", "collectives", "MB", "fewer bytes")
    times = ("ms", "stock ms", "in place ms", "speed-up")
    table = output.make_table("between syncs", (*counts, *times), compact=True)
    for row in comparisons:
        table.add_row(
            row.between_syncs,
            f"{row.rows:,}",
            str(row.collectives),
            f"{row.nbytes / 1e6:,.2f}",
            f"{row.dense_nbytes / row.nbytes:,.1f}×",
            *(f"{ms:,.2f}" for ms in (row.ms, row.stock_ms, row.in_place_ms)),
            f"{min(row.stock_ms, row.in_place_ms) / row.ms:,.2f}×",
        )
    return table


def _gradients_table(syncs: list["GradientSync"]) -> Table:
    table = output.make_table("between syncs", ("rows", "collectives", "MB", "ms"), compact=True)
    for row in syncs:
        counts = f"{row.rows:,}", str(row.collectives), f"{row.nbytes / 1e6:,.2f}"
        table.add_row(row.between_syncs, *counts, f"{row.ms:,.2f}")
    return table
