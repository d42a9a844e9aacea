"""The label: a column of zeros and ones, or a test on a column."""

import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import (
    as_text,
    checked_numbers,
    is_number,
    is_text,
    parse_number,
    parse_numbers,
)
from recsys_tools.data.chunks import LABEL_NAMES, CellError, Chunk, find_name, name_key
from recsys_tools.data.ids import canonical
from recsys_tools.errors import UserError, listed, quoted

_TESTS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_WORDS = dict.fromkeys(["yes", "y", "t"], 1.0) | dict.fromkeys(["no", "n", "f"], 0.0)


@dataclass(frozen=True)
class Label:
    column: str
    test: str = ""
    value: str = ""

    def __str__(self) -> str:
        return f"{self.column}{self.test}{self.value}"

    def evaluate(self, column: pa.Array, decimal: str) -> np.ndarray:
        """Whether each row is positive. Raises for the first row that is neither."""
        if not self.test:
            values = _binary(column, decimal)
            self._refuse(column, (values != 0) & (values != 1))
            return values == 1
        threshold = parse_number(self.value, ".")
        if math.isfinite(threshold):
            values = checked_numbers(column, decimal, f", which the label {self} needs")
            self._refuse(column, np.isnan(values))
            if column.type == pa.float32():  # Its 0.7 is not float64's 0.7.
                threshold = float(np.float32(threshold))
            return _TESTS[self.test](values, threshold)
        words = canonical(column, decimal, keep_case=False).to_numpy(zero_copy_only=False)
        self._refuse(column, words == "")
        wanted = canonical(pa.array([self.value]), ".", keep_case=False)[0].as_py()
        return _TESTS[self.test](words, wanted)

    def _refuse(self, column: pa.Array, bad: np.ndarray) -> None:
        if not bad.any():
            return
        row = int(bad.argmax())
        cell = (as_text(column[row : row + 1])[0].as_py() or "").strip()
        if not cell or self.test:
            raise CellError(row, "the label is missing")
        numeric = math.isfinite(parse_number(cell, "."))
        example = f"{self.column}>=1" if numeric else f"{self.column}==VALUE"
        raise CellError(
            row,
            f"the label {quoted(cell)} is not 0 or 1; "
            f"mend it, or give a test such as --label {example!r}",
        )


def choose_label(text: str | None, sample: Chunk) -> Label:
    """The label that `--label` names, or the obvious one."""
    if text is None:
        return _obvious_label(sample)
    if text in sample.names:
        return Label(text)
    name, test, value = _split_test(text.strip(), sample.names)
    is_unknown = find_name(sample.names, name) is None and not is_number(text)
    if is_unknown and (holder := _column_with(sample, text)):
        raise UserError(f"--label {quoted(text)} is a value; write {f'{holder}=={text}'!r}")
    column = find_column(sample, name, "--label")
    # `rating=>4` is a slip, while `income=>50K` tests for the text `>50K`.
    is_slip = test not in ("==", "!=") and re.fullmatch(r"[<>=]+\s*[-+.0-9]*", value)
    test, value = "==" if test == "=" else test, value.strip("'\"")
    if test and (not value or is_slip):
        raise UserError(f"--label {quoted(text)}: write a test like 'rating>=4' or 'event==buy'")
    if test not in ("", "==", "!=") and not math.isfinite(parse_number(value, ".")):
        raise UserError(
            f"--label {quoted(text)}: {test} needs a number such as 3.5 on its right; to test for "
            f"text, write {f'{column}=={test}{value}'!r}"
        )
    return Label(column, test, value)


def _split_test(text: str, names: list[str]) -> tuple[str, str, str]:
    """A column, a comparison and a value. The first and the last may hold such signs too."""
    splits = [
        (text[: sign.start()].rstrip(), sign[1], text[sign.end(1) :].lstrip())
        for sign in re.finditer(r"(?=(>=|<=|==|!=|=|>|<))", text)
        if sign.start()
    ]
    exact = [split for split in splits if split[0] in names]
    return max(exact, key=lambda split: len(split[0])) if exact else [*splits, (text, "", "")][0]


def _column_with(sample: Chunk, value: str) -> str | None:
    """The first column of text that holds `value`."""
    for name in sample.names:
        column = sample.column(name)[0]
        if is_text(column) and value in pc.utf8_trim_whitespace(as_text(column)).to_pylist():
            return name
    return None


def find_column(sample: Chunk, wanted: str, flag: str) -> str:
    """A column by its name, or by its position counted from 1."""
    names = sample.names
    found = find_name(names, wanted)
    if found is None and re.fullmatch(r"[0-9]{1,9}", wanted) and 1 <= int(wanted) <= len(names):
        found = names[int(wanted) - 1]
    if found is None:
        raise UserError(
            f"{sample.source}: {flag} names no column: {quoted(wanted)} is not among "
            f"{listed(names)}"
        )
    return found


def _obvious_label(sample: Chunk) -> Label:
    names = sample.names
    found: Sequence[str] = [name for name in names if name_key(name) == "label"]
    found = found or [name for name in names if name_key(name) in LABEL_NAMES]
    if not found and not sample.has_header:
        found = [name for name in names if _mostly_binary(*sample.column(name))]
        found = names[:1] if names[0] in found else found
    if len(found) == 1:
        return Label(found[0])
    if found:
        raise UserError(
            f"{sample.source}: the label could be any of {listed(found)}; choose with --label"
        )
    rating = next((name for name in names if re.search("rating|stars", name_key(name))), "COLUMN")
    raise UserError(
        f"{sample.source}: found no label among {listed(names)}; name a column of 0 and 1 with "
        f"--label, or give a test such as --label {rating + '>=4'!r}"
    )


def _binary(column: pa.Array, decimal: str) -> np.ndarray:
    values = parse_numbers(column, decimal)
    if np.isinf(values).any():
        words = canonical(column, decimal, keep_case=False).to_pylist()
        values = np.array([_WORDS.get(*pair) for pair in zip(words, values, strict=True)])
    return values


def _mostly_binary(column: pa.Array, decimal: str) -> bool:
    """Most, so that a bad label is reported as one and does not hide its column."""
    values = _binary(column[:1000], decimal)
    others = values[(values != 0) & (values != 1)]
    # A sorted id column starts with a run of ones.
    return len(others) <= max(1, 0.02 * len(values)) and bool(
        (values == 0).any() or not len(others)
    )
