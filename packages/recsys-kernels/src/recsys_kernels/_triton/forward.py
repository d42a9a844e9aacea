"""The forward: `pool` sums bags of rows, and `copy_rows` looks rows up without pooling.

In `pool`, one warp sums several bags of one feature, and checks ids as it loads them. The words:

- A *group* is the bags whose rows one load of the warp covers. Narrow rows make larger groups.
- A long bag's ids are dealt in turn to its *pieces*, which are side by side in a group.
- A *strip* is up to 128 columns of a wide row. Different programs sum different strips.
- The *depth* is how many loads of each bag are in flight.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_wait

from recsys_kernels._backend import Saved
from recsys_kernels._batch import Shape
from recsys_kernels._triton import tiles
from recsys_kernels._triton.addresses import (
    WEIGHTS,
    TableTensors,
    is_on_host,
    locate,
    offset_of,
    slots_of,
)
from recsys_kernels._triton.bounds import check_ids, report_faults
from recsys_kernels._triton.language import (
    OptionalPointer,
    Pointer,
    Scalar,
    Tile,
    Unrolled,
    aligned,
    column_of,
    follow_previous_kernel,
    outlast_previous_kernel,
    round_down,
    tile_columns,
)
from recsys_kernels._triton.launch import launch
from recsys_kernels._triton.plan import Plan, PoolPass
from recsys_kernels._triton.records import (
    COLUMN,
    FEATURE,
    FIRST_ELEMENT,
    FIRST_KEY,
    RECORD,
    ROWS,
    STRIP,
    feature_bags,
    feature_dim,
)
from recsys_kernels._triton.variable_batch import VariableLayout

_SHORT_DEPTH = tl.constexpr(tiles.SHORT_BAG_DEPTH)
# The tile of `copy_rows`.
_COPY_ELEMENTS = 4096
_WIDEST_COPY = 256
_log2 = triton.constexpr_function(tiles.log2)
_long_depth = triton.constexpr_function(tiles.long_bag_depth)
_most_groups = triton.constexpr_function(tiles.most_groups)
_rows_per_load = triton.constexpr_function(tiles.rows_per_load)


def pool(
    plan: Plan,
    pool_pass: PoolPass,
    shape: Shape,
    layout: VariableLayout | None,
    tables: TableTensors,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    faults: Tensor,
    alarm: Tensor,
    output: Tensor,
    saved: Saved,
) -> None:
    """Pool the strips of one pass, and write their part of the output.

    Args:
        plan: The module's plan.
        pool_pass: The width classes to cover, and their strips.
        shape: The batch's sizes.
        layout: Where the bags of a variable batch are, or None.
        tables: The module's tensors.
        indices: `[ids]`.
        offsets: `[bags + 1]`, repaired.
        per_sample_weights: `[ids]`, or None.
        faults: `[1]`. The number of out-of-range ids is added to it.
        alarm: `[1]`, set if there is any.
        output: `[samples, sum of widths]`, or flat for a variable batch.
        saved: Its keys, sources and shares are written for these features, unless they are None.
    """
    strips, bag_length = len(pool_pass.strips), shape.ids // shape.bags
    most_pieces = tiles.most_pieces(shape.samples * strips, bag_length)
    # The grid suits the widest class. Narrower ones take more bags a program, and leave some idle.
    align = plan.traits.align
    group = tiles.rows_per_load(pool_pass.widths[-1], align)
    pieces = min(group, most_pieces)
    bags_per_group = group // pieces
    groups = tiles.forward_groups(
        shape.samples * strips, bags_per_group, bag_length // pieces, align
    )
    blocks = tiles.ceil_div(shape.samples, groups * bags_per_group)
    # Neighbouring programs either write neighbouring columns, or read one table.
    strips_inner = bag_length <= tiles.OUTPUT_BOUND_BAG
    grid = (int(strips_inner), strips if strips_inner else blocks, groups, most_pieces)

    rows = tables.weights, tables.slot_map, tables.memories
    inputs = (pool_pass.strips, *rows, indices, offsets, per_sample_weights, shape.samples)
    outputs = (output, shape.output[-1], *(layout or (None, None)), faults, alarm)
    for_backward = (saved.keys, plan.no_key, saved.sources, saved.shares, plan.share_shift)
    overlap = plan.pdl, pool_pass.joins, pool_pass.leads
    launch(
        _pool,
        (blocks * strips, 1),
        (*inputs, *outputs, *for_backward, *grid),
        (plan.traits, plan.no_key >= 2**31, pool_pass.widths, pool_pass.has_later_strips, *overlap),
        warps=1,
        pdl=plan.pdl,
        registers=pool_pass.registers,
    )


class _TableSlots(NamedTuple):
    """Where a host table's cached rows are. In a module with no host table these are zeros."""

    slot_map: Pointer  # From its row 0 on.
    are_used: Scalar
    first: Scalar  # The first slot's offset from the table's first element.
    width: Scalar


