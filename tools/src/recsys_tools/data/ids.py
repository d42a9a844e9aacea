"""Ids: one spelling for each, and its hash.

Saved models depend on both, so neither may ever change; tools/tests holds known values.
`scoring/spelling.py` and `scoring/program.py` do the same in torch.
"""

import re
import string
import unicodedata
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsys_tools.data.cells import as_text, is_list, readings, text_bytes
from recsys_tools.data.chunks import CellError
from recsys_tools.errors import quoted

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_BYTES = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)
PADDING = " \t\r\n\0\xa0\u200b\ufeff\u3000"
BRACKETS, QUOTES = "[]{}", "'\""  # Around a list that is text, and around its items.
PLAIN = (string.ascii_lowercase + string.digits + "_-:/").encode()  # Such text has one spelling.
LONGEST_NUMBER = 40
# Text beyond ASCII, or a number with more than digits. 12e45678 is a hexadecimal id.
_NEEDS_CARE = r"[^\x00-\x7f]|^[-+]?[0-9][0-9.,']*(?:[.,'][0-9]*(?:[eE][-+]?[0-9]+)?|[eE]\+[0-9]+)$"


def mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser: a one-to-one scramble of unsigned 64-bit integers."""
    values = values ^ (values >> np.uint64(30))
    values *= np.uint64(0xBF58476D1CE4E5B9)
    values ^= values >> np.uint64(27)
    values *= np.uint64(0x94D049BB133111EB)
    values ^= values >> np.uint64(31)
    return values


def hash_text(text: pa.Array) -> np.ndarray:
    """The top 32 bits of `mix(length + sum(mix(word[i] + (i + 1) * golden)))`.

    The words are a cell's UTF-8 bytes, eight at a time, little-endian and padded with zeros. An
    empty cell has one word.
    """
    data, offsets = text_bytes(text)
    starts, lengths = offsets[:-1], np.diff(offsets)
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
    return (mix(total + lengths.astype(np.uint64)) >> np.uint64(32)).astype(np.uint32)


def hash_numbers(values: np.ndarray) -> np.ndarray:
    """The top 32 bits of `mix` of each float64. A fraction is first rounded to float32."""
    same = np.where(values == np.floor(values), values, values.astype(np.float32)) + 0.0
    bits = np.where(np.isnan(same), np.inf, same).view(np.uint64)
    return (mix(bits + _GOLDEN) >> np.uint64(32)).astype(np.uint32)


def canonical(
    column: pa.Array, decimal: str, keep_case: bool, allows_rounded: bool = False
) -> pa.Array:
    """Ids as text, so that 260, "260" and " 260.0" are one id. A missing id is empty text."""
    text = as_text(column)
    text = text.fill_null("") if text.null_count else text
    if not text_bytes(text)[0].translate(None, PLAIN):
        return text
    text = pc.utf8_trim(text if keep_case else pc.ascii_lower(text), PADDING)
    if not text_bytes(text)[0].translate(None, PLAIN):
        return text
    text = pc.replace_substring_regex(text, r"^(-?[0-9]+)[.,]0$", r"\1")
    odd = pc.match_substring_regex(text, _NEEDS_CARE)
    coded = text.filter(odd).dictionary_encode()
    respelled = []
    for cell in coded.dictionary.to_pylist():
        try:
            respelled.append(_respell(cell, decimal, keep_case, allows_rounded))
        except ValueError as error:
            raise CellError(pc.index(text, cell).as_py(), f"{quoted(cell)} {error}") from None
    return pc.replace_with_mask(text, odd, pa.array(respelled, pa.string()).take(coded.indices))


def split_lists(column: pa.Array, separator: str) -> tuple[pa.Array, np.ndarray]:
    """The items of a list column or of text such as `a|b` or `[1, 2]`, and the row of each.

    Text is split at any character of `separator`.
    """
    if is_list(column):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        items = as_text(column.flatten())
    else:
        text = pc.utf8_trim(as_text(column).fill_null(""), PADDING + BRACKETS)
        if len(separator) == 1:
            lists = pc.split_pattern(text, separator)
        else:
            lists = pc.split_pattern_regex(text, f"[{re.escape(separator)}]")
        lengths = pc.list_value_length(lists).to_numpy()
        items = pc.utf8_trim(lists.flatten(), PADDING + QUOTES)
    present = pc.not_equal(items.fill_null(""), "")
    rows = np.repeat(np.arange(len(column)), lengths)
    return items.filter(present), rows[present.to_numpy(zero_copy_only=False)]


def _respell(text: str, decimal: str, keep_case: bool, allows_rounded: bool) -> str:
    text = unicodedata.normalize("NFKC", text)
    text = text if keep_case else unicodedata.normalize("NFKC", text.casefold())
    spellings = readings(text.replace("−", "-"))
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
    if (
        int(exponent) > 0
        and 1 < len(digits) <= 6
        and number.adjusted() >= 11
        and not allows_rounded
    ):
        raise ValueError(
            "is an id that lost digits in a spreadsheet; export the column as text, or pass "
            "--allow-rounded-ids to let such ids share a row"
        )
    return str(int(number))
