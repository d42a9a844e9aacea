"""Histograms of scores at every scale, for scores whose range is not known beforehand.

A float's bits are ordered like its magnitude. Each level drops five more low bits, and wraps the
rest around a fixed number of cells for each sign. So the levels add up over batches and ranks like
any histogram. They are read from the coarsest, which does not wrap: each shows where most rows lie,
and the next is unwrapped around that range.

The levels are `[2 classes, levels, cells]`, the finest first. A level's cells are those of positive
scores, those of negative ones, and one each for -inf, zero and inf.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_STEP = 5
_FACTOR = 2**_STEP
_INFINITY_BITS = 0x7FF << 52
_CLUSTER = 0.02  # A cell with a smaller share may well weigh what another does by chance.


def make_levels(num_bins: int) -> Tensor:
    """Return empty levels, with about `num_bins / 8` cells for each sign."""
    width = (num_bins // 8 - 1) | 1  # Odd, or all float32 scores would share a cell of the finest.
    count = next(n for n in range(1, 64) if (_INFINITY_BITS - 1) >> _STEP * (n - 1) < width)
    return torch.zeros(2, count, 2 * width + 3, dtype=torch.float64)


def add(levels: Tensor, scores: Tensor, mass: Tensor) -> None:
    """Add float64 `scores` of shape `[rows]`, whose weights in each class are `[2, rows]`."""
    count, width = levels.shape[1], _width(levels)
    shifts = torch.arange(0, count * _STEP, _STEP, device=scores.device)[:, None]
    cells = (scores.abs().view(torch.int64) >> shifts).remainder_(width)
    signs = scores.sign().long()
    is_special = scores == scores + scores
    cells = torch.where(is_special, signs + (2 * width + 1), cells.add_(signs < 0, alpha=width))
    levels.scatter_add_(2, cells.expand(2, -1, -1), mass[:, None].expand(-1, count, -1))


def tied_share(shares: Tensor) -> Tensor:
    """Estimate the share of positive-negative pairs that tie, from levels that sum to one."""
    return shares[:, 0].prod(0).sum()


def unwrapped(shares: Tensor) -> Iterator[tuple[Tensor, float]]:
    """Yield each level in score order, and the share of pairs that it may misplace."""
    width = _width(shares)
    starts, misplaced = [0, 0], 0.0
    for level in reversed(shares.unbind(1)):
        *sides, special = level.split(width, 1)
        sides = [side.roll(-(start % width), 1) for side, start in zip(sides, starts, strict=True)]
        lowest, zero, highest = special.split(1, 1)
        yield torch.cat([lowest, sides[1].flip(1), zero, sides[0], highest], 1), misplaced
        covered = width // _FACTOR  # the cells of this level that the next covers without wrapping
        if not covered:
            return
        for index, side in enumerate(sides):
            sums = torch.nn.functional.pad(side.sum(0).cumsum(0), (1, 0))
            inside, start = (sums[covered:] - sums[:-covered]).max(0)
            starts[index] = (starts[index] + int(start)) * _FACTOR
            misplaced += max(float(sums[-1] - inside), 0.0)


def ordered_pairs(shares: Tensor) -> tuple[float, float]:
    """Return the shares of pairs that the finer levels show to be in the right and wrong order.

    Only pairs that share a cell of the coarsest level count.

    Unlike `unwrapped`, it follows any number of clusters. Each cell of known weight owns the finer
    cells in which its rows may lie. If those weigh no more than it does, no other rows have wrapped
    into them, so their weights are known too.
    """
    width, pairs = _width(shares), shares.new_zeros(2)
    for is_negative, side in enumerate(shares.split(width, 2)[:2]):
        *finer, known = side.unbind(1)
        cells = owners = torch.arange(width)
        for level in reversed(finer):
            is_mixed = known.all(0)[owners]
            cells = (cells[is_mixed, None] * _FACTOR + torch.arange(_FACTOR)).flatten()
            is_used = level.any(0)[cells % width]
            cells, owners = cells[is_used], owners[is_mixed].repeat_interleave(_FACTOR)[is_used]
            if len(cells) > 4 * width:  # The level is full.
                break
            # A cluster that has not split yet is told from others by its weight.
            is_unsplit = _is_zero(level[:, cells % width] - known[:, owners])
            unsplit = torch.bincount(owners[is_unsplit], minlength=known.shape[1])
            is_kept = is_unsplit | ((unsplit != 1) | (known.sum(0) < _CLUSTER))[owners]
            cells, owners = cells[is_kept], owners[is_kept]
            mass, firsts = level[:, cells % width], torch.searchsorted(owners, owners)
            is_known = _is_zero(known.index_add(1, owners, -mass))[owners]
            # Without the rows that are located by now, more cells may fit.
            rest = level.index_add(1, cells % width, -mass * is_known)
            mass = mass.where(is_known, rest[:, cells % width])
            is_known = _is_zero(known.index_add(1, owners, -mass))[owners]
            before = mass.cumsum(1) - mass
            found = ((before - before[:, firsts]) * mass.flip(0))[:, is_known].sum(1)
            pairs += found.flip(0) if is_negative else found
            known = mass.where(is_known, known[:, owners])
            owners = torch.arange(len(cells)).where(is_known, firsts)
    return float(pairs[0]), float(pairs[1])


def _is_zero(shares: Tensor) -> Tensor:
    return shares.abs().sum(0) < 1e-10


def _width(levels: Tensor) -> int:
    return (levels.shape[2] - 3) // 2
