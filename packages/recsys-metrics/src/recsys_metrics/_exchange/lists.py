"""List states, whose lengths and shapes differ between ranks, as one message for each rank.

A message is the length of its index (8 bytes), the index (JSON: every tensor's dtype and shape),
and then the tensors' elements, grouped by dtype. Its size must be exchanged first, which makes the
ranks wait for each other. A list of limited length can avoid that by travelling padded.
"""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recsys_metrics._exchange.layout import dtype_name
from recsys_metrics._exchange.plan import aligned
from recsys_metrics._exchange.transport import from_device, to_device


def pack_lists(lists: Sequence[Sequence[Tensor]], device: torch.device) -> Tensor:
    index = [[(dtype_name(tensor.dtype), tensor.shape) for tensor in state] for state in lists]
    text = json.dumps(index).encode()
    by_dtype = defaultdict(list)
    for tensor in itertools.chain.from_iterable(lists):
        by_dtype[tensor.dtype].append(tensor.reshape(-1).to(device))
    sections = [to_device(len(text).to_bytes(8, "little") + text, device)]
    sections += [torch.cat(tensors) for tensors in by_dtype.values()]

    size = sum(aligned(section.nbytes) for section in sections)
    message = torch.zeros(size, dtype=torch.uint8, device=device)
    start = 0
    for section in sections:
        message[start : start + section.nbytes].view(section.dtype).copy_(section)
        start += aligned(section.nbytes)
    return message


def unpack_lists(messages: Tensor) -> list[list[Tensor]]:
    """Merge all ranks' lists in torchmetrics' order: first tensors by rank, then second ones."""
    lengths = [int.from_bytes(row, "little") for row in from_device(messages[:, :8])]
    texts = from_device(messages[:, 8 : 8 + max(lengths)])
    ranks = [
        _read(message[aligned(8 + length) :], json.loads(text[:length]))
        for message, text, length in zip(messages, texts, lengths, strict=True)
    ]
    return [
        [tensor for row in itertools.zip_longest(*state) for tensor in row if tensor is not None]
        for state in zip(*ranks, strict=True)
    ]


def _read(data: Tensor, index: list[list[tuple[str, list[int]]]]) -> list[list[Tensor]]:
    sizes = defaultdict(list)
    for name, shape in itertools.chain.from_iterable(index):
        sizes[name].append(math.prod(shape))
    pieces, start = {}, 0
    for name, numels in sizes.items():
        dtype = getattr(torch, name)
        nbytes = sum(numels) * dtype.itemsize
        pieces[name] = iter(data[start : start + nbytes].view(dtype).split(numels))
        start += aligned(nbytes)
    return [[next(pieces[name]).view(shape) for name, shape in state] for state in index]


def can_pad(state: list[Tensor], limit: int) -> bool:
    if len(state) != 1:
        return False
    return state[0].dtype == torch.float32 and state[0].dim() == 2 and state[0].shape[1] <= limit


def pad(rows: Tensor, limit: int) -> Tensor:
    """The bits of float32 `rows`, filled up past `limit` columns with their number of columns."""
    count = rows.shape[1]
    return torch.nn.functional.pad(rows.view(torch.int32), (0, limit + 1 - count), value=count)


def reduce_padded(reduction: Any, device: torch.device, stack: Tensor) -> Any:
    """Apply a list state's reduction to every rank's result of `pad`."""
    counts = stack[:, 0, -1].tolist()
    ranks = stack.to(device).view(torch.float32)
    return reduction([rows[:, :count] for rows, count in zip(ranks, counts, strict=True)])
