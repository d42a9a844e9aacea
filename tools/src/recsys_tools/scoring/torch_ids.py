"""The spelling and hashing of ids for the exported program, in torch's operators.

This restates `data/ids.py`, and there have to be two. An exported program runs where only torch is
installed, so it can call neither pyarrow nor Python's string functions. The readers cannot use this
version either: they run before torch is imported, and in forked processes. Both take their
constants from `data/`, and `test_scoring_ids.py` checks that they agree.

An id that this version cannot spell as the readers do is refused; see `Refusal`.
"""

import functools
import itertools
import re
import string
import unicodedata
from collections.abc import Callable, Iterable
from enum import IntFlag, auto

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recsys_tools.data.cells import (
    CURRENCY_SIGNS,
    MISSING_WORDS,
    PUNCTUATION,
    THOUSANDS_MARKS,
    TRUTH,
)
from recsys_tools.data.ids import (
    BLANKS,
    BRACKETS,
    DYNAMIC_BITS,
    GOLDEN,
    LONGEST_NUMBER,
    MISSING_ID,
    MIX_FACTORS,
    MIX_SHIFTS,
    QUOTES,
    hash_text,
)
from recsys_tools.data.roles import USUAL_SEPARATORS
from recsys_tools.data.schema import Schema
from recsys_tools.scoring.refusals import Refusal, Refusals
from recsys_tools.scoring.torch_text import (
    LAST_CODE,
    JaggedText,
    Normalizer,
    build_normalizer,
    decode_utf8,
    encode_utf8,
)

# torch has few operators for uint64, and int64 arithmetic wraps to the same bits.
_GOLDEN, _FIRST_FACTOR, _SECOND_FACTOR = (bits - 2**64 for bits in (GOLDEN, *MIX_FACTORS))


class Trait(IntFlag):
    """Bit flags that describe a character, or the cell that it is in."""

    # Of a character.
    BLANK = auto()
    BRACKET = auto()
    QUOTE = auto()
    DIGIT = auto()
    MARK = auto()  # A decimal or thousands mark.
    SIGN = auto()
    E = auto()  # It may start an exponent.
    UNIT = auto()  # It may stand around a number, as $ and % do.
    WORD = auto()  # It is not punctuation, so its cell is not a missing number.
    IOTA = auto()  # It has a Greek iota subscript.
    # Of a cell.
    FOLDS = auto()  # Its case is folded.
    DECIMAL_COMMA = auto()
    ANY_DECIMAL = auto()  # The run was given no decimal mark.
    AMONG_NUMBERS = auto()  # Its column is dense too.
    ITEM = auto()  # It is an item of a list that is written as text, such as `['a', 'b']`.
    FIRST_ITEM = auto()
    LAST_ITEM = auto()


_TraitTest = Callable[[Trait], Tensor]


@functools.cache
def _character_traits() -> Tensor:
    """Return the `Trait`s of each character up to `LAST_CODE`."""
    every = "".join(map(chr, range(LAST_CODE + 1)))
    greek = every[0x300:0x400] + every[0x1F00:0x2000]
    members = {
        Trait.BLANK: BLANKS,
        Trait.BRACKET: BRACKETS,
        Trait.QUOTE: QUOTES,
        Trait.DIGIT: string.digits,
        Trait.MARK: ".," + THOUSANDS_MARKS,
        Trait.SIGN: "+-−",
        Trait.E: "eE",
        Trait.UNIT: CURRENCY_SIGNS + "%()\t",
        Trait.WORD: re.sub(PUNCTUATION, "", every),
        Trait.IOTA: "".join(c for c in greek if "\u0345" in unicodedata.normalize("NFKD", c)),
    }
    traits = torch.zeros(len(every), dtype=torch.int16)
    for trait, characters in members.items():
        traits[list(map(ord, characters))] |= trait.value
    return traits


