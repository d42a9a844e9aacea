"""Where a `DataLoader`'s iterator stands."""

from typing import Any

import torch


def loader_position(iterator: Any) -> int | None:
    """How many batches a `DataLoader`'s iterator has given since its last reset."""
    if isinstance(iterator, torch.utils.data.dataloader._BaseDataLoaderIter):
        return iterator._num_yielded
    return None
