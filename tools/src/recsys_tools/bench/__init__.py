"""`recsys bench`: each folder but `common` is one benchmark, whose `command.py` is the subcommand.

A `command.py` imports torch only inside `command`, so that `--help` stays quick.
"""

import importlib
import pkgutil

import typer

app = typer.Typer(help="Time the recsys libraries beside what they replace.", no_args_is_help=True)

for _benchmark in pkgutil.iter_modules(__path__):
    if _benchmark.name != "common":
        _module = importlib.import_module(f"{__name__}.{_benchmark.name}.command")
        app.command(_benchmark.name)(_module.command)
