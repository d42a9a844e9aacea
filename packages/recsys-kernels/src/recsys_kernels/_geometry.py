"""Which tables a module has, and where they lie in its flat tensors."""

import enum
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

MAX_DIM = 4096
# Features run along a grid's second axis.
MAX_FEATURES = 65_535


class Location(enum.IntEnum):
    """Where a table lies. The numbers are FBGEMM's, for a GPU's tables."""

    DEVICE = 0  # In the memory of the device that reads it, which may be the CPU.
    HOST = 1
    CACHED = 2  # On the host too.


@dataclass(frozen=True)
class Geometry:
    """Tables lie end to end, in order and with no padding, as they do in FBGEMM: those on the
    device in one tensor, and those on the host in another. State per row is all on the device."""

    rows: tuple[int, ...]
    dims: tuple[int, ...]
    feature_tables: tuple[int, ...]
    host_locations: tuple[Location, ...] = ()  # Of every table, if any is on the host.

    @classmethod
    def of(
        cls,
        shapes: Sequence[tuple[int, int]],
        feature_table_map: Iterable[int] | None,
        locations: Sequence[Location] = (),
    ) -> "Geometry":
        if not shapes:
            raise ValueError("embedding_specs is empty: a module needs at least one table")
        rows = tuple(_whole(r, f"the rows of table {t}") for t, (r, _) in enumerate(shapes))
        dims = tuple(_whole(d, f"the width of table {t}") for t, (_, d) in enumerate(shapes))
        for table, (count, dim) in enumerate(zip(rows, dims, strict=True)):
            # Row-wise sharding gives some ranks no rows of a very small table.
            if count < 0:
                raise ValueError(f"table {table} has {count} rows")
            if not 1 <= dim <= MAX_DIM:
                raise ValueError(f"table {table} has width {dim}; widths go from 1 to {MAX_DIM}")
        tables = range(len(rows))
        if feature_table_map is None:
            feature_table_map = tables
        features = tuple(_whole(t, "an entry of feature_table_map") for t in feature_table_map)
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
        return [table for table, its in enumerate(self.locations) if its == location]

    def rows_in(self, location: Location) -> int:
        return sum(self.rows[table] for table in self.tables_in(location))

    @cached_property
    def first_rows(self) -> tuple[int, ...]:
        """Each table's first row among all rows, then their number."""
        return tuple(accumulate(self.rows, initial=0))

    @cached_property
    def first_elements(self) -> tuple[int, ...]:
        """Each table's first element in its own tensor, then the size of the device's."""
        firsts, ends = [], {False: 0, True: 0}
        for rows, dim, location in zip(self.rows, self.dims, self.locations, strict=True):
            firsts.append(ends[bool(location)])
            ends[bool(location)] += rows * dim
        return (*firsts, ends[False])

    @cached_property
    def host_elements(self) -> int:
        return sum(map(operator.mul, self.rows, self.dims)) - self.first_elements[-1]

    @cached_property
    def feature_dims(self) -> tuple[int, ...]:
        return tuple(self.dims[table] for table in self.feature_tables)

    @cached_property
    def first_columns(self) -> tuple[int, ...]:
        """Each feature's first column in the pooled output, then the output's width."""
        return tuple(accumulate(self.feature_dims, initial=0))

    @cached_property
    def share_shift(self) -> int:
        """Two bags' first elements in an output differ in more than these low bits."""
        return min(self.dims).bit_length() - 1

    @cached_property
    def shared_dim(self) -> int | None:
        """The width of every table, if they agree."""
        return self.dims[0] if len(set(self.dims)) == 1 else None


def _whole(value: int, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, not {value!r}") from None
