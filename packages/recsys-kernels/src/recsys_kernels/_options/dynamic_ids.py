"""The options of a dynamic table."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

MOST_SIGHTINGS = 2**20  # A row's count of uses stops here too.
_MOST_STEPS = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class DynamicIds:
    """Makes a table take any int64 id, with its rows as the capacity. -1 stays padding.

    A step is one forward call in training mode, with gradients.

    Args:
        eviction: Which rows a full table reuses: the least recently used with "lru", or the least
            frequently used with "lfu".
        admit_after: How often an id must occur before it gets a row.
        expire_after: An id loses its row after this many steps in which it does not occur.
        seed: A new row is drawn from this, the table's name and the id.
        init_range: The lowest and highest value of a new row. By default, the table's own.

    Raises:
        ValueError: If a value is out of range.
        TypeError: If a value has the wrong type.
    """

    eviction: Literal["lru", "lfu"] = "lru"
    admit_after: int = 1
    expire_after: int | None = None
    seed: int = 0
    init_range: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.eviction not in ("lru", "lfu"):
            raise ValueError(f"eviction must be 'lru' or 'lfu', not {self.eviction!r}")
        _check_integer("admit_after", self.admit_after, 1, MOST_SIGHTINGS)
        if self.expire_after is not None:
            _check_integer("expire_after", self.expire_after, 1, _MOST_STEPS)
        _check_integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.init_range is not None:
            object.__setattr__(self, "init_range", checked_range(self.init_range))


def _check_integer(name: str, value: object, lowest: int, highest: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not lowest <= value <= highest:
        raise ValueError(f"{name} must be from {lowest:,} to {highest:,}, not {value:,}")


def checked_range(bounds: Any) -> tuple[float, float]:
    """Return `bounds` as two floats, or raise unless they are finite and in order."""
    try:
        low, high = map(float, bounds)
    except (TypeError, ValueError):
        raise TypeError(f"init_range must be two numbers, not {bounds!r}") from None
    if not (low <= high and math.isfinite(high - low)):
        raise ValueError(f"init_range must be finite, with the lowest first, not {bounds!r}")
    return low, high


def check_dynamic_ids(dynamic_ids: object, tables: list[Any]) -> None:
    """Raise unless the argument `dynamic_ids` maps some of `tables` to `DynamicIds`."""
    if not isinstance(dynamic_ids, Mapping):
        raise TypeError(f"dynamic_ids must map tables to DynamicIds(), not {dynamic_ids!r}")
    for table, options in dynamic_ids.items():
        if table not in tables:
            raise ValueError(f"dynamic_ids names the table {table!r}, but there are only {tables}")
        if not isinstance(options, DynamicIds):
            raise TypeError(f"dynamic_ids[{table!r}] must be a DynamicIds(), not {options!r}")
