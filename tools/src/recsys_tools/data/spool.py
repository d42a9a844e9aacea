"""Encoded rows: a label, numbers and hashed ids, at four bytes each."""

import contextlib
import functools
import mmap
import os
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from recsys_tools.data.chunks import Oddities
from recsys_tools.data.ids import mix
from recsys_tools.errors import UserError, describe

# Each row's digest is multiplied by a power of this, so that those of any cut add up alike.
DIGEST_BASE = 0x9E3779B97F4A7C15


class Widths(NamedTuple):
    dense: int
    ids: int
    bags: int

    @property
    def total(self) -> int:
        return 1 + self.dense + self.ids + self.bags


@dataclass(frozen=True)
class Rows:
    """table  [rows, widths.total], uint32: the label, numbers' bits, ids, and bags' lengths
    items  the bags' ids, row by row
    """

    widths: Widths
    table: np.ndarray
    items: np.ndarray

    @classmethod
    def of(
        cls,
        labels: np.ndarray,
        dense: np.ndarray,
        ids: np.ndarray,
        bags: list[tuple[np.ndarray, np.ndarray]],
    ) -> "Rows":
        """`dense` and `ids` are columns × rows. Each bag is its lengths and its ids."""
        # NaN has many bit patterns, and which one a missing value gets depends on the format.
        bits = np.where(np.isnan(dense), np.float32("nan"), dense).view(np.uint32)
        columns = [labels[None], bits, ids, *(lengths[None] for lengths, _ in bags)]
        table = np.concatenate(columns, dtype=np.uint32, casting="unsafe").T.copy()
        items = np.empty(sum(len(hashes) for _, hashes in bags), np.uint32)
        rows = cls(Widths(len(dense), len(ids), len(bags)), table, items)
        for bag, (lengths, hashes) in enumerate(bags):
            items[concatenated_ranges(rows.starts[:, bag], lengths)] = hashes
        return rows

    def __len__(self) -> int:
        return len(self.table)

    @property
    def labels(self) -> np.ndarray:
        return self.table[:, 0]

    @property
    def dense(self) -> np.ndarray:
        return self.table[:, 1 : 1 + self.widths.dense].view(np.float32)

    @property
    def ids(self) -> np.ndarray:
        return self.table[:, 1 + self.widths.dense : self.widths.total - self.widths.bags]

    @property
    def lengths(self) -> np.ndarray:
        return self.table[:, self.widths.total - self.widths.bags :]

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Where in `items` each bag of each row begins."""
        return np.cumsum(self.lengths, dtype=np.int64).reshape(self.lengths.shape) - self.lengths

    def bag(self, index: int) -> np.ndarray:
        """One multi-hot column's ids, of all rows."""
        return self.items[concatenated_ranges(self.starts[:, index], self.lengths[:, index])]

    def take(self, order: np.ndarray) -> "Rows":
        table, items = self.table.take(order, axis=0), self.items
        if self.widths.bags:
            sizes = table[:, -self.widths.bags :].sum(axis=1)
            items = items[concatenated_ranges(self.starts[order, 0], sizes)]
        return Rows(self.widths, table, items)

    def digest(self) -> int:
        """Tells other rows, or another order. Run folders hold it, so it must not change."""
        weights = mix(np.arange(1, self.widths.total + 1, dtype=np.uint64))
        sums = np.einsum("ij,j->i", self.table, weights)
        if self.widths.bags:
            sizes = self.lengths.sum(axis=1, dtype=np.int64)
            places = concatenated_ranges(np.ones_like(sizes), sizes).astype(np.uint64)
            running = np.zeros(len(self.items) + 1, np.uint64)
            np.cumsum(mix(self.items + (places << np.uint64(32))), out=running[1:])
            sums += running[self.starts[:, 0] + sizes] - running[self.starts[:, 0]]
        return int((mix(sums) * np.full(len(self), DIGEST_BASE, np.uint64).cumprod()).sum())


def concatenated_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`lengths[0]` numbers from `starts[0]` on, then `lengths[1]` from `starts[1]`, and so on."""
    lengths = lengths.astype(np.int64).ravel()
    shifts = starts.ravel() - (np.cumsum(lengths) - lengths)
    return np.repeat(shifts, lengths) + np.arange(lengths.sum())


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
        numbers = concatenated_ranges(firsts, np.minimum(self.rows - firsts, BLOCK_ROWS))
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
        return table, words[concatenated_ranges(items, table[:, -self.widths.bags :].sum(axis=1))]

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


@dataclass
class EncodedFile:
    path: str  # of the file that holds the segments
    segments: list[Segment] = field(default_factory=list)
    oddities: Oddities = field(default_factory=Oddities)
    unit: str = "line"
    first_line: int = 0
    last_line: int = 0
    cannot_end: str = ""  # Why its last row must not be the file's last.
    is_cached: bool = False  # Whether it was found in the cache, and not parsed.
    cache_damage: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "EncodedFile":
        segments = [Segment(*each) for each in fields["segments"]]
        return replace(cls(**fields), segments=segments, oddities=Oddities(**fields["oddities"]))

    def extend(self, later: "EncodedFile", lines_before: int = 0) -> None:
        self.oddities.merge(later.oddities, lines_before)
        if later.segments:
            self.segments += later.segments
            self.first_line = self.first_line or later.first_line + lines_before
            self.unit, self.last_line = later.unit, later.last_line + lines_before
            self.cannot_end = later.cannot_end
