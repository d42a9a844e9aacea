"""The interface that the Triton and the CPU backends implement, and the data that it passes.

A *key* is a number for a row that no row of another table has, so sorting ids by key brings the
ids of each row together. A *fault* is an out-of-range id or a bad offset.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from recsys_kernels._batch import Shape
from recsys_kernels._id_layout import MapTensors, Pins, RawBatch

# A `scalars` tensor has `SCALARS` floats: the `Rates`, the two bias corrections, and at index
# `SCALE` the factor by which a held gradient is multiplied.
SCALARS, SCALE = 16, 10
# How many counts `Backend.count_ids` returns for each feature, and the index of each.
COUNTS = 3
IDS, DISTINCT_ROWS, BAD_IDS = range(COUNTS)
# The same for each host table's cache counters. `LOOKUPS` counts ids, and the others rows.
TRAFFIC = 3
LOOKUPS, MISSES, WRITTEN_BACK = range(TRAFFIC)


class HostStorage(NamedTuple):
    """The flat tensors of a module's host tables, which the GPU addresses directly."""

    weights: Tensor
    momentum1: Tensor | None  # None unless the optimizer keeps this state per element.
    momentum2: Tensor | None
    cache: Tensor  # Device memory for cached rows, of any dtype.

    @property
    def arrays(self) -> tuple[Tensor | None, ...]:
        """The weights and the two optimizer states."""
        return self[:3]


class Storage(NamedTuple):
    """The flat tensors of a module's tables, optimizer state and optimizer step.

    Each pass asks the module for them again, because fully sharded training reallocates them.
    """

    weights: Tensor
    momentum1: Tensor | None
    momentum2: Tensor | None
    step: Tensor
    host: HostStorage | None = None


class Saved(NamedTuple):
    """The tensors that a forward saves for its backward. Those that are not needed are None.

    Each backend reads only the fields that it has filled. They are typed `Any` so that it does not
    have to check them for None at every use.
    """

    scalars: Tensor  # The rates at the time of the forward. Backward adds the bias corrections.
    keys: Any = None  # For each id, the key of its row.
    sources: Any = None  # For each id, the index in the flat output at which its bag starts.
    shares: Any = None  # For each bag under mean pooling, 1 / its length.
    counts: Any = None  # For each bag of a small table, a histogram of its ids.
    offsets: Any = None  # The batch's offsets, repaired.


class Gradient(NamedTuple):
    """A sparse gradient of a module's rows, with one term for each id.

    The gradient of a row is the sum of the terms of all ids that have its key. The term of id `i`
    is `values.flatten()[sources[i]:][:width]`, times its weight and its share.
    """

    keys: Tensor  # For each id, the key of its row.
    sources: Tensor  # For each id, the index in `values` at which its term starts.
    values: Tensor
    weights: Tensor | None = None  # For each id, a factor.
    shares: Tensor | None = None  # A further factor, at index `source >> Geometry.share_shift`.
    order: Tensor | None = None  # If only the keys are sorted: for each, the index of its id.


class Reducer(Protocol):
    """Reduces a held gradient by row.

    The methods that take `scalars` need a sorted gradient, and multiply it by `scalars[SCALE]`.
    """

    def sort(self, gradient: Gradient) -> Gradient:
        """Return the same gradient, sorted by key."""

    def rows(self, keys: Tensor) -> Tensor:
        """Return each key's index among the rows of all tables, or the row count if it has none."""

    def squared_norm(self, gradient: Gradient, scalars: Tensor) -> Tensor:
        """Return the squared 2-norm of the rows' gradients, as a scalar."""

    def update(
        self, storage: Storage, gradient: Gradient, scalars: Tensor, seed: int | None
    ) -> None:
        """Apply the optimizer. With no `seed`, stochastic rounding uses torch's generator."""

    def sum_by_row(
        self, gradient: Gradient | None, scalars: Tensor, rows: Tensor, counts: Sequence[int]
    ) -> Gradient:
        """Return the same gradient, sorted, with one float32 term for each of `rows`.

        `rows` ascend, and `counts` says how many of them belong to each table.
        """


class Backend(Protocol):
    """Runs one module's forward and backward on one kind of device."""

    @property
    def reducer(self) -> Reducer:
        """The reducer for the gradients that `gradient` returns."""

    def freeze(self, tables: frozenset[int]) -> None:
        """Make `update` skip exactly these tables and their optimizer state from now on."""

    def allocate(self, shape: Shape, weighted: bool, training: bool) -> tuple[Tensor, Saved]:
        """Allocate what `forward` returns. It must work on fake tensors."""

    def forward(
        self,
        storage: Storage,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        rates: Tensor,
        faults: Tensor,
        training: bool,
    ) -> tuple[Tensor, Saved]:
        """Advance `storage.step`, count the faults in `faults`, and return the output and what its
        backward needs."""

    def advance_step(self, step: Tensor, rates: Tensor, scalars: Tensor) -> None:
        """Add 1 to `step`, and write `rates` and the new step's bias corrections to `scalars`.

        `scalars` may be the same tensor as `rates`.
        """

    def weight_gradient(
        self,
        storage: Storage,
        shape: Shape,
        saved: Saved,
        grad: Tensor,
        wanted: Tensor | None,
    ) -> Tensor:
        """Return the gradient of the per-sample weights, with zeros for features not `wanted`."""

    def update(
        self,
        storage: Storage,
        shape: Shape,
        saved: Saved,
        grad: Tensor,
        per_sample_weights: Tensor | None,
    ) -> None:
        """Apply the optimizer once to each row that the forward read."""

    def gradient(
        self, shape: Shape, saved: Saved, grad: Tensor, per_sample_weights: Tensor | None
    ) -> list[Gradient]:
        """Return what `update` would apply, in parts that may share memory with the arguments."""

    def find_rows(
        self, maps: MapTensors, batch: RawBatch, rows: Tensor, counts_unknown: bool
    ) -> None:
        """Write each raw id's row to `rows`, or -1 if it has none. A static table's ids stay."""

    def assign_rows(
        self,
        storage: Storage,
        maps: MapTensors,
        batch: RawBatch,
        rows: Tensor,
        pins: Pins,
        counts_times: bool,
    ) -> None:
        """Make a step: as `find_rows`, but note the ids' use, and give the new ones fresh rows.

        `counts_times` says whether any table needs to know how often a new id occurs.
        """

    def count_ids(self, shape: Shape, indices: Tensor, offsets: Tensor) -> Callable[[], list[int]]:
        """Start counting each feature's ids, distinct rows and out-of-range ids.

        Returns a function that gives `COUNTS` numbers for each feature. Call it once, after the
        stream has done the counting. A row that several features read counts for one of them.
        """

    def prepare_to_count(self, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        """Do the setup that would slow the first `count_ids`, without launching a kernel."""
