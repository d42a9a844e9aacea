"""The rows that a batch wants: those with a slot are marked as in use, and the rest collected."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import LOOKUPS
from recsys_kernels._batch import Shape
from recsys_kernels._triton.addresses import ELEMENT_BASE, PAGE, PAGE_DIM
from recsys_kernels._triton.bounds import check_ids
from recsys_kernels._triton.host.key_sets import KeySet, add_keys
from recsys_kernels._triton.host.ledger import Ledger, age_of, new_history, next_batch, tally
from recsys_kernels._triton.language import Mask, OptionalPointer, Pointer, Scalar, Tile
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import MEMORY_SHIFT
from recsys_kernels._triton.records import FEATURE, FIRST_KEY, RECORD, ROWS, feature_ids
from recsys_kernels._triton.tiles import ceil_div

_LOOKUPS = tl.constexpr(LOOKUPS)
_BLOCK = tl.constexpr(1024)
_MAX_PROGRAMS = 8192


class Ids(NamedTuple):
    shape: Shape
    indices: Tensor
    offsets: Tensor  # They need not have been repaired.
    first_bags: Tensor | None  # Of a variable batch's features.


def want_ids(records: Tensor, ids: Ids, is_ahead: bool, ledger: Ledger, missing: KeySet) -> None:
    """`records` are of the features to read."""
    shape = ids.shape
    programs = min(ceil_div(shape.ids, _BLOCK.value), ceil_div(_MAX_PROGRAMS, len(records)))
    batch = ids.indices, ids.offsets, ids.first_bags, shape.samples, shape.bags, shape.ids
    launch(_want_ids, (programs, len(records)), (records, ledger, missing, *batch, int(is_ahead)))


def want_keys(keys: Tensor, location: int, ledger: Ledger, missing: KeySet) -> None:
    """Keys of tables in another `location` are passed over."""
    arguments = keys, ledger, missing, len(keys), int(location)
    launch(_want_keys, (ceil_div(len(keys), _BLOCK.value), 1), arguments)


@triton.jit
def _want(ledger: Ledger, missing: KeySet, key: Tile, live: Mask) -> None:
    place = tl.load(ledger.places + key, live, -1)
    add_keys(missing, key, live & (place < 0))
    batch, histories = next_batch(ledger), ledger.histories + (place >> 1)
    history = tl.load(histories, place >= 0, 0, cache_modifier=".cg")
    # All ids of a row that find it unmarked write the same.
    is_unmarked = (place >= 0) & (age_of(history, batch) > 0)
    tl.store(histories, new_history(ledger, key, batch, history), is_unmarked)


@triton.jit(do_not_specialize=["indices", "offsets", "samples", "bags", "ids", "is_ahead"])
def _want_ids(
    records: Pointer,
    ledger: Ledger,
    missing: KeySet,
    indices: Pointer,
    offsets: Pointer,
    first_bags: OptionalPointer,
    samples: Scalar,
    bags: Scalar,
    ids: Scalar,
    is_ahead: Scalar,
) -> None:
    record = records + tl.program_id(1) * RECORD
    feature, rows = tl.load(record + FEATURE).to(tl.int32), tl.load(record + ROWS)
    start, end = feature_ids(feature, offsets, first_bags, samples, bags, ids)
    for first in range(start + tl.program_id(0) * _BLOCK, end, tl.num_programs(0) * _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        row, reads, _ = check_ids(tl.load(indices + at, at < end, -1), rows)
        key, live = tl.load(record + FIRST_KEY) + row, reads != 0
        _want(ledger, missing, key, live)
        if is_ahead == 0:
            tally(ledger, key, live, _LOOKUPS)


@triton.jit(do_not_specialize=["count", "location"])
def _want_keys(
    keys: Pointer, ledger: Ledger, missing: KeySet, count: Scalar, location: Scalar
) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    key = tl.load(keys + at, at < count, ledger.no_key).to(tl.int64)
    page, live = ledger.page_table + (key >> ledger.page_shift) * PAGE, key < ledger.no_key
    home = tl.load(page + ELEMENT_BASE, live, 0) + key * tl.load(page + PAGE_DIM, live, 0)
    _want(ledger, missing, key, home >> MEMORY_SHIFT == location)
