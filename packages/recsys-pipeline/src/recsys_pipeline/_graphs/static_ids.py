"""Copies the ids of a captured lookup into buffers of a fixed size, however many they are.

Unused capacity is filled with the padding id. A TBE is a table-batched embedding module.
"""

import abc
import copy
import itertools
from collections.abc import Iterator, Sequence

import torch
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import LazyAwaitable, ShardedModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
from torchrec.streamable import Multistreamable

from recsys_pipeline._compat import kjts, sharded
from recsys_pipeline._graphs.copying import Copy
from recsys_pipeline._graphs.embeddings import ResultSpec

_PADDING = -1


def count_ids(module: ShardedModule, received: KJTList) -> list[int]:
    """Return how many of the ids that `module` has `received` go to each of its TBEs."""
    counts = []
    for ids, splits in zip(received, sharded.keys_per_tbe(module), strict=True):
        by_key = iter(ids.length_per_key())
        for keys in splits:
            counts.append(sum(itertools.islice(by_key, keys)))
    return counts


def _spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
    """Return the start and end of each of `sizes`, when they are laid end to end."""
    return list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


def _slice(vector: torch.Tensor, start: int, count: int) -> torch.Tensor:
    """Return `vector[start : start + count]`, at a fraction of a slice's cost to the host."""
    if count == vector.numel():
        return vector
    (step,) = vector.stride()
    return vector.as_strided((count,), (step,), int(vector.storage_offset()) + start * step)


class _IdBuffers(abc.ABC):
    """The ids, weights and lengths of one sharding type. Ids and weights lie in segments.

    Args:
        like: One batch's ids, for their keys, batch size and dtypes.
        keys: How many keys each segment has.
        capacities: How many ids fit in each segment.
    """

    def __init__(
        self, like: KeyedJaggedTensor, keys: Sequence[int], capacities: Sequence[int]
    ) -> None:
        self._keys, self._samples = like.keys(), like.stride()
        self._segments = list(zip(_spans(keys), _spans(capacities), strict=True))
        self.values = like.values().new_full((sum(capacities),), _PADDING)
        weights = like.weights_or_none()
        self._weights = None if weights is None else weights.new_zeros(sum(capacities))
        self._lengths = torch.zeros_like(like.lengths())

    @abc.abstractmethod
    def for_tbes(self) -> KeyedJaggedTensor:
        """Return the buffers as the input of a lookup."""

    @abc.abstractmethod
    def _first_index(self, start: int, end: int, count: int) -> int:
        """Return the index at which `count` ids begin, in the segment from `start` to `end`."""

    def copies(self, ids: KeyedJaggedTensor) -> Iterator[Copy]:
        """Yield the copies that fill the buffers with `ids`."""
        yield self._lengths, ids.lengths()
        by_key, taken = ids.length_per_key(), 0
        for (first, last), segment in self._segments:
            count = sum(by_key[first:last])
            index = self._first_index(*segment, count)
            yield _slice(self.values, index, count), _slice(ids.values(), taken, count)
            if self._weights is not None:
                yield _slice(self._weights, index, count), _slice(ids.weights(), taken, count)
            taken += count


class _BagBuffers(_IdBuffers):
    """Has a segment for each TBE, with the ids at its end.

    The offsets are shifted to match. Our kernels ignore the ids before the first offset.
    """

    def _first_index(self, start: int, end: int, count: int) -> int:
        return end - count

    def for_tbes(self) -> KeyedJaggedTensor:
        groups = []
        for (first, last), (start, end) in self._segments:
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


class _SequenceBuffers(_IdBuffers):
    """Has a segment for each key, with the ids at its start. The padding looks up zero rows."""

    def __init__(self, like: KeyedJaggedTensor, capacities: list[int]) -> None:
        super().__init__(like, [1] * len(capacities), capacities)
        self._capacities = capacities
        # Without pooling, a TBE needs to know only where each key's ids begin.
        self._full_segments = torch.zeros_like(self._lengths)
        self._full_segments[:: self._samples] = self._lengths.new_tensor(capacities)

    def _first_index(self, start: int, end: int, count: int) -> int:
        return start

    def for_tbes(self) -> KeyedJaggedTensor:
        return self._with_lengths(self._full_segments)

    def for_model(self) -> KeyedJaggedTensor:
        """Return the ids with their true lengths, by which the looked-up rows are split."""
        return self._with_lengths(self._lengths)

    def _with_lengths(self, lengths: torch.Tensor) -> KeyedJaggedTensor:
        return KeyedJaggedTensor(
            self._keys,
            self.values,
            None,
            lengths,
            stride=self._samples,
            length_per_key=self._capacities,
        )


class StaticIds:
    """The inputs of a captured lookup. `make_static` builds it."""

    def __init__(
        self, module: ShardedModule, context: Multistreamable, buffers: Sequence[_IdBuffers]
    ) -> None:
        self._module, self._context, self._buffers = module, copy.copy(context), buffers
        # Under row-wise sharding, TorchRec divides the pooled sums by this to get means.
        self._divisor = getattr(context, "divisor", None)
        if self._divisor is not None:
            self._divisor = self._context.divisor = self._divisor.clone()

    def look_up(self) -> LazyAwaitable:
        """Run the sharded module's lookups and output dists on the buffers, during a capture."""
        ids = KJTList([buffers.for_tbes() for buffers in self._buffers])
        return self._module.compute_and_output_dist(self._context, ids)

    def clear(self) -> None:
        """Fill the buffers with padding, so that no later step finds old ids in unused capacity."""
        for buffers in self._buffers:
            buffers.values.fill_(_PADDING)

    def copies(self, context: Multistreamable, received: KJTList) -> Iterator[Copy]:
        """Yield the copies that fill the buffers from an input dist's `context` and result."""
        if self._divisor is not None:
            yield self._divisor, context.divisor
        for buffers, ids in zip(self._buffers, received, strict=True):
            yield from buffers.copies(ids)


def make_static(
    module: ShardedModule,
    context: Multistreamable,
    received: KJTList,
    spec: ResultSpec,
    capacities: Sequence[int],
) -> StaticIds:
    """Allocate the inputs of a lookup that is about to be captured.

    Args:
        module: The sharded module.
        context: The context of one batch's input dist.
        received: That input dist's result.
        spec: Describes the lookup's result.
        capacities: One for each of `count_ids`, or for sequences one for each of `spec.features`.
    """
    if spec.is_jagged:
        by_key = dict(zip(spec.features, capacities, strict=True)).__getitem__
        sequences = [_SequenceBuffers(ids, list(map(by_key, ids.keys()))) for ids in received]
        context = sharded.with_sequences(context, [buffers.for_model() for buffers in sequences])
        return StaticIds(module, context, sequences)
    remaining = iter(capacities)
    bags = [
        _BagBuffers(ids, splits, list(itertools.islice(remaining, len(splits))))
        for ids, splits in zip(received, sharded.keys_per_tbe(module), strict=True)
    ]
    return StaticIds(module, context, bags)