class Hasher(nn.Module):
    """Hashes ids as `Schema.encode` does. `decimal` is the run's `--decimal`, if any."""

    char_traits: Tensor

    def __init__(self, schema: Schema, decimal: str | None) -> None:
        super().__init__()
        self._schema = schema
        self._decimal = {None: Trait.ANY_DECIMAL, ".": 0, ",": Trait.DECIMAL_COMMA}[decimal]
        self.register_buffer("char_traits", _character_traits())
        for name, table in build_normalizer()._asdict().items():
            self.register_buffer(name, table)

    def forward(
        self, numbers: Tensor, ids: Tensor | None, lists: Tensor | None, refusals: Refusals
    ) -> tuple[Tensor | None, Tensor | None]:
        """Return the hashes of `ids` and of `lists`, or None for an input that is None.

        Args:
            numbers: float64 `[batch, dense columns]`. A column that is categorical too is hashed by
                its number, unless that is NaN.
            ids: uint8 `[batch, columns, bytes]`, filled up with zeros.
            lists: uint8 `[batch, columns, items, bytes]`, filled up with zeros.
            refusals: Receives the reason if a cell cannot be hashed.

        Returns:
            int64 `[batch, columns]` and `[batch, columns, items]`, with -1 for empty items.
        """
        schema, inputs = self._schema, {}
        if ids is not None:
            # A column that is not dense takes the column of NaN that is appended here.
            at = [schema.dense.index(n) if n in schema.dense else -1 for n in schema.categorical]
            values = pad(numbers, (0, 1), value=torch.nan)[:, at]
            inputs["ids"] = ids * values.isnan()[..., None], self._id_traits(values)
        if lists is not None:
            inputs["lists"] = lists, self._item_traits(lists)
        hashes = dict(zip(inputs, self._hash(list(inputs.values()), refusals), strict=True))
        if ids is not None:
            is_numeric = inputs["ids"][1] & Trait.AMONG_NUMBERS.value != 0
            no_text = _hash_numbers(values).where(is_numeric, MISSING_ID)
            hashes["ids"] = hashes["ids"].where(hashes["ids"] >= 0, no_text)
        hashes = {name: own >> DYNAMIC_BITS - schema.id_bits for name, own in hashes.items()}
        return hashes.get("ids"), hashes.get("lists")

    def _id_traits(self, values: Tensor) -> Tensor:
        schema = self._schema
        traits = [
            self._decimal
            | Trait.FOLDS * (not schema.keeps_case(name))
            | Trait.AMONG_NUMBERS * (name in schema.dense)
            for name in schema.categorical
        ]
        return values.new_tensor(list(map(int, traits)), dtype=torch.int64).expand_as(values)

    def _item_traits(self, lists: Tensor) -> Tensor:
        schema = self._schema
        # A column of Parquet lists has no separator of its own, and its items have no quotes.
        column_traits = [
            Trait.FOLDS * (not schema.keeps_case(name))
            | Trait.ITEM * (separator != USUAL_SEPARATORS)
            for name, separator in zip(schema.multi_hot, schema.separators, strict=True)
        ]
        traits = lists.new_tensor(column_traits, dtype=torch.int64)[:, None]
        is_given = (lists.sum(3) > 0) & (traits & Trait.ITEM.value != 0)
        item_numbers = is_given.cumsum(2)
        ends = (item_numbers == 1) * Trait.FIRST_ITEM.value
        ends |= (item_numbers == is_given.sum(2, keepdim=True)) * Trait.LAST_ITEM.value
        return traits | ends * is_given

    def _hash(self, inputs: list[tuple[Tensor, Tensor]], refusals: Refusals) -> list[Tensor]:
        """Return the hashes for each pair of bytes and cell traits. Missing text gets -1."""
        text, traits, indices = _flatten(inputs)
        # ASCII is folded here, so that upper case alone does not take the slow branch.
        folds = (traits & Trait.FOLDS.value != 0)[text.cells]
        text = text.with_codes(
            text.codes + 32 * (folds & (text.codes >= ord("A")) & (text.codes <= ord("Z")))
        )
        is_special = _may_be_respelled(text, traits, self.char_traits)
        tables = self.char_traits, *map(self.get_buffer, Normalizer._fields)
        # Respelling takes several times as many operators as the model, and is seldom needed.
        # `torch.cond` would trace with Dynamo, which is slower still.
        hashes, refusals.code = torch.ops.higher_order.cond(
            is_special.any(),
            _hash_respelled,
            lambda hashes, code, *_: (hashes.clone(), code.clone()),
            (_hash_text(text), refusals.code, text.codes, text.cells, is_special, traits, *tables),
        )
        among_numbers = traits & Trait.AMONG_NUMBERS.value != 0
        refusals.add(among_numbers & _is_one_of(hashes, TRUTH), Refusal.NUMBER_AS_TEXT)
        hashes = hashes.masked_fill(among_numbers & _is_one_of(hashes, MISSING_WORDS), -1)
        return [hashes[cells] for cells in indices]


