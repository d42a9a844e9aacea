"""The base class of the built-in sinks, and safe appends to the files that they write."""

import importlib.util
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

from recsys_monitoring._event import Event, Report

# File locks keep processes apart, but not the threads of one. The keys are pid and path.
_thread_locks: dict[tuple[int, str], threading.Lock] = {}


class BatchSink(ABC):
    """A sink that can take all the waiting reports at once, which costs less than single events."""

    @abstractmethod
    def write_reports(self, reports: Sequence[Report]) -> None:
        """Write every event of `reports`, in order."""

    def __call__(self, event: Event) -> None:
        self.write_reports([Report.of(event)])


def require_extra(sink: object, module: str, distribution: str) -> None:
    """Raise unless `module`, which `sink` needs and pip installs as `distribution`, is there."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{type(sink).__name__} needs its client library: pip install {distribution}",
            name=module,
        )


def local_path(path: str | os.PathLike[str]) -> str:
    """Return `path` made absolute, so that `chdir` does not move it. Raise unless it is local."""
    text = os.fsdecode(path)
    if not text or "://" in text or "\0" in text:
        raise ValueError(f"{text!r} is not a local path")
    return os.path.abspath(os.path.expanduser(text))


def append(path: str, data: bytes, *, header: bytes = b"", terminator: bytes = b"") -> None:
    """Append all of `data` to a file or none of it, even if ranks share it or the disk fills.

    Args:
        path: The file. It and its folders are created if need be.
        data: The bytes to append.
        header: Written first if the file is empty.
        terminator: Written first if the file does not end with it, because a writer was killed.
    """
    with _thread_locks.setdefault((os.getpid(), path), threading.Lock()):
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT
        try:
            file = os.open(path, flags, 0o666)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = os.open(path, flags, 0o666)
        try:
            _append_to_open_file(file, data, header, terminator)
        finally:
            os.close(file)


def _append_to_open_file(file: int, data: bytes, header: bytes, terminator: bytes) -> None:
    with suppress(OSError):  # Pipes and some network file systems have no locks.
        os.lockf(file, os.F_LOCK, 0)
    size = os.fstat(file).st_size
    if size == 0:
        data = header + data
    elif terminator and os.pread(file, len(terminator), size - len(terminator)) != terminator:
        data = terminator + data
    unwritten = memoryview(data)
    try:
        while unwritten:
            unwritten = unwritten[os.write(file, unwritten) :]
    except OSError:
        if len(unwritten) < len(data):
            with suppress(OSError):
                os.ftruncate(file, size)
        raise
