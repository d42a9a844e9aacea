"""The dense gradients of a captured backward: packed into buckets, and averaged as it goes on."""

import contextlib
import itertools
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_pipeline._compat import distributed, torch_core
from recsys_pipeline._graphs.recording import Uncapturable

# As in DDP, the first bucket is small, so that the all-reduce starts early.
_FIRST_BUCKET_BYTES = 2**20
_VECTOR_BYTES = 16


class _Layout:
    """Where the gradients of one bucket lie in it."""

    def __init__(self, grads: list[Tensor]) -> None:
        self._sizes = [grad.numel() for grad in grads]
        self._non_vectors = [
            (index, grad.shape, grad.stride())
            for index, grad in enumerate(grads)
            if grad.dim() != 1
        ]

    def split(self, bucket: Tensor) -> Sequence[Tensor]:
        """Return the gradients, which share the memory of `bucket`."""
        # Every replay does this. Autograd's views would take the host nearly twice as long.
        grads = bucket.unsafe_split_with_sizes(self._sizes)
        for index, shape, stride in self._non_vectors:
            grads[index].as_strided_(shape, stride)
        return grads


class Gradients:
    def __init__(self, ddp: Any) -> None:
        """It averages what `ddp` would, if that is not None."""
        self.parameters: list[Tensor] = []
        self._ddp = ddp
        self._reduced = set(distributed.reduced_parameters(ddp)) if ddp else set()
        self._layouts: list[_Layout] = []
        self._buckets: list[Tensor] = []
        self._waiting: dict[tuple[torch.dtype, bool], dict[Tensor, Tensor]] = {}
        self._in_flight: list[Any] = []
        self._arrivals: list[int] = []

    @property
    def order(self) -> int:
        """Differs between ranks whose all-reduces would not match."""
        return zlib.crc32(repr(self._arrivals).encode())

    @contextlib.contextmanager
    def collecting(self, aliases: dict[Tensor, Tensor]) -> Iterator[None]:
        """Run backward inside it. Afterwards each alias's `.grad` is a part of a bucket."""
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
        if parameter in self._reduced:
            limit = self._ddp.bucket_bytes_cap
            limit = limit if self._in_flight else min(limit, _FIRST_BUCKET_BYTES)
        if sum(each.nbytes for each in waiting.values()) >= limit:
            self._pack(kind)

    def _pack(self, kind: tuple[torch.dtype, bool]) -> None:
        # Odd sizes go last, so that the optimizer can read the rest with wide loads.
        members = sorted(self._waiting.pop(kind).items(), key=lambda m: m[1].nbytes % _VECTOR_BYTES)
        self.parameters += [parameter for parameter, _ in members]
        self._layouts.append(_Layout([grad for _, grad in members]))
        bucket = torch.cat([grad.as_strided((grad.numel(),), (1,)) for _, grad in members])
        self._buckets.append(bucket)
        _, is_reduced = kind
        if is_reduced:
            group = self._ddp.process_group
            self._in_flight.append(
                dist.all_reduce(bucket.div_(group.size()), group=group, async_op=True)
            )

    def release(self) -> None:
        """The buckets are copied after each replay, so other graphs may reuse the room."""
        self._buckets = list(map(torch_core.unowned_alias, self._buckets))

    def copy_out(self, copy: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Return the last replay's gradients for `parameters`, in new memory that the caller owns.

        `copy` returns a copy of a bucket, which it may fill in later.
        """
        return self._split(map(copy, self._buckets))

    def _split(self, buckets: Iterable[Tensor]) -> list[Tensor]:
        return [*itertools.chain.from_iterable(map(_Layout.split, self._layouts, buckets))]
