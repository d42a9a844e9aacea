"""An exported program's ids as their hashes, as `Schema.encode` gives them."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable
from enum import IntFlag, auto
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recsys_tools.data.cells import MISSING_WORDS, TRUTH
from recsys_tools.data.ids import BRACKETS, LONGEST_NUMBER, PADDING, QUOTES, hash_text
from recsys_tools.data.roles import USUAL_SEPARATORS
from recsys_tools.data.schema import Schema
from recsys_tools.scoring.refusals import Refusal, Refusals
from recsys_tools.scoring.torch_text import LAST, Normalizer, Text, decode, encode, normalizer

# Signed arithmetic wraps to the same bits, and torch has little else.
_GOLDEN, _FIRST_FACTOR, _SECOND_FACTOR = (
    bits - 2**64 for bits in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)
_EMPTY = int(hash_text(pa.array([""]))[0])


class Hasher(nn.Module):
    of_characters: Tensor

    def __init__(self, schema: Schema, decimal: str | None) -> None:
        super().__init__()
        self._schema = schema
        self._decimal = {None: Trait.ANY_DECIMAL, ".": 0, ",": Trait.DECIMAL_COMMA}[decimal]
        for name, table in {"of_characters": character_traits(), **normalizer()._asdict()}.items():
            self.register_buffer(name, table)

    def forward(
        self, numbers: Tensor, ids: Tensor | None, lists: Tensor | None, refusals: Refusals
    ) -> tuple[Any, Any]:
        """Hashes of the shapes `[batch, columns]` and `[batch, columns, items]`. No item is -1."""
        schema, inputs = self._schema, {}
        if ids is not None:
            # A column that has no number takes the NaN that is added here.
            at = [schema.dense.index(n) if n in schema.dense else -1 for n in schema.categorical]
            values = pad(numbers, (0, 1), value=torch.nan)[:, at]
            inputs["ids"] = ids * values.isnan()[..., None], self._id_traits(values)
        if lists is not None:
            inputs["lists"] = lists, self._item_traits(lists)
        hashes = dict(zip(inputs, self._hash(list(inputs.values()), refusals), strict=True))
        if ids is not None:
            is_numeric = inputs["ids"][1] & Trait.AMONG_NUMBERS.value != 0
            no_text = _hash_numbers(values).where(is_numeric, _EMPTY)
            hashes["ids"] = hashes["ids"].where(hashes["ids"] >= 0, no_text)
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
        of_columns = [
            Trait.FOLDS * (not schema.keeps_case(name))
            | Trait.ITEM * (separator != USUAL_SEPARATORS)
            for name, separator in zip(schema.multi_hot, schema.separators, strict=True)
        ]
        traits = lists.new_tensor(of_columns, dtype=torch.int64)[:, None]
        is_given = (lists.sum(3) > 0) & (traits & Trait.ITEM.value != 0)
        ranks = is_given.cumsum(2)
        ends = (ranks == 1) * Trait.FIRST_ITEM.value
        ends |= (ranks == is_given.sum(2, keepdim=True)) * Trait.LAST_ITEM.value
        return traits | ends * is_given

    def _hash(self, inputs: list[tuple[Tensor, Tensor]], refusals: Refusals) -> list[Tensor]:
        """For each input's padded bytes and traits: its hashes, with -1 for no or missing text."""
        text, traits, indices = _flatten(inputs)
        folds = (traits & Trait.FOLDS.value != 0)[text.cells]
        text = text.with_codes(
            text.codes + 32 * (folds & (text.codes >= ord("A")) & (text.codes <= ord("Z")))
        )
        is_odd = may_be_respelled(text, traits, self.of_characters)
        tables = self.of_characters, *map(self.get_buffer, Normalizer._fields)
        # Respelling takes several times as many operators as the model, and is seldom needed.
        # `torch.cond` would trace with Dynamo, which is slower still.
        hashes, refusals.code = torch.ops.higher_order.cond(
            is_odd.any(),
            _hash_respelled,
            lambda hashes, code, *_: (hashes.clone(), code.clone()),
            (_hash_text(text), refusals.code, text.codes, text.cells, is_odd, traits, *tables),
        )
        among_numbers = traits & Trait.AMONG_NUMBERS.value != 0
        refusals.add(among_numbers & _is_one_of(hashes, TRUTH), Refusal.NUMBER_AS_TEXT)
        hashes = hashes.masked_fill(among_numbers & _is_one_of(hashes, MISSING_WORDS), -1)
        return [hashes[each] for each in indices]