class _Table(NamedTuple):
    weights: Pointer
    rows: Scalar
    dim: Scalar
    first_key: Scalar
    no_key: Scalar
    slots: _TableSlots


class _Batch(NamedTuple):
    indices: Pointer
    offsets: Pointer  # From the feature's first bag on.
    per_sample_weights: OptionalPointer
    faults: Pointer
    alarm: Pointer


class _Output(NamedTuple):
    """What the forward writes. A bag's output starts at its entry of `bag_outputs` in a variable
    batch, and otherwise at `sample * width + column`."""

    pooled: Pointer
    bag_outputs: OptionalPointer
    first_bag: Scalar
    width: Scalar
    column: Scalar
    keys: OptionalPointer
    sources: OptionalPointer
    shares: OptionalPointer
    share_shift: Scalar


class _Bags(NamedTuple):
    """Bags that are summed side by side. The tiles are `[bags, 1]`."""

    samples: Tile
    stop: Scalar  # Samples from here on are another program's.
    starts: Tile
    lengths: Tile


@triton.jit(
    do_not_specialize=[
        *("indices", "per_sample_weights", "samples", "output_width", "faults", "alarm"),
        *("no_key", "share_shift", "strips_inner", "inner_programs", "groups", "most_pieces"),
    ]
)
def _pool(
    records: Pointer,
    weights: Pointer,
    slot_map: OptionalPointer,
    memories: OptionalPointer,
    indices: Pointer,
    offsets: Pointer,
    per_sample_weights: OptionalPointer,
    samples: Scalar,
    pooled: Pointer,
    output_width: Scalar,
    first_bags: OptionalPointer,
    bag_outputs: OptionalPointer,
    faults: Pointer,
    alarm: Pointer,
    keys: OptionalPointer,
    no_key: Scalar,
    sources: OptionalPointer,
    shares: OptionalPointer,
    share_shift: Scalar,
    strips_inner: Scalar,
    inner_programs: Scalar,
    groups: Scalar,
    most_pieces: Scalar,
    TRAITS: tl.constexpr,
    INT64_KEYS: tl.constexpr,
    WIDTHS: tl.constexpr,
    HAS_STRIPS: tl.constexpr,
    PDL: tl.constexpr,
    JOINS: tl.constexpr,
    LEADS: tl.constexpr,
) -> None:
    """Each program pools `groups` groups of one strip, in the narrowest tile that fits it.

    Each `inner_programs` consecutive programs share a strip, or with `strips_inner` a block of
    bags.
    """
    key_type: tl.constexpr = tl.int64 if INT64_KEYS else tl.int32
    slow, fast = tl.program_id(0) // inner_programs, tl.program_id(0) % inner_programs
    record = records + tl.where(strips_inner != 0, fast, slow) * RECORD
    block = tl.where(strips_inner != 0, slow, fast)
    column = round_down(tl.load(record + STRIP).to(tl.int32), 8) if HAS_STRIPS else 0
    feature, output_column = tl.load(record + FEATURE), tl.load(record + COLUMN)
    dim = feature_dim(record, TRAITS)
    in_table = aligned(tl.load(record + FIRST_ELEMENT), TRAITS)
    to_table, slots = (
        offset_of(weights, memories, in_table, WEIGHTS, TRAITS),
        _TableSlots(0, 0, 0, 0),
    )
    if TRAITS.on_host:
        first_slot, slot_width = slots_of(memories, in_table, TRAITS)
        to_slots = offset_of(weights, memories, first_slot, WEIGHTS, TRAITS) - to_table
        slots = _TableSlots(
            slot_map + tl.load(record + FIRST_KEY), is_on_host(in_table), to_slots, slot_width
        )
    table = _Table(
        weights=weights + to_table,
        rows=tl.load(record + ROWS).to(key_type),
        dim=dim,
        first_key=tl.load(record + FIRST_KEY).to(key_type),
        no_key=no_key,
        slots=slots,
    )
    # Up to here only the plan was read, so the previous kernel need not have ended.
    if LEADS:
        follow_previous_kernel(PDL)
    elif PDL and not JOINS:
        gdc_wait()  # To let the next kernel start early would slow a grid of very many programs.
    first_bag, bags = feature_bags(feature, samples, first_bags)
    batch = _Batch(indices, offsets + first_bag, per_sample_weights, faults, alarm)
    for_backward = keys, sources, shares, share_shift
    output = _Output(pooled, bag_outputs, first_bag, output_width, output_column, *for_backward)

    for c in tl.static_range(len(WIDTHS)):
        group = tl.cast(_rows_per_load(WIDTHS[c], TRAITS.align), tl.int32)
        taken = groups * tl.cdiv(group, most_pieces)
        first = block * taken
        in_class = first < bags
        if c > 0:
            in_class &= dim - column > WIDTHS[c - 1]
        if c < len(WIDTHS) - 1:
            in_class &= dim - column <= WIDTHS[c]
        if in_class:
            stop = tl.minimum(first + taken, bags)
            _pool_groups(table, batch, output, column, first, stop, groups, TRAITS, WIDTHS[c])
    outlast_previous_kernel(PDL, JOINS)


