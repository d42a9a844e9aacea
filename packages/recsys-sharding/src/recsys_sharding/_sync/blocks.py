"""Read and write the rows of many tables at once, and detect writes that torch did not see."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from recsys_sharding._adapters.tbe import ShardedTBE
from recsys_sharding._adapters.torch_core import storage_id
from recsys_sharding._all_reduce import Piece
from recsys_sharding._common.contracts import HostRows, host_rows
from recsys_sharding._row_hashes import digest, hash_rows

_HASHED_AT_ONCE = 2**25  # Bytes.
_SAMPLES_PER_TABLE = 8


@dataclass
class Block:
    """The weights, or one optimizer state, of tables that are adjacent in a TBE's buffer.

    They are viewed as a single tensor, so that one copy serves all of them.
    """

    tensor: Tensor
    tables: range  # Numbered over all TBEs.
    array: int  # 0 for the weights, 1 or 2 for an optimizer state.
    tbe: ShardedTBE
    first_table: int  # This and `first_row` are numbered within the TBE.
    first_row: int

    @property
    def is_state(self) -> bool:
        return self.array > 0

    def row_range(self, start: int, stop: int) -> Piece:
        """Return a range of the block's rows."""
        return self._piece(self.tensor[start:stop], None, start)

    def select(self, rows: Tensor) -> Piece:
        """Return the given rows, which are numbered within the block."""
        return self._piece(self.tensor, rows, 0)

    def first_column(self, rows: Tensor) -> Tensor:
        """Return a copy of the first value of each of `rows`."""
        if not len(self.tensor):  # Row-wise sharding can leave a shard with no rows.
            return self.tensor.new_zeros(len(rows))
        values = self.tensor.new_empty(len(rows), self.tensor.shape[1])
        self.select(rows).copy_to(values)
        return values[:, 0]

    def _piece(self, tensor: Tensor, rows: Tensor | None, start: int) -> Piece:
        host = host_rows(self.tbe.module)  # Not cached, since `accelerate` may be called later.
        is_row_wise_state = tensor.dim() == 1  # That stays on the device, for host tables too.
        if host is None or is_row_wise_state or not host.holds(self.first_table):
            return Piece(tensor, rows)
        first_row = self.first_row + start
        return _HostPiece(tensor, rows, host=host, array=self.array, first_row=first_row)


@dataclass(kw_only=True)
class _HostPiece(Piece):
    """Rows of a host table. They may be cached, so `tensor` is used only for its shape."""

    host: HostRows
    array: int
    first_row: int  # The TBE's number for row 0 of `tensor`.

    @property
    def is_contiguous(self) -> bool:
        return False

    def split(self, limit: int) -> Iterator[Piece]:
        first = self.first_row
        for part in super().split(limit):
            yield dataclasses.replace(self, tensor=part.tensor, rows=part.rows, first_row=first)
            first += len(part.tensor) if part.rows is None else 0

    def copy_to(self, packed: Tensor) -> None:
        self.host.read(self.array, self._rows_in_tbe(), packed)

    def copy_from(self, packed: Tensor) -> None:
        self.host.write(self.array, self._rows_in_tbe(), packed)

    def _rows_in_tbe(self) -> Tensor:
        first = self.first_row
        if self.rows is not None:
            return self.rows + first
        return torch.arange(first, first + len(self.tensor), device=self.tensor.device)


def find_blocks(tbes: list[ShardedTBE]) -> list[Block]:
    """Cover the weights and optimizer states of `tbes` with as few blocks as possible."""
    blocks: list[Block] = []
    table = 0
    for tbe in tbes:
        latest: dict[int, Block] = {}
        row = 0
        for table_in_tbe, views in enumerate(tbe.tensors()):
            for array, view in enumerate(views):
                if (block := latest.get(array)) and _are_adjacent(block.tensor, view):
                    shape = (len(block.tensor) + len(view), *view.shape[1:])
                    block.tensor = block.tensor.as_strided(shape, view.stride())
                    block.tables = range(block.tables.start, table + 1)
                else:
                    # Writes through .data are hidden from autograd, as the TBE's own are.
                    block = Block(view.data, range(table, table + 1), array, tbe, table_in_tbe, row)
                    blocks.append(block)
                    latest[array] = block
            table, row = table + 1, row + len(views[0])
    return blocks


def _are_adjacent(earlier: Tensor, later: Tensor) -> bool:
    return bool(
        storage_id(earlier) == storage_id(later)
        and earlier.shape[1:] == later.shape[1:]
        and earlier.storage_offset() + earlier.numel() == later.storage_offset()
    )


def checksums(pieces: Sequence[Piece], device: torch.device) -> Tensor:
    """Return an int64 checksum of each piece's bits, computed on `device`."""
    totals = torch.zeros(len(pieces), dtype=torch.int64, device=device)
    for total, piece in zip(totals, pieces, strict=True):
        start = 0
        for part in piece.split(_HASHED_AT_ONCE) if piece.numel else ():
            values = part.tensor
            if not part.is_contiguous:
                part.copy_to(values := torch.empty(part.shape, dtype=values.dtype, device=device))
            rows = torch.arange(start, start := start + len(values), device=device)
            total.add_(digest(hash_rows(values.to(device)), rows))
    return totals


class SpotCheck:
    """Detects tables that were overwritten without torch's knowledge, as through `weight.data`.

    It samples one value in a few rows of each table, and looks for changes in untouched rows.
    """

    def __init__(self, weights: list[Block], row_offsets: list[int], device: torch.device) -> None:
        """`weights` must cover every table, in order."""
        self._rows_by_block: list[tuple[Block, Tensor]] = []
        all_rows = []
        for block in weights:
            rows = [
                row_offsets[t] + (row_offsets[t + 1] - row_offsets[t]) * i // _SAMPLES_PER_TABLE
                for t in block.tables
                for i in range(_SAMPLES_PER_TABLE)
            ]
            all_rows += rows
            in_block = torch.tensor(rows, device=device) - row_offsets[block.tables.start]
            self._rows_by_block.append((block, in_block.clamp_(max=len(block.tensor) - 1)))
        self._rows = torch.tensor(all_rows, device=device)
        self.reset()

    def reset(self) -> None:
        """Drop any queued check, and take new samples."""
        self._queued: tuple[Tensor, torch.cuda.Event] | None = None
        self.sample()

    def sample(self) -> None:
        """Record the values that later checks compare with."""
        self._samples = self._read()

    def overwritten(self, touched_rows: Tensor) -> Tensor:
        """Return a flag for each table: whether it changed outside the ascending `touched_rows`."""
        before = torch.searchsorted(touched_rows, self._rows)
        untouched = before == torch.searchsorted(touched_rows, self._rows, right=True)
        return ((self._read() != self._samples) & untouched).view(-1, _SAMPLES_PER_TABLE).any(1)

    def queue_check(self, touched_rows: Tensor) -> None:
        """Queue `overwritten` on the current stream, for the next sync to collect."""
        self._queued = self.overwritten(touched_rows), torch.cuda.current_stream().record_event()

    def take_queued_result(self) -> Tensor | None:
        """Return the flags of the queued check, if any, ready for use on the current stream."""
        if self._queued is None:
            return None
        (overwritten, ready), self._queued = self._queued, None
        ready.wait()
        overwritten.record_stream(torch.cuda.current_stream())
        return overwritten

    def _read(self) -> Tensor:
        return torch.cat([block.first_column(rows) for block, rows in self._rows_by_block])