def _flatten(inputs: list[tuple[Tensor, Tensor]]) -> tuple[Text, Tensor, list[Tensor]]:
    """All inputs' cells as one text, so that the program has each step once, with their traits,
    and each input's cells' indices in it. Reshaping would make the program refuse empty inputs."""
    codes, cells, indices, count = [], [], [], 0
    for padded, each in inputs:
        indices.append(count + torch.arange(each.numel(), device=each.device).view(each.shape))
        count += each.numel()
        padded = pad(padded, (0, 1))
        places = torch.arange(padded.shape[-1], dtype=torch.int32, device=padded.device)
        lengths = ((padded != 0) * (places + 1)).amax(-1, keepdim=True)
        at = (places < lengths).nonzero().unbind(1)
        codes.append(padded[at])
        cells.append(indices[-1][at[:-1]])
    traits = zeros = indices[0].new_zeros(count)
    for own, (_, each) in zip(indices, inputs, strict=True):
        traits = traits.index_put((own,), each)
    return Text(torch.cat(codes).long(), torch.cat(cells), zeros), traits, indices


def _hash_respelled(*operands: Tensor) -> tuple[Tensor, Tensor]:
    hashes, code, codes, cells, is_odd, traits, of_characters, *tables = operands
    text, refusals = Text(codes, cells, torch.zeros_like(traits)), Refusals(code)
    text = respell(text.keep(is_odd[cells]), traits, of_characters, Normalizer(*tables), refusals)
    return _hash_text(text).where(is_odd, hashes), refusals.code


def _is_one_of(hashes: Tensor, words: Iterable[str]) -> Tensor:
    cases = ([{letter, letter.upper()} for letter in word] for word in words)
    spellings = sorted("".join(each) for word in cases for each in itertools.product(*word))
    return torch.isin(hashes, hashes.new_tensor(hash_text(pa.array(spellings)).tolist()))


