"""Encoded rows in files, so that input is parsed once and can be read in any order.

Processes append segments in whatever order they finish them. A segment is a `Rows`' table and, if
it has bags, where each row's items start (int64, with the end as a last entry), then the items.
"""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recsys_tools.data.rows import DIGEST_BASE, Rows, Widths
from recsys_tools.errors import UserError, describe

BLOCK_ROWS = 1024


class Segment(NamedTuple):
    start: int
    size: int
    crc: int
    rows: int
    items: int
    positives: int
    digest: int


@contextlib.contextmanager
def temporary_file() -> Iterator[str]:
    """A path that processes on this host can use. Nothing is left behind, even after `kill -9`."""
    with contextlib.ExitStack() as stack:
        with writing(""):
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        folder, advice = os.path.dirname(path), "give --cache a folder with room that you may write"
        if not path or path.startswith("/proc/"):
            folder, advice = tempfile.tempdir or "TMPDIR", "set TMPDIR to a larger disk"
        raise UserError(
            f"{folder}: cannot keep the encoded rows ({describe(error)}); free some space, or "
            + advice
        ) from None


def append(path: str, rows: Rows) -> Segment:
    parts = [rows.table]
    if rows.widths.bags:
        parts += [np.append(rows.starts[:, 0], len(rows.items)), rows.items]
    data = b"".join(parts)  # type: ignore[arg-type]
    counts = len(rows), len(rows.items), int(rows.labels.sum())
    return Segment(append_bytes(path, data), len(data), zlib.crc32(data), *counts, rows.digest())


def append_bytes(path: str, data: bytes) -> int:
    """Where `data` begins in the file. One write keeps other processes' out of its middle."""
    with writing(path), open(path, "ab", buffering=0) as file:
        while (written := file.write(data)) < len(data):
            pass  # The disk is nearly full, and the next try fails with the cause.
        return file.tell() - written


def read_bytes(path: str, segment: Segment) -> bytes:
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), segment.size, segment.start)


class Spool:
    """Any process on this host can read it, while its files are kept."""

    def __init__(self, widths: Widths, files: Iterable[tuple[str, Sequence[Segment]]]) -> None:
        self.widths = widths
        self._segments = [(path, segment) for path, segments in files for segment in segments]
        self._firsts = np.cumsum([0, *(segment.rows for _, segment in self._segments)])
        self.rows = self.positives = self.checksum = self.values = 0
        for _, segment in self._segments:
            self.checksum += segment.digest * pow(DIGEST_BASE, self.rows, 2**64)
            self.rows += segment.rows
            self.positives += segment.positives
            self.values += segment.rows * widths.total + segment.items
        self.checksum %= 2**64

    def block_edges(self) -> np.ndarray:
        """Blocks have one size, so that the order of training does not depend on any file's cut."""
        return np.append(np.arange(0, self.rows, BLOCK_ROWS), self.rows)

    def read(self, blocks: np.ndarray) -> Rows:
        firsts = blocks * BLOCK_ROWS
        ends = np.minimum(firsts + BLOCK_ROWS, self.rows)
        places = np.searchsorted(self._firsts, firsts, side="right") - 1
        table = np.empty((int((ends - firsts).sum()), self.widths.total), np.uint32)
        items, filled = [np.empty(0, np.uint32)], 0
        with _Files() as files:
            for row, end, place in zip(*(a.tolist() for a in (firsts, ends, places)), strict=True):
                while row < end:
                    path, segment = self._segments[place]
                    skipped = row - int(self._firsts[place])
                    part = table[filled : filled + min(end - row, segment.rows - skipped)]
                    files.read_into(part, path, segment.start + skipped * table.strides[0])
                    if self.widths.bags:
                        items.append(self._items(files, path, segment, skipped, len(part)))
                    row, filled, place = row + len(part), filled + len(part), place + 1
        return Rows(self.widths, table, np.concatenate(items))

    def _items(self, files: "_Files", path: str, segment: Segment, row: int, n: int) -> np.ndarray:
        starts_at = segment.start + 4 * segment.rows * self.widths.total
        starts = files.read_into(np.empty(n + 1, np.int64), path, starts_at + 8 * row)
        items_at = starts_at + 8 * (segment.rows + 1) + 4 * int(starts[0])
        return files.read_into(np.empty(starts[-1] - starts[0], np.uint32), path, items_at)

    def format_1_checksum(self) -> int:
        """The one that run folders of that format hold."""
        checksum = 0
        for block in range(len(self.block_edges()) - 1):
            rows = self.read(np.array([block]))
            arrays = [
                rows.labels == 1,
                np.where(np.isnan(rows.dense), np.inf, rows.dense),
                rows.ids,
            ]
            for bag in range(self.widths.bags):
                arrays += [rows.lengths[:, bag].astype(np.int64), rows.bag(bag)]
            for array in arrays:
                checksum = zlib.crc32(array.tobytes(), checksum)
        return checksum


class _Files(contextlib.ExitStack):
    """Plain reads, since the pages of a memory map would count as this process's memory."""

    _path, _descriptor = "", -1

    def read_into(self, array: np.ndarray, path: str, offset: int) -> np.ndarray:
        try:
            if path != self._path:
                self.close()
                self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
                self.callback(os.close, self._descriptor)
            if array.nbytes and os.preadv(self._descriptor, [array.data], offset) < array.nbytes:
                raise OSError("the file was cut short")
        except OSError as error:
            raise UserError(f"{path}: cannot read the encoded rows ({describe(error)})") from None
        return array
