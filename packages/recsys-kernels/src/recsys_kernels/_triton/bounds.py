"""The bounds checks, and the kernel that starts every forward.

A fault is an out-of-range id, or an offset that needs repair. A repaired offset is the running
maximum of those given. Pooled lookups check ids as they load them, and `check_sequence_ids` checks
them for a lookup without pooling.

Kernels add faults to the module's counter, `faults`, and set the `alarm`: a flag in pinned memory
that the host reads without waiting. The process has one alarm and never frees it, so no kernel can
outlive it.
"""

import ctypes

import torch
import triton
import triton.language as tl
from torch import Tensor

from recsys_kernels._backend import Saved
from recsys_kernels._batch import Shape
from recsys_kernels._options import Rates
from recsys_kernels._triton.language import (
    Mask,
    OptionalPointer,
    Pointer,
    Scalar,
    Tile,
    follow_previous_kernel,
    larger,
)
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan
from recsys_kernels._triton.records import FIRST_KEY, RECORD, ROWS
from recsys_kernels._triton.tiles import ceil_div

_BLOCK = tl.constexpr(2048)
_REPAIR_BLOCK = tl.constexpr(512)
# Up to this many bags the offsets are one block, whose check needs no launch of its own.
ONE_PROGRAM_BAGS = _BLOCK.value - 1
_RATES = tl.constexpr(len(Rates._fields))
_BETA1 = tl.constexpr(Rates._fields.index("beta1"))
_ID_BLOCK = tl.constexpr(1024)
_MAX_ID_PROGRAMS = 2048

_alarm: Tensor | None = None
_alarm_value = ctypes.c_int64(0)


def shared_alarm() -> Tensor:
    """Return the process's alarm, which is pinned at the first call."""
    global _alarm, _alarm_value
    if _alarm is None:
        _alarm = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        _alarm_value = ctypes.c_int64.from_address(_alarm.data_ptr())
    return _alarm


def alarm_is_set() -> bool:
    """Return whether any kernel has found a fault so far. It does not wait for the device."""
    return _alarm_value.value != 0


@triton.jit
def check_ids(ids: Tile, rows: Scalar) -> tuple[Tile, Mask, Mask]:
    """Return each id's row or 0, whether it reads a row, and whether it is out of range. The
    padding id -1 reads no row, and is not out of range."""
    reads = (ids >= 0) & (ids < rows)
    return tl.where(reads, ids, 0), reads, (ids < -1) | (ids >= rows)


@triton.jit
def report_faults(faults: Pointer, alarm: Pointer, count: Scalar) -> None:
    """Add `count` to the module's counter, and set the alarm, unless it is 0."""
    if count > 0:
        tl.atomic_add(faults, count.to(tl.int64), sem="relaxed")
        tl.store(alarm, 1)


