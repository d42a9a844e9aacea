"""Shows results as tables, as JSON or as a bar chart. Nothing here imports torch."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from recsys_tools.errors import UserError, describe, printable
from recsys_tools.locations import require_local


def make_table(title: str, figures: Iterable[str], *, compact: bool = False) -> Table:
    """Make a table: names under `title`, then a right-aligned column for each of `figures`."""
    table = Table(title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=compact)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def print_text(*parts: str | Table, width: int = 100) -> None:
    Console(highlight=False, markup=False, width=width).print(*parts, sep="\n")


def print_json(report: Mapping[str, object]) -> None:
    typer.echo(json.dumps(report, default=_as_json, indent=2))


def _as_json(value: Any) -> object:
    return str(value) if isinstance(value, Path) else dataclasses.asdict(value)


ChartOption = Annotated[
    Path | None, typer.Option(help="Also draw the step times into this .svg or .png file.")
]


def check_chart(path: Path) -> None:
    require_local(path, "--chart")
    if path.suffix not in (".svg", ".png") or not path.parent.is_dir():
        raise UserError(f"{path}: --chart needs a .svg or .png file in a folder that exists")


def draw_chart(
    path: Path, rows: Sequence[tuple[str, float, float]], sides: tuple[str, str], measure: str
) -> None:
    """Draw a bar chart. Each row has a name and two times in ms, whose labels are `sides`."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names, *times = zip(*rows, strict=True)
    positions = range(len(rows))
    figure = Figure(figsize=(7.5, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for label, own, shift, color in zip(
        sides, times, (-0.2, 0.2), ("#a9b1bb", "#1f6feb"), strict=True
    ):
        bars = axes.barh(
            [position + shift for position in positions], own, 0.38, label=label, color=color
        )
    axes.bar_label(bars, [f"{theirs / ours:.1f}×" for _, theirs, ours in rows], padding=3)
    axes.set_yticks(positions, [printable(name) for name in names], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(f"{measure}, ms (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    try:
        with rc_context({"svg.fonttype": "none"}):
            figure.savefig(path, metadata={"Creator": None} if path.suffix == ".svg" else None)
    except OSError as error:
        raise UserError(f"{path}: {describe(error)}") from None
