"""Many cells of text in two flat tensors, with operations that `torch.export` can trace."""

import functools
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from recsys_tools.scoring.refusals import Refusal, Refusals


@dataclass(frozen=True)
class Text:
    """codes  [length], int64: the bytes or code points of all cells, cell after cell
    cells  [length], int64: the cell of each
    zeros  [cells], int64: one for each cell, empty ones included
    """

    codes: Tensor
    cells: Tensor
    zeros: Tensor

    @cached_property
    def index(self) -> Tensor:
        return torch.arange(self.codes.shape[0], device=self.codes.device)

    @cached_property
    def lengths(self) -> Tensor:
        return self.by_cell(torch.ones_like(self.codes))

    @cached_property
    def places(self) -> Tensor:
        """Each code's position in its cell."""
        return self.index - (self.lengths.cumsum(0) - self.lengths)[self.cells]

    def by_cell(self, values: Tensor) -> Tensor:
        """Each cell's sum of `values`, which has one for each code."""
        return self.zeros.index_add(0, self.cells, values * 1)

    def total(self, marked: Tensor) -> Tensor:
        """For each code, how many in its cell are marked."""
        return self.by_cell(marked)[self.cells]

    def some(self, marked: Tensor) -> Tensor:
        """For each code, whether one in its cell is marked."""
        return self.total(marked) > 0

    def since(self, marked: Tensor) -> Tensor:
        """Whether each code is marked, or follows a marked one in its cell."""
        counts = self.by_cell(marked)
        return marked.cumsum(0) > (counts.cumsum(0) - counts)[self.cells]

    def until(self, marked: Tensor) -> Tensor:
        """Whether each code is marked, or comes before a marked one in its cell."""
        return marked | (self.by_cell(marked).cumsum(0)[self.cells] > marked.cumsum(0))

    def previous(self, values: Tensor) -> Tensor:
        """The value of the code before each. That of a cell's first has no meaning."""
        return values[(self.index - 1).clamp(min=0)]

    def take(self, indices: Tensor) -> "Text":
        return Text(self.codes[indices], self.cells[indices], self.zeros)

    def keep(self, marked: Tensor) -> "Text":
        return self.take(marked.nonzero().squeeze(1))

    def with_codes(self, codes: Tensor) -> "Text":
        return replace(self, codes=codes)

    def expand(self, counts: Tensor) -> tuple["Text", Tensor, Tensor]:
        """Each code `counts` times, with the index that each copy came from and its number."""
        origins = torch.repeat_interleave(counts)
        copies = self.take(origins)
        return copies, origins, copies.index - (counts.cumsum(0) - counts)[origins]


# No later character has a case, a decomposition or a combining class.
LAST = 0x30000
_HANGUL = range(0xAC00, 0xD7A4)
_CODES = 1 << 21
_MOST_COMPOSED_MARKS = 3


def decode(text: Text, refusals: Refusals) -> Text:
    starts = (text.codes & 0xC0 != 0x80) | (text.places == 0)
    first, owners = text.keep(starts), starts.cumsum(0) - 1
    sums = torch.zeros_like(first.codes)
    widths = sums.index_add(0, owners, torch.ones_like(owners))
    later = widths.cumsum(0)[owners] - 1 - text.index
    bits = (text.codes - _lead(widths)[owners]).where(starts, text.codes & 0x3F)
    codes = sums.index_add(0, owners, bits << 6 * later)
    is_valid = (_width(codes) == widths) & (codes >= 0) & (codes <= 0x10FFFF)
    refusals.add(~is_valid, Refusal.NOT_UTF_8)
    return first.with_codes(codes * is_valid)


def encode(text: Text) -> Text:
    widths = _width(text.codes)
    copies, origins, numbers = text.expand(widths)
    widths = widths[origins]
    bits = copies.codes >> 6 * (widths - 1 - numbers)
    return copies.with_codes((bits + _lead(widths)).where(numbers == 0, bits & 0x3F | 0x80))


