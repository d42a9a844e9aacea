"""Encoded rows, in memory and in files, so that input is parsed once and read in any order.

A row is words of four bytes: its labels, numbers, times and hashed ids. Processes append segments
of rows to a file in whatever order they finish them. A `Spool` presents the segments of several
files as one sequence of rows.
"""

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
from recsys_tools.data.ids import id_type, mix
from recsys_tools.errors import UserError, describe

BLOCK_ROWS = 1024  # Rows are read, sampled and drawn for shuffling in blocks of this many.
# The digest is a polynomial in this, with a term for each row, so segments' digests can be joined.
_DIGEST_BASE = 0x9E3779B97F4A7C15


class Widths(NamedTuple):
    """The numbers of columns of each kind, and the words of an id."""

    dense: int
    ids: int
    bags: int
    times: int = 0
    weights: int = 0
    groups: int = 0
    id_words: int = 1

    @property
    def words(self) -> dict[str, int]:
        """The parts of a row of `Rows.table`, in order, each with its width."""
        return {
            "labels": 1,
            "weights": self.weights,
            "groups": 2 * self.groups,
            "dense": self.dense,
            "times": self.times,
            "ids": self.id_words * self.ids,
            "lengths": self.bags,
        }

    @property
    def total(self) -> int:
        """The width of `Rows.table`."""
        return sum(self.words.values())

    @property
    def id_type(self) -> type[np.unsignedinteger]:
        return id_type(32 * self.id_words)


@dataclass(frozen=True)
class Rows:
    """Encoded rows in memory. The properties are views of the table.

    Attributes:
        widths: How many columns there are of each kind.
        table: uint32 `[rows, widths.total]`.
        items: The ids in all bags, row by row.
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
        **others: Sequence[np.ndarray] | np.ndarray,
    ) -> "Rows":
        """Build rows from columns.

        Args:
            labels: `[rows]`.
            dense: float32 `[columns, rows]`.
            ids: `[columns, rows]`. If they are uint64, every id takes two words.
            bags: For each multi-hot column, its lengths `[rows]` and all its ids.
            others: The columns of `times`, `weights` and `groups`, if there are any.
        """
        counts = {name: len(columns) for name, columns in others.items()}
        id_words = 2 if ids.dtype == np.uint64 else 1
        widths = Widths(len(dense), len(ids), len(bags), id_words=id_words, **counts)
        items = np.empty(sum(len(hashes) for _, hashes in bags), widths.id_type)
        rows = cls(widths, np.empty((len(labels), widths.total), np.uint32), items)
        rows.labels[:] = labels
        # NaN has many bit patterns, and which one a missing value gets depends on the format.
        parts = {"dense": np.where(np.isnan(dense), np.float32("nan"), dense), "ids": ids}
        for name, columns in {**parts, **others, "lengths": [own for own, _ in bags]}.items():
            if len(columns):
                getattr(rows, name)[:] = np.asarray(columns).T
        for bag, (lengths, hashes) in enumerate(bags):
            items[concatenated_ranges(rows.starts[:, bag], lengths)] = hashes
        return rows

    def __len__(self) -> int:
        return len(self.table)

    @property
    def labels(self) -> np.ndarray:
        """`[rows]`: a bit for each label, the first one's lowest."""
        return self.table[:, 0]

    @property
    def weights(self) -> np.ndarray:
        """float32 `[rows, widths.weights]`."""
        return self._part("weights").view(np.float32)

    @property
    def groups(self) -> np.ndarray:
        """uint64 `[rows, widths.groups]`: the hashes of the groups for per-user metrics."""
        return self._part("groups").view(np.uint64)

    @property
    def dense(self) -> np.ndarray:
        """float32 `[rows, widths.dense]`, with NaN for a missing number."""
        return self._part("dense").view(np.float32)

    @property
    def times(self) -> np.ndarray:
        """`[rows, widths.times]`: the hours of the week."""
        return self._part("times")

    @property
    def ids(self) -> np.ndarray:
        """`[rows, widths.ids]`: the hashes of the categorical columns."""
        return self._part("ids").view(self.widths.id_type)

    @property
    def lengths(self) -> np.ndarray:
        """`[rows, widths.bags]`: the number of ids in each bag."""
        return self._part("lengths")

    def _part(self, name: str) -> np.ndarray:
        words = self.widths.words
        start = sum(list(words.values())[: list(words).index(name)])
        return self.table[:, start : start + words[name]]

    def label_columns(self, count: int) -> np.ndarray:
        """Return `[rows, count]`: the first `count` labels, as 0 or 1."""
        return self.labels[:, None] >> np.arange(count, dtype=np.uint32) & 1

    def row_weights(self) -> np.ndarray:
        """Return float32 `[rows]`, which are ones if no column has the weights."""
        return self.weights[:, 0] if self.widths.weights else np.ones(len(self), np.float32)

    def classes(self) -> int:
        """Return which classes the rows with any weight have. See `has_class`."""
        labels = self.labels[self.weights[:, 0] > 0] if self.widths.weights else self.labels
        return int(np.bitwise_or.reduce(~labels)) | int(np.bitwise_or.reduce(labels)) << 32

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """`[rows, bags]`: where each bag begins in `items`."""
        return np.cumsum(self.lengths, dtype=np.int64).reshape(self.lengths.shape) - self.lengths

    def bag(self, index: int) -> np.ndarray:
        """Return the ids of the multi-hot column `index`, of all rows."""
        return self.items[concatenated_ranges(self.starts[:, index], self.lengths[:, index])]

    def take(self, order: np.ndarray) -> "Rows":
        """Return the rows at the positions `order`."""
        table, items = self.table.take(order, axis=0), self.items
        if self.widths.bags:
            sizes = table[:, -self.widths.bags :].sum(axis=1)
            items = items[concatenated_ranges(self.starts[order, 0], sizes)]
        return Rows(self.widths, table, items)

    def digest(self) -> int:
        """Return a checksum of the rows and their order. Run folders store it, so it is fixed."""
        weights = mix(np.arange(1, self.widths.total + 1, dtype=np.uint64))
        sums = np.einsum("ij,j->i", self.table, weights)
        if self.widths.bags:
            sizes = self.lengths.sum(axis=1, dtype=np.int64)
            positions = concatenated_ranges(np.ones_like(sizes), sizes).astype(np.uint64)
            running = np.zeros(len(self.items) + 1, np.uint64)
            np.cumsum(mix(self.items + (positions << np.uint64(32))), out=running[1:])
            sums += running[self.starts[:, 0] + sizes] - running[self.starts[:, 0]]
        return int((mix(sums) * np.full(len(self), _DIGEST_BASE, np.uint64).cumprod()).sum())


