"""The `recsys bench checkpoint` command."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from recsys_tools.bench.common import launch, options, output
from recsys_tools.bench.common.dlrm_shape import WIDTH, capped_rows
from recsys_tools.errors import UserError, describe, one_line_errors
from recsys_tools.locations import require_local
from recsys_tools.memory_cap import available_bytes
from recsys_tools.ranks import under_torchrun

_DEFAULTS = {"cuda": (1_200_000, 4096, 100), "cpu": (100_000, 64, 4)}


def command(
    max_rows: Annotated[
        int | None,
        typer.Option(
            min=1, show_default="1,200,000; 100,000 on a CPU", help="Rows in the largest table."
        ),
    ] = None,
    ranks: Annotated[int, typer.Option(min=1, max=8, help="Local ranks.")] = 1,
    folder: Annotated[
        Path | None, typer.Option(show_default="a temporary one", help="On the disk to time.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Saves of each kind.")] = 3,
    device: options.TrainingDevice = None,
    as_json: options.AsJson = False,
) -> None:
    """Time a DLRM's saves beside DCP's: blocking, in the background, and of changed rows only."""
    with one_line_errors():
        require_local(folder, "--folder")
        if under_torchrun():
            raise UserError("this benchmark starts its own ranks; use --ranks, without torchrun")
        kind = options.Device(options.choose_device(device))
        default_rows, batch_size, steps = _DEFAULTS[kind.value]
        size = 4 * WIDTH * sum(capped_rows(max_rows := max_rows or default_rows))
        launch.require_memory(size // ranks, ranks, kind, "lower --max-rows")
        if 3 * size > available_bytes():
            raise UserError(f"the saves need {3 * size / 1e9:,.0f} GB of memory; lower --max-rows")
        from recsys_tools.bench.checkpoint.measure import Settings, measure

        try:
            scratch = tempfile.TemporaryDirectory(dir=folder)
        except OSError as error:
            raise UserError(f"{folder}: cannot write there: {describe(error)}") from None
        with scratch as path:
            settings = Settings(path, max_rows, batch_size, steps, repeats)
            if (outcome := launch.launch(measure, settings, ranks, kind)) is None:
                return
    figures, machine = outcome
    if as_json:
        output.print_json({"machine": machine, "table_bytes": size, **figures})
        return
    table = output.make_table(f"{size / 1e9:,.2f} GB of tables", ["ms"])
    names = {
        "dcp_ms": "Pause: torch.distributed.checkpoint.save",
        "blocking_ms": "Pause: a blocking save",
        "first_background_ms": "Pause: the first save in the background",
        "background_ms": "Pause: a later save in the background",
        "until_whole_ms": "From its start until it is intact",
        "step_ms": f"A step of {batch_size:,} samples",
        "step_while_saving_ms": f"Each of the {steps} steps after the pause",
        "restore_ms": "Checking and loading",
        "incremental_ms": "An incremental save, with 1% of the rows changed",
        "chain_restore_ms": f"Checking and loading {figures['chain_saves']:.0f} of those",
        "first_update_ms": "Publishing every row",
        "update_ms": "Publishing 1% of the rows",
    }
    for key, name in names.items():
        table.add_row(name, f"{figures[key]:,.2f}" if key in figures else "-")
    sizes = "The tables are too small beside the dense state for an incremental save."
    if "incremental_bytes" in figures:
        sizes = (
            f"An incremental save wrote {figures['incremental_bytes'] / 1e6:,.1f} MB. Its rows, "
            f"their numbers and the dense state are {figures['needed_bytes'] / 1e6:,.1f} MB."
        )
    output.print_text(machine, table, sizes, "Each restore gave the weights that had been saved.")
