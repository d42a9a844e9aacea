"""A lookup inside a graph: its ids go into buffers of a fixed size, however many they are.

Each kernel's ids sit at the end of its buffer, and its offsets are moved up to match. The kernels
take ids before the first offset to be in no bag.
"""

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.embedding_types import KJTList
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

from recsys_pipeline._compat import kjts, nn_modules, sharded
from recsys_pipeline._contracts import is_replayable, is_replayable_hook
from recsys_pipeline._graphs.copying import Copy

_PADDING = -1


def why_outside(module: Any, context: Any) -> str | None:
    """Why the lookup must run as Python."""
    if reason := sharded.why_not_replayable(module, context):
        return reason
    if not all(map(is_replayable, sharded.kernels(module))):
        return "its tables are not on recsys_kernels.accelerate"
    is_plain = all(map(is_replayable_hook, _hooks(module)))
    return None if is_plain else "it has hooks, or is fully sharded"


def kernel_form(module: Any) -> list[Any]:
    """What a graph freezes: the hooks, where the kernels' tensors are, and whether they train."""
    kernels = sharded.kernels(module)
    tensors = [each for kernel in kernels for each in nn_modules.own_tensors(kernel)]
    return [*_hooks(module), *[(each.data_ptr(), each.requires_grad) for each in tensors]]


def _hooks(module: Any) -> list[Any]:
    return [hook for each in sharded.lookup_modules(module) for hook in nn_modules.hooks(each)]


def count_ids(module: Any, received: KJTList) -> list[int]:
    """How many ids each kernel is given."""
    counts = []
    for ids, splits in zip(received, sharded.keys_per_kernel(module), strict=True):
        by_key = ids.length_per_key()
        counts += [sum(by_key[start:end]) for start, end in _spans(splits)]
    return counts


def _spans(sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
    return itertools.pairwise(itertools.accumulate(sizes, initial=0))


@dataclass
class _Buffers:
    """The ids of one type of sharding."""

    keys: list[str]
    samples: int
    key_spans: list[tuple[int, int]]  # for each kernel, as are the next
    id_spans: list[tuple[int, int]]
    values: Tensor
    weights: Tensor | None
    lengths: Tensor

    def as_ids(self) -> KeyedJaggedTensor:
        groups = []
        for (first, last), (start, end) in zip(self.key_spans, self.id_spans, strict=True):
            lengths = self.lengths[first * self.samples : last * self.samples]
            offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
            group = KeyedJaggedTensor(
                self.keys[first:last],
                self.values[start:end],
                None if self.weights is None else self.weights[start:end],
                offsets=offsets + (end - start - offsets[-1]),
                stride=self.samples,
            )
            groups.append(group)
        return kjts.grouped(self.values, self.samples, groups)

    def copies(self, ids: KeyedJaggedTensor) -> Iterator[Copy]:
        yield self.lengths, ids.lengths()
        by_key, start = ids.length_per_key(), 0
        for (first, last), (_, end) in zip(self.key_spans, self.id_spans, strict=True):
            count = sum(by_key[first:last])
            yield self.values[end - count : end], ids.values()[start : start + count]
            if self.weights is not None:
                yield self.weights[end - count : end], ids.weights()[start : start + count]
            start += count


class StaticIds:
    def __init__(self, module: Any, context: Any, received: KJTList, sizes: Sequence[int]) -> None:
        """`sizes` is the room for each of `count_ids`."""
        self._module, self._context = module, copy.copy(context)
        if context.divisor is not None:  # of means whose rows are split among ranks
            self._context.divisor = context.divisor.clone()
        self._buffers = []
        remaining = iter(sizes)
        for ids, splits in zip(received, sharded.keys_per_kernel(module), strict=True):
            own = list(itertools.islice(remaining, len(splits)))
            weights = ids.weights_or_none()
            buffers = _Buffers(
                ids.keys(),
                ids.stride(),
                list(_spans(splits)),
                list(_spans(own)),
                ids.values().new_full((sum(own),), _PADDING),
                None if weights is None else weights.new_zeros(sum(own)),
                torch.zeros_like(ids.lengths()),
            )
            self._buffers.append(buffers)

    def look_up(self) -> Any:
        ids = KJTList([buffers.as_ids() for buffers in self._buffers])
        return self._module.compute_and_output_dist(self._context, ids)

    def clear(self) -> None:
        """So that hooks, which see the whole buffer, never see an earlier step's ids."""
        for buffers in self._buffers:
            buffers.values.fill_(_PADDING)

    def copies(self, context: Any, received: KJTList) -> Iterator[Copy]:
        if context.divisor is not None:
            yield self._context.divisor, context.divisor
        for buffers, ids in zip(self._buffers, received, strict=True):
            yield from buffers.copies(ids)
