"""Encoded files that are kept for later runs and other hosts.

An entry is named after a file's content and all that decides its encoding, so none goes stale. It
is a `.rows` file of segments, and a `.json` that is written last and holds their checksums. A
`.stamp` spares reading an input again to name its entry, while the file system shows no change.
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

# Raise it when the same file and options would give other rows, or segments change their layout.
FORMAT_VERSION = 2
_CHECKED_BYTES = 4 << 20
_UNUSABLE = (OSError, AttributeError, KeyError, TypeError, ValueError)


@dataclass(frozen=True)
class Cache:
    folder: Path
    encoding: str  # All that decides the rows, apart from a file's bytes and its partition.

    def find_or_make(
        self, name: str, partition: Partition, parse: Callable[[str], EncodedFile], threads: int
    ) -> EncodedFile:
        """`parse` writes the rows to the path that it is given."""
        stamp = _stamp(name)
        key = _digest(
            [FORMAT_VERSION, self.encoding, partition, self._content(name, stamp, threads)]
        )
        with contextlib.suppress(*_UNUSABLE):
            return self._load(key, threads)
        with self._locked(key):
            try:
                return self._load(key, threads)  # Another run may have made it meanwhile.
            except _UNUSABLE as error:
                was_there = (self.folder / f"{key}.json").exists()
                damage = describe(error) if was_there else ""
            # A new name, since a run that is still going must not find other rows under the old.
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

        def is_whole(segment: spool.Segment) -> bool:
            return zlib.crc32(spool.read_bytes(path, segment)) == segment.crc

        with ThreadPoolExecutor(threads) as pool:
            if not all(pool.map(is_whole, encoded.segments)):
                raise ValueError("they have changed since they were written")
        return replace(encoded, path=path, is_cached=True)

    def _content(self, name: str, stamp: list[int], threads: int) -> str:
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
        content = stored.unsealed(json.loads((self.folder / name).read_bytes()))
        if (version := content.pop("format_version")) != FORMAT_VERSION:
            raise ValueError(f"they have format version {version}")
        return content

    def _write(self, name: str, content: dict[str, Any]) -> None:
        with spool.writing(str(self.folder / name)):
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
            with spool.writing(str(path)):
                self.folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(path, "ab"))
            with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.flock(file, fcntl.LOCK_EX)
            yield


def _stamp(name: str) -> list[int]:
    """No program can put `st_ctime` back, as `cp -p` does the time of the last change."""
    status = os.stat(name)
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
