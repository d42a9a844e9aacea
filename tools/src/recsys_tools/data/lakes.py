"""Lake tables, whose folders keep replaced files: Delta's log is replayed, others are refused."""

import glob
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.parquet

from recsys_tools.data.chunk import Partition
from recsys_tools.errors import UserError, describe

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
