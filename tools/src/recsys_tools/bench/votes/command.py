"""The `recsys bench votes` command."""

import statistics
from typing import Annotated

import typer

from recsys_tools.bench.common import launch, options, output
from recsys_tools.doctor import require_working_stack
from recsys_tools.errors import UserError, one_line_errors
from recsys_tools.ranks import torchrun_world_size, under_torchrun

_MODEL_RANKS = 1024


def command(
    ranks: Annotated[
        int | None,
        typer.Option(
            min=2,
            max=options.MAX_LOCAL_RANKS,
            show_default="16",
            help="Local ranks. Each smaller power of two is timed too.",
        ),
    ] = None,
    lookups: Annotated[int, typer.Option(min=1, max=64, help="Lookups in an eager step.")] = 1,
    work_us: Annotated[
        int, typer.Option(min=0, max=1_000_000, help="A step's other Python work, in µs.")
    ] = 1000,
    steps: Annotated[int, typer.Option(min=1, max=100_000, help="Timed steps.")] = 200,
    as_json: options.AsJson = False,
) -> None:
    """The host's time in a step's collectives, beside gloo's own. Also runs under torchrun."""
    with one_line_errors():
        world = torchrun_world_size(ranks) if under_torchrun() else ranks or 16
        if world < 2:
            raise UserError("one rank has no collectives to time; start two or more")
        require_working_stack("cpu")
        from recsys_tools.bench.votes.measure import Settings, measure, packing_us

        settings = Settings(lookups, work_us, steps)
        if (outcome := launch.launch(measure, settings, world, options.Device.cpu)) is None:
            return
    measured, machine = outcome
    packing = packing_us(_MODEL_RANKS) * _hops(_MODEL_RANKS)
    model = _extrapolate(measured, packing, lookups) if len(measured) > 1 else {}
    if as_json:
        report = {"machine": machine, "settings": settings, "measured_us": measured}
        output.print_json(report | {"model_ranks": _MODEL_RANKS, "model_us": model})
        return
    columns = measured | ({_MODEL_RANKS: model} if model else {})
    headings = [*map(str, measured), *[f"{_MODEL_RANKS:,} (model)"] * bool(model)]
    table = output.make_table("ranks", headings)
    table.add_row("hops, ours", *(str(_hops(size)) for size in columns))
    table.add_row("hops, gloo's all-reduce", *(f"{2 * (size - 1):,}" for size in columns))
    table.add_row("messages, gloo's all-to-all", *(f"{size - 1:,}" for size in columns))
    for name, sides in measured[world].items():
        for side in sides:
            times = (f"{column[name][side]:,.0f}" for column in columns.values())
            table.add_row(f"{name}, {side}, µs", *times)
    output.print_text(
        machine,
        table,
        f"Every result was checked. A time is the slowest rank's median over {steps} steps, less "
        f"the step's {work_us:,} µs of other work.",
        "The model is a least-squares line: in hops for ours, and in ranks for gloo's. Ours adds "
        f"{packing:,.0f} µs\nto each all-to-all, measured here, for packing the sizes of "
        f"{_MODEL_RANKS:,} ranks."
        if model
        else "A model needs more than 2 ranks.",
    )


def _hops(ranks: int) -> int:
    return (ranks - 1).bit_length()


def _extrapolate(
    measured: dict[int, dict[str, dict[str, float]]], packing_us: float, lookups: int
) -> dict[str, dict[str, float]]:
    """Return each case's time on `_MODEL_RANKS` ranks, for each side."""
    all_to_alls = {"eager step": lookups, "all-to-all": 1}
    model: dict[str, dict[str, float]] = {name: {} for name in measured[2]}
    for name, sides in model.items():
        for side, scale in (("ours", _hops), ("gloo", int)):
            times = [cases[name][side] for cases in measured.values()]
            slope, intercept = statistics.linear_regression(list(map(scale, measured)), times)
            sides[side] = intercept + slope * scale(_MODEL_RANKS)
        sides["ours"] += packing_us * all_to_alls.get(name, 0)
    return model