def has_class(classes: int, label: int, value: int) -> bool:
    """Return whether label number `label` is ever `value`, given the or of some `Rows.classes`."""
    return bool(classes >> 32 * value + label & 1)


def concatenated_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return `range(start, start + length)` for each start and length, as one array."""
    lengths = lengths.astype(np.int64).ravel()
    shifts = starts.ravel() - (np.cumsum(lengths) - lengths)
    return np.repeat(shifts, lengths) + np.arange(lengths.sum())


class Segment(NamedTuple):
    """Where some consecutive rows are in a file, and their totals.

    The bytes are `Rows.table` and, if there are bags, the offset of each row's items and then the
    items.
    """

    start: int  # In bytes, as is the size.
    size: int
    crc: int  # Of the bytes.
    rows: int
    items: int
    classes: int  # As `Rows.classes`.
    digest: int  # As `Rows.digest`.


@dataclass
class EncodedFile:
    """The result of encoding an input, or a piece of one. The cache stores these fields.

    Attributes:
        path: The file that has the segments.
        segments: The rows, in the input's order.
        oddities: What to tell the user about the input.
        unit: What the next two count: "line" or "row".
        first_line: Where the first row was in the input.
        last_line: Where the last row was.
        cannot_end: The error to raise if the last row is also the input's last, or "".
        is_cached: Whether the rows were found in the cache, and not parsed.
        cache_damage: Why the cache's entry could not be used, or "".
    """

    path: str
    segments: list[Segment] = field(default_factory=list)
    oddities: Oddities = field(default_factory=Oddities)
    unit: str = "line"
    first_line: int = 0
    last_line: int = 0
    cannot_end: str = ""
    is_cached: bool = False
    cache_damage: str = ""

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "EncodedFile":
        """Return the object that `dataclasses.asdict` turned into `fields`."""
        segments = [Segment(*values) for values in fields["segments"]]
        return replace(cls(**fields), segments=segments, oddities=Oddities(**fields["oddities"]))

    def extend(self, later: "EncodedFile", lines_before: int = 0) -> None:
        """Append a later piece, whose line numbers are `lines_before` too low."""
        self.oddities.merge(later.oddities, lines_before)
        if later.segments:
            self.segments += later.segments
            self.first_line = self.first_line or later.first_line + lines_before
            self.unit, self.last_line = later.unit, later.last_line + lines_before
            self.cannot_end = later.cannot_end


@contextlib.contextmanager
def temporary_file() -> Iterator[str]:
    """Yield the path of an empty file that the processes on this host can use.

    The file has no name on disk, so nothing is left behind, even after `kill -9`.
    """
    with contextlib.ExitStack() as stack:
        with explaining_write_errors(""):
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}"


@contextlib.contextmanager
def explaining_write_errors(path: str) -> Iterator[None]:
    """Raise an `OSError` as a `UserError` with advice. An empty `path` means a temporary file."""
    try:
        yield
    except OSError as error:
        folder, advice = os.path.dirname(path), "give --cache a writable folder with free space"
        if not path or path.startswith("/proc/"):
            folder, advice = tempfile.tempdir or "TMPDIR", "set TMPDIR to a larger disk"
        raise UserError(
            f"{folder}: cannot keep the encoded rows ({describe(error)}); free some space, or "
            + advice
        ) from None


def append(path: str, rows: Rows) -> Segment:
    """Append `rows` to the file at `path`, and return their segment."""
    parts = [rows.table]
    if rows.widths.bags:
        parts += [rows.starts[:, 0].astype(np.uint32), rows.items]
    data = b"".join(parts)  # type: ignore[arg-type]
    counts = len(rows), len(rows.items), rows.classes()
    return Segment(append_bytes(path, data), len(data), zlib.crc32(data), *counts, rows.digest())


def append_bytes(path: str, data: bytes) -> int:
    """Append `data` and return its offset. It is one write, so other processes cannot split it."""
    with explaining_write_errors(path), open(path, "ab", buffering=0) as file:
        while (written := file.write(data)) < len(data):
            pass  # The disk is nearly full, and the next try fails with the cause.
        return file.tell() - written


def read_bytes(path: str, segment: Segment) -> bytes:
    """Return the bytes of `segment` in the file at `path`."""
    with open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), segment.size, segment.start)


class Spool:
    """A sequence of rows on disk, which any process on this host can read while its files exist.

    `files` are pairs of a path and its segments, in the rows' order.

    Attributes:
        rows: The number of rows.
        classes: What `Rows.classes` would give for all rows.
        values: How many words they have in all.
        checksum: What `Rows.digest` would give for all rows, however they are cut into segments.
    """

    def __init__(self, widths: Widths, files: Iterable[tuple[str, Sequence[Segment]]]) -> None:
        self.widths = widths
        self.rows = self.classes = self.checksum = self.values = 0
        files_by_path: dict[str, int] = {}
        index = []
        for path, segments in files:
            for segment in segments:
                file = files_by_path.setdefault(path, len(files_by_path))
                index.append((self.rows, segment.rows, file, segment.start, segment.size))
                self.checksum += segment.digest * pow(_DIGEST_BASE, self.rows, 2**64)
                self.rows += segment.rows
                self.classes |= segment.classes
                self.values += segment.rows * widths.total + segment.items * widths.id_words
        self.checksum %= 2**64
        self._paths = list(files_by_path)
        self._firsts, self._rows, self._files, self._starts, self._sizes = np.array(index).T

    def block_edges(self) -> np.ndarray:
        """Return each block's first row, and then the number of rows.

        Blocks have a fixed size, so that the order of training does not depend on the segments.
        """
        return np.append(np.arange(0, self.rows, BLOCK_ROWS), self.rows)

    def read(self, blocks: np.ndarray) -> Rows:
        """Return the rows of the blocks with these numbers, in that order.

        It makes only a few NumPy calls for each file, since each takes the GIL from the training
        loop.
        """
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
        """Return the table and items of the rows `numbers`, whose `segments` are in one file."""
        starts, width = self._starts[segments], self.widths.total
        path = self._paths[self._files[segments[0]]]
        # The map is dropped on return, or its pages would count as this process's memory.
        words = _map(path, int((starts + self._sizes[segments]).max()))
        rows = numbers - self._firsts[segments]
        table = sliding_window_view(words, width)[starts // 4 + rows * width]
        if not self.widths.bags:
            return table, np.empty(0, self.widths.id_type)
        after_table, id_words = starts // 4 + self._rows[segments] * width, self.widths.id_words
        items = (
            after_table
            + self._rows[segments]
            + id_words * words[after_table + rows].astype(np.int64)
        )
        sizes = id_words * table[:, -self.widths.bags :].sum(axis=1)
        return table, words[concatenated_ranges(items, sizes)].view(self.widths.id_type)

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
