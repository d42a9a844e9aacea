"""The shapes of a module's tables, and their positions in its flat tensors."""

import enum
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

MAX_DIM = 4096
# Features run along the second axis of a launch grid, which CUDA limits to this.
MAX_FEATURES = 65_535


class Location(enum.IntEnum):
    """Where a table is stored. The values are those of FBGEMM's `EmbeddingLocation`."""

    DEVICE = 0  # In the memory of the device that reads it, which may be the CPU.
    HOST = 1  # In host memory: FBGEMM's `MANAGED`.
    CACHED = 2  # In host memory, with a cache on the GPU: FBGEMM's `MANAGED_CACHING`.


@dataclass(frozen=True)
class Geometry:
    """The tables and features of one module.

    As in FBGEMM, tables are stored in order and without gaps: device tables in one flat tensor,
    and host tables in another. Row-wise optimizer state is on the device for all tables.
    """

    rows: tuple[int, ...]  # The row count of each table.
    dims: tuple[int, ...]  # The width of each table.
    feature_tables: tuple[int, ...]  # For each feature, the index of its table.
    host_locations: tuple[Location, ...] = ()  # For each table, or empty if none is a host table.

    @classmethod
    def of(
        cls,
        shapes: Sequence[tuple[int, int]],
        feature_table_map: Iterable[int] | None,
        locations: Sequence[Location] = (),
    ) -> "Geometry":
        """Build it from a user's arguments. Raises `TypeError` or `ValueError` for a bad one."""
        if not shapes:
            raise ValueError("embedding_specs is empty: a module needs at least one table")
        rows = tuple(_as_int(r, f"the rows of table {t}") for t, (r, _) in enumerate(shapes))
        dims = tuple(_as_int(d, f"the width of table {t}") for t, (_, d) in enumerate(shapes))
        for table, (count, dim) in enumerate(zip(rows, dims, strict=True)):
            # Row-wise sharding gives some ranks no rows of a very small table.
            if count < 0:
                raise ValueError(f"table {table} has {count} rows")
            if not 1 <= dim <= MAX_DIM:
                raise ValueError(f"table {table} has width {dim}; widths go from 1 to {MAX_DIM}")
        tables = range(len(rows))
        if feature_table_map is None:
            feature_table_map = tables
        features = tuple(_as_int(t, "an entry of feature_table_map") for t in feature_table_map)
        if unknown := sorted(set(features) - set(tables)):
            raise ValueError(
                f"feature_table_map names table {unknown[0]}, but there are {len(rows)} tables"
            )
        if unused := sorted(set(tables) - set(features)):
            raise ValueError(f"feature_table_map gives table {unused[0]} no feature")
        if len(features) > MAX_FEATURES:
            raise ValueError(f"{len(features)} features are more than the limit of {MAX_FEATURES}")
        return cls(rows, dims, features, tuple(locations) if any(locations) else ())

    @cached_property
    def locations(self) -> tuple[Location, ...]:
        return self.host_locations or (Location.DEVICE,) * len(self.rows)

    def tables_in(self, location: Location) -> list[int]:
        return [table for table, actual in enumerate(self.locations) if actual == location]

    def rows_in(self, location: Location) -> int:
        return sum(self.rows[table] for table in self.tables_in(location))

    @cached_property
    def first_rows(self) -> tuple[int, ...]:
        """Each table's first row among the rows of all tables, followed by the row count."""
        return tuple(accumulate(self.rows, initial=0))

    @cached_property
    def first_elements(self) -> tuple[int, ...]:
        """Each table's first element in its flat tensor, followed by the device tensor's size."""
        firsts, ends = [], {False: 0, True: 0}  # Keyed by whether the table is a host table.
        for rows, dim, location in zip(self.rows, self.dims, self.locations, strict=True):
            firsts.append(ends[bool(location)])
            ends[bool(location)] += rows * dim
        return (*firsts, ends[False])

    @cached_property
    def host_elements(self) -> int:
        """The size of the host tables' flat tensor."""
        return sum(map(operator.mul, self.rows, self.dims)) - self.first_elements[-1]

    @cached_property
    def feature_dims(self) -> tuple[int, ...]:
        return tuple(self.dims[table] for table in self.feature_tables)

    @cached_property
    def first_columns(self) -> tuple[int, ...]:
        """Each feature's first column in the pooled output, followed by the output's width."""
        return tuple(accumulate(self.feature_dims, initial=0))

    @cached_property
    def share_shift(self) -> int:
        """The shift that makes a bag's start in the output an index into `Gradient.shares`.

        Bags start at least `min(dims)` elements apart, so no two get the same index.
        """
        return min(self.dims).bit_length() - 1

    @cached_property
    def shared_dim(self) -> int | None:
        """The width of the tables if all have the same, and else None."""
        return self.dims[0] if len(set(self.dims)) == 1 else None


def _as_int(value: int, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
