"""`recsys export`: a trained model as a program that needs only torch."""

import json
from pathlib import Path
from typing import Annotated

import typer

from recsys_tools.errors import UserError, one_line_errors, say
from recsys_tools.scoring import options
from recsys_tools.scoring.output import open_output
from recsys_tools.stack import importing


def command(
    folder: options.Run,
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
        with open_output(output) as file:
            model = run.load("cpu", any_step=unfinished)

            from recsys_tools.scoring.inputs import describe_inputs
            from recsys_tools.scoring.program import save_program

            description = json.dumps(describe_inputs(run.record.schema), indent=1)
            with importing():  # Tracing too makes many objects that last, and little garbage.
                save_program(model, run.record, file, {"inputs.json": description})
    say(f"Wrote {output}, with this as its extra file inputs.json:")
    print(description)
