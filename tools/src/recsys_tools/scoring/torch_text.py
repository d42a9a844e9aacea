"""String operations that `torch.export` can trace: UTF-8, NFKC and case folding on jagged text.

The Unicode tables are built from Python's `unicodedata`, which the readers use too.
"""

import functools
import unicodedata
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from recsys_tools.scoring.refusals import Refusal, Refusals

# No later character has a case, a decomposition or a combining class.
LAST_CODE = 0x30000
_HANGUL = range(0xAC00, 0xD7A4)
_CODES = 1 << 21
_MOST_COMPOSED_MARKS = 3


@dataclass(frozen=True)
class JaggedText:
    """Many cells of text in flat int64 tensors.

    The argument `marked` of its methods is a boolean tensor with one element for each code.

    Attributes:
        codes: `[length]`: the bytes or code points of all cells, cell after cell.
        cells: `[length]`: the index of each code's cell.
        zeros: `[cells]`: a zero for each cell, including empty ones.
    """

    codes: Tensor
    cells: Tensor
    zeros: Tensor

    @cached_property
    def index(self) -> Tensor:
        """Each code's position in `codes`."""
        return torch.arange(self.codes.shape[0], device=self.codes.device)

    @cached_property
    def lengths(self) -> Tensor:
        """Each cell's number of codes."""
        return self.sum_by_cell(torch.ones_like(self.codes))

    @cached_property
    def positions(self) -> Tensor:
        """Each code's position in its cell."""
        return self.index - (self.lengths.cumsum(0) - self.lengths)[self.cells]

    def sum_by_cell(self, values: Tensor) -> Tensor:
        """Return each cell's sum of `values`, which has one element for each code."""
        return self.zeros.index_add(0, self.cells, values * 1)

    def count(self, marked: Tensor) -> Tensor:
        """Return, for each code, how many in its cell are marked."""
        return self.sum_by_cell(marked)[self.cells]

    def any(self, marked: Tensor) -> Tensor:
        """Return, for each code, whether any in its cell is marked."""
        return self.count(marked) > 0

    def since(self, marked: Tensor) -> Tensor:
        """Return whether each code is marked, or follows a marked one in its cell."""
        counts = self.sum_by_cell(marked)
        return marked.cumsum(0) > (counts.cumsum(0) - counts)[self.cells]

    def until(self, marked: Tensor) -> Tensor:
        """Return whether each code is marked, or precedes a marked one in its cell."""
        return marked | (self.sum_by_cell(marked).cumsum(0)[self.cells] > marked.cumsum(0))

    def previous(self, values: Tensor) -> Tensor:
        """Return `values` shifted by one code. The result means nothing at the start of a cell."""
        return values[(self.index - 1).clamp(min=0)]

    def take(self, indices: Tensor) -> "JaggedText":
        """Return the text of the codes at `indices`, each still in its cell."""
        return JaggedText(self.codes[indices], self.cells[indices], self.zeros)

    def keep(self, marked: Tensor) -> "JaggedText":
        """Return the text of the marked codes."""
        return self.take(marked.nonzero().squeeze(1))

    def with_codes(self, codes: Tensor) -> "JaggedText":
        """Return the text with each code replaced."""
        return replace(self, codes=codes)

    def expand(self, counts: Tensor) -> tuple["JaggedText", Tensor, Tensor]:
        """Repeat each code `counts` times.

        Returns the new text, the index that each copy came from, and its number among those copies.
        """
        origins = torch.repeat_interleave(counts)
        copies = self.take(origins)
        return copies, origins, copies.index - (counts.cumsum(0) - counts)[origins]


def decode_utf8(text: JaggedText, refusals: Refusals) -> JaggedText:
    """Turn bytes into code points. Invalid UTF-8 is added to `refusals`."""
    starts = (text.codes & 0xC0 != 0x80) | (text.positions == 0)
    first, owners = text.keep(starts), starts.cumsum(0) - 1
    sums = torch.zeros_like(first.codes)
    widths = sums.index_add(0, owners, torch.ones_like(owners))
    later = widths.cumsum(0)[owners] - 1 - text.index
    bits = (text.codes - _lead(widths)[owners]).where(starts, text.codes & 0x3F)
    codes = sums.index_add(0, owners, bits << 6 * later)
    is_valid = (_width(codes) == widths) & (codes >= 0) & (codes <= 0x10FFFF)
    refusals.add(~is_valid, Refusal.NOT_UTF_8)
    return first.with_codes(codes * is_valid)