def _flatten(inputs: list[tuple[Tensor, Tensor]]) -> tuple[JaggedText, Tensor, list[Tensor]]:
    """Join all inputs' cells into one text, so that the program has each operator only once.

    Returns the text, each cell's traits, and for each input the indices of its cells. It indexes
    instead of reshaping, because a traced reshape would refuse empty inputs.
    """
    codes, cells, indices, count = [], [], [], 0
    for padded, traits in inputs:
        own = torch.arange(traits.numel(), device=traits.device).view(traits.shape)
        indices.append(count + own)
        count += traits.numel()
        padded = pad(padded, (0, 1))
        positions = torch.arange(padded.shape[-1], dtype=torch.int32, device=padded.device)
        lengths = ((padded != 0) * (positions + 1)).amax(-1, keepdim=True)
        at = (positions < lengths).nonzero().unbind(1)
        codes.append(padded[at])
        cells.append(indices[-1][at[:-1]])
    all_traits = zeros = indices[0].new_zeros(count)
    for own, (_, traits) in zip(indices, inputs, strict=True):
        all_traits = all_traits.index_put((own,), traits)
    return JaggedText(torch.cat(codes).long(), torch.cat(cells), zeros), all_traits, indices


def _hash_respelled(*operands: Tensor) -> tuple[Tensor, Tensor]:
    """Respell and hash the cells that need it: the slow branch of `Hasher._hash`."""
    hashes, code, codes, cells, is_special, traits, char_traits, *tables = operands
    text, refusals = JaggedText(codes, cells, torch.zeros_like(traits)), Refusals(code)
    text = _respell(
        text.keep(is_special[cells]), traits, char_traits, Normalizer(*tables), refusals
    )
    return _hash_text(text).where(is_special, hashes), refusals.code


def _is_one_of(hashes: Tensor, words: Iterable[str]) -> Tensor:
    """Return whether each hash is that of one of `words`, in any mix of cases."""
    cases = ([{letter, letter.upper()} for letter in word] for word in words)
    spellings = sorted("".join(chars) for word in cases for chars in itertools.product(*word))
    return torch.isin(
        hashes, hashes.new_tensor(hash_text(pa.array(spellings), DYNAMIC_BITS).tolist())
    )


