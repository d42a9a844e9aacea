"""An update's folder. It is finished once it has its manifest, which is written last."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

import safetensors.torch
from torch import Tensor

from recsys_sharding._checkpoint.files.paths import CheckpointPath

FORMAT = 1
_MANIFEST = "update.json"
_FOLDER = re.compile("update-([0-9]{9,})")
_DATA_FILE = re.compile(r"[0-9]+-[0-9]+\.safetensors")


@dataclass(frozen=True)
class Update:
    """An update that was published or applied."""

    path: str
    """Its folder."""
    id: str
    """A name that no other update has."""
    step: int | None
    """What the trainer passed to `publish`."""
    is_full: bool
    """Whether it has every row, and so needs no earlier update."""


class Table(TypedDict):
    rows: int
    width: int
    dynamic: bool


class Manifest(TypedDict):
    format_version: int
    id: str
    previous: str | None
    step: int | None
    full: bool
    tables: dict[str, Table]
    files: dict[str, str]  # The SHA-256 of each, in hexadecimal.


class Rows(NamedTuple):
    """Changes of a table, in the columns from `first_column` on that the vectors span."""

    table: str
    first_column: int
    ids: Tensor
    vectors: Tensor
    evicted: Tensor

    @property
    def columns(self) -> slice:
        return slice(self.first_column, self.first_column + self.vectors.shape[1])

    def tensors(self) -> dict[str, Tensor]:
        """Return the tensors under the names that they have in a file."""
        names = (f"{self.table}/{self.first_column}/{field}" for field in self._fields[2:])
        return dict(zip(names, (self.ids, self.vectors, self.evicted), strict=True))


class UpdateFolder:
    """The folder of one update. Each rank writes its own files, and one rank all else."""

    def __init__(self, path: CheckpointPath) -> None:
        self.path = path

    def is_finished(self) -> bool:
        return _MANIFEST in self.path.names()

    def clear(self) -> None:
        """Create the folder, or remove the data files of an attempt that did not finish."""
        self.path.mkdir()
        for name in filter(_DATA_FILE.fullmatch, self.path.names()):
            self.path.remove(name)
        self.path.abort_uploads(_DATA_FILE.fullmatch)

    def write_file(self, rank: int, number: int, tensors: dict[str, Tensor]) -> tuple[str, str]:
        """Write contiguous CPU tensors, and return the file's name and checksum."""
        name, data = f"{rank}-{number}.safetensors", safetensors.torch.save(tensors)
        self.path.write(name, data)
        return name, hashlib.sha256(data).hexdigest()

    def commit(self, manifest: Manifest) -> None:
        self.path.write_atomically(_MANIFEST, json.dumps(manifest, indent=1).encode())

    def read_manifest(self) -> Manifest:
        """Raise `ValueError` if it is damaged or too new."""
        try:
            manifest = json.loads(self.path.read(_MANIFEST))
            version = int(manifest["format_version"])
            if version <= FORMAT and (missing := Manifest.__annotations__.keys() - manifest):
                raise KeyError(*sorted(missing))
        except (ValueError, KeyError, TypeError) as error:
            raise self._damaged(f"{_MANIFEST!r} cannot be read ({error!r})") from None
        if version > FORMAT:
            raise ValueError(
                f"the update {self.path!r} has format {version}, and this release reads up to "
                f"{FORMAT}; upgrade recsys-sharding"
            )
        return manifest

    def read(self, manifest: Manifest) -> Iterator[Rows | tuple[str, Tensor]]:
        """Verify each file, and yield its rows, and its dense tensors with their names."""
        for name, checksum in manifest["files"].items():
            try:
                data = self.path.read(name)
            except FileNotFoundError:
                raise self._damaged(f"{name!r} is missing") from None
            if hashlib.sha256(data).hexdigest() != checksum:
                raise self._damaged(f"{name!r} has changed since it was written")
            tensors = safetensors.torch.load(data)
            for key, tensor in tensors.items():
                table, *rest = key.rsplit("/", 2)
                if table not in manifest["tables"]:
                    yield key, tensor
                elif rest[1] == "ids":
                    prefix = key.removesuffix("ids")
                    others = tensors[f"{prefix}vectors"], tensors[f"{prefix}evicted"]
                    yield Rows(table, int(rest[0]), tensor, *others)

    def describe(self, manifest: Manifest) -> Update:
        return Update(str(self.path), manifest["id"], manifest["step"], manifest["full"])

    def _damaged(self, reason: str) -> ValueError:
        return ValueError(
            f"the update {self.path!r} is damaged: {reason}. Call publish(full=True) in the trainer"
        )


def update_folder(root: CheckpointPath, number: int) -> UpdateFolder:
    return UpdateFolder(root / f"update-{number:09d}")


def finished_updates(root: CheckpointPath) -> Iterator[tuple[int, UpdateFolder]]:
    """Yield the number and folder of each finished update of a publisher, newest first."""
    root.require_reachable()
    matches = filter(None, map(_FOLDER.fullmatch, root.names()))
    for number, name in sorted(((int(match[1]), match[0]) for match in matches), reverse=True):
        if (folder := UpdateFolder(root / name)).is_finished():
            yield number, folder
