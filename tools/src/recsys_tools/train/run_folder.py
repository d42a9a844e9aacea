"""The files of a run. All that is read back is JSON or plain tensors, and carries a version."""

import contextlib
import fcntl
import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from recsys_tools import stored
from recsys_tools.data.chunk import Note
from recsys_tools.data.features import Features
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError, describe
from recsys_tools.train.settings import Settings

# Format 2 has another model and checksum of the rows, and its JSON shows if it was changed.
FORMAT_VERSION = 2
_RESULTS_VERSION = 1
_KEPT_CHECKPOINTS = 2
_MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Recipe:
    """All that turns a file's rows into the model's inputs, and which rows it was made from."""

    settings: Settings
    schema: Schema
    features: Features
    rows: int
    checksum: int
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    steps: int
    samples_per_second: float
    tensors: dict[str, Any]  # Where each piece of each tensor lies in the files.


class _Damaged(UserError):
    pass


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def tbe_stats(self) -> Path:
        return self.path / "tbe_stats.jsonl"

    @property
    def staging(self) -> Path:
        """Where a checkpoint is written before it gets its name."""
        return self.path / "checkpoints" / ".partial"

    def has_run(self) -> bool:
        return os.path.exists(self.path / "settings.json")

    def refuse_overwrite(self) -> None:
        if self.has_run():
            raise UserError(
                f"{self.path} already holds a run; pass --resume to continue it, "
                "or give --out another folder"
            )
        if os.path.lexists(self.path) and not os.path.isdir(self.path):
            raise UserError(f"{self.path} is a file; --out takes a folder")
        for name in ("checkpoints", "results.json", self.tensorboard.name, self.tbe_stats.name):
            if os.path.lexists(self.path / name):
                raise UserError(
                    f"{self.path} holds {name} but no settings.json; give --out another folder"
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other runs out of it for as long as this process lives."""
        with contextlib.ExitStack() as stack:
            with self.writing():
                self.path.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(self.path / ".lock", "ab"))
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"{self.path} is in use by a run that is still going") from None
            except OSError:
                pass  # Some cluster file systems have no locks.
            yield

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.path}: cannot write there: {describe(error)}") from None

    def write_results(self, results: dict[str, Any]) -> None:
        with self.writing():
            stored.write_json(self.path / "results.json", _RESULTS_VERSION, results, sealed=False)

    def write_recipe(self, recipe: Recipe) -> None:
        with self.writing():
            stored.write_json(self.path / "settings.json", FORMAT_VERSION, asdict(recipe))

    def remove_recipe(self) -> None:
        (self.path / "settings.json").unlink(missing_ok=True)

    def read_recipe(self) -> Recipe:
        path = self.path / "settings.json"
        if not self.has_run():
            raise UserError(f"{self.path} is not a folder made by `recsys train --out`")
        saved = _read_json(path)
        try:
            return Recipe(
                Settings(**saved["settings"]),
                Schema.from_json(saved["schema"]),
                Features(**saved["features"]),
                saved["rows"],
                saved["checksum"],
                saved["format_version"],
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged or was edited ({error})") from None

    def latest_checkpoint(self, note: Note) -> Checkpoint | None:
        """The newest one whose files are as they were written."""
        paths = self._checkpoint_paths()
        for step in sorted(paths, reverse=True):
            try:
                return _verified(paths[step])
            except _Damaged as error:
                if step == min(paths):
                    raise UserError(f"{error}, and there is no earlier checkpoint") from None
                note(f"{error}; trying the checkpoint before it")
        return None

    def commit_checkpoint(self, checkpoint: Checkpoint, checksums: dict[str, int]) -> None:
        """Give the staged files their name in one rename, and only then drop older ones."""
        manifest = asdict(checkpoint) | {"checksums": checksums}
        del manifest["path"]
        stored.write_json(self.staging / _MANIFEST, FORMAT_VERSION, manifest)
        paths = self._checkpoint_paths()
        # Any at this step or later were found damaged when the run resumed.
        for step in [step for step in paths if step >= checkpoint.step]:
            _discard(paths.pop(step))
        self.staging.rename(checkpoint.path)
        stored.sync(checkpoint.path.parent)
        stored.sync(self.path)
        for step in sorted(paths, reverse=True)[_KEPT_CHECKPOINTS - 1 :]:
            _discard(paths[step])

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:09d}"

    def _checkpoint_paths(self) -> dict[int, Path]:
        found = (self.path / "checkpoints").glob("step-*")
        return {int(p.name[5:]): p for p in found if re.fullmatch(r"step-[0-9]+", p.name)}


def file_checksum(path: Path) -> int:
    checksum = 0
    with open(path, "rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _verified(path: Path) -> Checkpoint:
    saved = _read_json(path / _MANIFEST)
    try:
        files = {piece["file"] for entry in saved["tensors"].values() for piece in entry["pieces"]}
        for name in files:
            if not re.fullmatch(r"\w+\.distcp", name):
                raise ValueError(f"{name!r} is not one of its files")
            if file_checksum(path / name) != saved["checksums"][name]:
                raise ValueError(f"{name} has changed since it was written")
        step, steps, speed = saved["step"], saved["steps"], saved["samples_per_second"]
        if step != int(path.name[5:]) or step > steps:  # Format 1 has no checksum of these.
            raise ValueError(f"its {_MANIFEST} gives step {step} of {steps}")
        return Checkpoint(path, int(step), int(steps), float(speed), saved["tensors"])
    except (OSError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise _Damaged(f"{path} is damaged ({describe(error)})") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
        version = int(saved["format_version"])
        if version <= FORMAT_VERSION and (version > 1 or stored.SEAL in saved):
            saved = stored.unsealed(saved)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise _Damaged(f"{path} cannot be read ({describe(error)})") from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade recsys-tools"
        )
    return saved


def _discard(path: Path) -> None:
    """Renamed first, so that a kill never leaves half a checkpoint under a checkpoint's name."""
    trash = path.with_name(".discarded")
    shutil.rmtree(trash, ignore_errors=True)
    path.rename(trash)
    shutil.rmtree(trash, ignore_errors=True)
