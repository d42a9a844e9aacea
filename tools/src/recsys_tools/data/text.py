"""CSV and TSV files. Rows are cut here, so that each keeps its line number; pyarrow splits them."""

import contextlib
import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recsys_tools.data.cells import find_decimal_marks, is_number, matches, strings
from recsys_tools.data.chunks import Chunk, Cursor, TextOptions
from recsys_tools.data.layout import Layout, find_layout
from recsys_tools.data.lines import MAX_LINE_BYTES, Stretch, cut_into_blocks
from recsys_tools.errors import UserError, quoted

_TITLE = "lines of text above the table skipped"
_BLANK = "blank lines skipped"
_REPEATED_HEADER = "repeats of the header skipped"


@dataclass(frozen=True)
class TextPiece:
    parser: "_Parser"
    lines: bytes | Stretch
    is_first: bool = False
    is_last: bool = False

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        if self.is_first:
            cursor.line = self.parser.layout.first_line
            cursor.oddities.add(_TITLE, self.parser.layout.title_lines)
        data = self.lines
        if isinstance(data, Stretch):
            data = data.read(cursor.line + cursor.unfinished.count(b"\n"))
        if chunk := self.parser.parse(data, cursor, self.is_last):
            yield chunk


def text_pieces(
    name: str, file: io.BufferedReader, options: TextOptions, known_names: Sequence[Sequence[str]]
) -> Iterator[TextPiece]:
    with contextlib.closing(cut_into_blocks(name, file, options.encoding)) as blocks:
        start = next(blocks, b"")
        assert isinstance(start, bytes)
        try:
            layout = find_layout(name, start, options, known_names)
        except UserError:
            next(blocks, None)  # A file cut off in its first lines: that is the fault to report.
            raise
        *above, rows = start.split(b"\n", layout.first_line - 1)
        header = above[layout.header_line - 1] + b"\n" if layout.header_line else b""
        parser = _Parser(name, layout, options, layout.with_marks(header))
        for chunk in TextPiece(parser, rows, is_first=True).chunks(Cursor()):
            parser = replace(parser, decimals=chunk.decimals)
        yield TextPiece(parser, rows, is_first=True)
        for block in blocks:
            yield TextPiece(parser, block)
    yield TextPiece(parser, b"", is_last=True)


def text_columns(name: str, file: io.BufferedReader, options: TextOptions) -> list[str]:
    """As `sources.columns_of`. Prose has commas too, but not as many in most lines."""
    with contextlib.closing(cut_into_blocks(name, file, options.encoding)) as blocks:
        start = next(blocks, b"")
    assert isinstance(start, bytes)
    layout = find_layout(name, start, options, [])
    lines = filter(None, start[: 1 << 16].splitlines())
    marks = np.array([line.count(layout.delimiter.encode()) for line in lines])
    if 2 * np.count_nonzero(marks >= len(layout.names) - 1) <= len(marks):
        return []
    return layout.names if layout.header_line else [""] * len(layout.names)


def closing_totals(chunk: Chunk) -> str:
    """Why `chunk` cannot end its file, if so: a spreadsheet's sums would pass for one more row."""
    if not chunk.delimiter:
        return ""
    *above, cell = (cell or "" for cell in chunk.cells.column(0)[-20:].to_pylist())
    if re.fullmatch(r"(?i)\s*((grand )?totals?|sum):?\s*", cell) and all(map(is_number, above)):
        return f"this row holds totals ({quoted(cell)}); remove it"
    return ""


