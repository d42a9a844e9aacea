"""A lookup inside a graph: its ids go into buffers of a fixed size, however many they are."""

import abc
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torchrec.distributed.embedding_types import KJTList
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recsys_pipeline._compat import kjts, sharded
from recsys_pipeline._graphs.copying import Copy
from recsys_pipeline._graphs.embeddings import ResultForm

_PADDING = -1


def count_ids(module: Any, received: KJTList) -> list[int]:
    """How many ids each kernel is given."""
    counts = []
    for ids, splits in zip(received, sharded.keys_per_tbe(module), strict=True):
        by_key = iter(ids.length_per_key())
        for keys in splits:
            counts.append(sum(itertools.islice(by_key, keys)))
    return counts


def _spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def _part(vector: torch.Tensor, start: int, count: int) -> torch.Tensor:
    """A slice, at a fraction of its cost to the host."""
    if count == vector.numel():
        return vector
    (step,) = vector.stride()
    return vector.as_strided((count,), (step,), int(vector.storage_offset()) + start * step)


class _Buffers(abc.ABC):
    """The ids of one type of sharding, in stretches that each have `room` for some `keys`."""

    def __init__(self, like: KeyedJaggedTensor, keys: Sequence[int], room: Sequence[int]) -> None:
        self._keys, self._samples = like.keys(), like.stride()
        self._stretches = list(zip(_spans(keys), _spans(room), strict=True))
        self.values = like.values().new_full((sum(room),), _PADDING)
        weights = like.weights_or_none()
        self._weights = None if weights is None else weights.new_zeros(sum(room))
        self._lengths = torch.zeros_like(like.lengths())

    @abc.abstractmethod
    def for_kernels(self) -> KeyedJaggedTensor: ...

    @abc.abstractmethod
    def _place(self, start: int, end: int, count: int) -> int:
        """Where in a stretch its ids begin."""

    def copies(self, ids: KeyedJaggedTensor) -> Iterator[Copy]:
        yield self._lengths, ids.lengths()
        by_key, taken = ids.length_per_key(), 0
        for (first, last), stretch in self._stretches:
            count = sum(by_key[first:last])
            place = self._place(*stretch, count)
            yield _part(self.values, place, count), _part(ids.values(), taken, count)
            if self._weights is not None:
                yield _part(self._weights, place, count), _part(ids.weights(), taken, count)
            taken += count


class _Bags(_Buffers):
    """A stretch for each kernel. Its ids sit at the end, and its offsets are moved up to match:
    the kernels take ids before the first offset to be in no bag."""

    def _place(self, start: int, end: int, count: int) -> int:
        return end - count

    def for_kernels(self) -> KeyedJaggedTensor:
        groups = []
        for (first, last), (start, end) in self._stretches:
            lengths = self._lengths[first * self._samples : last * self._samples]
            offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
            group = KeyedJaggedTensor(
                self._keys[first:last],
                self.values[start:end],
                None if self._weights is None else self._weights[start:end],
                offsets=offsets + (end - start - offsets[-1]),
                stride=self._samples,
            )
            groups.append(group)
        return kjts.grouped(self.values, self._samples, groups)


class _Sequences(_Buffers):
    """A stretch for each key. Its ids sit at the start, and the padding reads rows of zeros."""

    def __init__(self, like: KeyedJaggedTensor, room: list[int]) -> None:
        super().__init__(like, [1] * len(room), room)
        self._room = room
        # Without pooling, a kernel needs to know only where each key's ids begin.
        self._whole_stretches = torch.zeros_like(self._lengths)
        self._whole_stretches[:: self._samples] = self._lengths.new_tensor(room)

    def _place(self, start: int, end: int, count: int) -> int:
        return start

    def for_kernels(self) -> KeyedJaggedTensor:
        return self._cut_by(self._whole_stretches)

    def for_model(self) -> KeyedJaggedTensor:
        return self._cut_by(self._lengths)

    def _cut_by(self, lengths: torch.Tensor) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            self._keys, self.values, None, lengths, stride=self._samples, length_per_key=self._room
        )


class StaticIds:
    def __init__(self, module: Any, context: Any, buffers: Sequence[_Buffers]) -> None:
        self._module, self._context, self._buffers = module, copy.copy(context), buffers
        # Of means whose rows are split among ranks.
        self._divisor = getattr(context, "divisor", None)
        if self._divisor is not None:
            self._divisor = self._context.divisor = self._divisor.clone()

    def look_up(self) -> Any:
        ids = KJTList([buffers.for_kernels() for buffers in self._buffers])
        return self._module.compute_and_output_dist(self._context, ids)

    def clear(self) -> None:
        """So that no later step finds these ids in its spare room."""
        for buffers in self._buffers:
            buffers.values.fill_(_PADDING)

    def copies(self, context: Any, received: KJTList) -> Iterator[Copy]:
        if self._divisor is not None:
            yield self._divisor, context.divisor
        for buffers, ids in zip(self._buffers, received, strict=True):
            yield from buffers.copies(ids)


def make_static(
    module: Any, context: Any, received: KJTList, form: ResultForm, sizes: Sequence[int]
) -> StaticIds:
    """`sizes` is the room for each of `count_ids`, or for each of a sequence's `form.features`."""
    if form.is_jagged:
        room = dict(zip(form.features, sizes, strict=True))
        sequences = [_Sequences(ids, list(map(room.__getitem__, ids.keys()))) for ids in received]
        context = sharded.with_sequences(context, [each.for_model() for each in sequences])
        return StaticIds(module, context, sequences)
    remaining = iter(sizes)
    bags = [
        _Bags(ids, splits, list(itertools.islice(remaining, len(splits))))
        for ids, splits in zip(received, sharded.keys_per_tbe(module), strict=True)
    ]
    return StaticIds(module, context, bags)
