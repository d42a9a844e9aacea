"""Listing the data files in folders, with their partitions.

The folder of a lake table also keeps files that were replaced. For a Delta table, its log is
replayed to find the current ones. Other lake tables are refused.
"""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet

from recsys_tools.data.chunks import Note, Partition, find_name, natural_order
from recsys_tools.errors import UserError, describe, listed
from recsys_tools.locations import require_local

# As `sources.columns_of`.
ColumnsOf = Callable[[str], list[str]]

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".inter", ".parquet", ".parq", ".pq"}
_VAGUE_SUFFIXES = {"", ".txt", ".dat", ".data"}
# Such files have rows too. They are listed, so that the readers refuse them and no data is lost.
_UNSUPPORTED = re.compile(r"\.(jsonl|ndjson|avro|orc|feather|arrow|lz4|lzo|snappy|deflate)$")
# Documents, backups and unfinished copies, which may look like the data.
_NEVER_DATA = re.compile(
    r"^(readme|licen[cs]e)(\.|$)|~$"
    r"|\.(md|bak|old|orig|te?mp|part|partial|crdownload|inprogress|_copying_)$"
)
_RUN_FILES = {"settings.json", "results.json", "tbe_stats.jsonl", "checkpoints", "tensorboard"}

# A path that marks each kind of lake table that cannot be read.
_OTHER_TABLES = {
    "an Iceberg": "metadata/[v0-9]*.metadata.json*",
    "a Hudi": ".hoodie",
    "a Paimon": "snapshot/snapshot-[0-9]*",
}
_EXPORT_ADVICE = "write its current rows to a folder of plain Parquet files, and name that"
_ACTIONS = "add", "remove", "metaData", "sidecar"
# The fields that are read of a Delta checkpoint. Its statistics are many times larger.
_CHECKPOINT_FIELDS = [
    "add.path",
    "add.partitionValues",
    "add.deletionVector",
    "metaData.configuration",
    "sidecar.path",
]

_Action = dict[str, Any]  # The JSON object of one entry in a Delta log.


def list_files(
    paths: Sequence[str], columns_of: ColumnsOf, note: Note, by_name_only: bool = False
) -> list[tuple[str, Partition]]:
    """Return the files to read, each with its partition.

    Args:
        paths: Files and folders. Their order is kept, and a folder is replaced by its data files in
            natural order.
        columns_of: Gives a file's columns, to recognise data that has an unusual name.
        note: Is told which files were left out.
        by_name_only: Whether to consult neither the content of a file nor the log of a Delta table.

    Raises:
        UserError: For a missing path, a folder without data, or a lake table that cannot be read.
    """
    files: list[tuple[str, Partition]] = []
    tables = _LakeTables()
    for path in paths:
        require_local(path, "FILE")
        if not os.path.exists(path):
            raise UserError(f"{path}: no such file or folder")
        found = [path]
        if os.path.isdir(path):
            found = _folder_files(path, None if by_name_only else columns_of, note)
        if by_name_only:
            files += [(file, {}) for file in found]
        else:
            files += tables.current_files(path, found)
    if tables.left_out:
        names = listed(tables.left_out, 5, 200)
        if not files:
            raise UserError(f"{names}: no longer in the Delta table; name the table's folder")
        note(f"not read, since they are not in their Delta table's latest version: {names}")
    return [(file, logged or _partition_of(file)) for file, logged in files]


