"""The start of every forward: offsets are checked and repaired, and the step advances.

Pooled lookups check ids as they load them. `check_sequence_ids` is the check that stands alone.
"""

import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import Saved
from recsys_kernels._batch import Shape
from recsys_kernels._options import Rates
from recsys_kernels._triton.common import Value, check_ids, report
from recsys_kernels._triton.plan import FIRST_KEY, RECORD, ROWS, Plan

_BLOCK = tl.constexpr(4096)
_REPAIR_BLOCK = tl.constexpr(512)
# Up to here one program checks all offsets sooner than a second launch could start.
ONE_PROGRAM_BAGS = 16_383
_RATES = tl.constexpr(len(Rates._fields))
_BETA1 = tl.constexpr(Rates._fields.index("beta1"))
_ID_BLOCK = tl.constexpr(1024)
_MAX_ID_PROGRAMS = 2048


def begin_forward(
    plan: Plan,
    shape: Shape,
    offsets: Tensor,
    rates: Tensor,
    step: Tensor,
    faults: Tensor,
    alarm: Tensor,
    saved: Saved,
) -> None:
    """Fill `saved.offsets` and `saved.scalars`, and set `faults` to the faults in the offsets."""
    verdicts = None
    if shape.bags > ONE_PROGRAM_BAGS:
        blocks = shape.bags // _BLOCK.value + 1
        verdicts = saved.offsets.new_empty(blocks)
        _check_blocks[(blocks,)](
            offsets, saved.offsets, verdicts, shape.bags, shape.ids, num_warps=8
        )
    keys = saved.keys if saved.keys.numel() else None
    _finish_check[(1,)](
        *(offsets, saved.offsets, verdicts, keys, rates, saved.scalars, step, faults, alarm),
        *(shape.bags, shape.ids, plan.no_key),
        num_warps=16,
    )


@triton.jit
def _copy_block(offsets: Value, copy: Value, first: Value, bags: Value, ids: Value) -> Value:
    """Offsets that start at 0 or more, never fall and end at `ids` are all in range."""
    at = first + tl.arange(0, _BLOCK)
    start = tl.load(offsets + at, at <= bags, ids)
    end = tl.load(offsets + at + 1, at < bags, ids)
    tl.store(copy + at, start.to(tl.int32), at <= bags)
    return ((start < 0) | (start > end) | ((at == bags) & (start != ids))).to(tl.int32)


@triton.jit(do_not_specialize=["offsets", "bags", "ids"])
def _check_blocks(offsets: Value, copy: Value, verdicts: Value, bags: Value, ids: Value) -> None:
    bad = _copy_block(offsets, copy, tl.program_id(0) * _BLOCK, bags, ids)
    tl.store(verdicts + tl.program_id(0), tl.max(bad))


@triton.jit
def _larger(a: Value, b: Value) -> Value:
    return tl.maximum(a, b)


@triton.jit
def _repair(offsets: Value, repaired: Value, bags: Value, ids: Value) -> Value:
    """The running maximum of the clamped offsets, which is what FBGEMM's CPU check arrives at.

    Returns its count too: one for each bag that changes, and one for a wrong last offset.
    """
    first = tl.load(offsets)
    first_is_bad = (first < 0) | (first > ids)
    count = (tl.load(offsets + bags) != ids).to(tl.int32)
    highest = 0
    for start in range(0, bags + 1, _REPAIR_BLOCK):
        at = start + tl.arange(0, _REPAIR_BLOCK)
        given = tl.load(offsets + at, at < bags, ids)
        clamped = tl.maximum(tl.minimum(given, ids), highest).to(tl.int32)
        running = tl.associative_scan(clamped, 0, _larger)
        tl.store(repaired + at, running, at <= bags)
        changed = (given != running) | ((at == 1) & first_is_bad)
        count += tl.sum((changed & (at > 0) & (at <= bags)).to(tl.int32))
        highest = tl.max(running)
    return count


