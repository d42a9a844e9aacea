"""`data/ids.py`'s one spelling of an id, in torch's operators. What it cannot tell, it refuses."""

import functools
import re
import unicodedata
from collections.abc import Callable
from enum import IntFlag, auto

import torch
from torch import Tensor

from recsys_tools.data.ids import BRACKETS, LONGEST_NUMBER, PADDING, QUOTES
from recsys_tools.scoring import unicode
from recsys_tools.scoring.ragged import Text
from recsys_tools.scoring.refusals import Refusal, Refusals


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
    """Of each character up to `unicode.LAST`."""
    every = "".join(map(chr, range(unicode.LAST + 1)))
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
    normalizer: unicode.Normalizer,
    refusals: Refusals,
) -> Text:
    """From bytes to bytes. `of_cells` and `of_characters` hold their `Trait`s."""
    having = functools.partial(_having, of_cells=of_cells, of_characters=of_characters)
    text = unicode.decode(text, refusals)
    text = text.keep(_is_content(text, having(text)))
    has, is_ascii = having(text), text.by_cell(text.codes > 127) == 0
    # Folding turns this one mark into a letter, so its place depends on what has composed.
    has_accent = text.some(normalizer.class_of(text) > 0)
    refusals.add(has(Trait.FOLDS) & has(Trait.IOTA) & has_accent, Refusal.IOTA)
    text = normalizer.normalize(text, has(Trait.FOLDS))
    text = _respell_numbers(text, having(text), is_ascii[text.cells], refusals)
    return unicode.encode(text)


def _having(text: Text, of_cells: Tensor, of_characters: Tensor) -> Having:
    traits = of_cells[text.cells] | of_characters[text.codes.clamp(max=unicode.LAST)]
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
