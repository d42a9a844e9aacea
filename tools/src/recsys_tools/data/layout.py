"""Finding the table in the first lines of a text file: its delimiter, header and first row."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import is_missing, is_number
from recsys_tools.data.chunks import (
    CRITEO_CATEGORICAL,
    CRITEO_DENSE,
    LABEL_NAMES,
    KnownNames,
    TextOptions,
    name_key,
)
from recsys_tools.data.lines import MAX_LINE_BYTES
from recsys_tools.errors import UserError, quoted

# In order of preference: a comma is often a decimal mark and a bar often joins a list.
DELIMITERS = ("\t", ";", ",", "|", "::", "\x01")
# Parsers take one ASCII character, so this one stands in for any other delimiter.
_STAND_IN = "\x1f"
# A label, then features whose fields are joined by so many colons.
_PAIRS = r"\s*[-+]?[0-9.]+(?:\s+qid:\w+)?(?:[\s,]+(?:\w+:){%d}[-+.\w]+)+\s*"
_SPARSE_FORMATS = {
    _PAIRS % 2: "libffm text (label field:index:value ...)",
    _PAIRS % 1: "libsvm text (label index:value ...)",
    r"\s*[-+]?[0-9.]+ [^|,;\t]*\|(?:[A-Za-z]\w* | \w+:).*": "Vowpal Wabbit text",
}
MAX_COLUMNS = 10_000
_LINES_EXAMINED = 200


@dataclass(frozen=True)
class Layout:
    """Where a text file's table is, and its column names. Lines are counted from 1."""

    delimiter: str
    names: list[str]
    header_line: int | None
    first_line: int  # Where rows may start.
    title_lines: list[int]  # The lines above the table that are not blank.
    other_format: str = ""  # The message for a ragged row, if the file looks like libsvm or such.

    @property
    def delimiter_char(self) -> str:
        """The delimiter as the one ASCII character that the parsers need."""
        return _as_one_char(self.delimiter)

    def with_delimiter_char(self, data: bytes) -> bytes:
        """Return `data` with each delimiter replaced by `delimiter_char`."""
        if self.delimiter_char == self.delimiter:
            return data
        return data.replace(self.delimiter.encode(), self.delimiter_char.encode())


class _Record(NamedTuple):
    """One CSV record: a row, a header or a title. Line breaks in quotes make it span lines."""

    first_line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def find_layout(name: str, start: bytes, options: TextOptions, known_names: KnownNames) -> Layout:
    """Detect a text file's layout.

    Args:
        name: The file's name, for messages.
        start: Its first block of lines.
        options: What the user said about it.
        known_names: The names to use if it has no header. They also help to recognise a header.

    Raises:
        UserError: If the file is empty, is no table, or repeats a column's name.
    """
    blank_lines = start[: len(start) - len(start.lstrip())].count(b"\n")
    lines = [line.decode() for line in start.split(b"\n", blank_lines + _LINES_EXAMINED)[:-1]]
    delimiter, declared = options.delimiter, None  # Excel declares it in a line such as `sep=;`.
    if lines and (declared := re.fullmatch(r'"?sep=([\t -~])"?[,;\s]*', lines[0], re.IGNORECASE)):
        delimiter, lines[0] = delimiter or declared[1], ""
    quotes = options.quotes
    delimiter = delimiter or max(DELIMITERS, key=lambda text: _fit(_records(lines, text, quotes)))
    records = _records(lines, delimiter, quotes)
    if not records:
        raise UserError(f"{name}: line 1: the file is empty")

    width, other_format = _usual_width(records), _other_format(lines)
    if other_format and (width == 1 or any(len(record.cells) != width for record in records)):
        raise UserError(f"{name}: line {records[0].first_line}: {other_format}")
    if width == 1 and not any(len(names) == 1 for names in known_names):
        raise UserError(
            f"{name}: line {records[0].first_line}: found no tab, semicolon, comma or bar between "
            f"columns in {quoted(records[0].cells[0])}; name the separator with --delimiter"
        )
    if width > MAX_COLUMNS:
        raise UserError(
            f"{name}: line {records[0].first_line}: {width:,} columns are more than the limit of "
            f"{MAX_COLUMNS:,}"
        )
    header = None
    if options.header is not False:
        header = _find_header(records, width, known_names, required=bool(options.header))
    if header is not None:
        names = _header_names(name, header, width if len(records) > 1 else len(header.cells))
        above = [record.first_line for record in records[: records.index(header)]]
        return Layout(delimiter, names, header.first_line, header.last_line + 1, above)
    titles = _count_titles(name, records, width, options)
    rows = [record.cells for record in records[titles:] if len(record.cells) == width]
    names = _default_names(rows, known_names)
    above = [record.first_line for record in records[:titles]]
    lines_above = records[titles - 1].last_line if titles else int(bool(declared))
    return Layout(delimiter, names, None, lines_above + 1, above, other_format)


