"""A command's output file, which is replaced only when it is complete."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from recsys_tools.errors import UserError, describe
from recsys_tools.locations import locate, replacing


@contextlib.contextmanager
def open_output(name: str | None) -> Iterator[BinaryIO]:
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
