"""Encoded rows in files, so that input is parsed once and can be read in any order.

Processes append segments in whatever order they finish them. A segment is a `Rows`' table and, if
it has bags, where each row's items start, then the items. All are uint32.
"""

import contextlib
import mmap
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recsys_tools.data.rows import DIGEST_BASE, Rows, Widths, stretches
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
        parts += [rows.starts[:, 0].astype(np.uint32), rows.items]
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
        self.rows = self.positives = self.checksum = self.values = 0
        files_by_path: dict[str, int] = {}
        places = []
        for path, segments in files:
            for segment in segments:
                file = files_by_path.setdefault(path, len(files_by_path))
                places.append((self.rows, segment.rows, file, segment.start, segment.size))
                self.checksum += segment.digest * pow(DIGEST_BASE, self.rows, 2**64)
                self.rows += segment.rows
                self.positives += segment.positives
                self.values += segment.rows * widths.total + segment.items
        self.checksum %= 2**64
        self._paths = list(files_by_path)
        self._firsts, self._rows, self._files, self._starts, self._sizes = np.array(places).T

    def block_edges(self) -> np.ndarray:
        """Blocks have one size, so that the order of training does not depend on any file's cut."""
        return np.append(np.arange(0, self.rows, BLOCK_ROWS), self.rows)

    def read(self, blocks: np.ndarray) -> Rows:
        """In a few calls for each file, since each call takes the GIL from the training loop."""
        firsts = blocks * BLOCK_ROWS
        numbers = stretches(firsts, np.minimum(self.rows - firsts, BLOCK_ROWS))
        segments = np.searchsorted(self._firsts, numbers, side="right") - 1
        edges = np.flatnonzero(np.diff(self._files[segments])) + 1
        parts = list(map(self._gather, np.split(segments, edges), np.split(numbers, edges)))
        table, items = (
            parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
        )
        return Rows(self.widths, table, items)

    def _gather(self, segments: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rows of one file. Its map is dropped at once, or its pages would count as our memory."""
        starts, width = self._starts[segments], self.widths.total
        path = self._paths[self._files[segments[0]]]
        words = _map(path, int((starts + self._sizes[segments]).max()))
        rows = numbers - self._firsts[segments]
        table = sliding_window_view(words, width)[starts // 4 + rows * width]
        if not self.widths.bags:
            return table, np.empty(0, np.uint32)
        after_table = starts // 4 + self._rows[segments] * width
        items = after_table + self._rows[segments] + words[after_table + rows]
        return table, words[stretches(items, table[:, -self.widths.bags :].sum(axis=1))]

    def crc32(self) -> int:
        """Return a CRC-32 of all rows, which the oldest runs store in place of `checksum`."""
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


def _map(path: str, size: int) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ), np.uint32)
    except (OSError, ValueError) as error:
        raise UserError(f"{path}: cannot read the encoded rows ({describe(error)})") from None