def _count_titles(name: str, records: list[_Record], width: int, options: TextOptions) -> int:
    """Return how many records are titles, above a table that has no header."""
    titles = next((n for n, record in enumerate(records) if not _is_title(record, width)), 0)
    for count, record in enumerate(records[:titles]):
        # `predict` must not guess: a dropped row would shift every later score by a line.
        if options.keeps_empty_rows and len(record.cells) == width:
            if options.header is False:
                return count
            raise UserError(
                f"{name}: line {record.first_line}: {quoted(record.cells[0])} could be a title or "
                "a row; remove a title, or pass --no-header"
            )
    return titles


def _as_one_char(delimiter: str) -> str:
    return delimiter if len(delimiter) == 1 and delimiter.isascii() else _STAND_IN


def _other_format(lines: list[str]) -> str:
    """Return advice if most of the first lines are in a sparse format such as libsvm, or ""."""
    first = [line for line in lines[:20] if line.strip()]
    for pattern, what in _SPARSE_FORMATS.items():
        if pc.mean(pc.match_substring_regex(pa.array(first or [""]), f"^{pattern}$")).as_py() > 0.5:
            return f"this is {what}, not a table; write a CSV file with a column for each field"
    return ""


def _records(lines: list[str], delimiter: str, quotes: bool | None) -> list[_Record]:
    """Split `lines` into records, and drop the empty ones."""
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
    char = _as_one_char(delimiter)
    # The space stands for a line break inside quotes, as it does in the rows.
    text = (
        line.replace("\0", "").replace(delimiter, char) + " " * (line.count('"') % 2)
        for line in lines
    )
    reader = csv.reader(
        text,
        delimiter=char,
        skipinitialspace=char != " ",
        quoting=csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL,
    )
    records, line = [], 1
    for cells in reader:
        record = _Record(line, reader.line_num, [cell.strip() for cell in cells])
        if record.filled:
            records.append(record)
        line = reader.line_num + 1
    return records


def _fit(records: list[_Record]) -> tuple[int, int]:
    """Score a delimiter: how many lines it splits, then how many records get one same width."""
    split = [record for record in records if len(record.cells) > 1]
    widths = Counter(len(record.cells) for record in split)
    # Count lines, since with the right delimiter a stray quote makes one record of all that follow.
    lines = sum(record.last_line - record.first_line + 1 for record in split)
    return lines, max(widths.values(), default=0)


def _usual_width(records: list[_Record]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (width > 1, widths[width]))


def _is_title(record: _Record, width: int) -> bool:
    first = record.cells[0]
    alone = len(record.filled) == 1 and width > 1 and bool(re.search(r"[^\W\d_]{3}", first))
    # A real row may start with a spreadsheet's #DIV/0! or with a hashtag.
    comment = first.startswith("#") and (len(record.cells) != width or first.startswith("# "))
    return comment or (alone and (len(record.cells) == 1 or " " in first))