@triton.jit
def _pool_groups(
    table: _Table,
    batch: _Batch,
    output: _Output,
    first_column: Scalar,
    first_sample: Scalar,
    stop: Scalar,
    groups: Scalar,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Keep several loads in flight: across all groups if bags are short, else along each bag."""
    GROUP: tl.constexpr = _rows_per_load(WIDTH, TRAITS.align)
    DEPTH: tl.constexpr = _long_depth(GROUP)
    MOST: tl.constexpr = _most_groups(TRAITS.align) * GROUP
    bags = _load_bags(batch, first_sample + tl.arange(0, MOST)[:, None], stop)
    if tl.max(bags.lengths) <= groups * _SHORT_DEPTH:
        _pool_bags(table, batch, output, first_column, bags, 1, TRAITS, WIDTH, _SHORT_DEPTH)
    elif GROUP == 1:
        for sample in range(first_sample, stop):
            bag = _load_bags(batch, tl.full([1, 1], sample, tl.int32), stop)
            _pool_bags(table, batch, output, first_column, bag, 1, TRAITS, WIDTH, DEPTH)
    else:
        # As many pieces as fill the depth, or as leave no row of a load idle.
        count, size, shift = stop - first_sample, tl.cast(GROUP, tl.int32), 0
        most = tl.maximum(tl.sum(bags.lengths) // (count * DEPTH), size // count)
        for bit in tl.static_range(1, _log2(GROUP) + 1):
            shift += (most >> bit > 0).to(tl.int32)
        for first in range(first_sample, stop, size >> shift):
            group = _load_bags(batch, first + (tl.arange(0, GROUP)[:, None] >> shift), stop)
            _pool_bags(table, batch, output, first_column, group, 1 << shift, TRAITS, WIDTH, DEPTH)


@triton.jit
def _load_bags(batch: _Batch, samples: Tile, stop: Scalar) -> _Bags:
    starts = tl.load(batch.offsets + samples, samples < stop, 0)
    ends = tl.load(batch.offsets + samples + 1, samples < stop, 0)
    return _Bags(samples, stop, starts, ends - starts)


@triton.jit
def _first_outputs(output: _Output, bags: _Bags, DTYPE: tl.constexpr) -> Tile:
    """Return the element of the output at which each bag starts."""
    if output.bag_outputs is None:
        first = bags.samples.to(DTYPE) * output.width + output.column.to(DTYPE)
    else:
        bag_outputs = output.bag_outputs + output.first_bag + bags.samples
        first = tl.load(bag_outputs, bags.samples < bags.stop, 0).to(DTYPE)
    return first


@triton.jit
def _load_rows(table: _Table, row: Tile, columns: Tile, TRAITS: tl.constexpr) -> Tile:
    """Load some columns of each row. Row -1 gives zeros, and row -2 - s is read from slot s."""
    first, reads = row.to(tl.int64) * table.dim, row >= 0
    if TRAITS.on_host:
        in_slot = table.slots.first + (-2 - row).to(tl.int64) * table.slots.width
        first, reads = tl.where(row >= 0, first, in_slot), row != -1
    return tl.load(table.weights + first + columns, reads & (columns < table.dim), 0.0)


@triton.jit
def _load_ids(
    batch: _Batch, at: Tile, left: Tile, step: Scalar, TILES: tl.constexpr
) -> tuple[Unrolled, Unrolled]:
    """Load tiles of ids, or -1 past their bags' ends, and their per-sample weights."""
    ids: Unrolled = ()
    weights: Unrolled = ()
    for i in tl.static_range(TILES):
        ids += (tl.load(batch.indices + at + step * i, left > step * i, -1),)
        if batch.per_sample_weights is None:
            weights += (tl.full(at.shape, 1.0, tl.float32),)
        else:
            weights += (tl.load(batch.per_sample_weights + at + step * i, left > step * i, 0.0),)
    return ids, weights


@triton.jit
def _take(parts: Unrolled, first: Scalar, INDEX: tl.constexpr) -> Tile:
    """Return column `first + INDEX` of tiles that lie side by side. With several, `first` is 0."""
    SPAN: tl.constexpr = parts[0].shape[1]
    PART: tl.constexpr = INDEX // SPAN
    return parts[PART] if SPAN == 1 else column_of(parts[PART], first + INDEX - PART * SPAN)


@triton.jit
def _add_rows(
    table: _Table,
    batch: _Batch,
    rows: Unrolled,
    factors: Unrolled,
    first: Scalar,
    columns: Tile,
    total: Tile,
    TRAITS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> Tile:
    """Add `DEPTH` rows of each piece. All their loads start before the first is used."""
    own_rows: Unrolled = ()
    own_factors: Unrolled = ()
    loaded: Unrolled = ()
    for i in tl.static_range(DEPTH):
        own_rows += (_take(rows, first, i),)
        own_factors += (_take(factors, first, i),)
    for i in tl.static_range(DEPTH):
        loaded += (_load_rows(table, own_rows[i], columns, TRAITS),)
    for i in tl.static_range(DEPTH):
        if batch.per_sample_weights is None:
            total += loaded[i].to(tl.float32)
        else:
            total += loaded[i].to(tl.float32) * own_factors[i]
    return total


@triton.jit
def _add_neighbours(total: Tile, DISTANCE: tl.constexpr) -> Tile:
    """Add to each row the one whose number differs in the bit of `DISTANCE`."""
    pairs = tl.reshape(total, [total.shape[0] // (2 * DISTANCE), 2, DISTANCE, total.shape[1]])
    return tl.reshape(tl.broadcast_to(tl.sum(pairs, 1, keep_dims=True), pairs.shape), total.shape)


@triton.jit
def _pool_bags(
    table: _Table,
    batch: _Batch,
    output: _Output,
    first_column: Scalar,
    bags: _Bags,
    pieces: Scalar,
    TRAITS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Sum `WIDTH` columns of each bag's rows, and store them. Each bag is in `bags` once for each
    of its `pieces`, which may be the constant 1."""
    BAGS: tl.constexpr = bags.samples.shape[0]
    # A round's ids are loaded and checked in `TILES` tiles, each with at least one to a thread.
    SPAN: tl.constexpr = max(32 // BAGS, 1)
    TILES: tl.constexpr = max(DEPTH // SPAN, 1)
    columns = first_column + tile_columns(WIDTH, _rows_per_load(WIDTH, TRAITS.align) * WIDTH // 32)
    piece = tl.arange(0, BAGS)[:, None] & pieces - 1
    if output.sources is not None:
        sources = _first_outputs(output, bags, output.sources.dtype.element_ty)
    within, step = piece + tl.arange(0, SPAN)[None, :] * pieces, pieces * SPAN
    at, left = bags.starts + within, bags.lengths - within
    longest = tl.max(bags.lengths)
    total = tl.zeros([BAGS, WIDTH], tl.float32)
    bad_ids = tl.zeros(at.shape, tl.int32)

    ids, weights = _load_ids(batch, at, left, step, TILES)
    for done in range(0, longest, step * TILES):
        rows: Unrolled = ()
        factors: Unrolled = ()
        for i in tl.static_range(TILES):
            row, reads, bad = check_ids(ids[i], table.rows)
            row = tl.where(reads, row.to(table.rows.dtype), -1)
            bad_ids += bad.to(tl.int32)
            factors += (tl.where(reads, weights[i], 0.0),)
            if output.keys is not None:
                saves = (left > 0) & (first_column == 0)
                key = tl.where(reads, table.first_key + row, table.no_key)
                tl.store(output.keys + at, key, saves)
                tl.store(output.sources + at, sources, saves)
            if TRAITS.on_host:  # From here on slot s is row -2 - s.
                entry = tl.load(table.slots.slot_map + row, (row >= 0) & table.slots.are_used, -1)
                row = tl.where(entry >= 0, -2 - (entry >> 1), row)
            rows += (row,)
            at += step
            left -= step
        ids, weights = _load_ids(batch, at, left, step, TILES)
        if SPAN <= DEPTH:
            total = _add_rows(table, batch, rows, factors, 0, columns, total, TRAITS, DEPTH)
        else:
            for first in range(0, tl.minimum(tl.cdiv(longest - done, pieces), SPAN), DEPTH):
                total = _add_rows(table, batch, rows, factors, first, columns, total, TRAITS, DEPTH)

    for bit in tl.static_range(_log2(BAGS)):
        if pieces > 1 << bit:
            total = _add_neighbours(total, 1 << bit)
    first_outputs = _first_outputs(output, bags, tl.int64)
    stores = (bags.samples < bags.stop) & (piece == 0)
    if TRAITS.mean:
        divisor = tl.maximum(bags.lengths, 1).to(tl.float32)
        total /= divisor
        if output.shares is not None:
            shares = output.shares + (first_outputs >> output.share_shift)
            tl.store(shares, 1 / divisor, stores & (first_column == 0))
    outputs = output.pooled + aligned(first_outputs, TRAITS) + columns
    tl.store(outputs, total, stores & (columns < table.dim))
    # Only a row's first strip reports an out-of-range id.
    report_faults(batch.faults, batch.alarm, tl.where(first_column == 0, tl.sum(bad_ids), 0))


def copy_rows(plan: Plan, tables: TableTensors, keys: Tensor, output: Tensor) -> None:
    """Copy the row of each of `keys`, `[ids]`, to `output`, `[ids, dim]`. `no_key` gives zeros."""
    ids, dim = output.shape
    width = min(tiles.width_class(dim), _WIDEST_COPY)
    rows = _COPY_ELEMENTS // width
    grid = (tiles.ceil_div(ids, rows), tiles.ceil_div(dim, width))
    arguments = (keys, tables, output, ids, plan.no_key)
    launch(_copy_rows, grid, arguments, (plan.traits, rows, width, plan.pdl), pdl=plan.pdl)


@triton.jit(do_not_specialize=["ids", "no_key"])
def _copy_rows(
    keys: Pointer,
    tables: TableTensors,
    output: Pointer,
    ids: Scalar,
    no_key: Scalar,
    TRAITS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    follow_previous_kernel(PDL)
    DIM: tl.constexpr = TRAITS.dim
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    key = tl.load(keys + at, at < ids, no_key)
    element, _ = locate(tables, key, DIM, key < no_key, TRAITS, WRITES=False)
    element = offset_of(tables.weights, tables.memories, element, WEIGHTS, TRAITS)
    row = tl.load(tables.weights + element + columns, (key < no_key) & (columns < DIM), 0.0)
    pointers = output + at.to(tl.int64) * DIM + columns
    # The output streams through L2 once, and must not push the hot rows out.
    tl.store(pointers, row.to(tl.float32), (at < ids) & (columns < DIM), cache_modifier=".cs")
