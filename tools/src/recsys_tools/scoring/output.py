"""A command's output file, which is replaced only when it is complete."""

import contextlib
import sys
from collections.abc import Iterator
from typing import BinaryIO

from recsys_tools.errors import UserError, describe
from recsys_tools.locations import Url, locate, replacing


@contextlib.contextmanager
def open_output(name: str | None) -> Iterator[BinaryIO]:
    path = None if name is None else locate(name)
    try:
        if path is None:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
            return
        if path.is_dir():
            raise UserError(f"{path} is a folder; name a file to write")
        if isinstance(path, Url):
            opened = replacing(path)
        elif path.exists() and not path.is_file():  # A pipe or a device cannot be renamed over.
            opened = open(path, "wb")  # noqa: SIM115
        else:
            opened = replacing(path.resolve())
        with opened as file:
            yield file
    except BrokenPipeError:
        raise  # As under `| head`: typer ends quietly.
    except OSError as error:
        raise UserError(f"{path or 'standard output'}: cannot write: {describe(error)}") from None
