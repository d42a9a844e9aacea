"""A command's output file, which is replaced only when it is complete."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from recsys_tools.errors import UserError, describe


@contextlib.contextmanager
def open_output(path: Path | None) -> Iterator[BinaryIO]:
    try:
        if path is None:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
        elif path.exists() and not path.is_file():  # A pipe or a device cannot be renamed over.
            with open(path, "wb") as file:
                yield file
        else:
            target = path.resolve()
            partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
            try:
                with open(partial, "wb") as file:
                    yield file
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
    except BrokenPipeError:
        raise  # As under `| head`: typer ends quietly.
    except OSError as error:
        raise UserError(f"{path or 'standard output'}: cannot write: {describe(error)}") from None
