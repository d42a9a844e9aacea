"""Files and folders of any supported kind, as one stream of chunks."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from recsys_tools.data.chunk import Chunk, Note, TextOptions
from recsys_tools.data.names import listed, natural_order
from recsys_tools.data.numbers import find_decimal_marks
from recsys_tools.data.parquet import read_parquet
from recsys_tools.data.text import read_text
from recsys_tools.errors import UserError

_DATA_SUFFIXES = {"", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".parquet", ".parq", ".pq"}


def list_files(paths: Sequence[str], note: Note) -> list[str]:
    """Files in the order given, with each folder replaced by its data files in natural order."""
    files = []
    for path in paths:
        if os.path.isdir(path):
            files += _folder_files(path, note)
        elif os.path.exists(path):
            files.append(path)
        else:
            raise UserError(f"{path}: no such file or folder")
    return files


def read_files(
    files: Sequence[str],
    options: TextOptions,
    note: Note,
    known_names: Sequence[Sequence[str]] = (),
) -> Iterator[Chunk]:
    """A file without a header takes the first file's column names, or one of `known_names`."""
    empty = []
    for path in files:
        decimals = None
        for chunk in _read_file(path, options, known_names, note):
            if decimals is None:
                decimals = find_decimal_marks(chunk, options.decimal)
                known_names = known_names or [chunk.names]
            chunk.decimals = decimals
            yield chunk
        if decimals is None:
            empty.append(path)
    if len(empty) == len(files):
        raise UserError(f"{files[0]}: line 2: the file has column names but no rows")
    if empty:
        note(f"no rows in {listed(empty, 3, 200)}")


def _read_file(
    path: str, options: TextOptions, known_names: Sequence[Sequence[str]], note: Note
) -> Iterator[Chunk]:
    try:
        with open(path, "rb") as file:
            if not re.match(rb"PAR1[\x00-\x1f]", file.peek(5)):
                yield from read_text(path, file, options, known_names, note)
            elif file.seekable():
                yield from read_parquet(path)
            else:
                raise UserError(f"{path}: Parquet cannot be read from a pipe; give the file's path")
    except OSError as error:
        raise UserError(f"{path}: {error.strerror or error}") from None


def _folder_files(folder: str, note: Note) -> list[str]:
    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: {error.strerror}")

    files: list[str] = []
    others: list[str] = []
    visited: dict[str, str] = {}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (first := visited.setdefault(os.path.realpath(parent), parent)) != parent:
            raise UserError(f"{parent} and {first} are the same folder; name the files to read")
        # Spark and Hadoop keep their markers and checksums under these prefixes.
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        for name in (name for name in names if not name.startswith((".", "_"))):
            (files if _is_data(name) else others).append(os.path.join(parent, name))
    if not files:
        raise UserError(f"{folder}: the folder has no CSV, TSV or Parquet files")
    if others:
        note(f"not read, since they are not named like data: {listed(sorted(others), 5, 200)}")
    return sorted(files, key=natural_order)


def _is_data(name: str) -> bool:
    name = re.sub(r"\.(gz|bz2|xz|zst)$", "", name.lower())
    suffix = Path(name).suffix
    is_document = re.search(r"readme|licen[cs]e", name)
    return not is_document and (suffix in _DATA_SUFFIXES or suffix[1:].isdigit())