@dataclass(frozen=True)
class _Parser:
    name: str
    layout: Layout
    options: TextOptions
    header: bytes
    decimals: dict[str, str] = field(default_factory=dict)

    def parse(self, block: bytes, cursor: Cursor, is_last: bool) -> Chunk | None:
        data, cursor.unfinished = cursor.unfinished + self.layout.with_marks(block), b""
        quoting = self._quoting() if b'"' in data else None
        if quoting:
            data = quoting.unpad(data)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        offsets = np.concatenate([[0], ends]).astype(np.int32)
        lines = cursor.line + np.arange(len(offsets))
        if quoting:
            data, offsets, lines = quoting.join((data, offsets, lines), cursor, is_last)
        cursor.line, lines = int(lines[-1]), lines[:-1]

        rows = strings(data, offsets)
        skipped = self._blank(rows, data, offsets)
        if self.options.keeps_empty_rows and skipped.any():
            rows, skipped = self._with_empty_rows(rows, skipped)
        cursor.oddities.add(_BLANK, lines[skipped])
        if self.header:
            repeats = pc.equal(rows, self.header.decode()).to_numpy(zero_copy_only=False)
            cursor.oddities.add(_REPEATED_HEADER, lines[repeats])
            skipped |= repeats
        if skipped.all():
            return None
        if skipped.any():
            rows, lines = rows.filter(pa.array(~skipped)), lines[~skipped]
        cells = self._split(rows, lines)
        chunk = Chunk(self.name, cells, lines, "line", bool(self.header), self.layout.delimiter)
        chunk.decimals = self.decimals or find_decimal_marks(chunk, self.options.decimal)
        return chunk

    def _quoting(self) -> "Quoting | None":
        if self.options.quotes is False:
            return None
        # Prose has commas, so with those a line that looks like a row may be part of a cell.
        allows_strays = self.options.quotes is None and not self.layout.mark.isprintable()
        return Quoting(self.name, self.layout.mark, len(self.layout.names), allows_strays)

    def _blank(self, rows: pa.Array, data: bytes, offsets: np.ndarray) -> np.ndarray:
        # 0x1a is the end-of-file mark of DOS tools.
        filler = f' \t\n"\x1a{self.layout.mark}'.encode()
        blank = np.isin(np.frombuffer(data, np.uint8)[offsets[:-1]], list(filler))
        if blank.any():
            blank &= matches(rows, f'^[\\s"\\x1a\\x{ord(self.layout.mark):02x}]*$')
        return blank

    def _with_empty_rows(self, rows: pa.Array, blank: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """The rows, with a blank one that has any separator made whole, and those still blank."""
        separators = self.layout.mark * (len(self.layout.names) - 1)
        is_row = blank & ~matches(rows, r"\x1a")
        if separators:
            is_row &= pc.count_substring(rows, self.layout.mark).to_numpy() > 0
        return pc.if_else(is_row, f"{separators}\n", rows), blank & ~is_row

    def _ragged(self, row: pyarrow.csv.InvalidRow, lines: np.ndarray) -> UserError:
        problem = self.layout.other_format or (
            f"the row has {row.actual_columns} cell(s) where the table has "
            f"{len(self.layout.names)} columns"
        )
        if '"' in row.text and self.options.quotes is not False:
            problem += f"; {NO_QUOTES_ADVICE}"
        return UserError(f"{self.name}: line {lines[row.number - 1]}: {problem}")

    def _split(self, rows: pa.Array, lines: np.ndarray) -> pa.RecordBatch:
        names = self.layout.names
        size = np.frombuffer(rows.buffers()[1], np.int32)[len(rows)]
        ragged = []

        def refuse(row: pyarrow.csv.InvalidRow) -> str:
            ragged.append(row)
            return "error"

        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(rows.buffers()[2][:size]),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=size + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.layout.mark,
                    quote_char=self.options.quotes is not False and '"',
                    ignore_empty_lines=False,
                    invalid_row_handler=refuse,
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid as error:
            if not ragged:
                raise UserError(f"{self.name}: lines {lines[0]} to {lines[-1]}: {error}") from None
            raise self._ragged(ragged[0], lines) from None
        if len(table) != len(lines):
            raise UserError(f"{self.name}: lines {lines[0]} to {lines[-1]}: cannot tell rows apart")
        return table.combine_chunks().to_batches()[0]


NO_QUOTES_ADVICE = "pass --no-quotes if the file's quotes are only text"
_MULTI_LINE = "rows with a line break inside quotes"
_STRAY = "rows whose opening quote was taken for text"

# The data, where its lines start, and their numbers. The last two also have an entry for the end.
Lines = tuple[bytes, np.ndarray, np.ndarray]


class Quoting:
    def __init__(self, name: str, delimiter: str, columns: int, allows_strays: bool) -> None:
        self._name, self._delimiter, self._marks = name, delimiter, columns - 1
        self._allows_strays = allows_strays
        self._mark = mark = f"\\x{ord(delimiter):02x}"
        cell = f'(?:"(?:[^"]|"")*")?(?:[^"{mark}][^{mark}]*)?'
        self._whole_row = f"^{cell}(?:{mark}{cell})*$"

    def unpad(self, data: bytes) -> bytes:
        """`a, "b"` becomes `a,"b"`, since a quote only counts at the start of a cell."""
        if self._delimiter == " " or f'{self._delimiter} "'.encode() not in data:
            return data
        pattern = f'(?m)(^|{self._mark}) *("[^"]*(?:""[^"]*)*")'.encode()
        return re.sub(pattern, rb"\1\2", data)

    def join(self, text: Lines, cursor: Cursor, is_last: bool) -> Lines:
        """Make one line of each row that has line breaks inside quotes."""
        data, offsets, lines = text
        rows = strings(data, offsets)
        opening = np.flatnonzero(~matches(rows, self._whole_row))
        if not len(opening):
            return text
        inside_quotes = pc.binary_join_element_wise('"', rows, "")
        closing = np.flatnonzero(matches(inside_quotes, self._whole_row))
        is_stray = self._would_be_stray(rows, is_last)
        joined, starts_row, last = bytearray(data), np.ones(len(offsets), bool), -1
        for first in opening:
            if first <= last:
                continue
            if is_stray[first]:
                span = slice(offsets[first], offsets[first + 1])
                joined[span] = self._without_open_quotes(data[span])
                cursor.oddities.add(_STRAY, [lines[first]])
                continue
            following = np.searchsorted(closing, first, side="right")
            if following == len(closing):
                cursor.unfinished = data[offsets[first] :]
                if is_last or len(cursor.unfinished) > MAX_LINE_BYTES:
                    raise self._unclosed_quote(lines[first])
                starts_row[first + 1 :] = False
                break
            last = closing[following]
            span = slice(offsets[first], offsets[last + 1] - 1)
            if self._swallows_rows(data[span].decode()):
                raise self._unclosed_quote(lines[first])
            joined[span] = data[span].replace(b"\n", b" ")
            starts_row[first + 1 : last + 1] = False
            cursor.oddities.add(_MULTI_LINE, [lines[first]])
        return bytes(joined), offsets[starts_row], lines[starts_row]

    def _would_be_stray(self, rows: pa.Array, is_last: bool) -> np.ndarray:
        """Whether each line, and the next that is not blank, has exactly a row's delimiters."""
        is_row = pc.count_substring(rows, self._delimiter).to_numpy() == self._marks
        filled = np.flatnonzero(is_row | ~matches(rows, r"^\s*$"))
        is_row[filled] &= np.append(is_row[filled[1:]], is_last)
        return is_row & self._allows_strays

    def _without_open_quotes(self, line: bytes) -> bytes:
        """Of the same length. Spaces around an id or a number mean nothing."""
        delimiter = self._delimiter.encode()
        return delimiter.join(
            b" " + cell[1:] if re.fullmatch(rb'"(?:[^"]|"")*', cell) else cell
            for cell in line.split(delimiter)
        )

    def _swallows_rows(self, text: str) -> bool:
        """Whether a stray quote, closed by another further down, has made one cell of many rows."""
        delimiter, marks = self._delimiter, self._marks
        try:
            cells = next(csv.reader([text.replace("\0", "")], delimiter=delimiter, strict=True))
        except csv.Error:
            return True
        counts = [line.count(delimiter) for line in text.split("\n")]
        # In a narrow table, two lines of prose may hold a row's worth of commas by chance.
        all_like_rows = set(counts) == {marks} and marks * (len(counts) - 1) >= 4
        return all_like_rows or len(cells) != marks + 1

    def _unclosed_quote(self, line: int) -> UserError:
        return UserError(
            f"{self._name}: line {line}: a quote opens a cell and does not close within the row; "
            f"remove it, or {NO_QUOTES_ADVICE}"
        )
