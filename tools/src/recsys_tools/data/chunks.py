"""What every kind of input is read into."""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa

from recsys_tools.errors import UserError, listed, quoted

Note = Callable[[str], None]
Partition = dict[str, str]  # Columns that have one value for a whole file, as in `day=3/`.


@dataclass(frozen=True)
class TextOptions:
    """How text files are written. What is left as None is detected in each file."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    quotes: bool | None = None
    keeps_empty_rows: bool = False  # Whether a row of empty cells is a row, as it is for `predict`.


class CellError(Exception):
    """A cell that cannot be used, by its position in a chunk."""

    def __init__(self, row: int, reason: str) -> None:
        super().__init__(reason)
        self.row = row


@dataclass
class Oddities:
    """What was read in an unusual way: how often, and at which line first."""

    found: dict[str, tuple[int, int]] = field(default_factory=dict)

    def add(self, what: str, lines: Sequence[int] | np.ndarray) -> None:
        if len(lines):
            self.merge(Oddities({what: (len(lines), int(lines[0]))}))

    def merge(self, later: "Oddities", lines_before: int = 0) -> None:
        for what, (count, line) in later.found.items():
            earlier, first = self.found.get(what, (0, line + lines_before))
            self.found[what] = earlier + count, first


@dataclass
class Cursor:
    """How far into a file the pieces before this one have come."""

    line: int = 1  # or row
    unfinished: bytes = b""  # A row whose quotes are still open.
    oddities: Oddities = field(default_factory=Oddities)


@dataclass
class Chunk:
    """Consecutive rows of one file, with the line or row number that each has there."""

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
        """The file's own columns, then those of its partition that it does not hold itself."""
        own = self.cells.schema.names
        return own + [
            key for key in self.partition if match_column(own, key, self.partition) is None
        ]

    def place(self, row: int) -> str:
        return f"{self.source}: {self.unit} {self.positions[row]}"

    def column(self, name: str, siblings: Collection[str] = ()) -> tuple[pa.Array, str]:
        """A column's cells and its decimal mark, however this file spells the name.

        `siblings` are the other columns of the file that `name` comes from.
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
    """A few megabytes of a file, which any process can read."""

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        """Its rows. `cursor` is moved past them."""


CRITEO_DENSE = [f"I{number}" for number in range(1, 14)]
CRITEO_CATEGORICAL = [f"C{number}" for number in range(1, 27)]

LABEL_NAMES = frozenset(
    {"label", "labels", "target", "y", "click", "clicked", "isclick", "isclicked", "clk"}
    | {"conversion", "converted", "isattributed", "purchased"}
)
_DECLARED_TYPE = re.compile(r":\s*((?:token|float)(?:_seq)?)\s*$", re.IGNORECASE)


def declared_type(name: str) -> str:
    """As in RecBole's `genres:token_seq`, or empty."""
    return found[1].lower() if (found := _DECLARED_TYPE.search(name)) else ""


def name_key(name: str) -> str:
    """The same for `userId`, `USER_ID`, `User id` and `user_id:token`."""
    return _letters(_DECLARED_TYPE.sub("", name))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def _letters_and_signs(name: str) -> str:
    return _letters(name) + _signs(name)


def _signs(name: str) -> str:
    """Those that may be all that tells two columns apart, as in `price_$` and `price_€`."""
    return "".join(c for c in name if c in "%#" or unicodedata.category(c) in ("Sc", "Sm"))


def natural_order(text: str) -> list[str | int]:
    """A sort key that puts `day_2` before `day_10`."""
    parts = re.split(r"([0-9]{1,30})", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def find_name(names: Sequence[str], wanted: str) -> str | None:
    """The one name that `wanted` stands for; an exact spelling wins over a loose one."""
    for simplify in (str.strip, str.casefold, _letters_and_signs, _letters, name_key):
        key = simplify(wanted)
        matches = [name for name in names if simplify(name) == key]
        if key and len(matches) == 1:
            return matches[0]
    return None


def match_column(names: Sequence[str], wanted: str, siblings: Collection[str]) -> str | None:
    """Which of a file's `names` is the column that another file has as `wanted`, among `siblings`.

    It is never a namesake: one that a sibling matches as well, or that has another unit.
    """
    found = wanted if wanted in names else find_name(names, wanted)
    if found is None or found == wanted:
        return found
    signs = _signs(found), _signs(wanted)
    is_other_unit = signs[0] != signs[1] and (all(signs) or "%" in "".join(signs))
    is_mutual = find_name(list({*siblings, wanted}), found) == wanted
    return found if is_mutual and not is_other_unit else None
