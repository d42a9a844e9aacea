"""Appends that leave a file whole, though ranks share it or its disk fills."""

import os
import threading
from contextlib import suppress

# File locks keep processes apart, but not the threads of one.
_thread_locks: dict[tuple[int, str], threading.Lock] = {}


def local_path(path: str | os.PathLike[str]) -> str:
    """An absolute path, so that a later `chdir` does not move the output."""
    text = os.fsdecode(path)
    if not text or "://" in text or "\0" in text:
        raise ValueError(f"{text!r} is not a local path")
    return os.path.abspath(os.path.expanduser(text))


def append(path: str, data: bytes, *, header: bytes = b"", terminator: bytes = b"") -> None:
    """Append all of `data` or none of it.

    An empty file gets `header` first. One that lacks its final `terminator`, because a writer was
    killed, gets that first.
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
