"""`recsys predict`: score rows with a trained model."""

from typing import Annotated

import typer

from recsys_tools.errors import one_line_errors, say
from recsys_tools.scoring import options
from recsys_tools.scoring.output import open_output
from recsys_tools.train import command as train


def command(
    folder: options.Run,
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Rows with the run's columns; no label is needed."),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="A path or a URL to write to."),
    ] = None,
    device: options.Device = train.Device.auto,
    header: train.Header = None,
    delimiter: train.Delimiter = None,
    decimal: train.Decimal = None,
    encoding: train.Encoding = None,
    quotes: train.Quotes = None,
    allow_rounded_ids: train.AllowRoundedIds = None,
) -> None:
    """Write each row's probability of a positive label: one a line, in the rows' order."""
    from recsys_tools.scoring.trained import TrainedRun

    with one_line_errors():
        text = train.text_options(header, delimiter, decimal, encoding, quotes)
        run = TrainedRun(folder)
        rows = run.read(files, text, allow_rounded_ids, labelled=False, output=output)
        # All rows are checked before any score is written, so that output is whole or absent.
        with open_output(output) as file, rows as read:
            for logits, _, _ in run.outputs(run.load(device.value), read.spool):
                scores = logits.double().sigmoid().tolist()
                file.write("".join(f"{score:.7g}\n" for score in scores).encode())
        if output:
            say(f"Wrote {read.spool.rows:,} scores to {output}")
