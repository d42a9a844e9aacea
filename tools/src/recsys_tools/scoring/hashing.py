"""An exported program's ids as their hashes, as `Schema.encode` gives them."""

import itertools
from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recsys_tools.data.ids import hash_text
from recsys_tools.data.numbers import MISSING_WORDS, TRUTH
from recsys_tools.data.roles import USUAL_SEPARATORS
from recsys_tools.data.schema import Schema
from recsys_tools.scoring.ragged import Text
from recsys_tools.scoring.refusals import Refusal, Refusals
from recsys_tools.scoring.spelling import Trait, character_traits, may_be_respelled, respell
from recsys_tools.scoring.unicode import Normalizer, normalizer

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
