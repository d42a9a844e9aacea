"""The dense gradients of a captured backward: packed into buckets, and averaged as it goes on."""

import contextlib
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_pipeline._compat import ddp as ddp_parts
from recsys_pipeline._compat import torch_core
from recsys_pipeline._graphs.copying import Copy
from recsys_pipeline._graphs.recording import Uncapturable

# As in DDP, the first bucket is small, so that the all-reduce starts early.
_FIRST_BUCKET_BYTES = 2**20
_VECTOR_BYTES = 16


class _Place(NamedTuple):
    bucket: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


class _Given:
    """A copy of the buckets, and the parts of it that were handed out as `.grad`."""

    def __init__(self, buckets: list[Tensor], grads: list[Tensor]) -> None:
        self.buckets, self.grads = buckets, grads
        self._storages = [each.untyped_storage() for each in buckets]
        self._own_uses = self._uses()

    def is_kept(self) -> bool:
        return self._uses() != self._own_uses

    def _uses(self) -> list[int]:
        places = map(Tensor.data_ptr, self.grads)  # `grad.data = ...` moves one
        users = map(torch_core.storage_users, self._storages)
        return [*torch_core.tensor_users(self.grads), *users, *places]


class Gradients:
    def __init__(self, ddp: Any) -> None:
        """It averages what `ddp` would, if that is not None."""
        self.parameters: list[Tensor] = []
        self._ddp = ddp
        self._reduced = set(ddp_parts.reduced_parameters(ddp)) if ddp else set()
        self._places: list[_Place] = []
        self._buckets: list[Tensor] = []
        self._waiting: dict[tuple[torch.dtype, bool], dict[Tensor, Tensor]] = {}
        self._in_flight: list[Any] = []
        self._arrivals: list[int] = []
        self._given: _Given | None = None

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
        for parameter, grad in zip(self.parameters, self._views(self._buckets), strict=True):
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
        offset = 0
        for parameter, grad in members:
            self.parameters.append(parameter)
            self._places.append(_Place(len(self._buckets), grad.shape, grad.stride(), offset))
            offset += grad.numel()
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

    def take(self, copies: list[Copy]) -> list[Tensor]:
        """The last replay's gradients for `parameters`, once `copies` are made.

        The caller may keep them. If it kept none, the last step's tensors serve again.
        """
        if self._given is None or self._given.is_kept():
            buckets = list(map(torch.empty_like, self._buckets))
            self._given = _Given(buckets, self._views(buckets))
        copies += zip(self._given.buckets, self._buckets, strict=True)
        return list(self._given.grads)

    def forget_given(self) -> None:
        self._given = None

    def _views(self, buckets: list[Tensor]) -> list[Tensor]:
        return [buckets[bucket].as_strided(*place) for bucket, *place in self._places]  # type: ignore[arg-type]
