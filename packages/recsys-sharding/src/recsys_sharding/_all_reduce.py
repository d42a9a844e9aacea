"""All-reduce many tensors, or selected rows of them, in few collectives and bounded memory."""

import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from recsys_sharding._adapters import torch_core
from recsys_sharding._adapters.torch_core import AllReduceHook, ReduceOp

SCRATCH_BYTES = 64 * 2**20
# NCCL reduces a list of tensors in one launch, so only small ones are worth packing.
_NCCL_IN_PLACE_BYTES = 2**20


def all_reduce_coalesced(
    tensors: Iterable[Tensor],
    group: dist.ProcessGroup | None = None,
    op: ReduceOp = dist.ReduceOp.SUM,
    *,
    scratch_bytes: int = SCRATCH_BYTES,
    all_reduce_hook: AllReduceHook | None = None,
) -> None:
    """All-reduce each tensor in place, and return when the results are ready. Collective.

    Args:
        tensors: dense tensors. Every rank passes the same shapes, dtypes and strides, in the same
            order.
        group: the ranks to reduce over. The default is all of them.
        op: the reduction. `AVG` needs floating-point or complex tensors.
        scratch_bytes: the most memory to use for packing tensors of one dtype into one collective.
        all_reduce_hook: `hook(group, tensors)` replaces the collective, and with it `op`.

    Raises:
        TypeError: a tensor is sparse or cannot hold an average, or the hook takes other arguments.
        ValueError: `scratch_bytes` is under 16, or this process is not in `group`.
    """
    if isinstance(tensors, Tensor):
        raise TypeError("tensors must be a list of tensors, not one tensor")
    if not isinstance(scratch_bytes, int) or scratch_bytes < 16:
        raise ValueError(f"scratch_bytes must be an integer of 16 or more, not {scratch_bytes!r}")
    check_hook(all_reduce_hook)
    distinct = {}
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            raise TypeError(f"tensors[{index}] is not a dense tensor")
        if op == dist.ReduceOp.AVG and not (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"tensors[{index}] is {tensor.dtype}, which cannot hold an average")
        # A tensor that is listed twice must not be summed twice.
        key = (tensor.device, tensor.dtype, tensor.data_ptr(), tensor.shape, tensor.stride())
        distinct[key] = tensor.detach()
    group = dist.group.WORLD if group is None else group
    if group is None or dist.get_rank(group) < 0:
        raise ValueError("this process is in no such group; call init_process_group first")
    pieces = [
        Piece(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        for tensor in distinct.values()
    ]
    reduce_pieces(pieces, group, op, all_reduce_hook, scratch_bytes)
    for device in {tensor.device for tensor in distinct.values() if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def check_hook(hook: AllReduceHook | None) -> None:
    """Raise TypeError unless `hook` is None or can be called as `hook(group, tensors)`."""
    if hook is None:
        return
    try:
        inspect.signature(hook).bind("group", "tensors")
    except TypeError as error:
        raise TypeError(f"an all-reduce hook is called as hook(group, tensors): {error}") from None
    except ValueError:  # Compiled functions may have no signature to check.
        pass


@dataclass
class Piece:
    """A tensor to reduce: all of it, or only the given distinct rows."""

    tensor: Tensor
    rows: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        if self.rows is None:
            return self.tensor.shape
        return (self.rows.numel(), *self.tensor.shape[1:])

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    @property
    def nbytes(self) -> int:
        return self.numel * self.tensor.element_size()

    @property
    def is_contiguous(self) -> bool:
        return self.rows is None and self.tensor.is_contiguous()

    def split(self, limit: int) -> Iterator["Piece"]:
        """Yield parts of at most `limit` bytes. A selected row is never split."""
        if self.nbytes <= limit:
            yield self
            return
        rows_per_part = limit // (self.nbytes // self.shape[0])
        if self.rows is not None:
            yield from (Piece(self.tensor, rows) for rows in self.rows.split(rows_per_part or 1))
        elif rows_per_part:
            yield from map(Piece, self.tensor.split(rows_per_part))
        else:
            for row in self.tensor:
                yield from Piece(row).split(limit)

    def copy_to(self, packed: Tensor) -> None:
        """Copy the piece into `packed`, a contiguous tensor of its `shape`."""
        if self.rows is None:
            packed.copy_(self.tensor)
        else:
            torch.index_select(self.tensor, 0, self.rows, out=packed)

    def copy_from(self, packed: Tensor) -> None:
        if self.rows is None:
            self.tensor.copy_(packed)
        elif self.tensor.is_cuda:
            self.tensor.index_copy_(0, self.rows, packed)
        else:  # This is several times faster than index_copy_ on a CPU.
            self.tensor[self.rows] = packed


def reduce_pieces(
    pieces: list[Piece],
    group: dist.ProcessGroup,
    op: ReduceOp,
    hook: AllReduceHook | None,
    scratch_bytes: int = SCRATCH_BYTES,
) -> None:
    """All-reduce in place. On CUDA, later work on the current stream sees the results."""
    by_kind: dict[tuple[torch.device, torch.dtype], list[Piece]] = {}
    for piece in pieces:
        if piece.numel:
            by_kind.setdefault((piece.tensor.device, piece.tensor.dtype), []).append(piece)
    for (device, _), same_kind in by_kind.items():
        nccl = torch_core.uses_nccl(group, device)
        large = min(scratch_bytes, _NCCL_IN_PLACE_BYTES) if nccl else scratch_bytes
        in_place: list[Tensor] = []
        to_pack: list[Piece] = []
        for piece in same_kind:
            if piece.is_contiguous and piece.nbytes >= large:
                in_place.append(piece.tensor)
            else:
                to_pack.extend(piece.split(scratch_bytes))
        buckets = _fill_buckets(to_pack, scratch_bytes)
        in_place += [bucket[0].tensor for bucket in buckets if _needs_no_copy(bucket)]
        if in_place:
            _reduce(in_place, group, op, hook)
        _reduce_packed([b for b in buckets if not _needs_no_copy(b)], group, op, hook)


def _fill_buckets(pieces: list[Piece], limit: int) -> list[list[Piece]]:
    buckets: list[list[Piece]] = []
    capacity = 0
    for piece in pieces:
        if piece.nbytes > capacity:
            buckets.append([])
            capacity = limit
        buckets[-1].append(piece)
        capacity -= piece.nbytes
    return buckets


def _needs_no_copy(bucket: list[Piece]) -> bool:
    return len(bucket) == 1 and bucket[0].is_contiguous


def _reduce_packed(
    buckets: list[list[Piece]], group: dist.ProcessGroup, op: ReduceOp, hook: AllReduceHook | None
) -> None:
    if not buckets:
        return
    sizes = [[piece.numel for piece in bucket] for bucket in buckets]
    scratch = buckets[0][0].tensor.new_empty(max(map(sum, sizes)))
    for bucket, numels in zip(buckets, sizes, strict=True):
        packed = scratch[: sum(numels)]
        slots = [
            (piece, slot.view(piece.shape))
            for piece, slot in zip(bucket, packed.split(numels), strict=True)
        ]
        for piece, slot in slots:
            piece.copy_to(slot)
        _reduce([packed], group, op, hook)
        for piece, slot in slots:
            piece.copy_from(slot)


def _reduce(
    tensors: list[Tensor], group: dist.ProcessGroup, op: ReduceOp, hook: AllReduceHook | None
) -> None:
    if hook is not None:
        started = hook(group, tensors)
        for work in started if isinstance(started, list | tuple) else [started]:
            if isinstance(work, dist.Work | torch.Future):
                work.wait()
    elif len(tensors) > 1 and torch_core.uses_nccl(group, tensors[0].device):
        torch_core.all_reduce_together(tensors, group, op)
    else:  # Gloo's coalesced call would copy the entire list into one buffer.
        for tensor in tensors:
            dist.all_reduce(tensor, op, group)
