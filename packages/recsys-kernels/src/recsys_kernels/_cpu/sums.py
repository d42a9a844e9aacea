"""Sorts ids, and sums runs of rows that may start at any element of a flat tensor."""

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

# torch has a radix sort from this many numbers on. Below, its sort is ten times as slow for each.
_RADIX_SORTED = 32_768
_INT32_MAX = 2**31 - 1
# Up to this many elements, copying every id's row is faster than finding the distinct ones.
_MOST_COPIED = 1 << 19
# A sequential float32 sum of more rows than this loses too many digits.
_LONGEST_FLOAT32_RUN = 4096


def stable_sort(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """Return int64 numbers of at least -1 in ascending order, and where each one was."""
    count = len(numbers)
    if count < _RADIX_SORTED // 10 or (highest := int(numbers.max())) > _INT32_MAX:
        return numbers.sort(stable=True)
    padded = pad(numbers.int(), (0, max(_RADIX_SORTED - count, 0)), value=highest)
    ordered, order = padded.sort(stable=True)
    return ordered[:count].long(), order[:count]


def rows_of(contiguous: Tensor, dim: int) -> Tensor:
    """Return a view whose row i is the `dim` elements that start at element i."""
    return contiguous.view(-1).unfold(0, dim, 1)


def sum_runs(
    values: Tensor, dim: int, starts: Tensor, lengths: Tensor, scales: Tensor | None
) -> Tensor:
    """Sum the rows of `values` at `starts`, times their `scales`, in runs of these `lengths`."""
    matrix, picks = _as_matrix(values.view(-1), dim, starts)
    firsts = lengths.cumsum(0) - lengths
    if len(picks) <= _LONGEST_FLOAT32_RUN or int(lengths.max()) <= _LONGEST_FLOAT32_RUN:
        return embedding_bag(picks, matrix, firsts, mode="sum", per_sample_weights=scales)
    cuts = torch.arange(0, len(picks), _LONGEST_FLOAT32_RUN // 4, device=picks.device)
    cuts = torch.cat([firsts, cuts]).sort().values
    pieces = embedding_bag(picks, matrix, cuts, mode="sum", per_sample_weights=scales).double()
    each = torch.arange(len(cuts), device=picks.device)
    return embedding_bag(each, pieces, torch.searchsorted(cuts, firsts), mode="sum").float()


def _as_matrix(flat: Tensor, dim: int, starts: Tensor) -> tuple[Tensor, Tensor]:
    """Return a float32 matrix that has the rows at `starts`, and the number of each one in it."""
    if flat.dtype == torch.float32 or len(flat) <= len(starts) * dim:
        picks = starts.div(dim, rounding_mode="trunc")
        if torch.equal(picks * dim, starts):
            return flat[: len(flat) // dim * dim].view(-1, dim).float(), picks
    if len(starts) * dim <= _MOST_COPIED:
        each = torch.arange(len(starts), device=starts.device)
        return rows_of(flat, dim).index_select(0, starts).float(), each
    ordered, order = stable_sort(starts)
    distinct, picks = ordered.unique_consecutive(return_inverse=True)
    matrix = rows_of(flat, dim).index_select(0, distinct).float()
    return matrix, torch.empty_like(picks).scatter_(0, order, picks)
