"""CSV and TSV files. Rows are cut here, so that each keeps its line number; pyarrow splits them."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recsys_tools.data.chunk import Chunk, Note, TextOptions
from recsys_tools.data.layout import Layout, find_layout
from recsys_tools.data.lines import MAX_LINE_BYTES, read_lines
from recsys_tools.data.numbers import is_number
from recsys_tools.errors import UserError, quoted

_BLANK = "blank lines skipped"
_REPEATED_HEADER = "repeats of the header skipped"
_MULTI_LINE = "rows with a line break inside quotes"


def read_text(
    name: str,
    file: io.BufferedReader,
    options: TextOptions,
    known_names: Sequence[Sequence[str]],
    note: Note,
) -> Iterator[Chunk]:
    blocks = read_lines(name, file, options.encoding)
    start = next(blocks, b"")
    try:
        layout = find_layout(name, start, options, known_names)
    except UserError:
        next(blocks, None)  # A file cut off in its first lines: that is the fault to report.
        raise
    if layout.title_lines:
        note(f"{name}: skipped {layout.title_lines} line(s) of text above the table")
    *above, rows = start.split(b"\n", layout.first_line - 1)
    header = above[layout.header_line - 1] + b"\n" if layout.header_line else None
    parser = _Parser(name, layout, header)
    last = None
    for block in itertools.chain([rows], blocks):
        if chunk := parser.parse(block):
            yield (last := chunk)
    parser.finish()
    if last:
        _refuse_totals(last)
    for what, count in parser.oddities.items():
        note(f"{name}: {what}: {count:,}, the first at line {parser.first_oddity[what]}")


def _refuse_totals(last: Chunk) -> None:
    """A spreadsheet's closing sums would pass for one more row."""
    *above, cell = (cell or "" for cell in last.cells.column(0)[-20:].to_pylist())
    if re.fullmatch(r"(?i)\s*((grand )?totals?|sum):?\s*", cell) and all(map(is_number, above)):
        raise UserError(f"{last.place(-1)}: this row holds totals ({quoted(cell)}); remove it")


class _Parser:
    def __init__(self, name: str, layout: Layout, header: bytes | None) -> None:
        self.name, self.layout, self.header = name, layout, header
        self.line = layout.first_line
        self.unfinished = b""  # A row whose quotes are still open at the end of a block.
        self.oddities: Counter[str] = Counter()
        self.first_oddity: dict[str, int] = {}
        self.mark = f"\\x{ord(layout.delimiter):02x}"
        bare = f'[^"{self.mark}][^{self.mark}]*'
        cell = f'(?:"(?:[^"]|"")*")?(?:{bare})?'
        self.whole_row = f"^{cell}(?:{self.mark}{cell})*$"

    def parse(self, block: bytes) -> Chunk | None:
        data, self.unfinished = self.unfinished + block, b""
        has_quotes = b'"' in data
        if has_quotes:
            data = self._unpad_quotes(data)
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        offsets = np.concatenate([[0], ends]).astype(np.int32)
        lines = self.line + np.arange(len(offsets))
        if has_quotes:
            data, offsets, lines = self._join_quoted_lines(data, offsets, lines)
        self.line, lines = int(lines[-1]), lines[:-1]

        rows = _strings(data, offsets)
        skipped = self._count(_BLANK, lines, self._blank(rows, data, offsets))
        if self.header:
            repeats = pc.equal(rows, self.header.decode()).to_numpy(zero_copy_only=False)
            skipped |= self._count(_REPEATED_HEADER, lines, repeats)
        if skipped.all():
            return None
        if skipped.any():
            rows, lines = rows.filter(pa.array(~skipped)), lines[~skipped]
        cells = self._split(rows, lines)
        return Chunk(self.name, cells, lines, "line", bool(self.header), self.layout.delimiter)

    def finish(self) -> None:
        if self.unfinished:
            raise self._unclosed_quote(self.line)

    def _count(self, what: str, lines: np.ndarray, found: np.ndarray) -> np.ndarray:
        if found.any():
            self.oddities[what] += int(found.sum())
            self.first_oddity.setdefault(what, int(lines[found][0]))
        return found

    def _blank(self, rows: pa.Array, data: bytes, offsets: np.ndarray) -> np.ndarray:
        # 0x1a is the end-of-file mark of DOS tools.
        filler = f' \t\n"\x1a{self.layout.delimiter}'.encode()
        blank = np.isin(np.frombuffer(data, np.uint8)[offsets[:-1]], list(filler))
        if blank.any():
            blank &= _matches(rows, f'^[\\s"\\x1a{self.mark}]*$')
        return blank

    def _unpad_quotes(self, data: bytes) -> bytes:
        """`a, "b"` becomes `a,"b"`, since a quote only counts at the start of a cell."""
        if self.layout.delimiter == " " or f'{self.layout.delimiter} "'.encode() not in data:
            return data
        pattern = f'(?m)(^|{self.mark}) *("[^"]*(?:""[^"]*)*")'.encode()
        return re.sub(pattern, rb"\1\2", data)

    def _join_quoted_lines(
        self, data: bytes, offsets: np.ndarray, lines: np.ndarray
    ) -> tuple[bytes, np.ndarray, np.ndarray]:
        """Make one line of each row that has line breaks inside quotes."""
        rows = _strings(data, offsets)
        opening = np.flatnonzero(~_matches(rows, self.whole_row))
        if not len(opening):
            return data, offsets, lines
        inside_quotes = pc.binary_join_element_wise('"', rows, "")
        closing = np.flatnonzero(_matches(inside_quotes, self.whole_row))
        joined, starts_row, last = bytearray(data), np.ones(len(offsets), bool), -1
        for first in opening:
            if first <= last:
                continue
            following = np.searchsorted(closing, first, side="right")
            if following == len(closing):
                self.unfinished = data[offsets[first] :]
                if len(self.unfinished) > MAX_LINE_BYTES:
                    raise self._unclosed_quote(lines[first])
                starts_row[first + 1 :] = False
                break
            last = closing[following]
            span = slice(offsets[first], offsets[last + 1] - 1)
            if self._swallows_rows(data[span].decode()):
                raise self._unclosed_quote(lines[first])
            joined[span] = data[span].replace(b"\n", b" ")
            starts_row[first + 1 : last + 1] = False
            self.oddities[_MULTI_LINE] += 1
            self.first_oddity.setdefault(_MULTI_LINE, int(lines[first]))
        return bytes(joined), offsets[starts_row], lines[starts_row]

    def _swallows_rows(self, text: str) -> bool:
        """Whether a stray quote, closed by another further down, has made one cell of many rows."""
        delimiter, marks = self.layout.delimiter, len(self.layout.names) - 1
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
            f"{self.name}: line {line}: a quote opens a cell and does not close within the row; "
            "remove it, or quote the cell and double the quotes inside"
        )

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
                    delimiter=self.layout.delimiter, invalid_row_handler=refuse
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid as error:
            if not ragged:
                raise UserError(f"{self.name}: lines {lines[0]} to {lines[-1]}: {error}") from None
            raise UserError(
                f"{self.name}: line {lines[ragged[0].number - 1]}: the row has "
                f"{ragged[0].actual_columns} cell(s) where the table has {len(names)} columns"
            ) from None
        if len(table) != len(lines):
            raise UserError(f"{self.name}: lines {lines[0]} to {lines[-1]}: cannot tell rows apart")
        return table.combine_chunks().to_batches()[0]


def _strings(data: bytes, offsets: np.ndarray) -> pa.Array:
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def _matches(rows: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(rows, pattern).to_numpy(zero_copy_only=False)
