"""The `recsys` command."""

import typer

from recsys_tools import bench, doctor
from recsys_tools.scoring import commands as scoring
from recsys_tools.train import command as train

app = typer.Typer(
    help="Train and use a DLRM with the recsys libraries, and time them.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train", cls=train.TrainCommand)(train.command)
app.command("predict")(scoring.predict)
app.command("evaluate")(scoring.evaluate)
app.command("export")(scoring.export)
app.command("doctor")(doctor.command)
app.add_typer(bench.app, name="bench")


def main() -> None:
    """Run the command with the arguments of this process."""
    app(prog_name="recsys")


if __name__ == "__main__":
    main()
