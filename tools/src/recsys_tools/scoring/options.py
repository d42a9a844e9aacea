"""The options that these commands share."""

from typing import Annotated

import typer

from recsys_tools.train import command

Run = Annotated[str, typer.Argument(metavar="DIR", help="The --out folder or URL of a run.")]
Device = Annotated[command.Device, typer.Option(help="auto takes a GPU if there is one.")]
