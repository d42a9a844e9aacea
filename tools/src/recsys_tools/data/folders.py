"""The data files that a list of files and folders stands for."""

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

# A file's columns, if it is a table: their names, or empty names if it has no header.
ColumnsOf = Callable[[str], list[str]]

_TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".inter", ".parquet", ".parq", ".pq"}
_VAGUE_SUFFIXES = {"", ".txt", ".dat", ".data"}
# These hold rows too, so the readers get to refuse them.
_UNSUPPORTED = re.compile(r"\.(jsonl|ndjson|avro|orc|feather|arrow|lz4|lzo|snappy|deflate)$")
# Documents, backups and unfinished copies, which may look like the data.
_NEVER_DATA = re.compile(
    r"^(readme|licen[cs]e)(\.|$)|~$"
    r"|\.(md|bak|old|orig|te?mp|part|partial|crdownload|inprogress|_copying_)$"
)
_OF_A_RUN = {"settings.json", "results.json", "tbe_stats.jsonl", "checkpoints", "tensorboard"}


def list_files(
    paths: Sequence[str], columns_of: ColumnsOf, note: Note, by_name_only: bool = False
) -> list[tuple[str, Partition]]:
    """Files in the order given, with each folder replaced by its data files in natural order.

    With `by_name_only`, neither the content of a file nor the log of a Delta table is consulted.
    """
    files, tables = [], LakeTables()
    for path in paths:
        require_local(path, "FILE")
        if not os.path.exists(path):
            raise UserError(f"{path}: no such file or folder")
        found = [path]
        if os.path.isdir(path):
            found = _folder_files(path, None if by_name_only else columns_of, note)
        files += [(file, {}) for file in found] if by_name_only else tables.current(path, found)
    if tables.left_out:
        names = listed(tables.left_out, 5, 200)
        if not files:
            raise UserError(f"{names}: no longer in the Delta table; name the table's folder")
        note(f"not read, since they are not in their Delta table's latest version: {names}")
    return [(file, logged or _partition_of(file)) for file, logged in files]


def _partition_of(file: str) -> Partition:
    """From all `key=value` folders above it, so that a file has the same however it is named."""
    folders = *Path(file).resolve().parent.parts, *Path(os.path.abspath(file)).parent.parts
    pairs = (map(unquote, folder.split("=", 1)) for folder in folders if folder.find("=") > 0)
    return {key: value.replace("__HIVE_DEFAULT_PARTITION__", "") for key, value in pairs}


def _folder_files(folder: str, columns_of: ColumnsOf | None, note: Note) -> list[str]:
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
            # A run's folder. One that is named may hold the data too, as after `train . --out .`.
            for entries in (folders, names):
                entries[:] = [
                    name for name in entries if parent == folder and name not in _OF_A_RUN
                ]
            others += [parent] * (parent != folder)
        for name in folders[:]:
            if _is_hidden(name) and not (columns_of and re.match("_.*=", name)):
                folders.remove(name)
                is_own = name.startswith((".", "_delta_log"))
                hidden += [] if is_own else [os.path.join(parent, name)]
        for name in names:
            if not _is_hidden(name):
                (files if _is_named_like_data(name) else others).append(os.path.join(parent, name))
            elif _suffix(name) in _TABLE_SUFFIXES and not name.startswith("._"):
                hidden.append(os.path.join(parent, name))
    if columns_of and others:
        files += _holding_rows(others, sorted(files), columns_of)
    if not files:
        raise UserError(f"{folder}: the folder has no CSV, TSV or Parquet files")
    if skipped := sorted({*others} - {*files}):
        note(f"not read, since they do not look like the data: {listed(skipped, 5, 200)}")
    if hidden:
        note(f"not read, since their names start with . or _: {listed(sorted(hidden), 5, 200)}")
    return sorted(files, key=natural_order)


def _holding_rows(others: list[str], files: list[str], columns_of: ColumnsOf) -> list[str]:
    """Those of `others` that have the columns of `files`, or that are numbered like them."""
    columns = next(filter(None, map(columns_of, files)), [])
    stems = set(map(_stem, files))
    series = set(map(_series, stems))

    def holds_rows(path: str) -> bool:
        name = _uncompressed(os.path.basename(path))
        if _NEVER_DATA.search(name) or not os.path.isfile(path) or not os.path.getsize(path):
            return False
        if _suffix(name) in _TABLE_SUFFIXES:
            return True
        # With a data file's stem, it may be that file in another format, or a description of it.
        is_new = _stem(path) not in stems
        if is_new and (_UNSUPPORTED.search(name) or _series(_stem(path)) in series):
            return True
        return _are_alike(columns_of(path), columns)

    return list(filter(holds_rows, others))


def _are_alike(names: list[str], wanted: list[str]) -> bool:
    if any(names) and any(wanted):
        return 2 * sum(find_name(names, name) is not None for name in wanted) >= len(wanted)
    return len(names) == len(wanted) > 0 if wanted else bool(names)


def _is_hidden(name: str) -> bool:
    """Spark and Hadoop keep their markers, checksums and unfinished files under these prefixes."""
    return name.startswith((".", "_"))


def _is_named_like_data(name: str) -> bool:
    suffix, is_document = _suffix(name), re.search(r"readme|licen[cs]e", name.lower())
    return not is_document and (suffix in _TABLE_SUFFIXES | _VAGUE_SUFFIXES or suffix[1:].isdigit())


def _uncompressed(name: str) -> str:
    return re.sub(r"\.(gz|bz2|xz|zst)$", "", name.lower())


def _suffix(name: str) -> str:
    return Path(_uncompressed(name)).suffix


