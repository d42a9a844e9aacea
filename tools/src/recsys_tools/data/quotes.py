"""Quotes in text files: which lines make one row, and which quotes are only text."""

import csv
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import matches, strings
from recsys_tools.data.chunk import Cursor
from recsys_tools.data.lines import MAX_LINE_BYTES
from recsys_tools.errors import UserError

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
