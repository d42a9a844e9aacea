"""The `recsys bench collectives` command."""

import re
from typing import Annotated

import typer

from recsys_tools.bench.common import launch, options, output
from recsys_tools.doctor import require_working_stack
from recsys_tools.errors import UserError, one_line_errors, quoted

_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_DEFAULT_SIZES = ["4K", "64K", "1M", "16M"]
# The input, the gradient, their expected values and the collectives' own buffers.
_COPIES = 10


def command(
    ranks: options.Ranks = None,
    sharding_group_size: options.GroupSize = 2,
    device: options.RanksDevice = options.Device.cpu,
    inter_host: options.InterHost = False,
    size: Annotated[
        list[str] | None,
        typer.Option(
            show_default=", ".join(_DEFAULT_SIZES), help="Bytes on each rank; may be repeated."
        ),
    ] = None,
    dim: Annotated[int, typer.Option(min=1, max=2**16, help="Embedding width.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, max=100_000, help="Timed calls.")] = 100,
    as_json: options.AsJson = False,
) -> None:
    """Latency and bus bandwidth of the collectives in 2D training. Also runs under torchrun."""
    with one_line_errors():
        sizes = sorted({_parse_size(text) for text in size or _DEFAULT_SIZES})
        world = launch.world_size(ranks, sharding_group_size)
        launch.require_memory(sizes[-1] * _COPIES, world, device, "lower --size")
        require_working_stack(device.value)
        from recsys_tools.bench.collectives.measure import Settings, measure

        settings = Settings(sharding_group_size, inter_host, sizes, dim, repeats)
        if (outcome := launch.launch(measure, settings, world, device)) is None:
            return
    results, machine = outcome
    if as_json:
        output.print_json({"machine": machine, "settings": settings, "results": results})
        return
    headings = ("ranks", "bytes", "p50 ms", "p90 ms", "p99 ms", "bus GB/s")
    table = output.make_table("collective", headings)
    for row in results:
        figures = (f"{x:.3f}" for x in (row.p50_ms, row.p90_ms, row.p99_ms, row.bus_gb_per_s))
        table.add_row(row.collective, str(row.ranks), f"{row.nbytes:,}", *figures)
    output.print_text(
        machine,
        table,
        f"Every result was checked. Times are the slowest rank's over {repeats} calls, with all "
        "groups at work.\nBus bandwidth is bytes × (ranks − 1) / ranks / p50, doubled for the "
        "all-reduce.",
    )


def _parse_size(text: str) -> int:
    match = re.fullmatch(r"([1-9][0-9]{0,14})(?:([KMG])I?)?B?", text.strip().upper())
    if match is None:
        raise UserError(f"--size {quoted(text)} is not a size such as 4096, 64K, 16M or 1G")
    return int(match[1]) * _UNITS[match[2] or ""]
