"""`recsys evaluate`: how good a trained model's scores are on labelled files."""

import contextlib
import json
from pathlib import Path
from typing import Annotated

import typer

from recsys_tools.errors import UserError, one_line_errors, say
from recsys_tools.scoring import options
from recsys_tools.scoring.output import open_output
from recsys_tools.train import command as train

_IMAGES = ".png", ".svg", ".pdf"


def command(
    folder: options.Run,
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="Rows with the run's columns and label.")
    ],
    plot: Annotated[
        str | None,
        typer.Option(metavar="IMAGE", help="Draw the ROC and calibration curves: PNG, SVG or PDF."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    device: options.Device = train.Device.auto,
    header: train.Header = None,
    delimiter: train.Delimiter = None,
    decimal: train.Decimal = None,
    encoding: train.Encoding = None,
    quotes: train.Quotes = None,
    allow_rounded_ids: train.AllowRoundedIds = None,
) -> None:
    """Give a run's AUC, log loss and calibration on labelled rows."""
    from recsys_tools.scoring.trained import TrainedRun
    from recsys_tools.train.splits import require_both_classes

    with one_line_errors(), contextlib.ExitStack() as stack:
        suffix = Path(plot or "").suffix.lower()
        if plot is not None and suffix not in _IMAGES:
            raise UserError(f"--plot takes a name that ends in {', '.join(_IMAGES)}, not {plot}")
        text = train.text_options(header, delimiter, decimal, encoding, quotes)
        run = TrainedRun(folder)
        rows = run.read(files, text, allow_rounded_ids, labelled=True, output=plot)
        image = stack.enter_context(open_output(plot)) if plot else None
        read = stack.enter_context(rows)
        require_both_classes(read, run.record.schema.label, "testing")
        model = run.load(device.value)

        from recsys_tools.scoring.curves import ScoreHistogram
        from recsys_tools.train.quality import measure

        outputs, histogram = run.outputs(model, read.spool), ScoreHistogram()
        scores = measure(map(histogram.add, outputs) if plot else outputs, model.means.device)
        if plot and image:
            histogram.draw(image, suffix[1:], scores)
    if plot:
        say(f"Drew the curves to {plot}")
    lines = [*train.score_lines(scores), f"{'Rows':<19} {scores['test_rows']:,}"]
    print(json.dumps(scores) if as_json else "\n".join(lines))
