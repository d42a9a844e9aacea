"""Ids: the canonical spelling of each, and its hash.

Saved models depend on both, so neither may ever change; the tests have known values. The exported
program has a second implementation: see `scoring/torch_ids.py`.
"""

import re
import string
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import as_text, is_list, number_readings, text_bytes
from recsys_tools.data.chunks import CellError
from recsys_tools.errors import quoted

# The constants of SplitMix64.
GOLDEN = 0x9E3779B97F4A7C15
MIX_SHIFTS = 30, 27, 31
MIX_FACTORS = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
# The bits of an id: for a table in which ids share rows, and as an int64 that is never padding.
HASHED_BITS, DYNAMIC_BITS = 32, 63

BLANKS = " \t\r\n\0\xa0\u200b\ufeff\u3000"  # Trimmed from both ends of an id.
BRACKETS, QUOTES = "[]{}", "'\""  # Around a list that is written as text, and around its items.
LONGEST_NUMBER = 40  # A number of more characters keeps its spelling.

_GOLDEN = np.uint64(GOLDEN)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
# Text of only these bytes is canonical already.
_PLAIN = (string.ascii_lowercase + string.digits + "_-:/").encode()
# Text beyond ASCII, or a number with more than digits. 12e45678 is a hexadecimal id.
_NEEDS_RESPELLING = (
    r"[^\x00-\x7f]|^[-+]?[0-9][0-9.,']*(?:[.,'][0-9]*(?:[eE][-+]?[0-9]+)?|[eE]\+[0-9]+)$"
)


def mix(values: np.ndarray) -> np.ndarray:
    """Scramble uint64 values one-to-one, with SplitMix64's finaliser."""
    values = values ^ (values >> np.uint64(MIX_SHIFTS[0]))
    values *= np.uint64(MIX_FACTORS[0])
    values ^= values >> np.uint64(MIX_SHIFTS[1])
    values *= np.uint64(MIX_FACTORS[1])
    values ^= values >> np.uint64(MIX_SHIFTS[2])
    return values


