"""`recsys predict`: score rows with a trained model."""

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from recsys_tools.errors import UserError, describe, one_line_errors, say
from recsys_tools.train.command import (
    AllowRoundedIds,
    Decimal,
    Delimiter,
    Device,
    Encoding,
    Header,
    Quotes,
    text_options,
)

if TYPE_CHECKING:
    from recsys_tools.data.spool import Spool
    from recsys_tools.train.run_folder import Checkpoint, Recipe

_BATCH_SIZE = 4096


def command(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a run.")],
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Rows with the run's columns; no label is needed."),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write here, not to standard output.")
    ] = None,
    device: Annotated[Device, typer.Option(help="auto takes a GPU if there is one.")] = Device.auto,
    header: Header = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    encoding: Encoding = None,
    quotes: Quotes = None,
    allow_rounded_ids: AllowRoundedIds = None,
) -> None:
    """Write each row's probability of a positive label: one a line, in the rows' order."""
    from recsys_tools.stack import start_torch
    from recsys_tools.train.reading import find_sources, read_sources
    from recsys_tools.train.run_folder import RunFolder

    with one_line_errors():
        given = text_options(header, delimiter, decimal, encoding, quotes)
        run = RunFolder(folder)
        recipe, checkpoint = run.read_recipe(), run.latest_checkpoint(say)
        if checkpoint is None:
            raise UserError(f"{folder} has no checkpoint yet; continue its run with --resume")
        if checkpoint.step < checkpoint.steps:
            say(f"The run is unfinished: using step {checkpoint.step:,} of {checkpoint.steps:,}")
        given = {name: value for name, value in given.items() if value is not None}
        options = replace(recipe.settings.text_options, **given)
        sources = find_sources(files, options, say)
        if output and output.is_file() and any(output.samefile(each.name) for each in sources):
            raise UserError(f"{output} is an input too; give --output another file")
        schema = (
            replace(recipe.schema, allow_rounded_ids=True) if allow_rounded_ids else recipe.schema
        )
        # All rows are checked before any score is written, so that output is whole or absent.
        with (
            _open_output(output) as file,
            read_sources(sources, schema, say, labelled=False) as read,
        ):
            for text in _scores(recipe, checkpoint, read.spool, start_torch(device.value)):
                file.write(text)
        if output:
            say(f"Wrote {read.spool.rows:,} scores to {output}")


def _scores(
    recipe: "Recipe", checkpoint: "Checkpoint", spool: "Spool", device_type: str
) -> Iterator[str]:
    import torch

    from recsys_tools.data.order import Part
    from recsys_tools.train import checkpoints
    from recsys_tools.train.batches import Batcher
    from recsys_tools.train.model import Batch, ClickModel

    device = torch.device(device_type)
    model = ClickModel(recipe, table_device=device).to(device).eval()
    checkpoints.load(checkpoint, {"model": model.state_dict()})
    for batch in Batcher(recipe, device)(Part(spool, True, test_fraction=1).shares(_BATCH_SIZE)):
        with torch.no_grad():
            _, (logits, _, weights) = model(Batch(*(part.to(device) for part in batch)))
        scores = logits[weights > 0].double().sigmoid()
        yield "".join(f"{score:.7g}\n" for score in scores.tolist())


@contextlib.contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    try:
        if path is None:
            yield sys.stdout
            sys.stdout.flush()
        elif path.exists() and not path.is_file():  # A pipe or a device cannot be renamed over.
            with open(path, "w") as file:
                yield file
        else:
            target = path.resolve()
            partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
            try:
                with open(partial, "w") as file:
                    yield file
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except BrokenPipeError:
        raise  # As under `| head`: typer ends quietly.
    except OSError as error:
        raise UserError(f"{path or 'standard output'}: cannot write: {describe(error)}") from None
