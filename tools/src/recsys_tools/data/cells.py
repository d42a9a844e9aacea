"""Reading Arrow columns of any type as text, and as numbers in the ways that people write them.

Each column has a decimal mark, passed around as `decimal`. It is "." or ",", or one of two values
for a mark that the file does not show. `POINT_BY_DEFAULT` reads 1.234 as a fraction and refuses
1,234. `UNKNOWN`, as in semicolon-separated files, refuses both.
"""

import contextlib
import math
import re
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.chunks import CellError, Chunk
from recsys_tools.errors import quoted

POINT_BY_DEFAULT, UNKNOWN = "", "?"

# What `parse_numbers` gives for cells that it cannot read. A missing value is NaN.
NOT_A_NUMBER, AMBIGUOUS = math.inf, -math.inf

MISSING_WORDS = "na", "n.a", "na.", "n.a.", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"
# Punctuation alone, such as a dash, is a missing value too. But ### is a spreadsheet's way of
# showing a number that is too wide for its column.
PUNCTUATION = r"[^\w#]"
_MISSING = re.compile("|".join([*map(re.escape, MISSING_WORDS), f"{PUNCTUATION}*"]))
TRUTH = {"true": "1", "false": "0"}
CURRENCY_SIGNS = "$€£¥"
THOUSANDS_MARKS = " '’"  # Besides the point or the comma.  # noqa: RUF001
# A number, for each decimal mark.
_PATTERNS = {
    point: rf"[-+]?(?:(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{group}{THOUSANDS_MARKS}][0-9]{{3}})+)"
    rf"(?:[{point}][0-9]*)?|[{point}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    for point, group in (".,", ",.")
}
_COMPILED = {point: re.compile(pattern) for point, pattern in _PATTERNS.items()}


def is_text(column: pa.Array) -> bool:
    """Return whether the column has strings, plain or dictionary-encoded."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_list(column: pa.Array) -> bool:
    """Return whether the column has lists, of any of Arrow's list types."""
    checks = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(check(column.type) for check in checks)


def as_text(column: pa.Array) -> pa.Array:
    """Return each value as the string that a CSV file would have.

    Raises `pa.ArrowNotImplementedError` for a nested type.
    """
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    if pa.types.is_floating(column.type):
        # An id column with gaps is often stored as floats, which Arrow would print as 1e+15.
        whole = pc.and_(pc.equal(pc.floor(column), column), pc.less(pc.abs(column), 2.0**63))
        digits = pc.if_else(whole, column, None).cast(pa.int64(), safe=False).cast(pa.string())
        others = pc.if_else(pc.is_nan(column), None, column).cast(pa.string())
        return pc.coalesce(digits, others)
    try:
        return column.cast(pa.string())
    except pa.ArrowInvalid:  # Bytes that are not UTF-8, such as a binary UUID.
        return pa.array([_bytes_as_text(value) for value in column.to_pylist()], pa.string())


def text_bytes(text: pa.Array) -> tuple[bytes, np.ndarray]:
    """Return a string array's bytes, and the `len(text) + 1` offsets of its cells in them."""
    _, offset_buffer, data = text.buffers()
    if not len(text) or data is None:
        return b"", np.zeros(len(text) + 1, np.int64)
    offsets = np.frombuffer(offset_buffer, np.int32)[text.offset : text.offset + len(text) + 1]
    return data[offsets[0] : offsets[-1]].to_pybytes(), (offsets - offsets[0]).astype(np.int64)


def text_from_bytes(data: bytes, offsets: np.ndarray) -> pa.Array:
    """Return the string array that has these bytes and int32 offsets, without copying."""
    return pa.StringArray.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(data))


def _empty_as_null(text: pa.Array) -> pa.Array:
    """Return `text` with nulls for empty cells. Where it can, it copies no strings."""
    validity, offsets, data = text.buffers()
    if validity is not None or text.offset or not len(text):
        return pc.if_else(pc.equal(text, ""), None, text)
    is_filled = np.diff(np.frombuffer(offsets, np.int32, len(text) + 1)) > 0
    return pa.StringArray.from_buffers(len(text), offsets, data, pa.array(is_filled).buffers()[1])


def matches(text: pa.Array, pattern: str) -> np.ndarray:
    """Return whether each cell contains a match of the regular expression."""
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def _bytes_as_text(value: bytes | None) -> str | None:
    return None if value is None else value.decode(errors="backslashreplace")


def is_missing(text: str) -> bool:
    """Return whether `text` stands for a missing number, as "", "NA" and "-" do."""
    return bool(_MISSING.fullmatch(text.strip().lower()))


def is_number(text: str) -> bool:
    """Return whether `text` is a number under either decimal mark."""
    return bool(number_readings(_undecorated(text)))


def number_readings(text: str) -> dict[str, str]:
    """Map each decimal mark under which `text` is a number to Python's spelling of it."""
    return {
        point: re.sub(rf"[^-+0-9eE{point}]", "", text).replace(",", ".")
        for point, pattern in _COMPILED.items()
        if pattern.fullmatch(text)
    }


def parse_number(text: str, decimal: str) -> float:
    """Return one cell's value, or NaN if it is missing, or `NOT_A_NUMBER` or `AMBIGUOUS`."""
    if is_missing(text):
        return math.nan
    values = {point: float(plain) for point, plain in number_readings(_undecorated(text)).items()}
    if decimal in _PATTERNS:
        return values.get(decimal, NOT_A_NUMBER)
    if len(set(values.values())) > 1:
        return values["."] if decimal == POINT_BY_DEFAULT and "," not in text else AMBIGUOUS
    return next(iter(values.values()), NOT_A_NUMBER)


