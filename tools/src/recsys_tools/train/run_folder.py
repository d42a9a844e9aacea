"""The files of a run, and the lock that keeps a second run out of its folder."""

import contextlib
import fcntl
import itertools
import json
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from recsys_tools import stored
from recsys_tools.errors import UserError, naming_os_errors, say
from recsys_tools.locations import Location, Url
from recsys_tools.train.record import FORMAT_VERSION, RunRecord, read_record, read_verified

Results = dict[str, Any]  # The JSON object that `--json` prints.
_RESULTS_VERSION = 1

CURVES, STATISTICS = "tensorboard", "tbe_stats.jsonl"
_SETTINGS, _RESULTS, _CHECKPOINTS, _LOCK = "settings.json", "results.json", "checkpoints", ".lock"
_OUTPUTS = _CHECKPOINTS, _RESULTS, CURVES, STATISTICS
OWN_NAMES = _SETTINGS, _LOCK, *_OUTPUTS

_SECONDS_BETWEEN_RENEWALS, _SECONDS_UNTIL_STALE = 3, 10
# If two runs find no lease at the same moment, the first to write must see the other's write.
_SECONDS_TO_SETTLE = 1


@dataclass(frozen=True)
class RunFolder:
    """The folder or URL of a run. Its methods raise `UserError` if it cannot be read or written."""

    path: Location

    @property
    def checkpoints(self) -> Location:
        return self.path / _CHECKPOINTS

    def has_run(self) -> bool:
        """Return whether a run has started here."""
        with self._reading():
            return (self.path / _SETTINGS).exists()

    def has_checkpoints(self) -> bool:
        """Return whether the run has begun to save a checkpoint."""
        with self._reading():
            return self.checkpoints.exists()

    def require_unused(self) -> None:
        """Raise unless a new run can be written here without overwriting anything."""
        if self.has_run():
            raise UserError(
                f"{self.path} already holds a run; pass --resume to continue it, "
                "or give --out another folder"
            )
        require_outside_runs(self.path)
        with self._reading():
            if _exists(self.path) and not self.path.is_dir():
                raise UserError(f"{self.path} is a file; --out takes a folder")
            for name in _OUTPUTS:
                if _exists(self.path / name):
                    raise UserError(
                        f"{self.path} holds {name} but no {_SETTINGS}; give --out another folder"
                    )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and keep other runs out until the block ends or the process dies."""
        lock = _file_lock(self.path) if isinstance(self.path, Path) else _lease(self.path)
        with contextlib.ExitStack() as stack:
            with self._writing():
                stack.enter_context(lock)
            yield

    def read_record(self) -> RunRecord:
        """Return the run's record, migrated to the current format."""
        if not self.has_run():
            raise UserError(f"{self.path} is not a folder made by `recsys train --out`")
        return read_record(self.path / _SETTINGS)

    def write_record(self, record: RunRecord) -> None:
        """Store the record, which marks the folder as a run's."""
        with self._writing():
            stored.write_json(self.path / _SETTINGS, FORMAT_VERSION, asdict(record))

    def remove_record(self) -> None:
        """Undo `write_record`."""
        with self._writing():
            (self.path / _SETTINGS).unlink()

    def fingerprint(self) -> int:
        """Return a checksum of the run's rows, options and ancestors, but not of any path."""
        saved = read_verified(self.path / _SETTINGS)  # As stored, so no migration can change it.
        saved["settings"] |= dict.fromkeys(["files", "test_files", "from_run"])
        return stored.checksum(saved)

    def read_results(self) -> Results | None:
        """Return the results, or None if the run has not finished or they are damaged."""
        with (
            self._reading(),
            contextlib.suppress(FileNotFoundError, KeyError, TypeError, ValueError),
        ):
            results = json.loads((self.path / _RESULTS).read_bytes())
            return results | {"steps": int(results["steps"])}
        return None

    def write_results(self, results: Results) -> None:
        """Store the results, which marks the run as finished."""
        with self._writing():
            stored.write_json(self.path / _RESULTS, _RESULTS_VERSION, results, with_checksum=False)

    def remove_scratch_folders(self) -> None:
        """Remove the partial checkpoints that release 0.1.0 left behind when it was killed."""
        if isinstance(self.checkpoints, Path):
            for name in (".partial", ".discarded"):
                shutil.rmtree(self.checkpoints / name, ignore_errors=True)

    def _reading(self) -> contextlib.AbstractContextManager[None]:
        return naming_os_errors(f"{self.path} cannot be read")

    def _writing(self) -> contextlib.AbstractContextManager[None]:
        return naming_os_errors(f"{self.path}: cannot write there")


def require_outside_runs(path: Location) -> None:
    """Raise if `path` is, or lies inside, one of the `OWN_NAMES` of any run's folder."""
    spellings = (
        [path.absolute(), Path(os.path.realpath(path))] if isinstance(path, Path) else [path]
    )
    for spelling in spellings:
        for inner, folder in itertools.pairwise([spelling, *spelling.parents]):
            with contextlib.suppress(OSError):
                # Other programs have a settings.json too, and a folder of checkpoints beside it.
                if inner.name in OWN_NAMES and b'"schema"' in (folder / _SETTINGS).read_bytes():
                    raise UserError(f"{path} is part of the run in {folder}; write somewhere else")


def _exists(path: Location) -> bool:
    """A broken symbolic link counts too."""
    return os.path.lexists(path) if isinstance(path, Path) else path.exists()


@contextlib.contextmanager
def _file_lock(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / _LOCK, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use_error(folder) from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        yield


@contextlib.contextmanager
def _lease(folder: Url) -> Iterator[None]:
    """Lock a folder in an object store, which has no locks, by rewriting a file regularly."""
    lease = folder / _LOCK

    def read() -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return lease.read_bytes()
        return None

    def require_unchanged(content: bytes, seconds: float) -> None:
        time.sleep(seconds)
        if read() not in (content, None):
            raise _in_use_error(folder)

    def renew() -> None:
        with contextlib.suppress(OSError):  # If the outage lasts, the next checkpoint reports it.
            lease.write_bytes(uuid.uuid4().bytes)

    if found := read():
        say(f"{folder} is locked: waiting {_SECONDS_UNTIL_STALE} s to see if its run is alive")
        require_unchanged(found, _SECONDS_UNTIL_STALE)
    lease.write_bytes(own := uuid.uuid4().bytes)
    require_unchanged(own, _SECONDS_TO_SETTLE)
    try:
        with repeating(renew, _SECONDS_BETWEEN_RENEWALS):
            yield
    finally:
        with contextlib.suppress(OSError):
            lease.unlink()


def _in_use_error(folder: Location) -> UserError:
    return UserError(f"{folder} is in use by a run that is still going")


@contextlib.contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `action` from a thread, with pauses of `seconds`, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
