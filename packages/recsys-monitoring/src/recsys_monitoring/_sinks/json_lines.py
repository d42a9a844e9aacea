"""Statistics as a JSON Lines file."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from operator import attrgetter

from recsys_monitoring._event import Event
from recsys_monitoring._sinks.base import BatchSink
from recsys_monitoring._sinks.files import append, local_path

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class JsonLinesSink(BatchSink):
    """Appends one JSON object per event. Ranks share the file, unless `path` contains `{rank}`."""

    path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", local_path(self.path))

    def write(self, events: Sequence[Event]) -> None:
        for rank, group in groupby(events, attrgetter("rank")):
            path = os.fspath(self.path).replace("{rank}", str(rank))
            append(path, "".join(map(_line, group)).encode(), terminator=b"\n")


def _line(event: Event) -> str:
    start = _line_start(
        event.name, event.unit, event.rank, event.module, event.tables, event.feature
    )
    value = event.value if math.isfinite(event.value) else "null"
    return f'{start}, "step": {event.step}, "value": {value}, "time": {event.time:.3f}}}\n'


# Encoding holds the interpreter lock that training needs, so the fields that repeat are cached.
@lru_cache(maxsize=65536)
def _line_start(
    name: str, unit: str, rank: int, module: str, tables: tuple[str, ...], feature: str | None
) -> str:
    fields = {"version": _FORMAT_VERSION, "name": name, "unit": unit, "rank": rank}
    return json.dumps({**fields, "module": module, "tables": tables, "feature": feature})[:-1]
