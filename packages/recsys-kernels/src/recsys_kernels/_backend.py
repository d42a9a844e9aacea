"""What the Triton kernels and the CPU path have in common."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from recsys_kernels._batch import Shape

# Room for `Rates` and the two bias corrections, and at `SCALE` a held gradient's factor.
SCALARS, SCALE = 16, 10
# The numbers that `Backend.count_ids` gives for each feature, and their order.
COUNTS = 3
IDS, DISTINCT_ROWS, BAD_IDS = range(COUNTS)
# What is counted for each table in host memory: ids, and then distinct rows.
TRAFFIC = 3
LOOKUPS, MISSES, WRITTEN_BACK = range(TRAFFIC)


class HostStorage(NamedTuple):
    """The flat tensors of the tables in host memory. The device reads them as its own."""

    weights: Tensor
    momentum1: Tensor | None  # Only if it is kept per element.
    momentum2: Tensor | None
    cache: Tensor  # Room on the device, of any type.

    @property
    def arrays(self) -> tuple[Tensor | None, ...]:
        return self[:3]


class Storage(NamedTuple):
    """A module's flat tensors. Fully sharded tables move, so each pass asks for them again."""

    weights: Tensor
    momentum1: Tensor | None
    momentum2: Tensor | None
    step: Tensor
    host: HostStorage | None = None


class Saved(NamedTuple):
    """What a forward leaves for its backward: tensors, or None where it needs none."""

    scalars: Tensor  # The rates at this forward. Its backward adds the bias corrections.
    keys: Any = None  # Of each id: a number for its row that no other table's row has.
    sources: Any = None  # Of each id: the element of the output at which its bag starts.
    shares: Any = None  # Of each bag under a mean: one over its length.
    counts: Any = None  # Histograms of the small tables' bags.
    offsets: Any = None  # Repaired.


class Gradient(NamedTuple):
    """Of a module's rows, as each id's part of it. A row's is the sum over the ids of its key."""

    keys: Tensor  # As in `Saved`.
    sources: Tensor  # Of each id: the element of `values` at which its part starts.
    values: Tensor
    weights: Tensor | None = None  # Of each id: what multiplies its part.
    shares: Tensor | None = None  # A further factor, at `source >> share_shift`.
    order: Tensor | None = None  # Of each key, if they alone were sorted: its id's position.


class Reducer(Protocol):
    """Works on a held gradient. All but `sort` take a sorted one, times `scalars[SCALE]`."""

    def sort(self, gradient: Gradient) -> Gradient: ...

    def rows(self, keys: Tensor) -> Tensor:
        """Each key's row among all rows, or their number where it has none."""

    def squared_norm(self, gradient: Gradient, scalars: Tensor) -> Tensor: ...

    def update(
        self, storage: Storage, gradient: Gradient, scalars: Tensor, seed: int | None
    ) -> None:
        """Apply the optimizer. With no `seed`, rounding draws on torch's generator."""

    def sum_by_row(
        self, gradient: Gradient | None, scalars: Tensor, rows: Tensor, counts: Sequence[int]
    ) -> Gradient:
        """The same gradient, sorted, with one id for each of `rows`. `counts` is of each table."""


class Backend(Protocol):
    @property
    def reducer(self) -> Reducer: ...

    def freeze(self, tables: frozenset[int]) -> None:
        """From now on `update` leaves these tables and their optimizer state alone."""

    def allocate(self, shape: Shape, weighted: bool, training: bool) -> tuple[Tensor, Saved]:
        """An empty output, and what `forward` will fill. Must work on fake tensors."""

    def forward(
        self,
        storage: Storage,
        shape: Shape,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        rates: Tensor,
        faults: Tensor,
        output: Tensor,
        saved: Saved,
    ) -> None:
        """Advance the step, look up, and set `faults` to the number of bad ids and offsets."""

    def advance_step(self, step: Tensor, rates: Tensor, scalars: Tensor) -> None:
        """Add 1 to `step`, and write `rates` and its bias corrections to `scalars`, which may be
        the same tensor as `rates`."""

    def weight_gradient(
        self,
        storage: Storage,
        shape: Shape,
        saved: Saved,
        grad: Tensor,
        wanted: Tensor | None,
    ) -> Tensor:
        """The gradient of the per-sample weights; zero for the features not `wanted`."""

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
        """What `update` would apply, in parts that may share memory with the arguments."""

    def count_ids(self, shape: Shape, indices: Tensor, offsets: Tensor) -> Callable[[], list[int]]:
        """Count each feature's ids, distinct rows and bad ids. A row that several features read
        counts for one of them. Call the result once, when the stream has got this far."""

    def prepare_to_count(self, shape: Shape, indices: Tensor, offsets: Tensor) -> None:
        """Do what would slow the first `count_ids`, without giving the device any work."""
