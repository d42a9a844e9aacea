"""Names and steps that go on after a restart."""

import itertools
import operator
import weakref
from collections.abc import Sequence
from typing import Any

# For each live config, by id, the pairs of module name and table that are in use. They are kept
# outside the config, whose pickle must not carry them into another run.
_taken: dict[int, set[tuple[str, str]]] = {}


def claim_name(config: object, place: str, tables: Sequence[str]) -> str:
    """`place`, with a number if another module of `config` has such a table under that name."""
    if id(config) not in _taken:
        _taken[id(config)] = set()
        weakref.finalize(config, _taken.pop, id(config))
    taken = _taken[id(config)]
    place, tables = place or "tbe", tables or ["table_0"]
    names = itertools.chain([place], (f"{place}#{number}" for number in itertools.count(2)))
    name = next(name for name in names if all((name, table) not in taken for table in tables))
    taken.update((name, table) for table in tables)
    return name


def set_statistics_step(model: Any, step: int) -> None:
    """Have the embedding modules in `model` report their next forward call as `step + 1`."""
    if operator.index(step) < 0:
        raise ValueError(f"step must not be negative, but is {step}")
    from recsys_monitoring._fbgemm import set_steps  # The loggers need no FBGEMM.

    set_steps(model, operator.index(step))
