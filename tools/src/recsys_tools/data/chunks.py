"""Chunks of cells, which every reader yields, and the rules for finding a column by name.

Names match regardless of letter case, spaces and punctuation.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from recsys_tools.errors import UserError, listed, quoted

Note = Callable[[str], None]  # Tells the user something.
Partition = dict[str, str]  # Columns with one value for all rows of a file, as in `day=3/`.
# Lists of column names. A file without a header takes the one that is as long as its rows.
KnownNames = Sequence[Sequence[str]]

CRITEO_DENSE = [f"I{number}" for number in range(1, 14)]
CRITEO_CATEGORICAL = [f"C{number}" for number in range(1, 27)]

LABEL_NAMES = frozenset(
    {"label", "labels", "target", "y", "click", "clicked", "isclick", "isclicked", "clk"}
    | {"conversion", "converted", "isattributed", "purchased"}
)
_DECLARED_TYPE = re.compile(r":\s*((?:token|float)(?:_seq)?)\s*$", re.IGNORECASE)


@dataclass(frozen=True)
class TextOptions:
    """How text files are written. An option that is None is detected in each file."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quotes: bool | None = None
    keeps_empty_rows: bool = False  # Whether a row of empty cells counts, as in `predict`.


class CellError(Exception):
    """A cell that cannot be used. `row` is its index in the chunk."""

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(reason)
        self.row = row


@dataclass
class Oddities:
    """Unusual things met while reading, such as blank lines, to report to the user."""

    found: dict[str, tuple[int, int]] = field(default_factory=dict)  # A count, and the first line.

    def add(self, what: str, lines: Sequence[int] | np.ndarray) -> None:
        """Record that `what` was seen at each of `lines`."""
        if len(lines):
            self.merge(Oddities({what: (len(lines), int(lines[0]))}))

    def merge(self, later: "Oddities", lines_before: int = 0) -> None:
        """Add the findings of a later piece, whose line numbers are `lines_before` too low."""
        for what, (count, line) in later.found.items():
            earlier, first = self.found.get(what, (0, line + lines_before))
            self.found[what] = earlier + count, first


@dataclass
class Cursor:
    """The state that one piece of a file passes on to the next."""

    line: int = 1  # The number of the next line, or of the next Parquet row.
    unfinished: bytes = b""  # A row whose quotes are still open.
    oddities: Oddities = field(default_factory=Oddities)


@dataclass
class Chunk:
    """Consecutive rows of one file.

    Attributes:
        source: The file's name.
        cells: The columns. Those of a text file are all strings.
        positions: Each row's line or row number in the file.
        unit: What `positions` count: "line" or "row".
        has_header: Whether the column names come from the file.
        delimiter: The text between cells. It is empty unless the file is text.
        decimals: Each column's decimal mark; see `cells`.
        partition: The columns that the file's folders give it.
    """

    source: str
    cells: pa.RecordBatch
    positions: np.ndarray
    unit: str = "row"
    has_header: bool = True
    delimiter: str = ""
    decimals: dict[str, str] = field(default_factory=dict)
    partition: Partition = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def names(self) -> list[str]:
        """The file's own columns, then the partition's keys that are not among them."""
        own = self.cells.schema.names
        return own + [
            key for key in self.partition if match_column(own, key, self.partition) is None
        ]

    def location(self, row: int) -> str:
        """Return the file and line of `row`, for a message."""
        return f"{self.source}: {self.unit} {self.positions[row]}"

    def column(self, name: str, siblings: Collection[str] = ()) -> tuple[pa.Array, str]:
        """Return a column's cells and its decimal mark, however this file spells its name.

        `siblings` are the columns of the file that `name` comes from; see `match_column`. Raises
        `UserError` if there is no such column.
        """
        found = name if name in self.decimals else match_column(self.names, name, siblings)
        if found is None:
            raise UserError(
                f"{self.source}: no column {quoted(name)}; its columns are {listed(self.names)}"
            )
        if found in self.partition and found not in self.cells.schema.names:
            return pa.repeat(self.partition[found], len(self)), "."
        return self.cells.column(found), self.decimals.get(found, "")


class Piece(Protocol):
    """A few megabytes of a file. It can be pickled, so that any process can read it."""

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        """Yield the piece's rows, and advance `cursor` past them."""


def declared_type(name: str) -> str:
    """Return the type in a RecBole name such as `genres:token_seq`, or "" if there is none."""
    return found[1].lower() if (found := _DECLARED_TYPE.search(name)) else ""


def name_key(name: str) -> str:
    """Return a key that is the same for `userId`, `USER_ID`, `User id` and `user_id:token`."""
    return _letters(_DECLARED_TYPE.sub("", name))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def _letters_and_signs(name: str) -> str:
    return _letters(name) + _signs(name)


def _signs(name: str) -> str:
    """Return the signs that may be all that tells two columns apart: `price_$` and `price_€`."""
    return "".join(c for c in name if c in "%#" or unicodedata.category(c) in ("Sc", "Sm"))


def natural_order(text: str) -> list[str | int]:
    """Return a sort key that puts `day_2` before `day_10`."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def find_name(names: Sequence[str], wanted: str) -> str | None:
    """Return the one name that matches `wanted`, or None. A closer spelling wins."""
    for simplify in (str.strip, str.casefold, _letters_and_signs, _letters, name_key):
        key = simplify(wanted)
        matches = [name for name in names if simplify(name) == key]
        if key and len(matches) == 1:
            return matches[0]
    return None


def match_column(names: Sequence[str], wanted: str, siblings: Collection[str]) -> str | None:
    """Return the name under which this file has a column of another file, or None.

    A similar name does not count if it matches another of that file's columns as well, or if it has
    another unit, as `discount_%` has beside `discount`.

    Args:
        names: This file's columns.
        wanted: The column's name in the other file.
        siblings: The other file's columns.
    """
    found = wanted if wanted in names else find_name(names, wanted)
    if found is None or found == wanted:
        return found
    signs = _signs(found), _signs(wanted)
    is_other_unit = signs[0] != signs[1] and (all(signs) or "%" in "".join(signs))
    is_mutual = find_name(list({*siblings, wanted}), found) == wanted
    return found if is_mutual and not is_other_unit else None
