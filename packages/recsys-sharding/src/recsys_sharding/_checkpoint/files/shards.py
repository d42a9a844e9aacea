"""The shards of a state dict that this rank writes, and the record of which of their rows changed.

The record compares a hash of each row with an earlier one. So it sees a change whatever made it,
and costs a training step nothing.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.metadata import Metadata

from recsys_sharding._adapters.dcp import flatten_state_dict, local_shards
from recsys_sharding._checkpoint.files.format import StateDict
from recsys_sharding._object_collectives import failing_together, gather_on_first_rank, scatter
from recsys_sharding._row_hashes import MAX_ROW_BYTES, digest, hash_rows

# A patch's archive takes 2 KB, so a smaller shard is always written in full.
TRACKED_BYTES = 4 << 10
_COMPARED_AT_ONCE = 2**16


class Shard(NamedTuple):
    """A rank's part of a tensor, which lies at `offsets` in the full one."""

    key: str
    offsets: tuple[int, ...]
    data: Tensor

    @property
    def name(self) -> str:
        """Identifies the shard between saves."""
        return f"{self.key} {list(self.offsets)} {list(self.data.shape)} {self.data.dtype}"

    @property
    def row_bytes(self) -> int:
        return self.data.nbytes // max(len(self.data), 1)

    @property
    def is_tracked(self) -> bool:
        """Whether an incremental save looks for its changed rows."""
        data = self.data
        has_rows = data.layout == torch.strided and not data.is_quantized and data.dim() > 0
        return has_rows and data.nbytes >= TRACKED_BYTES and 0 < self.row_bytes <= MAX_ROW_BYTES


class Assignment(NamedTuple):
    """What this rank writes of a state dict."""

    shards: list[Shard]
    values: dict[str, bytes]  # The `torch.save` of each that is not a tensor, by key.
    metadata: Metadata | None  # On the first rank: an index of all keys, shapes and dtypes.


def assign_shards(state: StateDict) -> Assignment:
    """Give each shard and value to one rank that has it, with DCP's planner. Collective."""
    is_first, planner, index = dist.get_rank() == 0, DefaultSavePlanner(), None
    with failing_together():
        planner.set_up_planner(state, is_coordinator=is_first)
        plan = planner.create_local_plan()
    plans = gather_on_first_rank(plan)
    with failing_together():
        if is_first:
            plans, index = planner.create_global_plan(plans)
    plan, own = scatter(plans, source=0), Assignment([], {}, index)
    with failing_together():
        for item in plan.items:
            data, key = planner.resolve_data(item), item.index.fqn
            if isinstance(data, Tensor):
                own.shards.append(Shard(key, tuple(item.index.offset or ()), data.detach()))
            else:
                own.values[key] = data.getvalue()
        wait_for_host_tables()
    return own


def all_local_shards(state: StateDict) -> list[Shard]:
    """Return every shard that this rank has, whichever rank would write it."""
    tensors = [(k, v) for k, v in flatten_state_dict(state)[0].items() if isinstance(v, Tensor)]
    wait_for_host_tables()
    return [Shard(k, tuple(at), data) for k, v in tensors for at, data in local_shards(v)]


def wait_for_host_tables() -> None:
    """Wait for the GPU, whose kernels may still be using tables in host memory."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()


class Change(NamedTuple):
    """How a shard differs from the record. Its tensors are on the CPU."""

    rows: Tensor | None  # Those that changed, ascending. None if the record lacks the shard.
    hashes: Tensor  # Of those rows, or else of all.
    old_digest: int | None  # Of all the shard's rows, as the record has them.
    digest: int


class RowRecord:
    """A hash of each row of some shards, as they were last written. It is in host memory."""

    def __init__(self) -> None:
        self._shards: dict[str, tuple[Tensor, int]] = {}  # Hashes and their digest, by name.

    def compare(self, shards: Iterable[Shard]) -> dict[str, Change]:
        """Read the shards, and return their changes by name. The record stays as it is."""
        return {shard.name: self._compare(shard) for shard in shards}

    def accept(self, changes: dict[str, Change]) -> None:
        """Record the result of `compare` once it is written, and forget all other shards."""
        known, self._shards = self._shards, {}
        for name, (rows, hashes, _, new_digest) in changes.items():
            if rows is not None:
                hashes = known[name][0].data.index_copy_(0, rows, hashes)
            self._shards[name] = hashes, new_digest

    def _compare(self, shard: Shard) -> Change:
        if shard.name not in self._shards:
            with torch.inference_mode(False):
                hashes = torch.empty(len(shard.data), dtype=torch.int64, device="cpu")
            total = 0
            for start, part in _hashes_in_parts(shard.data):
                hashes[start : start + len(part)] = part
                rows = torch.arange(start, start + len(part), device=part.device)
                total += int(digest(part, rows))
            return Change(None, hashes, None, total % 2**64)
        (old, old_digest), found = self._shards[shard.name], []
        for start, part in _hashes_in_parts(shard.data):
            rows = ((part := part.cpu()) != old[start : start + len(part)]).nonzero().view(-1)
            found.append((rows + start, part[rows]))
        rows, hashes = map(torch.cat, zip(*found, strict=True))
        total = old_digest + int(digest(hashes, rows)) - int(digest(old[rows], rows))
        return Change(rows, hashes, old_digest, total % 2**64)


def _hashes_in_parts(tensor: Tensor) -> Iterable[tuple[int, Tensor]]:
    """Yield the number of a row, and the hashes from it on."""
    size = _COMPARED_AT_ONCE * (16 if tensor.is_cuda else 1)
    for start in range(0, len(tensor), size):
        yield start, hash_rows(tensor[start : start + size])