def hash_text(text: pa.Array, bits: int = HASHED_BITS) -> np.ndarray:
    """Return the hash of each string, as uint32 or uint64.

    It is the top `bits` of `mix(length + sum(mix(word[i] + (i + 1) * GOLDEN)))`. The words are a
    cell's UTF-8 bytes, eight at a time, little-endian and filled up with zeros. An empty cell has
    one word.
    """
    data, offsets = text_bytes(text)
    starts, lengths = offsets[:-1], np.diff(offsets)
    # The eight bytes that start at each position, as overlapping views.
    word_at = np.ndarray(len(data) + 1, "<u8", data + bytes(8), strides=(1,))
    if lengths.max(initial=0) <= 8:
        total = mix((word_at[starts] & _LOW_BYTES.take(lengths)) + _GOLDEN)
    else:
        counts = np.maximum((lengths + 7) // 8, 1)
        firsts = np.cumsum(counts) - counts
        index = np.arange(counts.sum()) - np.repeat(firsts, counts)
        kept = np.minimum(np.repeat(lengths, counts) - 8 * index, 8)
        words = word_at[np.repeat(starts, counts) + 8 * index] & _LOW_BYTES[kept]
        total = np.add.reduceat(mix(words + (index + 1).astype(np.uint64) * _GOLDEN), firsts)
    return _top(mix(total + lengths.astype(np.uint64)), bits)


def hash_numbers(values: np.ndarray, bits: int = HASHED_BITS) -> np.ndarray:
    """Return the hash of each float64: the top `bits` of `mix(its bits + GOLDEN)`.

    A fraction is first rounded to float32. -0 is hashed as 0, and NaN as infinity.
    """
    same = np.where(values == np.floor(values), values, values.astype(np.float32)) + 0.0
    return _top(mix(np.where(np.isnan(same), np.inf, same).view(np.uint64) + _GOLDEN), bits)


def id_type(bits: int) -> type[np.unsignedinteger]:
    return np.uint32 if bits <= 32 else np.uint64


def _top(hashes: np.ndarray, bits: int) -> np.ndarray:
    return (hashes >> np.uint64(64 - bits)).astype(id_type(bits), copy=False)


MISSING_ID = int(hash_text(pa.array([""]), DYNAMIC_BITS)[0])


def canonical_ids(
    column: pa.Array, decimal: str, keep_case: bool, allows_rounded: bool = False
) -> pa.Array:
    """Return each id's canonical spelling, in which 260, "260" and " 260.0" are the same.

    Args:
        column: Ids of any type. A missing one becomes empty text.
        decimal: The column's decimal mark.
        keep_case: Whether upper and lower case stay apart.
        allows_rounded: Whether to accept an id that a spreadsheet rounded, such as 1.23457E+15.

    Raises:
        CellError: For a rounded id, unless it is allowed.
    """
    text = as_text(column)
    text = text.fill_null("") if text.null_count else text
    if not text_bytes(text)[0].translate(None, _PLAIN):
        return text
    text = pc.utf8_trim(text if keep_case else pc.ascii_lower(text), BLANKS)
    if not text_bytes(text)[0].translate(None, _PLAIN):
        return text
    text = pc.replace_substring_regex(text, r"^(-?[0-9]+)[.,]0$", r"\1")
    is_special = pc.match_substring_regex(text, _NEEDS_RESPELLING)
    coded = text.filter(is_special).dictionary_encode()
    respelled = []
    for cell in coded.dictionary.to_pylist():
        try:
            respelled.append(_respell(cell, decimal, keep_case, allows_rounded))
        except ValueError as error:
            raise CellError(pc.index(text, cell).as_py(), f"{quoted(cell)} {error}") from None
    replacements = pa.array(respelled, pa.string()).take(coded.indices)
    return pc.replace_with_mask(text, is_special, replacements)


def split_lists(column: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """Return the non-empty items of all lists, and the row of each.

    The column has lists, or text such as `a|b` or `[1, 2]`. Text is split at any character of
    `separator`.
    """
    if is_list(column):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        items = as_text(column.flatten())
    else:
        text = pc.utf8_trim(as_text(column).fill_null(""), BLANKS + BRACKETS)
        if len(separator) == 1:
            lists = pc.split_pattern(text, separator)
        else:
            lists = pc.split_pattern_regex(text, f"[{re.escape(separator)}]")
        lengths = pc.list_value_length(lists).to_numpy()
        items = pc.utf8_trim(lists.flatten(), BLANKS + QUOTES)
    present = pc.not_equal(items.fill_null(""), "")
    rows = np.repeat(np.arange(len(column)), lengths)
    return items.filter(present), rows[present.to_numpy(zero_copy_only=False)]


def _respell(text: str, decimal: str, keep_case: bool, allows_rounded: bool) -> str:
    """Return the canonical spelling of an id that is not ASCII, or that may be a number."""
    text = unicodedata.normalize("NFKC", text)
    text = text if keep_case else unicodedata.normalize("NFKC", text.casefold())
    spellings = number_readings(text.replace("−", "-"))
    if not spellings:
        return text
    plain = spellings.get(decimal) or next(iter(spellings.values()))
    if len(plain) > LONGEST_NUMBER or re.search(r"[eE][-+]?[0-9]{3}", plain):
        return text
    number = Decimal(plain)
    if number != number.to_integral_value():
        return plain
    _, digits, exponent = number.as_tuple()
    # Spreadsheets show numbers of 12 digits and more with at most 6, and save what they show.
    is_rounded = int(exponent) > 0 and 1 < len(digits) <= 6 and number.adjusted() >= 11
    if is_rounded and not allows_rounded:
        raise ValueError(
            "is an id that lost digits in a spreadsheet; export the column as text, or pass "
            "--allow-rounded-ids to let such ids share a row"
        )
    return str(int(number))