@triton.jit(do_not_specialize=["offsets", "step", "faults", "alarm", "bags", "ids", "no_key"])
def _finish_check(
    offsets: Value,
    repaired: Value,
    verdicts: Value,
    keys: Value,
    rates: Value,
    scalars: Value,
    step: Value,
    faults: Value,
    alarm: Value,
    bags: Value,
    ids: Value,
    no_key: Value,
) -> None:
    slots = tl.arange(0, _RATES)
    given_rates = tl.load(rates + slots)
    betas = tl.load(rates + _BETA1 + tl.arange(0, 2))
    this_step = tl.load(step) + 1
    unread = tl.minimum(tl.maximum(tl.load(offsets), 0), ids).to(tl.int32)

    bad = tl.zeros([_BLOCK], tl.int32)
    if verdicts is None:
        for first in range(0, bags + 1, _BLOCK):
            bad |= _copy_block(offsets, repaired, first, bags, ids)
    else:
        for first in range(0, bags // _BLOCK + 1, _BLOCK):
            block = first + tl.arange(0, _BLOCK)
            bad |= tl.load(verdicts + block, block <= bags // _BLOCK, 0)
    count = 0
    any_bad = tl.max(bad)
    tl.debug_barrier()  # Every warp has read the step, and written its offsets.
    if any_bad > 0:
        count = _repair(offsets, repaired, bags, ids)
        tl.store(alarm, 1)
    tl.store(faults, count)

    if keys is not None:
        # Ids before the first offset belong to no bag.
        unread = tl.where(bags == 0, ids, unread)
        for first in range(0, unread, _BLOCK):
            at = first + tl.arange(0, _BLOCK)
            tl.store(keys + at, no_key, at < unread)

    tl.store(step, this_step)
    tl.store(scalars + slots, given_rates)
    # In float32, 1 - beta ** step keeps only four digits in the first steps.
    logs = tl.log(tl.maximum(betas.to(tl.float64), 1e-30))
    powers = tl.exp(logs * tl.maximum(this_step, 1).to(tl.float64))
    tl.store(scalars + _RATES + tl.arange(0, 2), (1 / (1 - powers)).to(tl.float32))


def check_sequence_ids(
    records: Tensor,
    plan: Plan,
    shape: Shape,
    indices: Tensor,
    faults: Tensor,
    alarm: Tensor,
    saved: Saved,
) -> None:
    """Check ids and write their keys. Like FBGEMM's V2 check it caps its grid and counts once per
    program, but it walks a feature's ids as one stretch, with no warp to a bag."""
    features = len(records)
    programs = min(triton.cdiv(shape.ids, _ID_BLOCK.value), triton.cdiv(_MAX_ID_PROGRAMS, features))
    _check_ids[(programs, features)](
        records, indices, saved.offsets, saved.keys, faults, alarm, shape.samples, plan.no_key
    )


@triton.jit(do_not_specialize=["indices", "faults", "alarm", "samples", "no_key"])
def _check_ids(
    records: Value,
    indices: Value,
    offsets: Value,
    keys: Value,
    faults: Value,
    alarm: Value,
    samples: Value,
    no_key: Value,
) -> None:
    feature = tl.program_id(1)
    rows = tl.load(records + feature * RECORD + ROWS)
    first_key = tl.load(records + feature * RECORD + FIRST_KEY)
    start = tl.load(offsets + feature * samples) + tl.program_id(0) * _ID_BLOCK
    end = tl.load(offsets + (feature + 1) * samples)
    bad_ids = tl.zeros([_ID_BLOCK], tl.int32)
    for first in range(start, end, tl.num_programs(0) * _ID_BLOCK):
        at = first + tl.arange(0, _ID_BLOCK)
        row, reads, bad = check_ids(tl.load(indices + at, at < end, -1), rows)
        tl.store(keys + at, tl.where(reads, first_key + row, no_key), at < end)
        bad_ids += bad.to(tl.int32)
    report(faults, alarm, tl.sum(bad_ids))
