"""A batch's ids, distinct rows and out-of-range ids, counted in one launch.

A bitmap holds a bit for each key, and the id that sets a bit counts its row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import COUNTS
from recsys_kernels._batch import Shape, VariableLayout
from recsys_kernels._triton.common import Value, check_ids
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import FIRST_KEY, RECORD, ROWS, Plan
from recsys_kernels._triton.tiles import ceil_div

_COUNTS = tl.constexpr(COUNTS)
_BLOCK = tl.constexpr(1024)
_FIRST_IDS = tl.constexpr(32)
_FEATURE_BLOCK = tl.constexpr(128)
_MAX_PROGRAMS = 2048


def count_ids(
    plan: Plan, shape: Shape, layout: VariableLayout | None, indices: Tensor, offsets: Tensor
) -> Tensor:
    records = _records(plan)
    features = records.shape[0]
    # The bitmap follows the counts, so that one launch clears both.
    words = COUNTS * features + ceil_div(plan.no_key, 32)
    counts = torch.zeros(words, dtype=torch.int32, device=indices.device)
    programs = min(ceil_div(shape.ids, _BLOCK.value), ceil_div(_MAX_PROGRAMS, features))
    batch = indices, offsets, layout and layout.first_bags, shape.samples, shape.bags, shape.ids
    launch(_count_ids, (programs, features), (records, counts, *batch))
    return counts[: COUNTS * features]


def load_count_kernel(plan: Plan, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
    """Compile and load the kernel for batches like this one. An empty grid launches nothing."""
    unused = torch.empty(1, dtype=torch.int32, device=indices.device)
    batch = indices, offsets, None if shape.sizes is None else unused, 0, 0, 0
    launch(_count_ids, (0, 1), (_records(plan), unused, *batch))


def _records(plan: Plan) -> Tensor:
    """Those of all features, in order."""
    assert plan.routes[0].gather is not None
    return plan.routes[0].gather.records


@triton.jit
def _first_id(
    feature: Value, offsets: Value, first_bags: Value, samples: Value, bags: Value, ids: Value
) -> Value:
    if first_bags is None:
        bag = feature * samples
    else:
        bag = tl.load(first_bags + feature)
    return tl.minimum(tl.maximum(tl.load(offsets + bag, bag < bags, ids), 0), ids).to(tl.int32)


@triton.jit
def _mark_rows(ids: Value, rows: Value, first_key: Value, bitmap: Value) -> tuple[Value, Value]:
    """Whether each id is the first to read its row, and whether it is bad."""
    row, reads, bad = check_ids(ids, rows)
    key = first_key + row
    word, bit = bitmap + (key >> 5), (1 << (key & 31)).to(tl.int32)
    # Atomics on one address take turns, so a row that is already marked gets only a load.
    unmarked = reads & (tl.load(word, reads, 0, cache_modifier=".cg") & bit == 0)
    before = tl.atomic_or(word, bit, unmarked, sem="relaxed")
    return (unmarked & (before & bit == 0)).to(tl.int32), bad.to(tl.int32)


@triton.jit(do_not_specialize=["indices", "offsets", "samples", "bags", "ids"])
def _count_ids(
    records: Value,
    counts: Value,
    indices: Value,
    offsets: Value,
    first_bags: Value,
    samples: Value,
    bags: Value,
    ids: Value,
) -> None:
    feature = tl.program_id(1)
    rows = tl.load(records + feature * RECORD + ROWS)
    first_key = tl.load(records + feature * RECORD + FIRST_KEY)
    bitmap = counts + _COUNTS * tl.num_programs(1)
    # A running maximum, so that malformed offsets give no id to two features.
    start = 0
    for first in range(0, feature + 1, _FEATURE_BLOCK):
        earlier = tl.minimum(first + tl.arange(0, _FEATURE_BLOCK), feature)
        starts = _first_id(earlier, offsets, first_bags, samples, bags, ids)
        start = tl.maximum(start, tl.max(starts))
    start += tl.program_id(0) * _BLOCK
    end = _first_id(feature + 1, offsets, first_bags, samples, bags, ids)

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
        own = counts + _COUNTS * feature
        tl.atomic_add(own, tl.sum(present), sem="relaxed")
        tl.atomic_add(own + 1, tl.sum(new_rows), sem="relaxed")
        tl.atomic_add(own + 2, tl.sum(bad_ids), sem="relaxed")
