"""Packs the states of an agreed layout into buffers, and reduces the buffers of all ranks.

States are addressed by their position in the layout, counted across its metrics. A `Plan` packs
those of fixed shape.

List states differ in length between ranks, so each rank sends them as one message: the length of
its index (8 bytes), the index (JSON: every tensor's dtype and shape), and then the elements,
grouped by dtype. The sizes must be exchanged first, which makes the ranks wait for each other.
A list of limited length avoids that by being padded to a fixed shape.
"""

import hashlib
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recsys_metrics._exchange.layout import SUM, Layout, count_changed_states, dtype_name
from recsys_metrics._exchange.transport import from_device, to_device

State = Tensor | list[Tensor]
Reduction = Callable[..., State] | None  # Of the ranks' stacked tensors, or of their merged lists.

# Bytes can be viewed as any dtype, complex128 included, from a multiple of this offset.
ALIGNMENT = 16
# An all-reduce is one more collective, which pays once this much would be gathered from each rank.
_MIN_REDUCED_BYTES = 32 * 1024
_MIN_REDUCED_STATE_BYTES = 1024


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


@dataclass
class _Bucket:
    """States of one form, all summed or all not, that are packed side by side."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    summed: bool
    positions: list[int]
    start: int = 0  # in bytes when gathered, in elements when all-reduced

    @property
    def numel(self) -> int:
        return len(self.positions) * math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def accumulator(self) -> torch.dtype:
        """The dtype in which `torch.sum` adds these states."""
        if self.dtype.is_floating_point or self.dtype.is_complex:
            return torch.promote_types(self.dtype, torch.float32)
        return torch.int64

    def stack(self, states: Sequence[Any], device: torch.device) -> Tensor:
        members = [states[position] for position in self.positions]
        if any(state.device != device for state in members):
            members = [state.to(device) for state in members]
        return torch.stack(members).reshape(-1)


class Plan:
    """Where each state of a layout is sent.

    Small states are gathered as bytes, large sums are all-reduced, and lists go separately.
    """

    def __init__(self, layout: Layout, device_type: str) -> None:
        self.layout = layout
        self.device_type = device_type
        text = json.dumps(layout, default=dtype_name).encode()
        # Odd, so that zero can stand for "no plan".
        self.digest = int.from_bytes(hashlib.sha256(text).digest()[:7], "little") | 1
        self.changed_states = count_changed_states(layout)
        self._states = [state for metric in layout for state in metric.states]
        self.list_positions = [i for i, state in enumerate(self._states) if state.form is None]

        positions = defaultdict(list)
        for position, state in enumerate(self._states):
            if state.form is not None:
                positions[(*state.form, state.reduction == SUM)].append(position)
        buckets = [_Bucket(*key, members) for key, members in positions.items()]

        self._gathered: list[_Bucket] = []
        self._reduced: list[_Bucket] = []
        self.gathered_bytes = 0
        self.reduced_numel: dict[torch.dtype, int] = {}
        large = [
            bucket
            for bucket in buckets
            if bucket.summed and bucket.nbytes >= _MIN_REDUCED_STATE_BYTES * len(bucket.positions)
        ]
        for bucket in buckets:
            shared = sum(other.nbytes for other in large if other.accumulator == bucket.accumulator)
            if bucket in large and shared >= _MIN_REDUCED_BYTES:
                bucket.start = self.reduced_numel.get(bucket.accumulator, 0)
                self.reduced_numel[bucket.accumulator] = bucket.start + bucket.numel
                self._reduced.append(bucket)
            else:
                bucket.start = self.gathered_bytes
                self.gathered_bytes += aligned(bucket.nbytes)
                self._gathered.append(bucket)

    def conform(self, states: Sequence[State]) -> list[State]:
        """Give the states of never-updated metrics the form that they have on other ranks."""
        return [
            state.to(spec.form[0]).expand(spec.form[1])
            if spec.form and isinstance(state, Tensor)
            else state
            for state, spec in zip(states, self._states, strict=True)
        ]

    def pack(self, states: Sequence[State], body: Tensor, sums: dict[torch.dtype, Tensor]) -> None:
        """Copy the fixed-shape states into `body` (bytes to gather) and `sums` (to all-reduce)."""
        for bucket in self._gathered:
            slot = body[bucket.start : bucket.start + bucket.nbytes].view(bucket.dtype)
            slot.copy_(bucket.stack(states, body.device))
        for bucket in self._reduced:
            slot = sums[bucket.accumulator][bucket.start : bucket.start + bucket.numel]
            slot.copy_(bucket.stack(states, slot.device))

    def unpack(
        self, bodies: Tensor, sums: dict[torch.dtype, Tensor], reductions: Sequence[Reduction]
    ) -> list[State]:
        """Reduce the fixed-shape states. `bodies` has a row for each rank; lists are left empty."""
        reduced: list[State] = [[] for _ in self._states]
        for bucket in self._gathered:
            rows = bodies[:, bucket.start : bucket.start + bucket.nbytes].view(bucket.dtype)
            rows = rows.reshape(len(bodies), len(bucket.positions), *bucket.shape)
            # Each state gets the strides of torchmetrics' stack, so sums add in the same order.
            stacks = rows.transpose(0, 1).contiguous()
            values = stacks.sum(1) if bucket.summed else stacks
            for position, value in zip(bucket.positions, values.unbind(), strict=True):
                reduction = None if bucket.summed else reductions[position]
                reduced[position] = value if reduction is None else reduction(value)
        for bucket in self._reduced:
            totals = sums[bucket.accumulator][bucket.start : bucket.start + bucket.numel]
            totals = totals.view(len(bucket.positions), *bucket.shape)
            if bucket.dtype.is_floating_point:
                totals = totals.to(bucket.dtype)
            for position, value in zip(bucket.positions, totals.unbind(), strict=True):
                reduced[position] = value
        return reduced


def pack_lists(lists: Sequence[Sequence[Tensor]], device: torch.device) -> Tensor:
    """Pack this rank's list states into one message of bytes."""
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
    """Return the bits of float32 `rows` in `limit + 1` columns. The last has their real count."""
    count = rows.shape[1]
    return torch.nn.functional.pad(rows.view(torch.int32), (0, limit + 1 - count), value=count)


def reduce_padded(
    reduction: Callable[[list[Tensor]], State], device: torch.device, stack: Tensor
) -> State:
    """Apply a list state's reduction to every rank's result of `pad`."""
    counts = stack[:, 0, -1].tolist()
    ranks = stack.to(device).view(torch.float32)
    return reduction([rows[:, :count] for rows, count in zip(ranks, counts, strict=True)])
