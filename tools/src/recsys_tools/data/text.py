"""Parsing CSV and TSV files into chunks.

pyarrow splits rows into cells. Finding the rows is done here, since pyarrow cannot say which line a
row came from, and cannot take a stray quote for text.
"""

import contextlib
import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recsys_tools.data.cells import find_decimal_marks, is_number, matches, text_from_bytes
from recsys_tools.data.chunks import Chunk, Cursor, KnownNames, TextOptions
from recsys_tools.data.layout import Layout, find_layout
from recsys_tools.data.lines import MAX_LINE_BYTES, ByteRange, line_blocks
from recsys_tools.errors import UserError, quoted

_TITLE = "lines of text above the table skipped"
_BLANK = "blank lines skipped"
_REPEATED_HEADER = "repeats of the header skipped"
_MULTI_LINE = "rows with a line break inside quotes"
_STRAY = "rows whose opening quote was taken for text"
_NO_QUOTES_ADVICE = "pass --no-quotes if the file's quotes are only text"

# A block's bytes, its lines' offsets, and their numbers. The last two have an entry for the end.
_Lines = tuple[bytes, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class TextPiece:
    """A block of a text file's lines."""

    parser: "_Parser"
    lines: bytes | ByteRange
    is_first: bool = False
    is_last: bool = False

    def chunks(self, cursor: Cursor) -> Iterator[Chunk]:
        """Yield the block's rows as one chunk, and advance `cursor` past them."""
        if self.is_first:
            cursor.line = self.parser.layout.first_line
            cursor.oddities.add(_TITLE, self.parser.layout.title_lines)
        data = self.lines
        if isinstance(data, ByteRange):
            data = data.read(cursor.line + cursor.unfinished.count(b"\n"))
        if chunk := self.parser.parse(data, cursor, self.is_last):
            yield chunk


def text_pieces(
    name: str, file: io.BufferedReader, options: TextOptions, known_names: KnownNames
) -> Iterator[TextPiece]:
    """Cut an open text file into pieces. See `find_layout` for the other arguments.

    The layout and the decimal marks are detected in the first block, and apply to all pieces.
    """
    with contextlib.closing(line_blocks(name, file, options.encoding)) as blocks:
        start = next(blocks, b"")
        assert isinstance(start, bytes)
        try:
            layout = find_layout(name, start, options, known_names)
        except UserError:
            next(blocks, None)  # If the file is truncated here, raise that error instead.
            raise
        *above, rows = start.split(b"\n", layout.first_line - 1)
        header = above[layout.header_line - 1] + b"\n" if layout.header_line else b""
        parser = _Parser(name, layout, options, layout.with_delimiter_char(header))
        for chunk in TextPiece(parser, rows, is_first=True).chunks(Cursor()):
            parser = replace(parser, decimals=chunk.decimals)
        yield TextPiece(parser, rows, is_first=True)
        for block in blocks:
            yield TextPiece(parser, block)
    yield TextPiece(parser, b"", is_last=True)


def text_columns(name: str, file: io.BufferedReader, options: TextOptions) -> list[str]:
    """Return a text file's column names, as `sources.columns_of` describes."""
    with contextlib.closing(line_blocks(name, file, options.encoding)) as blocks:
        start = next(blocks, b"")
    assert isinstance(start, bytes)
    layout = find_layout(name, start, options, [])
    lines = filter(None, start[: 1 << 16].splitlines())
    counts = np.array([line.count(layout.delimiter.encode()) for line in lines])
    # Prose has commas too, but most of its lines have too few.
    if 2 * np.count_nonzero(counts >= len(layout.names) - 1) <= len(counts):
        return []
    return layout.names if layout.header_line else [""] * len(layout.names)


def totals_row_error(chunk: Chunk) -> str:
    """Return an error message if the chunk's last row looks like a spreadsheet's sums, or "".

    It is an error only if that row is also the file's last.
    """
    if not chunk.delimiter:
        return ""
    *above, cell = (cell or "" for cell in chunk.cells.column(0)[-20:].to_pylist())
    if re.fullmatch(r"(?i)\s*((grand )?totals?|sum):?\s*", cell) and all(map(is_number, above)):
        return f"this row has totals ({quoted(cell)}); remove it"
    return ""


@dataclass(frozen=True)
class _Parser:
    """Parses the blocks of one file."""

    name: str
    layout: Layout
    options: TextOptions
    header: bytes  # The header line, or empty.
    decimals: dict[str, str] = field(default_factory=dict)

    def parse(self, block: bytes, cursor: Cursor, is_last: bool) -> Chunk | None:
        """Return the block's rows without blank lines and repeated headers, or None if empty."""
        data, cursor.unfinished = cursor.unfinished + self.layout.with_delimiter_char(block), b""
        quoting = self._quoting() if b'"' in data else None
        if quoting:
            data = quoting.unpad(data)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        offsets = np.concatenate([[0], ends]).astype(np.int32)
        lines = cursor.line + np.arange(len(offsets))
        if quoting:
            data, offsets, lines = quoting.join((data, offsets, lines), cursor, is_last)
        cursor.line, lines = int(lines[-1]), lines[:-1]

        rows = text_from_bytes(data, offsets)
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

    def _quoting(self) -> "_Quoting | None":
        if self.options.quotes is False:
            return None
        # A quoted cell of prose may have a row's worth of commas in a line, but hardly of tabs.
        allows_strays = self.options.quotes is None and not self.layout.delimiter_char.isprintable()
        return _Quoting(
            self.name, self.layout.delimiter_char, len(self.layout.names), allows_strays
        )

    def _blank(self, rows: pa.Array, data: bytes, offsets: np.ndarray) -> np.ndarray:
        """Return which rows have only white space, quotes and delimiters."""
        # 0x1a is the end-of-file mark of DOS tools.
        filler = f' \t\n"\x1a{self.layout.delimiter_char}'.encode()
        blank = np.isin(np.frombuffer(data, np.uint8)[offsets[:-1]], list(filler))
        if blank.any():
            blank &= matches(rows, f'^[\\s"\\x1a\\x{ord(self.layout.delimiter_char):02x}]*$')
        return blank

    def _with_empty_rows(self, rows: pa.Array, blank: np.ndarray) -> tuple[pa.Array, np.ndarray]:
        """Turn each blank line that has a delimiter into a row of empty cells.

        Returns the rows, and which of them are still blank.
        """
        delimiters = self.layout.delimiter_char * (len(self.layout.names) - 1)
        is_row = blank & ~matches(rows, r"\x1a")
        if delimiters:
            is_row &= pc.count_substring(rows, self.layout.delimiter_char).to_numpy() > 0
        return pc.if_else(is_row, f"{delimiters}\n", rows), blank & ~is_row

    def _ragged_row_error(self, row: pyarrow.csv.InvalidRow, lines: np.ndarray) -> UserError:
        problem = self.layout.other_format or (
            f"the row has {row.actual_columns} cell(s) where the table has "
            f"{len(self.layout.names)} columns"
        )
        if '"' in row.text and self.options.quotes is not False:
            problem += f"; {_NO_QUOTES_ADVICE}"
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
                    delimiter=self.layout.delimiter_char,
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
            raise self._ragged_row_error(ragged[0], lines) from None
        if len(table) != len(lines):
            raise UserError(f"{self.name}: lines {lines[0]} to {lines[-1]}: cannot tell rows apart")
        return table.combine_chunks().to_batches()[0]


class _Quoting:
    """Decides which lines form one row, and which quotes are only text.

    Args:
        name: The file's name, for messages.
        delimiter: The character between cells.
        columns: The table's number of columns.
        allows_strays: Whether a quote that does not close on its line may be text.
    """

    def __init__(self, name: str, delimiter: str, columns: int, allows_strays: bool) -> None:
        self._name, self._delimiter, self._delimiters_per_row = name, delimiter, columns - 1
        self._allows_strays = allows_strays
        self._escaped = escaped = f"\\x{ord(delimiter):02x}"
        cell = f'(?:"(?:[^"]|"")*")?(?:[^"{escaped}][^{escaped}]*)?'
        self._complete_row = f"^{cell}(?:{escaped}{cell})*$"

    def unpad(self, data: bytes) -> bytes:
        """Turn `a, "b"` into `a,"b"`, since a quote counts only at the start of a cell."""
        if self._delimiter == " " or f'{self._delimiter} "'.encode() not in data:
            return data
        pattern = f'(?m)(^|{self._escaped}) *("[^"]*(?:""[^"]*)*")'.encode()
        return re.sub(pattern, rb"\1\2", data)

    def join(self, text: _Lines, cursor: Cursor, is_last: bool) -> _Lines:
        """Join the lines of each row that has line breaks inside quotes. The breaks become spaces.

        A row that is still open at the end is left in `cursor.unfinished`, or raises `UserError` if
        the block `is_last`.
        """
        data, offsets, lines = text
        rows = text_from_bytes(data, offsets)
        opening = np.flatnonzero(~matches(rows, self._complete_row))
        if not len(opening):
            return text
        inside_quotes = pc.binary_join_element_wise('"', rows, "")
        closing = np.flatnonzero(matches(inside_quotes, self._complete_row))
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
                    raise self._unclosed_quote_error(lines[first])
                starts_row[first + 1 :] = False
                break
            last = closing[following]
            span = slice(offsets[first], offsets[last + 1] - 1)
            if self._swallows_rows(data[span].decode()):
                raise self._unclosed_quote_error(lines[first])
            joined[span] = data[span].replace(b"\n", b" ")
            starts_row[first + 1 : last + 1] = False
            cursor.oddities.add(_MULTI_LINE, [lines[first]])
        return bytes(joined), offsets[starts_row], lines[starts_row]

    def _would_be_stray(self, rows: pa.Array, is_last: bool) -> np.ndarray:
        """Return whether each line and the next non-blank one have exactly a row's delimiters."""
        is_row = pc.count_substring(rows, self._delimiter).to_numpy() == self._delimiters_per_row
        filled = np.flatnonzero(is_row | ~matches(rows, r"^\s*$"))
        is_row[filled] &= np.append(is_row[filled[1:]], is_last)
        return is_row & self._allows_strays

    def _without_open_quotes(self, line: bytes) -> bytes:
        """Replace each quote that does not close with a space, so that offsets stay valid."""
        delimiter = self._delimiter.encode()
        return delimiter.join(
            b" " + cell[1:] if re.fullmatch(rb'"(?:[^"]|"")*', cell) else cell
            for cell in line.split(delimiter)
        )

    def _swallows_rows(self, text: str) -> bool:
        """Return whether a stray quote, closed by a later one, has made one cell of many rows."""
        delimiter, expected = self._delimiter, self._delimiters_per_row
        try:
            cells = next(csv.reader([text.replace("\0", "")], delimiter=delimiter, strict=True))
        except csv.Error:
            return True
        counts = [line.count(delimiter) for line in text.split("\n")]
        # In a narrow table, two lines of prose may have a row's worth of commas by chance.
        all_like_rows = set(counts) == {expected} and expected * (len(counts) - 1) >= 4
        return all_like_rows or len(cells) != expected + 1

    def _unclosed_quote_error(self, line: int) -> UserError:
        return UserError(
            f"{self._name}: line {line}: a quote opens a cell and does not close within the row; "
            f"remove it, or {_NO_QUOTES_ADVICE}"
        )
