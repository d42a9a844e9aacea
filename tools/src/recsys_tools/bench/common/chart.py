"""A bar chart of our times beside a baseline's. Nothing here imports torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from recsys_tools.errors import UserError, describe, printable
from recsys_tools.locations import require_local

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
    """Each row is a name, the baseline's milliseconds and ours. `sides` names those two."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    names, *times = zip(*rows, strict=True)
    places = range(len(rows))
    figure = Figure(figsize=(7.5, 1.2 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for label, own, shift, color in zip(
        sides, times, (-0.2, 0.2), ("#a9b1bb", "#1f6feb"), strict=True
    ):
        bars = axes.barh([place + shift for place in places], own, 0.38, label=label, color=color)
    axes.bar_label(bars, [f"{theirs / ours:.1f}×" for _, theirs, ours in rows], padding=3)
    axes.set_yticks(places, [printable(name) for name in names], parse_math=False)
    axes.invert_yaxis()
    axes.set_xlabel(f"{measure}, ms (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    try:
        with rc_context({"svg.fonttype": "none"}):
            figure.savefig(path, metadata={"Creator": None} if path.suffix == ".svg" else None)
    except OSError as error:
        raise UserError(f"{path}: {describe(error)}") from None
