"""The `recsys` command."""

import typer

from recsys_tools import bench

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(bench.app, name="bench")


def main() -> None:
    app(prog_name="recsys")


if __name__ == "__main__":
    main()
