"""Counts a batch's ids, distinct rows and out-of-range ids, for the statistics.

A bitmap has a bit for each key, and the id that sets a bit counts its row. Kernels also clear the
bitmap and copy the counts to the host: when run only once in a hundred steps, torch's `zeros` and
`to` take twice as long to launch.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import BAD_IDS, COUNTS, DISTINCT_ROWS, IDS
from recsys_kernels._batch import Shape
from recsys_kernels._triton.bounds import check_ids
from recsys_kernels._triton.language import OptionalPointer, Pointer, Scalar, Tile, set_bits
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan
from recsys_kernels._triton.records import FIRST_KEY, RECORD, ROWS, feature_ids
from recsys_kernels._triton.tiles import ceil_div

_COUNTS = tl.constexpr(COUNTS)
_IDS, _DISTINCT_ROWS, _BAD_IDS = map(tl.constexpr, (IDS, DISTINCT_ROWS, BAD_IDS))
_BLOCK = tl.constexpr(1024)
_FIRST_IDS = tl.constexpr(32)
_MAX_PROGRAMS = 2048

# Torch does not know that kernels write to these, so they are never freed, only used again.
_host_buffers: list[Tensor] = []
_unused_host_buffers: dict[tuple[int, bool], list[Tensor]] = {}


class IdCounter:
    """Counts the batches of one module, without making the host wait."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._records = plan.all_features.records
        self._features = plan.all_features.features
        self._counts = COUNTS * self._features
        self._words = self._counts + ceil_div(plan.no_key, 32)  # The bitmap follows the counts.
        self._device = device
        self._pinned = device.type == "cuda"

    def count(
        self, shape: Shape, first_bags: Tensor | None, indices: Tensor, offsets: Tensor
    ) -> Callable[[], list[int]]:
        """Start counting a batch.

        Args:
            shape: The batch's sizes.
            first_bags: `[features + 1]` for a variable batch, or None.
            indices: `[ids]`.
            offsets: `[bags + 1]`, as the caller gave them.

        Returns:
            A function that returns the `features × COUNTS` numbers. Call it once, after the
            stream has got this far.
        """
        scratch = torch.empty(self._words, dtype=torch.int32, device=self._device)
        host, block = self._take_host_buffer(), _BLOCK.value
        counting = min(ceil_div(shape.ids, block), ceil_div(_MAX_PROGRAMS, self._features))
        programs = ceil_div(self._words, block), counting, ceil_div(self._counts, block)
        self._launch(programs, scratch, host, shape, first_bags, indices, offsets)

        def read() -> list[int]:
            counts = host.tolist()
            self._give_back(host)
            return counts

        return read

    def prepare(self, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        """Pin memory, and compile and load the kernels, so that the first `count` is quick. The
        grids are empty, so the device does no work."""
        unread = torch.empty(1, dtype=torch.int32, device=self._device)
        host, first_bags = self._take_host_buffer(), None if shape.sizes is None else unread
        self._launch((0, 0, 0), unread, host, shape, first_bags, indices, offsets)
        self._give_back(host)

    def _launch(
        self,
        programs: tuple[int, int, int],
        scratch: Tensor,
        host: Tensor,
        shape: Shape,
        first_bags: Tensor | None,
        indices: Tensor,
        offsets: Tensor,
    ) -> None:
        clearing, counting, copying = programs
        batch = indices, offsets, first_bags, shape.samples, shape.bags, shape.ids
        launch(_clear, (clearing, 1), (scratch, self._words))
        launch(_count_ids, (counting, self._features), (self._records, scratch, *batch))
        launch(_copy_out, (copying, 1), (scratch, host, self._counts))

    def _take_host_buffer(self) -> Tensor:
        try:
            return _unused_host_buffers[self._counts, self._pinned].pop()
        except (KeyError, IndexError):
            host = torch.empty(
                self._counts, dtype=torch.int32, device="cpu", pin_memory=self._pinned
            )
            _host_buffers.append(host)
            return host

    def _give_back(self, host: Tensor) -> None:
        _unused_host_buffers.setdefault((self._counts, self._pinned), []).append(host)


@triton.jit(do_not_specialize=["words"])
def _clear(scratch: Pointer, words: Scalar) -> None:
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(scratch + at, 0, at < words)


@triton.jit(do_not_specialize=["host", "count"])
def _copy_out(counts: Pointer, host: Pointer, count: Scalar) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    tl.store(host + at, tl.load(counts + at, at < count), at < count)


@triton.jit
def _mark_rows(ids: Tile, rows: Scalar, first_key: Scalar, bitmap: Pointer) -> tuple[Tile, Tile]:
    """Return whether each id is the first to read its row, and whether it is out of range."""
    row, reads, bad = check_ids(ids, rows)
    reads = reads != 0  # Triton 3.9's interpreter keeps this mask as integers, and refuses them.
    return set_bits(bitmap, first_key + row, reads).to(tl.int32), bad.to(tl.int32)


@triton.jit(do_not_specialize=["indices", "offsets", "samples", "bags", "ids"])
def _count_ids(
    records: Pointer,
    counts: Pointer,
    indices: Pointer,
    offsets: Pointer,
    first_bags: OptionalPointer,
    samples: Scalar,
    bags: Scalar,
    ids: Scalar,
) -> None:
    feature = tl.program_id(1)
    rows = tl.load(records + feature * RECORD + ROWS)
    first_key = tl.load(records + feature * RECORD + FIRST_KEY)
    bitmap = counts + _COUNTS * tl.num_programs(1)
    start, end = feature_ids(feature, offsets, first_bags, samples, bags, ids)
    start += tl.program_id(0) * _BLOCK

    if start < end:
        # A few ids go first and mark the hot rows, which all ids would otherwise find unmarked.
        lanes = tl.arange(0, _BLOCK)
        few = tl.load(indices + start + lanes, (lanes < _FIRST_IDS) & (start + lanes < end), -1)
        new_rows, _ = _mark_rows(few, rows, first_key, bitmap)
        tl.debug_barrier()
        present, bad_ids = tl.zeros([_BLOCK], tl.int32), tl.zeros([_BLOCK], tl.int32)
        for first in range(start, end, tl.num_programs(0) * _BLOCK):
            block = tl.load(indices + first + lanes, first + lanes < end, -1)
            new, bad = _mark_rows(block, rows, first_key, bitmap)
            present += (block != -1).to(tl.int32)
            new_rows += new
            bad_ids += bad
        feature_counts = counts + _COUNTS * feature
        tl.atomic_add(feature_counts + _IDS, tl.sum(present), sem="relaxed")
        tl.atomic_add(feature_counts + _DISTINCT_ROWS, tl.sum(new_rows), sem="relaxed")
        tl.atomic_add(feature_counts + _BAD_IDS, tl.sum(bad_ids), sem="relaxed")
