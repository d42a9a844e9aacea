"""The files of a run. All that is read back is JSON or plain tensors, and carries a version."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from recsys_tools import stored
from recsys_tools.data.features import Features
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError, describe, naming_os_errors
from recsys_tools.locations import Location
from recsys_tools.train import lock
from recsys_tools.train.settings import Settings

# Format 2 has another model and checksum of the rows, and its JSON shows if it was changed.
# Format 3 keeps the case of ids by column, reads other files from a folder, and identifies the
# parent and the test rows.
FORMAT_VERSION = 3
_RESULTS_VERSION = 1

CURVES, STATISTICS = "tensorboard", "tbe_stats.jsonl"
_SETTINGS, _RESULTS, _CHECKPOINTS = "settings.json", "results.json", "checkpoints"
_PRODUCTS = _CHECKPOINTS, _RESULTS, CURVES, STATISTICS
OWN_NAMES = _SETTINGS, lock.NAME, *_PRODUCTS


@dataclass(frozen=True)
class Parent:
    """The finished run that another goes on from."""

    checksum: int
    steps: int
    tables: dict[str, dict[str, Any]]  # As in its results. The oldest have none.
    fingerprint: int | None = None  # Its folder's, from format 3 on.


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
    test_checksum: int | None = None  # Of the rows of --test, from format 3 on.


@dataclass(frozen=True)
class RunFolder:
    path: Location

    @property
    def checkpoints(self) -> Location:
        return self.path / _CHECKPOINTS

    def has_run(self) -> bool:
        with self._reading():
            return (self.path / _SETTINGS).exists()

    def has_checkpoints(self) -> bool:
        with self._reading():
            return self.checkpoints.exists()

    def refuse_overwrite(self) -> None:
        if self.has_run():
            raise UserError(
                f"{self.path} already holds a run; pass --resume to continue it, "
                "or give --out another folder"
            )
        refuse_part_of_a_run(self.path)
        with self._reading():
            if _is_taken(self.path) and not self.path.is_dir():
                raise UserError(f"{self.path} is a file; --out takes a folder")
            for name in _PRODUCTS:
                if _is_taken(self.path / name):
                    raise UserError(
                        f"{self.path} holds {name} but no {_SETTINGS}; give --out another folder"
                    )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other runs out of it."""
        with contextlib.ExitStack() as stack:
            with self._writing():
                stack.enter_context(lock.lock(self.path))
            yield

    def write_results(self, results: dict[str, Any]) -> None:
        with self._writing():
            stored.write_json(self.path / _RESULTS, _RESULTS_VERSION, results, sealed=False)

    def read_results(self) -> dict[str, Any] | None:
        """None until the run has finished. Resuming it writes them anew."""
        with (
            self._reading(),
            contextlib.suppress(FileNotFoundError, KeyError, TypeError, ValueError),
        ):
            results = json.loads((self.path / _RESULTS).read_bytes())
            return results | {"steps": int(results["steps"])}
        return None

    def write_recipe(self, recipe: Recipe) -> None:
        with self._writing():
            stored.write_json(self.path / _SETTINGS, FORMAT_VERSION, asdict(recipe))

    def remove_recipe(self) -> None:
        with self._writing():
            (self.path / _SETTINGS).unlink()

    def fingerprint(self) -> int:
        """Tells runs apart by their rows, options and ancestors, wherever their files lay."""
        saved = _read_json(self.path / _SETTINGS)
        saved["settings"] |= dict.fromkeys(["files", "test_files", "from_run"])
        return stored.checksum(saved)

    def read_recipe(self) -> Recipe:
        path = self.path / _SETTINGS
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
                saved.get("test_checksum"),
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged or was edited ({error})") from None

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return naming_os_errors(f"{self.path} cannot be read")

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return naming_os_errors(f"{self.path}: cannot write there")


def refuse_part_of_a_run(path: Location) -> None:
    """Raise if writing to `path` would change what any run keeps. Other names there are free."""
    spellings = (
        [path.absolute(), Path(os.path.realpath(path))] if isinstance(path, Path) else [path]
    )
    for spelling in spellings:
        for inner, folder in itertools.pairwise([spelling, *spelling.parents]):
            with contextlib.suppress(OSError):
                # Other programs have a settings.json too, and a folder of checkpoints beside it.
                if inner.name in OWN_NAMES and b'"schema"' in (folder / _SETTINGS).read_bytes():
                    raise UserError(f"{path} is part of the run in {folder}; write somewhere else")


def _is_taken(path: Location) -> bool:
    return os.path.lexists(path) if isinstance(path, Path) else path.exists()


def _read_json(path: Location) -> dict[str, Any]:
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
