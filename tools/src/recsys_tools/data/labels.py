"""The label: a column of zeros and ones, or a test on a column such as `rating>=4`."""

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
from recsys_tools.data.ids import canonical_ids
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
    """A label's column and, unless that has zeros and ones, a comparison and its value."""

    column: str
    test: str = ""
    value: str = ""

    def __str__(self) -> str:
        return f"{self.column}{self.test}{self.value}"

    def evaluate(self, column: pa.Array, decimal: str) -> np.ndarray:
        """Return whether each row is positive.

        `decimal` is the column's decimal mark. Raises `CellError` for the first label that is
        missing or invalid.
        """
        if not self.test:
            values = _binary(column, decimal)
            self._refuse(column, (values != 0) & (values != 1))
            return values == 1
        threshold = parse_number(self.value, ".")
        if math.isfinite(threshold):
            values = checked_numbers(column, decimal, f", which the label {self} needs")
            self._refuse(column, np.isnan(values))
            if column.type == pa.float32():  # float32's 0.7 is not float64's.
                threshold = float(np.float32(threshold))
            return _TESTS[self.test](values, threshold)
        words = canonical_ids(column, decimal, keep_case=False).to_numpy(zero_copy_only=False)
        self._refuse(column, words == "")
        wanted = canonical_ids(pa.array([self.value]), ".", keep_case=False)[0].as_py()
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
            f"fix it, or give a test such as --label {example!r}",
        )


def choose_labels(texts: Sequence[str], sample: Chunk) -> list[Label]:
    """Return the labels that the values of `--label` name, or else a guess of one."""
    labels = [_choose_label(text, sample) for text in texts] or [_guess_label(sample)]
    for label in (label for label in labels if labels.count(label) > 1):
        raise UserError(f"--label names {quoted(str(label))} twice")
    return labels


def _choose_label(text: str, sample: Chunk) -> Label:
    """Return the label that `text` names. Raise unless exactly one column of `sample` fits."""
    if text in sample.names:
        return Label(text)
    name, test, value = _split_test(text.strip(), sample.names)
    is_unknown = find_name(sample.names, name) is None and not is_number(text)
    if is_unknown and all(find_name(sample.names, part) for part in name.split(",")):
        raise UserError(f"--label {quoted(text)} names several columns; repeat --label for each")
    if is_unknown and (column_name := _column_with(sample, text)):
        raise UserError(f"--label {quoted(text)} is a value; write {f'{column_name}=={text}'!r}")
    column = find_column(sample, name, "--label")
    # `rating=>4` is a typo, while `income=>50K` tests for the text `>50K`.
    is_typo = test not in ("==", "!=") and re.fullmatch(r"[<>=]+\s*[-+.0-9]*", value)
    test, value = "==" if test == "=" else test, value.strip("'\"")
    if test and (not value or is_typo):
        raise UserError(f"--label {quoted(text)}: write a test like 'rating>=4' or 'event==buy'")
    if test not in ("", "==", "!=") and not math.isfinite(parse_number(value, ".")):
        raise UserError(
            f"--label {quoted(text)}: {test} needs a number such as 3.5 on its right; to test for "
            f"text, write {f'{column}=={test}{value}'!r}"
        )
    return Label(column, test, value)


def _split_test(text: str, names: list[str]) -> tuple[str, str, str]:
    """Split `text` into a column, a comparison and a value.

    The column's name and the value may contain comparison signs too, so the longest of `names`
    wins.
    """
    splits = [
        (text[: sign.start()].rstrip(), sign[1], text[sign.end(1) :].lstrip())
        for sign in re.finditer(r"(?=(>=|<=|==|!=|=|>|<))", text)
        if sign.start()
    ]
    exact = [split for split in splits if split[0] in names]
    return max(exact, key=lambda split: len(split[0])) if exact else [*splits, (text, "", "")][0]


def _column_with(sample: Chunk, value: str) -> str | None:
    """Return the first text column that has `value` in a cell, if any."""
    for name in sample.names:
        column = sample.column(name)[0]
        if is_text(column) and value in pc.utf8_trim_whitespace(as_text(column)).to_pylist():
            return name
    return None


def find_column(sample: Chunk, wanted: str, flag: str) -> str:
    """Return the name of the column that `wanted` gives by name, or by position from 1.

    Raises `UserError` if there is none. The message names `flag`, the option that asked for it.
    """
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


def _guess_label(sample: Chunk) -> Label:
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
    """Parse a column as numbers, with 1 and 0 for words such as yes and no."""
    values = parse_numbers(column, decimal)
    if np.isinf(values).any():
        words = canonical_ids(column, decimal, keep_case=False).to_pylist()
        values = np.array([_WORDS.get(*pair) for pair in zip(words, values, strict=True)])
    return values


def _mostly_binary(column: pa.Array, decimal: str) -> bool:
    """Return whether nearly all values are 0 or 1.

    A few others are allowed, so that a bad label is reported as such and does not hide its column.
    """
    values = _binary(column[:1000], decimal)
    others = values[(values != 0) & (values != 1)]
    # A zero is needed, since a sorted id column starts with a run of ones and a few twos.
    return len(others) <= max(1, 0.02 * len(values)) and bool(
        (values == 0).any() or not len(others)
    )
