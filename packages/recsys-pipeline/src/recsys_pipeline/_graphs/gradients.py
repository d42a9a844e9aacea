"""Packs a captured backward's dense gradients into buckets, and all-reduces them as DDP does."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from recsys_pipeline._compat import distributed, torch_core
from recsys_pipeline._graphs.recording import Uncapturable

# As in DDP, the first bucket is small, so that the all-reduce starts early.
_FIRST_BUCKET_BYTES = 2**20
_VECTOR_BYTES = 16


class _BucketLayout:
    """The sizes, shapes and strides of `grads`, which lie end to end in one bucket."""

    def __init__(self, grads: list[Tensor]) -> None:
        self._sizes = [grad.numel() for grad in grads]
        self._non_vectors = [
            (index, grad.shape, grad.stride())
            for index, grad in enumerate(grads)
            if grad.dim() != 1
        ]

    def split(self, bucket: Tensor) -> Sequence[Tensor]:
        """Return the gradients, which share the memory of `bucket`."""
        # Every replay does this, and autograd's views would cost the host much more.
        grads = bucket.unsafe_split_with_sizes(self._sizes)
        for index, shape, stride in self._non_vectors:
            grads[index].as_strided_(shape, stride)
        return grads


class GradientBuckets:
    """The dense gradients of one graph.

    Args:
        ddp: The DDP whose averaging the graph takes over, or None to average nothing.

    Attributes:
        parameters: The parameters that got a gradient in the capture, in the buckets' order.
    """

    def __init__(self, ddp: DistributedDataParallel | None) -> None:
        self.parameters: list[Tensor] = []
        self._ddp = ddp
        self._reduced = set(distributed.reduced_parameters(ddp)) if ddp else set()
        self._layouts: list[_BucketLayout] = []
        self._buckets: list[Tensor] = []
        # The gradients that are in no bucket yet, by dtype and by whether they are averaged.
        self._waiting: dict[tuple[torch.dtype, bool], dict[Tensor, Tensor]] = {}
        self._in_flight: list[dist.Work] = []
        self._arrivals: list[int] = []

    @property
    def order(self) -> int:
        """A checksum of the gradients' order of arrival. Ranks' all-reduces match if it does."""
        return zlib.crc32(repr(self._arrivals).encode())

    @contextlib.contextmanager
    def collecting(self, aliases: dict[Tensor, Tensor]) -> Iterator[None]:
        """Wrap the captured backward. Afterwards each alias's `.grad` is a slice of a bucket.

        `aliases` maps each dense parameter to the leaf that replaces it in the capture.
        """
        with contextlib.ExitStack() as hooks:
            for index, (parameter, alias) in enumerate(aliases.items()):

                def arrive(
                    alias: Tensor, index: int = index, parameter: Tensor = parameter
                ) -> None:
                    self._arrivals.append(index)
                    self._add(parameter, alias)

                hooks.enter_context(alias.register_post_accumulate_grad_hook(arrive))
            try:
                yield
                for kind in list(self._waiting):
                    self._pack(kind)
            finally:
                while self._in_flight:
                    self._in_flight.pop(0).wait()
        for parameter, grad in zip(self.parameters, self._split(self._buckets), strict=True):
            aliases[parameter].grad = grad

    def _add(self, parameter: Tensor, alias: Tensor) -> None:
        grad, alias.grad = alias.grad, None
        if grad is None:
            return
        if grad.is_sparse:
            raise Uncapturable("a dense module has sparse gradients")
        kind = grad.dtype, parameter in self._reduced
        waiting = self._waiting.setdefault(kind, {})
        waiting[parameter] = grad
        limit = math.inf
        if self._ddp is not None and parameter in self._reduced:
            limit = self._ddp.bucket_bytes_cap
            limit = limit if self._in_flight else min(limit, _FIRST_BUCKET_BYTES)
        if sum(tensor.nbytes for tensor in waiting.values()) >= limit:
            self._pack(kind)

    def _pack(self, kind: tuple[torch.dtype, bool]) -> None:
        waiting = self._waiting.pop(kind)
        # Odd sizes go last, so that the optimizer can read the rest with wide loads.
        members = sorted(waiting.items(), key=lambda pair: pair[1].nbytes % _VECTOR_BYTES)
        self.parameters += [parameter for parameter, _ in members]
        self._layouts.append(_BucketLayout([grad for _, grad in members]))
        bucket = torch.cat([grad.as_strided((grad.numel(),), (1,)) for _, grad in members])
        self._buckets.append(bucket)
        _, is_reduced = kind
        if self._ddp is not None and is_reduced:
            group = self._ddp.process_group
            self._in_flight.append(
                dist.all_reduce(bucket.div_(group.size()), group=group, async_op=True)
            )

    def release(self) -> None:
        """Let other graphs reuse the buckets' memory, since they are copied after each replay."""
        self._buckets = list(map(torch_core.unowned_alias, self._buckets))

    def copy_out(self, copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Return the last replay's gradients for `parameters`, in new memory that the caller owns.

        `copy` returns a copy of a bucket, which it may fill in later.
        """
        return self._split(map(copy, self._buckets))

    def _split(self, buckets: Iterable[Tensor]) -> list[Tensor]:
        return [*itertools.chain.from_iterable(map(_BucketLayout.split, self._layouts, buckets))]