def _width(codes: Tensor) -> Tensor:
    return 1 + (codes > 0x7F) + (codes > 0x7FF) + (codes > 0xFFFF)


def _lead(widths: Tensor) -> Tensor:
    """The high bits of a character's first byte."""
    return (widths > 1) * (0xC0 + (widths > 2) * 0x20 + (widths > 3) * 0x10)


class Normalizer(NamedTuple):
    classes: Tensor  # Each character's combining class.
    mapped: Tensor  # The sorted keys, `2 * character + folds`, of those that are replaced ...
    edges: Tensor  # ... by a stretch of `replacements`.
    replacements: Tensor
    pairs: Tensor  # The sorted keys of a starter and a character that compose ...
    composites: Tensor  # ... to these.

    def normalize(self, text: Text, folds: Tensor) -> Text:
        """The text in NFKC form, and case-folded where `folds`."""
        at, is_mapped = _find(self.mapped, 2 * text.codes + folds)
        starts = self.edges[at]
        text, origins, numbers = text.expand((self.edges[at + 1] - starts).where(is_mapped, 1))
        replaced = self.replacements[starts[origins] + numbers]
        text = text.with_codes(replaced.where(is_mapped[origins], text.codes))
        classes = self.class_of(text)
        starters = ((classes == 0) | (text.places == 0)).cumsum(0)
        text = text.take((256 * starters + classes).argsort(stable=True))
        for _ in range(_MOST_COMPOSED_MARKS):
            text = self._compose(text)
        return text

    def class_of(self, text: Text) -> Tensor:
        return self.classes[text.codes.clamp(max=LAST)]

    def _compose(self, text: Text) -> Text:
        """Each starter takes in the first unblocked character that it composes with."""
        classes = self.class_of(text)
        is_start = (classes == 0) | (text.places == 0)
        runs = is_start.cumsum(0) - 1
        starts = torch.zeros_like(runs).index_add(0, runs, text.index * is_start)
        starter = text.previous(starts[runs])
        before = text.previous(classes)
        at, composes = _find(self.pairs, text.codes[starter] * _CODES + text.codes)
        composes &= (text.places > 0) & ((before == 0) | (before < classes))
        counts = composes.cumsum(0)
        is_first = composes & (counts - counts[starter] == 1)
        changes = (self.composites[at] - text.codes[starter]) * is_first
        return text.with_codes(text.codes.index_add(0, starter, changes)).keep(~is_first)


def _find(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    at = torch.bucketize(wanted, keys).clamp(max=len(keys) - 1)
    return at, keys[at] == wanted


@functools.cache
def normalizer() -> Normalizer:
    normalize, characters = unicodedata.normalize, list(map(chr, range(LAST + 1)))
    mapped, pairs = {}, {}
    for code, character in enumerate(characters):
        if unicodedata.is_normalized("NFKD", character) and character.casefold() == character:
            continue
        parts = normalize("NFD", character)
        if len(parts) > 1 and unicodedata.is_normalized("NFC", character):
            pairs[ord(normalize("NFC", parts[:-1])[0]) * _CODES + ord(parts[-1])] = code
        if code not in _HANGUL:  # A syllable takes a last consonant without being taken apart.
            mapped[2 * code] = normalize("NFKD", character)
            mapped[2 * code + 1] = normalize("NFKD", normalize("NFKC", character).casefold())
    return Normalizer(
        classes=torch.tensor(list(map(unicodedata.combining, characters)), dtype=torch.uint8),
        mapped=torch.tensor(list(mapped)),
        edges=torch.tensor([0, *map(len, mapped.values())]).cumsum(0),
        replacements=torch.tensor(list(map(ord, "".join(mapped.values())))),
        pairs=torch.tensor(sorted(pairs)),
        composites=torch.tensor([pairs[key] for key in sorted(pairs)]),
    )