def _stem(path: str) -> str:
    return os.path.join(os.path.dirname(path), os.path.basename(path).partition(".")[0])


def _series(stem: str) -> str:
    return re.sub("[0-9]+", "0", stem)


_OTHER_TABLES = {
    "an Iceberg": "metadata/[v0-9]*.metadata.json*",
    "a Hudi": ".hoodie",
    "a Paimon": "snapshot/snapshot-[0-9]*",
}
_EXPORT = "write its current rows to a folder of plain Parquet files, and name that"
_ACTIONS = "add", "remove", "metaData", "sidecar"
# What is read of a checkpoint. Its statistics are many times larger.
_FIELDS = [
    "add.path",
    "add.partitionValues",
    "add.deletionVector",
    "metaData.configuration",
    "sidecar.path",
]

Action = dict[str, Any]


class LakeTables:
    """The tables that files lie in. A file may be named through a link, a glob or a subfolder."""

    def __init__(self) -> None:
        self.left_out: list[str] = []
        self._roots: dict[Path, Path | None] = {}
        self._live: dict[Path, dict[Path, Partition]] = {}

    def current(self, named: str, files: list[str]) -> list[tuple[str, Partition]]:
        """Those of the `named` file or folder's `files` that count, with their logged partition."""
        is_folder = os.path.isdir(named)
        kept: list[tuple[str, Partition]] = []
        places = set()
        for file in files:
            path = Path(file)
            is_part = is_folder or path.suffix == ".parquet"
            spellings = [path.parent.resolve() / path.name, path.resolve()] * is_part
            found = ((place, root) for place in spellings if (root := self._root(place.parent)))
            place, root = next(found, (path, None))
            if root is None or place in self._live[root]:
                kept.append((file, self._live[root][place] if root else {}))
                places.add(place)
            else:
                self.left_out.append(file)
        folder = Path(named).resolve()
        for root, live in self._live.items() if is_folder else ():
            for place in live.keys() - places:
                if place.is_relative_to(folder) or root.is_relative_to(folder):
                    raise UserError(
                        f"{root}: the Delta table's file {place} is not in the folder; copy the "
                        f"whole table, or {_EXPORT}"
                    )
        return kept

    def _root(self, folder: Path) -> Path | None:
        """The Delta table that `folder` is in, if any."""
        if folder not in self._roots:
            if os.path.isdir(folder / "_delta_log"):
                self._live[folder], self._roots[folder] = _live_files(folder), folder
                return folder
            for kind, marker in _OTHER_TABLES.items():
                if glob.glob(marker, root_dir=folder):
                    raise UserError(
                        f"{folder} is {kind} table, whose folder also keeps rows that were "
                        f"replaced or deleted; {_EXPORT}"
                    )
            self._roots[folder] = self._root(folder.parent) if folder != folder.parent else None
        return self._roots[folder]


def _live_files(root: Path) -> dict[Path, Partition]:
    live: dict[Path, Action] = {}
    options: dict[str, str] = {}
    try:
        for actions in _versions(root / "_delta_log"):
            # Within a version, a file that is both removed and added has a new deletion vector.
            for action in actions["remove"]:
                live.pop(_place(root, action), None)
            live.update((_place(root, action), action) for action in actions["add"])
            for action in actions["metaData"]:
                options = dict(action.get("configuration") or {})
    except (OSError, pa.ArrowException, AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{root}: cannot read the Delta table's log ({describe(error)}); {_EXPORT}"
        ) from None
    if any(action.get("deletionVector") for action in live.values()):
        raise UserError(
            f"{root}: the Delta table's files hold rows that deletion vectors hide; run "
            f"REORG TABLE ... APPLY (PURGE), or {_EXPORT}"
        )
    if options.get("delta.columnMapping.mode", "none") != "none":
        raise UserError(f"{root}: the Delta table maps its columns to other names; {_EXPORT}")
    return {
        place: {key: value or "" for key, value in dict(add.get("partitionValues") or {}).items()}
        for place, add in live.items()
    }


def _versions(log: Path) -> Iterator[dict[str, list[Action]]]:
    """The actions, by kind, of the last whole checkpoint and of each commit after it."""
    commits, parts = {}, defaultdict(list)
    for path in sorted(log.iterdir()):
        if re.fullmatch(r"\d{20}\.json", path.name):
            commits[int(path.stem)] = path
        elif found := re.fullmatch(
            r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|\.[-\w]+)?\.(?:parquet|json)", path.name
        ):
            parts[int(found[1]), int(found[2] or 1)].append(path)
    whole = {version: paths for (version, count), paths in parts.items() if len(paths) >= count}
    if (start := max(whole, default=-1)) >= 0:
        actions = _actions(whole[start])
        sidecars = [_place(log / "_sidecars", action) for action in actions["sidecar"]]
        yield actions | {"add": actions["add"] + _actions(sidecars)["add"]}
    for version in range(start + 1, max(commits, default=0) + 1):
        if version not in commits:
            raise ValueError(f"version {version} is missing")
        yield _actions([commits[version]])


def _actions(paths: list[Path]) -> dict[str, list[Action]]:
    rows: list[dict[str, Action | None]] = []
    for path in paths:
        if path.suffix == ".json":
            rows += [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        else:
            with pyarrow.parquet.ParquetFile(path) as file:
                rows += file.read(_FIELDS, use_threads=False).to_pylist()
    return {kind: [action for row in rows if (action := row.get(kind))] for kind in _ACTIONS}


def _place(folder: Path, action: Action) -> Path:
    """A logged path is a URL, and mostly a relative one."""
    path = action["path"]
    return folder / unquote(urlsplit(path).path if path.startswith("file:") else path)
