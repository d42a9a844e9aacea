"""What a row's scores are measured against, as the float32 columns that travel with its batch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recsys_tools.data.spool import Rows

# A group's 63 bits take three columns, since float32 holds whole numbers of 24.
_GROUP_SHIFTS, _GROUP_BITS = (0, 21, 42), 21


class Targets(NamedTuple):
    """Some rows' `[rows, labels]` labels, their weights, and their groups. Fillers weigh 0."""

    labels: Tensor
    weights: Tensor
    groups: Tensor | None


def target_columns(rows: Rows, labels: int, weights: np.ndarray) -> list[np.ndarray]:
    """Return matrices whose columns are the `Targets` of `rows`."""
    groups = [
        rows.groups >> np.uint64(shift) & np.uint64(2**_GROUP_BITS - 1) for shift in _GROUP_SHIFTS
    ]
    return [rows.label_columns(labels), weights[:, None], *groups]


def split_output(output: Tensor, labels: int) -> tuple[Tensor, Targets]:
    """Return the float64 logits and the targets in what the model gives in evaluation."""
    logits, own_labels, weights, parts = output.double().tensor_split(
        [labels, 2 * labels, 2 * labels + 1], 1
    )
    groups = None
    if parts.shape[1]:
        shifted = (part << shift for part, shift in zip(parts.long().T, _GROUP_SHIFTS, strict=True))
        groups = torch.stack(list(shifted)).sum(0)
    return logits, Targets(own_labels, weights[:, 0], groups)
