"""The files of a run. All that is read back is JSON or plain tensors, and carries a version."""

import contextlib
import itertools
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from recsys_tools import stored
from recsys_tools.errors import UserError, naming_os_errors
from recsys_tools.locations import Location
from recsys_tools.train import lock
from recsys_tools.train.record import FORMAT_VERSION, RunRecord, read_record, read_verified

_RESULTS_VERSION = 1

CURVES, STATISTICS = "tensorboard", "tbe_stats.jsonl"
_SETTINGS, _RESULTS, _CHECKPOINTS = "settings.json", "results.json", "checkpoints"
_PRODUCTS = _CHECKPOINTS, _RESULTS, CURVES, STATISTICS
OWN_NAMES = _SETTINGS, lock.NAME, *_PRODUCTS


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

    def write_record(self, record: RunRecord) -> None:
        with self._writing():
            stored.write_json(self.path / _SETTINGS, FORMAT_VERSION, asdict(record))

    def remove_record(self) -> None:
        with self._writing():
            (self.path / _SETTINGS).unlink()

    def fingerprint(self) -> int:
        """Tells runs apart by their rows, options and ancestors, wherever their files lay."""
        saved = read_verified(self.path / _SETTINGS)
        saved["settings"] |= dict.fromkeys(["files", "test_files", "from_run"])
        return stored.checksum(saved)

    def read_record(self) -> RunRecord:
        path = self.path / _SETTINGS
        if not self.has_run():
            raise UserError(f"{self.path} is not a folder made by `recsys train --out`")
        return read_record(path)

    def remove_scratch_folders(self) -> None:
        """Remove the partial checkpoints that release 0.1.0 left behind when it was killed."""
        if isinstance(self.checkpoints, Path):
            for name in (".partial", ".discarded"):
                shutil.rmtree(self.checkpoints / name, ignore_errors=True)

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
