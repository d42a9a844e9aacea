"""Print results as tables or as JSON."""

import dataclasses
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table


def make_table(title: str, figures: Iterable[str], *, compact: bool = False) -> Table:
    """A column of names under `title`, then a right-aligned one for each of `figures`."""
    table = Table(title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=compact)
    for heading in figures:
        table.add_column(heading, justify="right")
    return table


def print_text(*parts: str | Table, width: int = 100) -> None:
    Console(highlight=False, markup=False, width=width).print(*parts, sep="\n")


def print_json(report: dict[str, Any]) -> None:
    typer.echo(json.dumps(report, default=_as_json, indent=2))


def _as_json(value: Any) -> object:
    return str(value) if isinstance(value, Path) else dataclasses.asdict(value)
