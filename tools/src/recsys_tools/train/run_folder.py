"""The files of a run. All that is read back is JSON or plain tensors, and carries a version."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from recsys_tools import stored
from recsys_tools.data.features import Features
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError, describe
from recsys_tools.train.settings import Settings

# Format 2 has another model and checksum of the rows, and its JSON shows if it was changed.
FORMAT_VERSION = 2
_RESULTS_VERSION = 1


@dataclass(frozen=True)
class Parent:
    """The finished run that another goes on from."""

    checksum: int
    steps: int
    tables: dict[str, dict[str, Any]]  # As in its results. Version 0.1.0 gave none.


@dataclass(frozen=True)
class Recipe:
    """All that turns a file's rows into the model's inputs, and which rows it was made from."""

    settings: Settings
    schema: Schema
    features: Features
    rows: int
    checksum: int
    format_version: int = FORMAT_VERSION
    model_version: int = FORMAT_VERSION  # The format of the first run in its line.
    parent: Parent | None = None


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
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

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

    def read_results(self) -> dict[str, Any] | None:
        """None until the run has finished. Resuming it writes them anew."""
        try:
            results = json.loads((self.path / "results.json").read_bytes())
            return results | {"steps": int(results["steps"])}
        except (OSError, KeyError, TypeError, ValueError):
            return None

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
                saved.get("model_version", saved["format_version"]),
                Parent(**saved["parent"]) if saved.get("parent") else None,
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged or was edited ({error})") from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        saved = json.loads(path.read_bytes())
        version = int(saved["format_version"])
        if version <= FORMAT_VERSION and (version > 1 or stored.SEAL in saved):
            saved = stored.unsealed(saved)
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({describe(error)})") from None
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade recsys-tools"
        )
    return saved
