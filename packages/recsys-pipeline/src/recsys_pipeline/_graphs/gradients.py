"""Packs a captured backward's dense gradients into buckets, and all-reduces them as DDP does."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from recsys_pipeline._compat import distributed, torch_core
from recsys_pipeline._graphs.obstacles import Obstacle, Uncapturable

# As in DDP, the first bucket is small, so that the all-reduce starts early.
_FIRST_BUCKET_BYTES = 2**20
# Packing saves the host a few microseconds, which is less than the device takes to copy this much.
_OWN_BUCKET_BYTES = 2**22
_VECTOR_BYTES = 16

_Kind = tuple[torch.dtype, dist.ProcessGroup | None]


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
        ddps: The DDPs whose averaging the graph takes over.

    Attributes:
        parameters: The parameters that got a gradient in the capture, in the buckets' order.
        buckets: The flat tensors that a replay writes the gradients to.
    """

    def __init__(self, ddps: Sequence[DistributedDataParallel]) -> None:
        self.parameters: list[Tensor] = []
        self._ddps: dict[Tensor, DistributedDataParallel] = {
            p: ddp for ddp in ddps for p in distributed.reduced_parameters(ddp)
        }
        self._layouts: list[_BucketLayout] = []
        self.buckets: list[Tensor] = []
        # The gradients that are in no bucket yet, by dtype and by the ranks that average them.
        self._waiting: dict[_Kind, dict[Tensor, Tensor]] = {}
        self._in_flight: list[dist.Work] = []
        self._arrivals: list[int] = []

    @property
    def order(self) -> int:
        """A checksum of the gradients' order of arrival. Ranks' all-reduces match if it does."""
        return zlib.crc32(repr(self._arrivals).encode())

    @contextlib.contextmanager
    def collecting(
        self, aliases: dict[Tensor, Tensor], as_they_arrive: Sequence[Tensor]
    ) -> Iterator[None]:
        """Wrap the captured backward, and move the gradients into the buckets.

        `wait` then gives their averages.

        Args:
            aliases: The leaf that replaces each parameter in the capture.
            as_they_arrive: The parameters that may be averaged during backward. The others follow
                it, since their gradients' order of arrival may differ between ranks.
        """
        with contextlib.ExitStack() as scope:
            for index, parameter in enumerate(as_they_arrive):

                def arrive(
                    alias: Tensor, index: int = index, parameter: Tensor = parameter
                ) -> None:
                    self._arrivals.append(index)
                    self._add(parameter, alias)

                scope.enter_context(aliases[parameter].register_post_accumulate_grad_hook(arrive))
            yield
        for parameter, alias in aliases.items():
            self._add(parameter, alias)
        for kind in list(self._waiting):
            self._pack(kind, self._waiting.pop(kind))

    def wait(self) -> None:
        """Have the current stream wait for the all-reduces."""
        while self._in_flight:
            self._in_flight.pop(0).wait()

    def _add(self, parameter: Tensor, alias: Tensor) -> None:
        grad, alias.grad = alias.grad, None
        if grad is None:
            return
        if grad.is_sparse:
            raise Uncapturable(Obstacle("a dense module has sparse gradients", "Pass sparse=False"))
        ddp = self._ddps.get(parameter)
        kind = grad.dtype, None if ddp is None else ddp.process_group
        if ddp is None and grad.nbytes >= _OWN_BUCKET_BYTES:
            self._pack(kind, {parameter: grad})
            return
        waiting = self._waiting.setdefault(kind, {})
        waiting[parameter] = grad
        limit = math.inf
        if ddp is not None:
            limit = ddp.bucket_bytes_cap
            limit = limit if self._in_flight else min(limit, _FIRST_BUCKET_BYTES)
        if sum(tensor.nbytes for tensor in waiting.values()) >= limit:
            self._pack(kind, self._waiting.pop(kind))

    def _pack(self, kind: _Kind, waiting: dict[Tensor, Tensor]) -> None:
        # Odd sizes go last, so that the optimizer can read the rest with wide loads.
        members = sorted(waiting.items(), key=lambda pair: pair[1].nbytes % _VECTOR_BYTES)
        self.parameters += [parameter for parameter, _ in members]
        self._layouts.append(_BucketLayout([grad for _, grad in members]))
        flat = [grad.as_strided((grad.numel(),), (1,)) for _, grad in members]
        bucket = flat[0] if len(flat) == 1 and kind[1] is None else torch.cat(flat)
        self.buckets.append(bucket)
        if (group := kind[1]) is not None:
            self._in_flight.append(
                dist.all_reduce(bucket.div_(group.size()), group=group, async_op=True)
            )

    def in_place(self) -> dict[Tensor, Tensor]:
        """Return each parameter's gradient, as the slice of a bucket that a replay writes."""
        return dict(zip(self.parameters, self.split(self.buckets), strict=True))

    def release(self) -> None:
        """Let other graphs reuse the buckets' memory, since they are copied after each replay."""
        self.buckets = list(map(torch_core.unowned_alias, self.buckets))

    def split(self, buckets: Iterable[Tensor]) -> list[Tensor]:
        """Return the gradients of `parameters`, as views of `buckets` or of copies of them."""
        return [*itertools.chain.from_iterable(map(_BucketLayout.split, self._layouts, buckets))]
