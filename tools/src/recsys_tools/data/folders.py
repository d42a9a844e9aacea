"""The data files that a list of files and folders stands for."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from recsys_tools.data.chunk import Note
from recsys_tools.data.names import listed, natural_order
from recsys_tools.errors import UserError

_TEXT_SUFFIXES = {"", ".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".inter"}
_DATA_SUFFIXES = _TEXT_SUFFIXES | {".parquet", ".parq", ".pq"}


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