def _find_header(
    records: list[_Record], width: int, known_names: KnownNames, required: bool
) -> _Record | None:
    """Return the record that names the columns, if any.

    Args:
        records: The file's first records.
        width: The table's number of columns.
        known_names: Names that mark a record as a header.
        required: Whether the user said that there is a header.
    """
    body = [record.cells for record in records if len(record.cells) == width]
    columns = list(zip(*body[len(body) // 2 :][:50], strict=True))
    numeric = [index for index, cells in enumerate(columns) if _holds_numbers(cells)]
    known = LABEL_NAMES - {"y"} | {name_key(name) for names in known_names for name in names}

    def spans_table(record: _Record) -> bool:
        # A separator at the end of the header alone, or of the rows alone, is harmless.
        cells = record.cells
        if len(cells) == width - 1:
            return not any(columns[-1])
        return len(cells) >= width and not any(cells[width:])

    def names_columns(record: _Record) -> bool:
        cells = record.cells[:width]
        if width > 2 and cells in (_counting(width), ["", *_counting(width - 1)]):
            return True  # pandas writes this for a frame without names.
        above_numbers = [cells[i] for i in numeric if i < len(cells) and not is_missing(cells[i])]
        numbers = sum(map(is_number, above_numbers))
        words = len(above_numbers) - numbers
        # A value such as "click" may be a name too, but a name is not among its column's values.
        fresh = [
            cell
            for i, cell in enumerate(cells)
            if not any(row[i] == cell for row in body if row != record.cells)
        ]
        if any(name_key(cell) in known for cell in fresh) and (words or not numbers):
            return True
        if numeric:
            return words > numbers
        all_fresh = len(fresh) == len(cells) and (len(body) > 1 or not known_names)
        return record.cells is body[0] and all_fresh and not any(map(is_number, cells))

    candidates: list[_Record] = []
    for record in records:
        if spans_table(record) and not _is_padded_remark(record, width):
            if not names_columns(record):
                return _fullest(candidates) or (record if required else None)
            candidates.append(record)
    return _fullest(candidates) or (records[0] if required else None)


def _fullest(candidates: list[_Record]) -> _Record | None:
    """Return the record with the most distinct cells.

    Group names above a header have gaps or repeats, and so do units below it.
    """
    return max(candidates, key=lambda record: len(set(record.filled)), default=None)


def _is_padded_remark(record: _Record, width: int) -> bool:
    """Return whether it is a title or a `name, value` pair, followed by empty cells."""
    first = record.cells[0]
    kept = 2 if width > 2 else 1
    return width > 1 and bool(first) and not is_number(first) and not any(record.cells[kept:])


def _holds_numbers(cells: Sequence[str]) -> bool:
    present = [cell for cell in cells if not is_missing(cell)]
    return bool(present) and sum(map(is_number, present)) >= 0.9 * len(present)


def _counting(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _header_names(name: str, header: _Record, width: int) -> list[str]:
    cells = [*header.cells, ""][:width]
    names = [cell or f"column_{number}" for number, cell in enumerate(cells, 1)]
    repeated, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise UserError(
            f"{name}: line {header.first_line}: {count} columns are named {quoted(repeated)}; "
            "rename them, or pass --no-header if this line is a row"
        )
    return names


def _default_names(rows: list[list[str]], known_names: KnownNames) -> list[str]:
    """Name the columns of a file without a header: known names, Criteo's, or `column_N`."""
    width = len(rows[0])
    numbered = [f"column_{number}" for number in range(1, width + 1)]
    widths = [width] if any(row[-1] for row in rows) else [width, width - 1]
    criteo = CRITEO_DENSE + CRITEO_CATEGORICAL
    for used in widths:
        for names in known_names:
            if len(names) == used:
                return [*names, *numbered[used:]]
    for used in widths:
        # Criteo's unlabelled files have 39 columns.
        for names in (["label", *criteo], criteo):
            if len(names) == used and _is_criteo(rows, first_id=used - len(CRITEO_CATEGORICAL)):
                return [*names, *numbered[used:]]
    return numbered


def _is_criteo(rows: list[list[str]], first_id: int) -> bool:
    """Return whether the rows have numbers before column `first_id`, and hexadecimal ids after."""
    ids = [cell for row in rows for cell in row[first_id:] if cell]
    hexadecimal = sum(bool(re.fullmatch(r"[0-9a-fA-F]{5,16}", cell)) for cell in ids)
    numbers = [cell for row in rows for cell in row[:first_id]]
    return bool(ids) and hexadecimal >= 0.9 * len(ids) and _holds_numbers(numbers)