def _partition_of(file: str) -> Partition:
    """Return the `key=value` folders above `file`.

    All its parents count, so the result is the same whether the file or a folder was named.
    """
    folders = *Path(file).resolve().parent.parts, *Path(os.path.abspath(file)).parent.parts
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if folder.find("=") > 0)
    return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def _folder_files(folder: str, columns_of: ColumnsOf | None, note: Note) -> list[str]:
    """Return the data files under `folder`. Without `columns_of`, only their names count."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: {error.strerror}")

    files: list[str] = []
    others: list[str] = []
    hidden: list[str] = []
    visited: dict[str, str] = {}
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (first := visited.setdefault(os.path.realpath(parent), parent)) != parent:
            raise UserError(f"{parent} and {first} are the same folder; name the files to read")
        if "settings.json" in names and {".lock", "checkpoints"} & {*names, *folders}:
            # A run's folder is skipped. If the user named it, as in `train . --out .`, it has the
            # data too, and only the run's own files are skipped.
            for entries in (folders, names):
                entries[:] = [
                    name for name in entries if parent == folder and name not in _RUN_FILES
                ]
            if parent != folder:
                others.append(parent)
        for name in folders[:]:
            is_partition = columns_of and re.match("_.*=", name)
            if _is_hidden(name) and not is_partition:
                folders.remove(name)
                if not name.startswith((".", "_delta_log")):
                    hidden.append(os.path.join(parent, name))
        for name in names:
            if not _is_hidden(name):
                (files if _is_named_like_data(name) else others).append(os.path.join(parent, name))
            elif _suffix(name) in _TABLE_SUFFIXES and not name.startswith("._"):
                hidden.append(os.path.join(parent, name))
    if columns_of and others:
        files += _files_with_rows(others, sorted(files), columns_of)
    if not files:
        raise UserError(f"{folder}: the folder has no CSV, TSV or Parquet files")
    if skipped := sorted({*others} - {*files}):
        note(f"not read, since they do not look like the data: {listed(skipped, 5, 200)}")
    if hidden:
        note(f"not read, since their names start with . or _: {listed(sorted(hidden), 5, 200)}")
    return sorted(files, key=natural_order)


def _files_with_rows(others: list[str], files: list[str], columns_of: ColumnsOf) -> list[str]:
    """Return those of `others` that have the columns of `files`, or are numbered like them."""
    columns = next(filter(None, map(columns_of, files)), [])
    stems = set(map(_stem, files))
    series = set(map(_without_numbers, stems))

    def has_rows(path: str) -> bool:
        name = _uncompressed_name(os.path.basename(path))
        if _NEVER_DATA.search(name) or not os.path.isfile(path) or not os.path.getsize(path):
            return False
        if _suffix(name) in _TABLE_SUFFIXES:
            return True
        # A file with a data file's stem may be a copy in another format, or a description.
        is_new = _stem(path) not in stems
        if is_new and (_UNSUPPORTED.search(name) or _without_numbers(_stem(path)) in series):
            return True
        return _are_alike(columns_of(path), columns)

    return list(filter(has_rows, others))


def _are_alike(names: list[str], wanted: list[str]) -> bool:
    """Return whether two files have mostly the same columns or, without a header, as many."""
    if any(names) and any(wanted):
        return 2 * sum(find_name(names, name) is not None for name in wanted) >= len(wanted)
    return len(names) == len(wanted) > 0 if wanted else bool(names)


def _is_hidden(name: str) -> bool:
    """Return whether it has a prefix that Spark and Hadoop give markers and unfinished files."""
    return name.startswith((".", "_"))


def _is_named_like_data(name: str) -> bool:
    suffix, is_document = _suffix(name), re.search(r"readme|licen[cs]e", name.lower())
    return not is_document and (suffix in _TABLE_SUFFIXES | _VAGUE_SUFFIXES or suffix[1:].isdigit())


def _uncompressed_name(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz|zst)$", "", name.lower())


def _suffix(name: str) -> str:
    return Path(_uncompressed_name(name)).suffix


def _stem(path: str) -> str:
    return os.path.join(os.path.dirname(path), os.path.basename(path).partition(".")[0])


def _without_numbers(stem: str) -> str:
    """Return a key that is the same for `part-1` and `part-20`."""
    return re.sub("[0-9]+", "0", stem)


class _LakeTables:
    """Finds the lake table that a file is in, even if it was named through a link or subfolder."""

    def __init__(self) -> None:
        self.left_out: list[str] = []  # Files that are not in their table's latest version.
        self._roots: dict[Path, Path | None] = {}
        self._live: dict[Path, dict[Path, Partition]] = {}

    def current_files(self, named: str, files: list[str]) -> list[tuple[str, Partition]]:
        """Return `files` with their logged partitions, less those that a Delta table has replaced.

        `named` is the file or folder that the user gave, and `files` are those found in it. Raises
        `UserError` if a table in that folder has a file that was not found.
        """
        is_folder = os.path.isdir(named)
        kept: list[tuple[str, Partition]] = []
        kept_paths = set()
        for file in files:
            path = Path(file)
            may_be_in_table = is_folder or path.suffix == ".parquet"
            # A link may lie in a table, or point into one.
            aliases = [path.parent.resolve() / path.name, path.resolve()] if may_be_in_table else []
            found = ((alias, root) for alias in aliases if (root := self._root(alias.parent)))
            path, root = next(found, (path, None))
            if root is None or path in self._live[root]:
                kept.append((file, self._live[root][path] if root else {}))
                kept_paths.add(path)
            else:
                self.left_out.append(file)
        if is_folder:
            self._require_all_found(Path(named).resolve(), kept_paths)
        return kept

    def _require_all_found(self, folder: Path, found: set[Path]) -> None:
        for root, live in self._live.items():
            for path in live.keys() - found:
                if path.is_relative_to(folder) or root.is_relative_to(folder):
                    raise UserError(
                        f"{root}: the Delta table's file {path} is not in the folder; copy the "
                        f"complete table, or {_EXPORT_ADVICE}"
                    )

    def _root(self, folder: Path) -> Path | None:
        """Return the root of the Delta table that `folder` is in, if any. Refuse other tables."""
        if folder not in self._roots:
            if os.path.isdir(folder / "_delta_log"):
                self._live[folder], self._roots[folder] = _live_files(folder), folder
                return folder
            for kind, marker in _OTHER_TABLES.items():
                if glob.glob(marker, root_dir=folder):
                    raise UserError(
                        f"{folder} is {kind} table, whose folder also keeps rows that were "
                        f"replaced or deleted; {_EXPORT_ADVICE}"
                    )
            self._roots[folder] = self._root(folder.parent) if folder != folder.parent else None
        return self._roots[folder]


def _live_files(root: Path) -> dict[Path, Partition]:
    """Replay a Delta table's log, and return its current files with their partitions."""
    live: dict[Path, _Action] = {}
    options: dict[str, str] = {}
    try:
        for actions in _versions(root / "_delta_log"):
            # Within a version, a file that is both removed and added has a new deletion vector.
            for action in actions["remove"]:
                live.pop(_logged_path(root, action), None)
            live.update((_logged_path(root, action), action) for action in actions["add"])
            for action in actions["metaData"]:
                options = dict(action.get("configuration") or {})
    except (OSError, pa.ArrowException, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{root}: cannot read the Delta table's log ({describe(error)}); {_EXPORT_ADVICE}"
        ) from None
    if any(action.get("deletionVector") for action in live.values()):
        raise UserError(
            f"{root}: the Delta table's files have rows that deletion vectors hide; run "
            f"REORG TABLE ... APPLY (PURGE), or {_EXPORT_ADVICE}"
        )
    if options.get("delta.columnMapping.mode", "none") != "none":
        raise UserError(
            f"{root}: the Delta table maps its columns to other names; {_EXPORT_ADVICE}"
        )
    return {
        path: {key: value or "" for key, value in dict(add.get("partitionValues") or {}).items()}
        for path, add in live.items()
    }