def parse_numbers(column: pa.Array, decimal: str) -> np.ndarray:
    """Return a column's values as float64, each as `parse_number` gives it."""
    kind = column.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return _floats(column)
    if pa.types.is_temporal(kind):
        return _floats(column.view(pa.int32() if kind.bit_width == 32 else pa.int64()))
    # Most columns are plain numbers, which Arrow converts in one call.
    text = plain = as_text(column)
    if decimal not in (",", UNKNOWN) or b"." not in text_bytes(text)[0]:
        if decimal == ",":
            plain = pc.replace_substring(text, ",", ".")
        with contextlib.suppress(pa.ArrowInvalid):
            plain = _empty_as_null(plain)
            _floats(plain[:64])  # A failing cast is slow, so try a few cells first.
            return _floats(plain)
    # Otherwise Arrow converts the plain cells, and Python each distinct one of the rest.
    text = text.fill_null("")
    fraction = r"(\.[0-9]+)?" if decimal in (".", POINT_BY_DEFAULT) else ""
    is_plain = matches(text, f"^-?[0-9]+{fraction}$")
    coded = text.filter(~is_plain).dictionary_encode()
    others = [parse_number(cell, decimal) for cell in coded.dictionary.to_pylist()]
    values = np.empty(len(text))
    values[is_plain] = _floats(text.filter(is_plain))
    values[~is_plain] = np.array(others, np.float64)[coded.indices.to_numpy()]
    return values


def checked_numbers(
    column: pa.Array, decimal: str, advice: str, allows_words: bool = False
) -> np.ndarray:
    """Return a column's values as float64, with NaN for missing ones.

    Args:
        column: The cells.
        decimal: Their decimal mark.
        advice: Text to add to the error for a word, or for a number beyond float32's range.
        allows_words: Whether such cells give `NOT_A_NUMBER` instead of an error.

    Raises:
        CellError: For the first cell that cannot be used.
    """
    values = parse_numbers(column, decimal)
    unusable = np.abs(values) > np.finfo(np.float32).max
    if allows_words:
        values = np.where(unusable & (values != AMBIGUOUS), NOT_A_NUMBER, values)
        unusable = values == AMBIGUOUS
    if not unusable.any():
        return values
    row = int(unusable.argmax())
    cell = str(column[row].as_py())
    spellings = number_readings(_undecorated(cell))
    if values[row] == AMBIGUOUS and len(set(spellings.values())) > 1:
        reason = f"could be {spellings['.']} or {spellings[',']}; pass --decimal . or --decimal ,"
    elif decimal in _PATTERNS and spellings and decimal not in spellings:
        reason = f"is not a number with {decimal!r} as the decimal mark, like the others"
    elif spellings or "inf" in cell.lower():
        reason = f"is infinite or too large{advice}"
    else:
        reason = f"is not a number{advice}"
    raise CellError(row, f"{quoted(cell)} {reason}")


def find_decimal_marks(chunk: Chunk, given: str | None) -> dict[str, str]:
    """Return each column's decimal mark.

    It is the `given` one, or else the one that the column's numbers show, or else the one that the
    other columns agree on.
    """
    if given:
        return dict.fromkeys(chunk.names, given)
    shown, doubtful = {}, {}
    for name, column in zip(chunk.names, chunk.cells.columns, strict=True):
        if is_text(column) and (mark := _shown_mark(as_text(column))):
            shown[name] = mark
        elif is_text(column) and _points_may_group(as_text(column)):
            doubtful[name] = UNKNOWN
    marks = set(shown.values())
    undecided = UNKNOWN if chunk.delimiter == ";" else POINT_BY_DEFAULT
    # Where commas separate cells, one quoted "1,5" says little about other columns' 1.234.
    shared = marks.pop() if len(marks) == 1 and (chunk.delimiter != "," or "." in marks) else None
    return {name: shown.get(name, shared or doubtful.get(name, undecided)) for name in chunk.names}


def _points_may_group(text: pa.Array) -> bool:
    """Return whether points may separate thousands, as in a column with 17 and 2.382.

    A program that rounds to three decimals would have written 17.000.
    """
    return b"." in text_bytes(text)[0] and bool(
        pc.any(pc.match_substring_regex(text, r"^\s*-?[0-9]{1,3}\s*$")).as_py()
    )


def _shown_mark(text: pa.Array) -> str | None:
    """Return the decimal mark under which more of the cells are numbers, if they show one."""
    data = text_bytes(text)[0]
    if b"." not in data and b"," not in data:
        return None
    text = pc.replace_substring_regex(text, r"\p{Zs}", " ")
    text = pc.utf8_trim(text, f" {CURRENCY_SIGNS}%()-")
    with_digits = pc.sum(pc.match_substring_regex(text, "[0-9]")).as_py()
    valid = {
        point: pc.sum(pc.match_substring_regex(text, f"^{pattern}$")).as_py()
        for point, pattern in _PATTERNS.items()
    }
    if valid["."] == valid[","] or max(valid.values()) < 0.9 * with_digits:
        return None
    return "." if valid["."] > valid[","] else ","


def _undecorated(text: str) -> str:
    """Strip padding and currency or percent signs. Read `(5)` and `5-` as -5, and `true` as 1."""
    text = unicodedata.normalize("NFKC", text).replace("−", "-").strip(" \t\0%")
    text = re.sub(rf"^(-?)[{CURRENCY_SIGNS}] ?| ?[{CURRENCY_SIGNS}]$", r"\1", text)
    if negative := re.fullmatch(r"\((.+)\)|(.+)-", text):
        return "-" + (negative[1] or negative[2])
    return TRUTH.get(text.lower(), text)


def _floats(column: pa.Array) -> np.ndarray:
    return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