def _hash_text(text: JaggedText) -> Tensor:
    """Return each cell's hash, as `ids.hash_text` does, but -1 for an empty cell."""
    in_word = text.positions % 8
    words = torch.zeros_like(text.codes).index_add(
        0, text.index - in_word, text.codes << 8 * in_word
    )
    firsts = (in_word == 0).nonzero().squeeze(1)
    mixed = _mix(words[firsts] + (text.positions[firsts] // 8 + 1) * _GOLDEN)
    hashes = _shift(_mix(text.take(firsts).sum_by_cell(mixed) + text.lengths), 64 - DYNAMIC_BITS)
    return hashes.where(text.lengths > 0, -1)


def _hash_numbers(values: Tensor) -> Tensor:
    same = values.where(values == values.floor(), values.float().double())
    same = same.masked_fill(same == 0, 0).masked_fill(same.isnan(), torch.inf)
    return _shift(_mix(same.view(torch.int64) + _GOLDEN), 64 - DYNAMIC_BITS)


def _mix(values: Tensor) -> Tensor:
    values = (values ^ _shift(values, MIX_SHIFTS[0])) * _FIRST_FACTOR
    values = (values ^ _shift(values, MIX_SHIFTS[1])) * _SECOND_FACTOR
    return values ^ _shift(values, MIX_SHIFTS[2])


def _shift(values: Tensor, bits: int) -> Tensor:
    """Shift right as if the values were unsigned."""
    return (values >> bits) & ((1 << 64 - bits) - 1)


def _may_be_respelled(text: JaggedText, cell_traits: Tensor, char_traits: Tensor) -> Tensor:
    """Return which cells of UTF-8 bytes `_respell` may change. Most ids are not among them."""
    has = _trait_test(text, cell_traits, char_traits)
    is_end = (text.positions == 0) | (text.positions + 1 == text.lengths[text.cells])
    is_special = (text.codes > 127) | has(Trait.AMONG_NUMBERS)
    is_special |= is_end & has(Trait.BLANK | Trait.BRACKET | Trait.QUOTE)
    is_other = ~has(Trait.DIGIT | Trait.MARK | Trait.SIGN | Trait.E)
    is_marked = text.sum_by_cell(has(Trait.MARK) | _is(text, "+")) > 0
    return (text.sum_by_cell(is_special) > 0) | is_marked & (text.sum_by_cell(is_other) == 0)


def _respell(
    text: JaggedText,
    cell_traits: Tensor,
    char_traits: Tensor,
    normalizer: Normalizer,
    refusals: Refusals,
) -> JaggedText:
    """Return each cell's canonical spelling, as `ids.canonical_ids` does, from bytes to bytes."""
    trait_test = functools.partial(_trait_test, cell_traits=cell_traits, char_traits=char_traits)
    text = decode_utf8(text, refusals)
    text = text.keep(_is_content(text, trait_test(text)))
    has, is_ascii = trait_test(text), text.sum_by_cell(text.codes > 127) == 0
    # Folding turns an iota subscript into a letter, so its position among other accents depends on
    # what had composed before.
    has_accent = text.any(normalizer.class_of(text) > 0)
    refusals.add(has(Trait.FOLDS) & has(Trait.IOTA) & has_accent, Refusal.IOTA)
    text = normalizer.normalize(text, has(Trait.FOLDS))
    text = _respell_numbers(text, trait_test(text), is_ascii[text.cells], refusals)
    return encode_utf8(text)


def _trait_test(text: JaggedText, cell_traits: Tensor, char_traits: Tensor) -> _TraitTest:
    """Return a function that tells for each code whether it, or its cell, has any given trait."""
    traits = cell_traits[text.cells] | char_traits[text.codes.clamp(max=LAST_CODE)]
    return functools.cache(lambda wanted: traits & wanted.value != 0)


def _is(text: JaggedText, character: str) -> Tensor:
    return text.codes == ord(character)


def _is_content(text: JaggedText, has: _TraitTest) -> Tensor:
    """Return which codes to keep.

    The others are outer blanks, a list's brackets, an item's quotes, and punctuation that stands
    for a missing number.
    """
    is_blank, is_bracket = has(Trait.BLANK), has(Trait.BRACKET)
    left, right = (is_blank | is_bracket & has(end) for end in (Trait.FIRST_ITEM, Trait.LAST_ITEM))
    is_blank = is_blank | has(Trait.QUOTE) & has(Trait.ITEM)
    is_solid = text.since(~left) & text.until(~right) & ~is_blank
    is_present = text.any(has(Trait.WORD)) | ~has(Trait.AMONG_NUMBERS)
    return text.since(is_solid) & text.until(is_solid) & is_present


def _respell_numbers(
    text: JaggedText, has: _TraitTest, is_ascii: Tensor, refusals: Refusals
) -> JaggedText:
    """Reduce a whole number to its digits, and drop all marks but the point from a fraction."""
    is_digit, is_mark = has(Trait.DIGIT), has(Trait.MARK)
    is_zero, is_plus = _is(text, "0"), _is(text, "+")
    is_sign = has(Trait.SIGN) & (text.positions == 0)
    positions = text.positions - text.count(is_sign)
    after_digit, before_digit = text.since(is_digit), text.until(is_digit)
    is_e = has(Trait.E) & after_digit & before_digit
    is_exponent = is_e | has(Trait.SIGN) & text.previous(is_e)
    is_other = ~(is_digit | is_mark | is_sign)
    is_pure = ~text.any(is_other)

    def reading(point: str) -> tuple[Tensor, Tensor]:
        """Return where the cell is valid with this decimal mark, and where its fraction is."""
        is_point = _is(text, point)
        in_fraction, is_group = text.since(is_point), is_mark & ~is_point
        in_whole = ~(in_fraction | is_sign)
        needs_group = in_whole & ((text.count(in_whole) - positions) % 4 == 0)
        is_misgrouped = (is_group != needs_group) | (positions == 0) & (is_zero | is_mark)
        is_valid = ~(text.any(is_group) & text.any(is_misgrouped)) & (text.count(is_point) < 2)
        return is_valid, in_fraction

    (by_point, after_point), (by_comma, after_comma) = reading("."), reading(",")
    # In a dense column, refuse text that the readers would parse: $5, (5) or 5-, not 18-24 or 50+.
    is_decoration = has(Trait.UNIT) | is_exponent
    is_decoration |= has(Trait.SIGN) & (~after_digit | ~before_digit & ~is_plus)
    is_value = (by_point | by_comma | ~is_pure) & ~text.any(is_other & ~is_decoration)
    refusals.add(has(Trait.AMONG_NUMBERS) & is_digit & is_value, Refusal.NUMBER_AS_TEXT)

    # An ASCII id is read as a number if it starts with a digit, and has a mark but no space.
    is_read = text.any(is_mark | is_exponent & is_plus)
    is_read = is_read & ~text.any((positions == 0) & ~is_digit | _is(text, " ")) | ~is_ascii
    refusals.add(is_read & is_e & ~text.any(is_other & ~is_exponent), Refusal.EXPONENT)
    is_read &= is_pure & (after_digit | before_digit) & (by_point | by_comma)
    is_ambiguous = is_read & by_point & by_comma & after_comma & has(Trait.ANY_DECIMAL)
    refusals.add(is_ambiguous, Refusal.AMBIGUOUS)

    # Keep a whole number's sign and significant digits, or all of a fraction but thousands marks.
    in_fraction = after_comma.where(by_comma & (~by_point | has(Trait.DECIMAL_COMMA)), after_point)
    is_group, is_nonzero = is_mark & ~in_fraction, is_digit & ~is_zero
    is_whole = ~text.any(is_nonzero & in_fraction)
    # A plain `.0` is only cut off, so `-007.0` becomes `-007`.
    has_point_zero = is_ascii & (text.count(in_fraction) == 2) & ~text.any(is_group | is_plus)
    is_read &= (text.count(~is_group) <= LONGEST_NUMBER) | has_point_zero & is_whole
    is_first_digit = is_digit & ((text.positions == 0) | ~text.previous(after_digit))
    in_value = text.since(is_nonzero) & ~in_fraction | is_sign & ~is_plus
    in_value = (~in_fraction).where(
        has_point_zero, in_value.where(text.any(is_nonzero), is_first_digit)
    )
    codes = text.codes.masked_fill(is_read & is_mark, ord("."))
    codes = codes.masked_fill(is_read & _is(text, "−"), ord("-"))
    return text.with_codes(codes).keep(~is_read | ~is_group & (in_value | ~is_whole))