def _versions(log: Path) -> Iterator[dict[str, list[_Action]]]:
    """Yield the actions, by kind, of the last complete checkpoint and of each later commit."""
    commits, parts = {}, defaultdict(list)
    for path in sorted(log.iterdir()):
        if re.fullmatch(r"\d{20}\.json", path.name):
            commits[int(path.stem)] = path
        elif found := re.fullmatch(
            r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[-\w]+)?\.(?:parquet|json)", path.name
        ):
            parts[int(found[1]), int(found[2] or 1)].append(path)
    complete = {version: paths for (version, count), paths in parts.items() if len(paths) >= count}
    if (start := max(complete, default=-1)) >= 0:
        actions = _actions(complete[start])
        sidecars = [_logged_path(log / "_sidecars", action) for action in actions["sidecar"]]
        yield actions | {"add": actions["add"] + _actions(sidecars)["add"]}
    for version in range(start + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise ValueError(f"version {version} is missing")
        yield _actions([commits[version]])


def _actions(paths: list[Path]) -> dict[str, list[_Action]]:
    rows: list[dict[str, _Action | None]] = []
    for path in paths:
        if path.suffix == ".json":
            rows += [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        else:
            with pyarrow.parquet.ParquetFile(path) as file:
                rows += file.read(_CHECKPOINT_FIELDS, use_threads=False).to_pylist()
    return {kind: [action for row in rows if (action := row.get(kind))] for kind in _ACTIONS}


def _logged_path(folder: Path, action: _Action) -> Path:
    """Return the path of an action's file. The log has a URL, usually relative to `folder`."""
    path = action["path"]
    return folder / unquote(urlsplit(path).path if path.startswith("file:") else path)
