"""The files of a run that grow as it trains: its curves and its embedding statistics."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch.distributed as dist

from recsys_tools.errors import describe, say
from recsys_tools.locations import Url
from recsys_tools.train.periodic import repeating
from recsys_tools.train.run_folder import STATISTICS, RunFolder

_SECONDS_BETWEEN_UPLOADS = 10


class DiskLogs:
    """Every rank appends to the run's own files."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._failed = False
        self.statistics_path = str(folder / STATISTICS)

    def append(self, name: str, data: bytes) -> None:
        if self._failed:
            return
        path = self._folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "ab") as file:
                file.write(data)
        except OSError as error:
            self._failed = True
            say(f"{path.parent}: training goes on without curves ({describe(error)})")

    def collect_statistics(self) -> None:
        """They are in the folder already."""


class UploadedLogs:
    """An object cannot be appended to, so the first rank keeps each file and uploads it whole."""

    def __init__(self, folder: Url, statistics: IO[bytes]) -> None:
        self._folder, self._statistics = folder, statistics
        self._pieces: dict[str, list[bytes]] = {}
        self._earlier: dict[str, bytes] = {}  # What a file held before this run resumed.
        self._uploaded: dict[str, int] = {}
        self._unfinished_line, self._has_failed = b"", False
        self.statistics_path = f"/proc/self/fd/{statistics.fileno()}"

    def append(self, name: str, data: bytes) -> None:
        self._pieces.setdefault(name, []).append(data)

    def collect_statistics(self) -> None:
        """Collective. Hand the lines that each rank has written since to the first."""
        text = self._unfinished_line + self._statistics.read()
        lines, end, self._unfinished_line = text.rpartition(b"\n")
        everyones: Any = None if dist.get_rank() else [None] * dist.get_world_size()
        dist.gather_object(lines + end, everyones)
        if everyones:
            self.append(STATISTICS, b"".join(everyones))

    def upload(self) -> None:
        """What fails is tried again by the next call."""
        try:
            for name, pieces in self._pieces.copy().items():
                if (count := len(pieces)) > self._uploaded.get(name, 0):
                    file = self._folder / name
                    if name not in self._earlier:
                        self._earlier[name] = file.read_bytes() if file.exists() else b""
                    file.write_bytes(b"".join([self._earlier[name], *pieces[:count]]))
                    self._uploaded[name] = count
        except OSError as error:
            if not self._has_failed:
                say(f"{self._folder}: cannot upload curves and statistics ({describe(error)})")
            self._has_failed = True


Logs = DiskLogs | UploadedLogs


@contextlib.contextmanager
def open_logs(folder: RunFolder | None) -> Iterator[Logs | None]:
    if folder is None:
        yield None
    elif isinstance(folder.path, Path):
        yield DiskLogs(folder.path)
    else:
        with tempfile.TemporaryFile(buffering=0) as statistics:
            logs = UploadedLogs(folder.path, statistics)
            try:
                with repeating(logs.upload, _SECONDS_BETWEEN_UPLOADS):
                    yield logs
            finally:
                logs.upload()
