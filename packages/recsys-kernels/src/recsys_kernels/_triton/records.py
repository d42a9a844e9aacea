"""What a kernel knows of a feature and its table, and where the feature's bags and ids are."""

from typing import NamedTuple

import triton
import triton.language as tl

from recsys_kernels._triton.language import OptionalPointer, Pointer, Scalar, Tile, aligned


class Record(NamedTuple):
    """A feature's entry in an int64 array on the device."""

    feature: int
    rows: int  # Of its table.
    dim: int
    first_element: int  # The address of its table. On the device, an offset in the flat weights.
    first_key: int  # The key of its table's row 0.
    column: int  # Its first column in the pooled output.
    first_bin: int  # For a counted feature: the bins of the counted features before it,
    first_sum: int  # and the elements of their tables.
    strip: int = 0  # In the record of a strip: the strip's first column in the table.


# A kernel reads a field as `tl.load(records + i * RECORD + ROWS)`.
RECORD = tl.constexpr(len(Record._fields))
FEATURE, ROWS, DIM, FIRST_ELEMENT, FIRST_KEY, COLUMN, FIRST_BIN, FIRST_SUM, STRIP = map(
    tl.constexpr, range(len(Record._fields))
)
_FEATURE_BLOCK = tl.constexpr(128)


@triton.jit
def feature_dim(record: Pointer, TRAITS: tl.constexpr) -> Scalar:
    """Return the width of a feature's table, as a constant if all tables share it."""
    if TRAITS.dim:
        dim = TRAITS.dim
    else:
        dim = aligned(tl.load(record + DIM).to(tl.int32), TRAITS)
    return dim


@triton.jit
def feature_bags(
    feature: Scalar, samples: Scalar, first_bags: OptionalPointer
) -> tuple[Scalar, Scalar]:
    """Return a feature's first bag and its number of bags. Only a variable batch has
    `first_bags`."""
    if first_bags is None:
        first = feature.to(tl.int32) * samples
        count = samples
    else:
        first = tl.load(first_bags + feature)
        count = tl.load(first_bags + feature + 1) - first
    return first, count


@triton.jit
def first_id(
    feature: Tile,
    offsets: Pointer,
    first_bags: OptionalPointer,
    samples: Scalar,
    bags: Scalar,
    ids: Scalar,
) -> Tile:
    """Return where each feature's ids start, by its own first offset."""
    if first_bags is None:
        bag = feature * samples
    else:
        bag = tl.load(first_bags + feature)
    return tl.minimum(tl.maximum(tl.load(offsets + bag, bag < bags, ids), 0), ids).to(tl.int32)


@triton.jit
def feature_ids(
    feature: Scalar,
    offsets: Pointer,
    first_bags: OptionalPointer,
    samples: Scalar,
    bags: Scalar,
    ids: Scalar,
) -> tuple[Scalar, Scalar]:
    """Return where a feature's ids start and end. The start is a running maximum, so that
    malformed offsets give no id to two features."""
    start = 0
    for first in range(0, feature + 1, _FEATURE_BLOCK):
        earlier = tl.minimum(first + tl.arange(0, _FEATURE_BLOCK), feature)
        starts = first_id(earlier, offsets, first_bags, samples, bags, ids)
        start = tl.maximum(start, tl.max(starts))
    return start, first_id(feature + 1, offsets, first_bags, samples, bags, ids)