def _hash_text(text: Text) -> Tensor:
    """An empty cell has -1."""
    in_word = text.places % 8
    words = torch.zeros_like(text.codes).index_add(
        0, text.index - in_word, text.codes << 8 * in_word
    )
    firsts = (in_word == 0).nonzero().squeeze(1)
    mixed = _mix(words[firsts] + (text.places[firsts] // 8 + 1) * _GOLDEN)
    hashes = _shift(_mix(text.take(firsts).by_cell(mixed) + text.lengths), 32)
    return hashes.where(text.lengths > 0, -1)


def _hash_numbers(values: Tensor) -> Tensor:
    same = values.where(values == values.floor(), values.float().double())
    same = same.masked_fill(same == 0, 0).masked_fill(same.isnan(), torch.inf)
    return _shift(_mix(same.view(torch.int64) + _GOLDEN), 32)


def _mix(values: Tensor) -> Tensor:
    values = (values ^ _shift(values, 30)) * _FIRST_FACTOR
    values = (values ^ _shift(values, 27)) * _SECOND_FACTOR
    return values ^ _shift(values, 31)


def _shift(values: Tensor, bits: int) -> Tensor:
    """To the right, filling with zeros."""
    return (values >> bits) & ((1 << 64 - bits) - 1)


class Trait(IntFlag):
    # Of a character.
    PADDING = auto()
    BRACKET = auto()
    QUOTE = auto()
    DIGIT = auto()
    MARK = auto()  # Between a number's digits.
    SIGN = auto()
    E = auto()
    UNIT = auto()  # Around a number.
    WORD = auto()  # It keeps a cell among numbers from being a missing value.
    IOTA = auto()  # It has a Greek iota subscript.
    # Of a cell.
    FOLDS = auto()
    DECIMAL_COMMA = auto()
    ANY_DECIMAL = auto()  # The run was given no decimal mark.
    AMONG_NUMBERS = auto()
    ITEM = auto()  # Of a list that is written as text, such as `['a', 'b']`.
    FIRST_ITEM = auto()
    LAST_ITEM = auto()


Having = Callable[[Trait], Tensor]


@functools.cache
def character_traits() -> Tensor:
    """Of each character up to `LAST`."""
    every = "".join(map(chr, range(LAST + 1)))
    greek = every[0x300:0x400] + every[0x1F00:0x2000]
    members = {
        Trait.PADDING: PADDING,
        Trait.BRACKET: BRACKETS,
        Trait.QUOTE: QUOTES,
        Trait.DIGIT: "0123456789",
        Trait.MARK: ".,' ’",  # noqa: RUF001
        Trait.SIGN: "+-−",
        Trait.E: "eE",
        Trait.UNIT: "$€£¥%()\t",
        Trait.WORD: re.sub(r"[^\w#]", "", every),
        Trait.IOTA: "".join(c for c in greek if "\u0345" in unicodedata.normalize("NFKD", c)),
    }
    traits = torch.zeros(len(every), dtype=torch.int16)
    for trait, characters in members.items():
        traits[list(map(ord, characters))] |= trait.value
    return traits


def may_be_respelled(text: Text, of_cells: Tensor, of_characters: Tensor) -> Tensor:
    """Which cells of bytes `respell` may change. Most ids are not among them."""
    has = _having(text, of_cells, of_characters)
    is_end = (text.places == 0) | (text.places + 1 == text.lengths[text.cells])
    is_odd = (text.codes > 127) | has(Trait.AMONG_NUMBERS)
    is_odd |= is_end & has(Trait.PADDING | Trait.BRACKET | Trait.QUOTE)
    is_foreign = ~has(Trait.DIGIT | Trait.MARK | Trait.SIGN | Trait.E)
    is_marked = text.by_cell(has(Trait.MARK) | _is(text, "+")) > 0
    return (text.by_cell(is_odd) > 0) | is_marked & (text.by_cell(is_foreign) == 0)


def respell(
    text: Text,
    of_cells: Tensor,
    of_characters: Tensor,
    normalizer: Normalizer,
    refusals: Refusals,
) -> Text:
    """From bytes to bytes. `of_cells` and `of_characters` hold their `Trait`s."""
    having = functools.partial(_having, of_cells=of_cells, of_characters=of_characters)
    text = decode(text, refusals)
    text = text.keep(_is_content(text, having(text)))
    has, is_ascii = having(text), text.by_cell(text.codes > 127) == 0
    # Folding turns this one mark into a letter, so its place depends on what has composed.
    has_accent = text.some(normalizer.class_of(text) > 0)
    refusals.add(has(Trait.FOLDS) & has(Trait.IOTA) & has_accent, Refusal.IOTA)
    text = normalizer.normalize(text, has(Trait.FOLDS))
    text = _respell_numbers(text, having(text), is_ascii[text.cells], refusals)
    return encode(text)


def _having(text: Text, of_cells: Tensor, of_characters: Tensor) -> Having:
    traits = of_cells[text.cells] | of_characters[text.codes.clamp(max=LAST)]
    return functools.cache(lambda wanted: traits & wanted.value != 0)


def _is(text: Text, character: str) -> Tensor:
    return text.codes == ord(character)


def _is_content(text: Text, has: Having) -> Tensor:
    """All but padding, a list's brackets, an item's quotes, and marks for a missing number."""
    is_blank, is_bracket = has(Trait.PADDING), has(Trait.BRACKET)
    left, right = (is_blank | is_bracket & has(end) for end in (Trait.FIRST_ITEM, Trait.LAST_ITEM))
    is_blank = is_blank | has(Trait.QUOTE) & has(Trait.ITEM)
    is_solid = text.since(~left) & text.until(~right) & ~is_blank
    is_present = text.some(has(Trait.WORD)) | ~has(Trait.AMONG_NUMBERS)
    return text.since(is_solid) & text.until(is_solid) & is_present


def _respell_numbers(text: Text, has: Having, is_ascii: Tensor, refusals: Refusals) -> Text:
    """A whole number becomes its digits, and any other keeps no mark but a decimal point."""
    is_digit, is_mark = has(Trait.DIGIT), has(Trait.MARK)
    is_zero, is_plus = _is(text, "0"), _is(text, "+")
    is_sign = has(Trait.SIGN) & (text.places == 0)
    places = text.places - text.total(is_sign)
    after_digit, before_digit = text.since(is_digit), text.until(is_digit)
    is_e = has(Trait.E) & after_digit & before_digit
    is_exponent = is_e | has(Trait.SIGN) & text.previous(is_e)
    is_foreign = ~(is_digit | is_mark | is_sign)
    is_pure = ~text.some(is_foreign)

    def reading(point: str) -> tuple[Tensor, Tensor]:
        """Whether the marks fit a number with this decimal mark, and where its fraction is."""
        is_point = _is(text, point)
        in_fraction, is_group = text.since(is_point), is_mark & ~is_point
        in_whole = ~(in_fraction | is_sign)
        is_due = in_whole & ((text.total(in_whole) - places) % 4 == 0)
        is_misgrouped = (is_group != is_due) | (places == 0) & (is_zero | is_mark)
        is_valid = ~(text.some(is_group) & text.some(is_misgrouped)) & (text.total(is_point) < 2)
        return is_valid, in_fraction

    (by_point, after_point), (by_comma, after_comma) = reading("."), reading(",")
    # As in $5, (5) or 5-, but not 18-24 or 50+.
    is_decoration = has(Trait.UNIT) | is_exponent
    is_decoration |= has(Trait.SIGN) & (~after_digit | ~before_digit & ~is_plus)
    is_value = (by_point | by_comma | ~is_pure) & ~text.some(is_foreign & ~is_decoration)
    refusals.add(has(Trait.AMONG_NUMBERS) & is_digit & is_value, Refusal.NUMBER_AS_TEXT)

    # An ASCII id is read as a number if it starts with a digit, and has a mark but no space.
    is_read = text.some(is_mark | is_exponent & is_plus)
    is_read = is_read & ~text.some((places == 0) & ~is_digit | _is(text, " ")) | ~is_ascii
    refusals.add(is_read & is_e & ~text.some(is_foreign & ~is_exponent), Refusal.EXPONENT)
    is_read &= is_pure & (after_digit | before_digit) & (by_point | by_comma)
    is_ambiguous = is_read & by_point & by_comma & after_comma & has(Trait.ANY_DECIMAL)
    refusals.add(is_ambiguous, Refusal.AMBIGUOUS)

    in_fraction = after_comma.where(by_comma & (~by_point | has(Trait.DECIMAL_COMMA)), after_point)
    is_group, is_nonzero = is_mark & ~in_fraction, is_digit & ~is_zero
    is_whole = ~text.some(is_nonzero & in_fraction)
    # Of `-007.0`, only the end goes.
    has_point_zero = is_ascii & (text.total(in_fraction) == 2) & ~text.some(is_group | is_plus)
    is_read &= (text.total(~is_group) <= LONGEST_NUMBER) | has_point_zero & is_whole
    is_first_digit = is_digit & ((text.places == 0) | ~text.previous(after_digit))
    in_value = text.since(is_nonzero) & ~in_fraction | is_sign & ~is_plus
    in_value = (~in_fraction).where(
        has_point_zero, in_value.where(text.some(is_nonzero), is_first_digit)
    )
    codes = text.codes.masked_fill(is_read & is_mark, ord("."))
    codes = codes.masked_fill(is_read & _is(text, "−"), ord("-"))
    return text.with_codes(codes).keep(~is_read | ~is_group & (in_value | ~is_whole))
