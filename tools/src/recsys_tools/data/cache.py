"""The `--cache` folder, which keeps encoded files for later runs and other hosts.

An entry's key is a hash of the input's content and of everything that decides its encoding, so no
entry goes stale. The folder has:

- `KEY.*.rows`: the segments.
- `KEY.json`: their positions and checksums. It is written last.
- `KEY.lock`: locked by the run that is making the entry.
- `*.stamp`: an input's content hash, under its size, inode and times. It saves reading an unchanged
  input again.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from recsys_tools import stored
from recsys_tools.data import spool
from recsys_tools.data.chunks import Partition
from recsys_tools.data.spool import EncodedFile
from recsys_tools.errors import UserError, describe

# Increase it when the same file and options would give other rows, or segments change their layout.
FORMAT_VERSION = 3
_CHECKED_BYTES = 4 << 20
_UNUSABLE = (OSError, AttributeError, KeyError, TypeError, ValueError)


@dataclass(frozen=True)
class Cache:
    """A cache folder, used with one schema and one set of text options."""

    folder: Path
    encoding: str  # Everything that decides the rows, except a file's bytes and its partition.

    def find_or_make(
        self, name: str, partition: Partition, parse: Callable[[str], EncodedFile], threads: int
    ) -> EncodedFile:
        """Return a file's cached rows. If they are missing or damaged, parse it and keep them.

        Args:
            name: The input's path.
            partition: Those of its partition's columns that are encoded.
            parse: Encodes the input into the path that it is given.
            threads: How many threads may compute checksums.

        Raises:
            UserError: If the folder cannot be written, or the input changes while it is read.
        """
        stamp = _stamp(name)
        content = self._content_hash(name, stamp, threads)
        key = _digest([FORMAT_VERSION, self.encoding, partition, content])
        with contextlib.suppress(*_UNUSABLE):
            return self._load(key, threads)
        with self._locked(key):
            try:
                return self._load(key, threads)  # Another run may have made it meanwhile.
            except _UNUSABLE as error:
                was_there = (self.folder / f"{key}.json").exists()
                damage = describe(error) if was_there else ""
            # The name is new, so that a run that still uses the old entry cannot read other rows.
            path = self.folder / f"{key}.{uuid.uuid4().hex}.rows"
            try:
                self._remove_rows(key)
                encoded = parse(str(path))
                if _stamp(name) != stamp:
                    raise UserError(f"{name}: the file changed while it was read")
                self._write(f"{key}.json", asdict(replace(encoded, path=path.name)))
            except BaseException:
                self._remove_rows(key)
                raise
        return replace(encoded, cache_damage=damage)

    def _load(self, key: str, threads: int) -> EncodedFile:
        encoded = EncodedFile.from_json(self._read(f"{key}.json"))
        path = str(self.folder / Path(encoded.path).name)

        def is_intact(segment: spool.Segment) -> bool:
            return zlib.crc32(spool.read_bytes(path, segment)) == segment.crc

        with ThreadPoolExecutor(threads) as pool:
            if not all(pool.map(is_intact, encoded.segments)):
                raise ValueError("they have changed since they were written")
        return replace(encoded, path=path, is_cached=True)

    def _content_hash(self, name: str, stamp: list[int], threads: int) -> str:
        """Return the hash of an input's bytes, from its `.stamp` file if there is one."""
        memo = f"{_digest(stamp)}.stamp"
        with contextlib.suppress(*_UNUSABLE):
            return self._read(memo)["content"]
        with open(name, "rb", buffering=0) as file, ThreadPoolExecutor(threads) as pool:

            def checksum(start: int) -> int:
                return zlib.crc32(os.pread(file.fileno(), _CHECKED_BYTES, start))

            content = _digest([stamp[0], *pool.map(checksum, range(0, stamp[0], _CHECKED_BYTES))])
        with contextlib.suppress(UserError):  # A cache that cannot be written can still be read.
            self._write(memo, {"content": content})
        return content

    def _read(self, name: str) -> dict[str, Any]:
        content = stored.verified(json.loads((self.folder / name).read_bytes()))
        if (version := content.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"they have format version {version}")
        return content

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with spool.explaining_write_errors(str(self.folder / name)):
            self.folder.mkdir(parents=True, exist_ok=True)
            stored.write_json(self.folder / name, FORMAT_VERSION, content)

    def _remove_rows(self, key: str) -> None:
        with contextlib.suppress(OSError):
            for path in self.folder.glob(f"{key}.*.rows"):
                path.unlink()

    @contextlib.contextmanager
    def _locked(self, key: str) -> Iterator[None]:
        path = self.folder / f"{key}.lock"
        with contextlib.ExitStack() as stack:
            with spool.explaining_write_errors(str(path)):
                self.folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(path, "ab"))
            with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _stamp(name: str) -> list[int]:
    """Return numbers that change when the file does.

    `cp -p` restores the modification time, but no program can restore `st_ctime`.
    """
    status = os.stat(name)
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
