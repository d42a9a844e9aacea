"""Keeps a second run out of a run's folder, and lets one in after the first is killed."""

import contextlib
import fcntl
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from recsys_tools.errors import UserError, say
from recsys_tools.locations import Location, Url
from recsys_tools.train.periodic import repeating

NAME = ".lock"
_SECONDS_BETWEEN_RENEWALS, _SECONDS_UNTIL_STALE = 3, 10
# Of two runs that find no lease at the same moment, the one that wrote first must see the other's.
_SECONDS_TO_SETTLE = 1


def lock(folder: Location) -> contextlib.AbstractContextManager[None]:
    """Create the folder, and hold it until the block ends or the process dies."""
    return _file_lock(folder) if isinstance(folder, Path) else _lease(folder)


@contextlib.contextmanager
def _file_lock(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / NAME, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(folder) from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        yield


@contextlib.contextmanager
def _lease(folder: Url) -> Iterator[None]:
    """An object store has no locks, so a live run shows itself by rewriting a file."""
    lease = folder / NAME

    def read() -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return lease.read_bytes()
        return None

    def require_unchanged(content: bytes, seconds: float) -> None:
        time.sleep(seconds)
        if read() not in (content, None):
            raise _in_use(folder)

    def renew() -> None:
        with contextlib.suppress(OSError):  # If the store stays away, the next save says so.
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


def _in_use(folder: Location) -> UserError:
    return UserError(f"{folder} is in use by a run that is still going")
