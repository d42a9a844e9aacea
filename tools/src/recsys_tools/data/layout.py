"""Find the table in the first lines of a text file: its separator, its header, where rows start."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import is_missing, is_number
from recsys_tools.data.chunks import (
    CRITEO_CATEGORICAL,
    CRITEO_DENSE,
    LABEL_NAMES,
    TextOptions,
    name_key,
)
from recsys_tools.data.lines import MAX_LINE_BYTES
from recsys_tools.errors import UserError, quoted

# In order of preference: a comma is often a decimal mark and a bar often joins a list.
DELIMITERS = ("\t", ";", ",", "|", "::", "\x01")
# Parsers take one ASCII character, so this one stands in for any other delimiter.
_STAND_IN = "\x1f"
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
    delimiter: str
    names: list[str]
    header_line: int | None
    first_line: int  # Where rows may start.
    title_lines: list[int]  # Those with text above the table.
    other_format: str = ""  # What to say if the rows turn out to be no table.

    @property
    def mark(self) -> str:
        """The character between cells, in `with_marks`."""
        return _mark_of(self.delimiter)

    def with_marks(self, data: bytes) -> bytes:
        if self.mark == self.delimiter:
            return data
        return data.replace(self.delimiter.encode(), self.mark.encode())


class _Record(NamedTuple):
    first_line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


def find_layout(
    name: str, start: bytes, options: TextOptions, known_names: Sequence[Sequence[str]]
) -> Layout:
    """`known_names` are lists of names that a file without a header may take, by its width."""
    blank_lines = start[: len(start) - len(start.lstrip())].count(b"\n")
    lines = [line.decode() for line in start.split(b"\n", blank_lines + _LINES_EXAMINED)[:-1]]
    delimiter, declared = options.delimiter, None
    if lines and (declared := re.fullmatch(r'"?sep=([\t -~])"?[,;\s]*', lines[0], re.IGNORECASE)):
        delimiter, lines[0] = delimiter or declared[1], ""
    quotes = options.quotes
    delimiter = delimiter or max(DELIMITERS, key=lambda mark: _fit(_records(lines, mark, quotes)))
    records = _records(lines, delimiter, quotes)
    if not records:
        raise UserError(f"{name}: line 1: the file is empty")

    width, other_format = _usual_width(records), _other_format(lines)
    if other_format and (width == 1 or any(len(each.cells) != width for each in records)):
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
    names, above = _default_names(rows, known_names), [each.first_line for each in records[:titles]]
    lines_above = records[titles - 1].last_line if titles else int(bool(declared))
    return Layout(delimiter, names, None, lines_above + 1, above, other_format)


def _count_titles(name: str, records: list[_Record], width: int, options: TextOptions) -> int:
    """The records above a table that has no header."""
    titles = next((n for n, record in enumerate(records) if not _is_title(record, width)), 0)
    for count, record in enumerate(records[:titles]):
        # A wrong guess would put every later row's score on another row's line.
        if options.keeps_empty_rows and len(record.cells) == width:
            if options.header is False:
                return count
            raise UserError(
                f"{name}: line {record.first_line}: {quoted(record.cells[0])} could be a title or "
                "a row; remove a title, or pass --no-header"
            )
    return titles


def _mark_of(delimiter: str) -> str:
    return delimiter if len(delimiter) == 1 and delimiter.isascii() else _STAND_IN


def _other_format(lines: list[str]) -> str:
    """Advice, if most of the first lines are a label followed by a varying number of features."""
    first = [line for line in lines[:20] if line.strip()]
    for pattern, what in _SPARSE_FORMATS.items():
        if pc.mean(pc.match_substring_regex(pa.array(first or [""]), f"^{pattern}$")).as_py() > 0.5:
            return f"this is {what}, not a table; write a CSV file with a column for each field"
    return ""


def _records(lines: list[str], delimiter: str, quotes: bool | None) -> list[_Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_LINE_BYTES))
    mark = _mark_of(delimiter)
    text = (
        line.replace("\0", "").replace(delimiter, mark) + " " * (line.count('"') % 2)
        for line in lines
    )
    quoting: Any = csv.QUOTE_NONE if quotes is False else csv.QUOTE_MINIMAL
    reader = csv.reader(text, delimiter=mark, skipinitialspace=mark != " ", quoting=quoting)
    records, line = [], 1
    for cells in reader:
        record = _Record(line, reader.line_num, [cell.strip() for cell in cells])
        if record.filled:
            records.append(record)
        line = reader.line_num + 1
    return records


def _fit(records: list[_Record]) -> tuple[int, int]:
    """How many lines a separator splits, then how many records into the same number of cells."""
    split = [record for record in records if len(record.cells) > 1]
    widths = Counter(len(record.cells) for record in split)
    # Lines, since under the right separator one stray quote makes a record of all that follow.
    lines = sum(record.last_line - record.first_line + 1 for record in split)
    return lines, max(widths.values(), default=0)


def _usual_width(records: list[_Record]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (width > 1, widths[width]))


def _is_title(record: _Record, width: int) -> bool:
    first = record.cells[0]
    alone = len(record.filled) == 1 and width > 1 and bool(re.search(r"[^\W\d_]{3}", first))
    # A whole row may start with a spreadsheet's #DIV/0! or with a hashtag.
    comment = first.startswith("#") and (len(record.cells) != width or first.startswith("# "))
    return comment or (alone and (len(record.cells) == 1 or " " in first))


def _find_header(
    records: list[_Record], width: int, known_names: Sequence[Sequence[str]], required: bool
) -> _Record | None:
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
    """Group names above a header have gaps or repeats; so do units below it."""
    return max(candidates, key=lambda record: len(set(record.filled)), default=None)


def _is_padded_remark(record: _Record, width: int) -> bool:
    """A title or a `name, value` pair that a spreadsheet filled up with separators."""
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


def _default_names(rows: list[list[str]], known_names: Sequence[Sequence[str]]) -> list[str]:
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
    """Numbers, then a column of hexadecimal ids where Criteo's start."""
    ids = [cell for row in rows for cell in row[first_id:] if cell]
    hexadecimal = sum(bool(re.fullmatch(r"[0-9a-fA-F]{5,16}", cell)) for cell in ids)
    numbers = [cell for row in rows for cell in row[:first_id]]
    return bool(ids) and hexadecimal >= 0.9 * len(ids) and _holds_numbers(numbers)