def encode_utf8(text: JaggedText) -> JaggedText:
    """Turn code points into bytes."""
    widths = _width(text.codes)
    copies, origins, numbers = text.expand(widths)
    widths = widths[origins]
    bits = copies.codes >> 6 * (widths - 1 - numbers)
    return copies.with_codes((bits + _lead(widths)).where(numbers == 0, bits & 0x3F | 0x80))


def _width(codes: Tensor) -> Tensor:
    return 1 + (codes > 0x7F) + (codes > 0x7FF) + (codes > 0xFFFF)


def _lead(widths: Tensor) -> Tensor:
    """Return the high bits of the first byte of a character that has `widths` bytes."""
    return (widths > 1) * (0xC0 + (widths > 2) * 0x20 + (widths > 3) * 0x10)


class Normalizer(NamedTuple):
    """The tables for NFKC normalisation and case folding.

    Attributes:
        classes: Each character's combining class.
        mapped: The sorted keys, `2 * character + folds`, of the characters that decompose or fold.
        edges: Where each one's replacement starts in `replacements`, and where the last one ends.
        replacements: The code points of all replacements.
        pairs: The sorted keys, `starter * _CODES + character`, of the pairs that compose.
        composites: The character that each pair composes to.
    """

    classes: Tensor  # Each character's combining class.
    mapped: Tensor  # The sorted keys, `2 * character + folds`, of those that are replaced ...
    edges: Tensor  # ... by a stretch of `replacements`.
    replacements: Tensor
    pairs: Tensor  # The sorted keys of a starter and a character that compose ...
    composites: Tensor  # ... to these.

    def normalize(self, text: JaggedText, folds: Tensor) -> JaggedText:
        """Return the text in NFKC form, and case-folded for the codes where `folds` is true."""
        # Decompose and fold, sort the combining marks after each starter, and compose again.
        at, is_mapped = _find(self.mapped, 2 * text.codes + folds)
        starts = self.edges[at]
        text, origins, numbers = text.expand((self.edges[at + 1] - starts).where(is_mapped, 1))
        replaced = self.replacements[starts[origins] + numbers]
        text = text.with_codes(replaced.where(is_mapped[origins], text.codes))
        classes = self.class_of(text)
        starters = ((classes == 0) | (text.positions == 0)).cumsum(0)
        text = text.take((256 * starters + classes).argsort(stable=True))
        for _ in range(_MOST_COMPOSED_MARKS):
            text = self._compose(text)
        return text

    def class_of(self, text: JaggedText) -> Tensor:
        """Return each code's combining class."""
        return self.classes[text.codes.clamp(max=LAST_CODE)]

    def _compose(self, text: JaggedText) -> JaggedText:
        """Compose each starter with the first unblocked character that it can compose with."""
        classes = self.class_of(text)
        is_start = (classes == 0) | (text.positions == 0)
        runs = is_start.cumsum(0) - 1
        starts = torch.zeros_like(runs).index_add(0, runs, text.index * is_start)
        starter = text.previous(starts[runs])
        before = text.previous(classes)
        at, composes = _find(self.pairs, text.codes[starter] * _CODES + text.codes)
        composes &= (text.positions > 0) & ((before == 0) | (before < classes))
        counts = composes.cumsum(0)
        is_first = composes & (counts - counts[starter] == 1)
        changes = (self.composites[at] - text.codes[starter]) * is_first
        return text.with_codes(text.codes.index_add(0, starter, changes)).keep(~is_first)


def _find(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index of each of `wanted` in the sorted `keys`, and whether it is there."""
    at = torch.bucketize(wanted, keys).clamp(max=len(keys) - 1)
    return at, keys[at] == wanted


@functools.cache
def build_normalizer() -> Normalizer:
    """Return the tables, which are built on the first call."""
    normalize, characters = unicodedata.normalize, list(map(chr, range(LAST_CODE + 1)))
    mapped, pairs = {}, {}
    for code, character in enumerate(characters):
        if unicodedata.is_normalized("NFKD", character) and character.casefold() == character:
            continue
        parts = normalize("NFD", character)
        if len(parts) > 1 and unicodedata.is_normalized("NFC", character):
            pairs[ord(normalize("NFC", parts[:-1])[0]) * _CODES + ord(parts[-1])] = code
        if code not in _HANGUL:  # A syllable composes with a final consonant as it is.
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
