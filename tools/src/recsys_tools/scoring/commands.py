"""`recsys predict`, `recsys evaluate` and `recsys export`.

Modules that need torch are imported inside the commands, so that `--help` and errors in the
arguments come quickly.
"""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from recsys_tools.errors import UserError, describe, one_line_errors, say
from recsys_tools.locations import locate, replacing
from recsys_tools.stack import gc_paused
from recsys_tools.train import command as train

_IMAGE_SUFFIXES = ".png", ".svg", ".pdf"

Run = Annotated[str, typer.Argument(metavar="DIR", help="The --out folder or URL of a run.")]
Device = Annotated[train.Device, typer.Option(help="auto takes a GPU if there is one.")]


def predict(
    folder: Run,
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="Rows with the run's columns; no label is needed."),
    ],
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="FILE", help="A path or a URL to write to."),
    ] = None,
    device: Device = train.Device.auto,
    header: train.Header = None,
    delimiter: train.Delimiter = None,
    decimal: train.Decimal = None,
    encoding: train.Encoding = None,
    quotes: train.Quotes = None,
    allow_rounded_ids: train.AllowRoundedIds = None,
    day_first: train.DayFirst = None,
) -> None:
    """Write each row's probability of each label: a line for each row, in the rows' order."""
    from recsys_tools.scoring.trained import TrainedRun

    with one_line_errors():
        text = train.text_options(header, delimiter, decimal, encoding, quotes)
        run = TrainedRun(folder)
        columns = {"allow_rounded_ids": allow_rounded_ids or None, "day_first": day_first}
        rows = run.read(files, text, columns, labelled=False, output=output)
        # All rows are checked before any score is written, so the output is complete or absent.
        with _open_output(output) as file, rows as read:
            labels = len(read.schema.labels)
            line = ",".join(["%.7g"] * labels) + "\n"
            for batch in run.outputs(run.load(device.value), read.spool):
                scores = batch[:, :labels].double().sigmoid().flatten().tolist()
                file.write((line * len(batch) % tuple(scores)).encode())
        if output:
            say(f"Wrote {read.spool.rows:,} scores to {output}")


def evaluate(
    folder: Run,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Rows with the run's columns and label.")
    ],
    plot: Annotated[
        str | None,
        typer.Option(metavar="IMAGE", help="Draw the ROC and calibration curves: PNG, SVG or PDF."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    weight: train.Weight = None,
    group: train.Group = None,
    device: Device = train.Device.auto,
    header: train.Header = None,
    delimiter: train.Delimiter = None,
    decimal: train.Decimal = None,
    encoding: train.Encoding = None,
    quotes: train.Quotes = None,
    allow_rounded_ids: train.AllowRoundedIds = None,
    day_first: train.DayFirst = None,
) -> None:
    """Print a run's AUC, log loss and calibration on labelled rows."""
    from recsys_tools.scoring.trained import TrainedRun
    from recsys_tools.train.dataset import require_both_classes

    with one_line_errors(), contextlib.ExitStack() as stack:
        suffix = Path(plot or "").suffix.lower()
        if plot is not None and suffix not in _IMAGE_SUFFIXES:
            raise UserError(
                f"--plot takes a name that ends in {', '.join(_IMAGE_SUFFIXES)}, not {plot}"
            )
        text = train.text_options(header, delimiter, decimal, encoding, quotes)
        run = TrainedRun(folder)
        columns = {"allow_rounded_ids": allow_rounded_ids or None, "day_first": day_first}
        rows = run.read(
            files, text, columns | {"weight": weight, "group": group}, labelled=True, output=plot
        )
        image = stack.enter_context(_open_output(plot)) if plot else None
        read = stack.enter_context(rows)
        require_both_classes(read, "testing")
        model = run.load(device.value)

        from recsys_tools.scoring.curves import ScoreCurves
        from recsys_tools.train.metrics import compute_scores

        outputs, labels = run.outputs(model, read.spool), list(map(str, read.schema.labels))
        curves = ScoreCurves(labels)
        scores = compute_scores(
            map(curves.add, outputs) if plot else outputs, read.schema, model.means.device
        )
        scores["test_rows"] = read.spool.rows
        if plot and image:
            curves.draw(image, suffix[1:], scores)
    if plot:
        say(f"Drew the curves to {plot}")
    lines = [*train.score_lines(scores), f"{'Rows':<19} {scores['test_rows']:,}"]
    print(json.dumps(scores) if as_json else "\n".join(lines))


def export(
    folder: Run,
    output: Annotated[str, typer.Argument(metavar="OUT", help="The file to write: NAME.pt2.")],
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="Take the newest intact checkpoint of any step.")
    ] = False,
) -> None:
    """Write a torch.export program for any batch size, and print the description of its inputs."""
    from recsys_tools.scoring.trained import TrainedRun

    with one_line_errors():
        if Path(output).suffix != ".pt2":
            raise UserError(f"torch.export.load reads a file that ends in .pt2, not {output}")
        run = TrainedRun(folder)
        if run.last_step is None and not unfinished:
            raise UserError(
                f"the run in {folder} has not finished; continue it with `recsys train --out "
                f"{folder} --resume`, or pass --unfinished to export a half-trained model"
            )
        run.check_output(output)
        with _open_output(output) as file:
            model = run.load("cpu", any_step=unfinished)

            from recsys_tools.scoring.program import describe_inputs, save_program

            description = json.dumps(describe_inputs(run.record.schema), indent=1)
            with gc_paused():  # Like importing, tracing makes many objects and little garbage.
                save_program(model, run.record, file, {"inputs.json": description})
    say(f"Wrote {output}, with this as its extra file inputs.json:")
    print(description)


@contextlib.contextmanager
def _open_output(name: str | None) -> Iterator[BinaryIO]:
    """Yield a file that replaces the path or URL `name` only if the block succeeds.

    With None, it is standard output.
    """
    path = None if name is None else locate(name)
    try:
        if path is None:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        elif path.is_dir():
            raise UserError(f"{path} is a folder; name a file to write")
        elif isinstance(path, Path) and path.exists() and not path.is_file():
            with open(path, "wb") as file:  # A pipe or a device cannot be renamed over.
                yield file
        else:
            with replacing(path.resolve() if isinstance(path, Path) else path) as file:
                yield file
    except BrokenPipeError:
        raise  # As under `| head`: typer ends quietly.
    except OSError as error:
        raise UserError(f"{path or 'standard output'}: cannot write: {describe(error)}") from None