def allocate_offsets(shape: Shape, like: Tensor) -> Tensor:
    """Allocate the repaired offsets, followed by a flag for each block that needs repair."""
    return like.new_empty(shape.bags + 2 + shape.bags // _BLOCK.value, dtype=torch.int32)


def begin_forward(
    plan: Plan,
    shape: Shape,
    offsets: Tensor,
    rates: Tensor,
    step: Tensor,
    faults: Tensor,
    alarm: Tensor,
    saved: Saved,
) -> Tensor:
    """Check and repair the offsets, advance the step, and save the rates for the backward.

    Args:
        plan: The module's plan.
        shape: The batch's sizes.
        offsets: `[bags + 1]`, as the caller gave them.
        rates: The fields of `Rates`.
        step: `[1]`, advanced by one.
        faults: `[1]`, set to the number of bad offsets.
        alarm: `[1]`, set if there is any.
        saved: Its `scalars` get the rates and Adam's bias corrections. In its `keys`, if any, ids
            before the first bag get `no_key`. Its `offsets`, if any, get the result.

    Returns:
        An int32 tensor that starts with the `bags + 1` repaired offsets.
    """
    blocks = shape.bags // _BLOCK.value + 1 if shape.bags > ONE_PROGRAM_BAGS else 0
    repaired = allocate_offsets(shape, rates) if saved.offsets is None else saved.offsets
    batch, pdl = (offsets, repaired, shape.bags, shape.ids), plan.pdl
    if blocks:
        launch(_check_blocks, (blocks, 1), batch, (pdl,), warps=8, pdl=pdl)
    launch(
        _finish_check,
        (1, 1),
        (*batch, saved.scalars, saved.keys, plan.no_key, rates, step, faults, alarm),
        (blocks > 0, bool(plan.traits.momentum2), pdl),
        warps=8,
        pdl=pdl,
    )
    return repaired


@triton.jit
def _copy_block(
    offsets: Pointer, repaired: Pointer, first: Scalar, bags: Scalar, ids: Scalar
) -> Scalar:
    """Copy a block of offsets as they are, and return 1 if any needs repair."""
    at = first + tl.arange(0, _BLOCK)
    given = tl.load(offsets + at, at <= bags, ids)
    # This drops the next offset's upper half, which is checked in the lane where it is `given`.
    end = tl.load(offsets + at + 1, at < bags, ids).to(tl.int32)
    start = given.to(tl.int32)
    tl.store(repaired + at, start, at <= bags)
    bad = (given < 0) | (given > ids) | (start > end) | ((at == bags) & (start != ids))
    return tl.max(bad.to(tl.int32))


@triton.jit(do_not_specialize=["offsets", "bags", "ids"])
def _check_blocks(
    offsets: Pointer,
    repaired: Pointer,
    bags: Scalar,
    ids: Scalar,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    first = tl.program_id(0) * _BLOCK
    bad = _copy_block(offsets, repaired, first, bags, ids)
    tl.store(repaired + bags + 1 + tl.program_id(0), bad)


@triton.jit
def _repair(offsets: Pointer, repaired: Pointer, bags: Scalar, ids: Scalar) -> Scalar:
    """Repair the offsets as FBGEMM's CPU check does, and return its count of faults: one for each
    bag that changes, and one for a wrong last offset."""
    first = tl.load(offsets)
    first_is_bad = (first < 0) | (first > ids)
    count = (tl.load(offsets + bags) != ids).to(tl.int32)
    highest = 0
    for start in range(0, bags + 1, _REPAIR_BLOCK):
        at = start + tl.arange(0, _REPAIR_BLOCK)
        given = tl.load(offsets + at, at < bags, ids)
        clamped = tl.maximum(tl.minimum(given, ids), highest).to(tl.int32)
        running = tl.associative_scan(clamped, 0, larger)
        tl.store(repaired + at, running, at <= bags)
        changed = (given != running) | ((at == 1) & first_is_bad)
        count += tl.sum((changed & (at > 0) & (at <= bags)).to(tl.int32))
        highest = tl.max(running)
    return count


@triton.jit(do_not_specialize=["offsets", "step", "faults", "alarm", "bags", "ids", "no_key"])
def _finish_check(
    offsets: Pointer,
    repaired: Pointer,
    bags: Scalar,
    ids: Scalar,
    scalars: Pointer,
    keys: OptionalPointer,
    no_key: Scalar,
    rates: Pointer,
    step: Pointer,
    faults: Pointer,
    alarm: Pointer,
    BLOCKS_ARE_CHECKED: tl.constexpr,
    CORRECTS_BIAS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """In one program, repair the offsets if any is bad, and save what the backward needs."""
    follow_previous_kernel(PDL)
    bad_blocks = repaired + bags + 1
    fields = tl.arange(0, _RATES)
    given_rates = tl.load(rates + fields)
    betas = tl.load(rates + _BETA1 + tl.arange(0, 2))
    this_step = tl.load(step) + 1
    before_bags = tl.minimum(tl.maximum(tl.load(offsets), 0), ids).to(tl.int32)

    if not BLOCKS_ARE_CHECKED:
        any_bad = _copy_block(offsets, repaired, 0, bags, ids)
    else:
        any_bad = 0
        for first in range(0, bags // _BLOCK + 1, _REPAIR_BLOCK):
            block = first + tl.arange(0, _REPAIR_BLOCK)
            any_bad |= tl.max(tl.load(bad_blocks + block, block <= bags // _BLOCK, 0))
    count = 0
    tl.debug_barrier()  # Every warp has read the step, and written its offsets.
    if any_bad > 0:
        count = _repair(offsets, repaired, bags, ids)
        tl.store(alarm, 1)
    tl.store(faults, count)

    if keys is not None:
        # Ids before the first offset belong to no bag.
        before_bags = tl.where(bags == 0, ids, before_bags)
        for first in range(0, before_bags, _REPAIR_BLOCK):
            at = first + tl.arange(0, _REPAIR_BLOCK)
            tl.store(keys + at, no_key, at < before_bags)

    tl.store(step, this_step)
    tl.store(scalars + fields, given_rates)
    if CORRECTS_BIAS:
        # In float32, 1 - beta ** step keeps only four digits in the first steps.
        logs = tl.log(tl.maximum(betas.to(tl.float64), 1e-30))
        powers = tl.exp(logs * tl.maximum(this_step, 1).to(tl.float64))
        tl.store(scalars + _RATES + tl.arange(0, 2), (1 / (1 - powers)).to(tl.float32))


def check_sequence_ids(
    plan: Plan,
    shape: Shape,
    indices: Tensor,
    offsets: Tensor,
    faults: Tensor,
    alarm: Tensor,
    keys: Tensor,
) -> None:
    """Check the ids of a lookup without pooling, and write their keys.

    Like FBGEMM's V2 check, it caps its grid and counts once per program. Unlike it, it walks a
    feature's ids as one range instead of giving each bag a warp.

    Args:
        plan: The module's plan.
        shape: The batch's sizes.
        indices: `[ids]`.
        offsets: `[bags + 1]`, repaired.
        faults: `[1]`. The number of out-of-range ids is added to it.
        alarm: `[1]`, set if there is any.
        keys: `[ids]`, written. An id that reads no row gets `no_key`.
    """
    records, features = plan.all_features.records, plan.all_features.features
    programs = min(ceil_div(shape.ids, _ID_BLOCK.value), ceil_div(_MAX_ID_PROGRAMS, features))
    arguments = (records, indices, offsets, keys, faults, alarm, shape.samples, plan.no_key)
    launch(_check_ids, (programs, features), arguments, (plan.pdl,), pdl=plan.pdl)


@triton.jit(do_not_specialize=["indices", "faults", "alarm", "samples", "no_key"])
def _check_ids(
    records: Pointer,
    indices: Pointer,
    offsets: Pointer,
    keys: Pointer,
    faults: Pointer,
    alarm: Pointer,
    samples: Scalar,
    no_key: Scalar,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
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
    report_faults(faults, alarm, tl.sum(bad_ids))
