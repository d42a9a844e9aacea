"""Statistics as a JSON Lines file."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from math import isfinite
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
            append(path, _lines(group).encode(), terminator=b"\n")


def _lines(events: Iterable[Event]) -> str:
    lines = []
    for (step, time), report in groupby(events, attrgetter("step", "time")):
        middle, end = f', "step": {step}, "value": ', f', "time": {time:.3f}}}\n'
        lines += [
            f"{_line_start(name, unit, rank, module, tables, feature)}{middle}"
            f"{value if isfinite(value) else 'null'}{end}"
            for name, value, unit, _, rank, module, tables, feature, _ in report
        ]
    return "".join(lines)


# Encoding holds the interpreter lock that training needs, so the fields that repeat are cached.
@lru_cache(maxsize=65536)
def _line_start(
    name: str, unit: str, rank: int, module: str, tables: tuple[str, ...], feature: str | None
) -> str:
    fields = {"version": _FORMAT_VERSION, "name": name, "unit": unit, "rank": rank}
    return json.dumps({**fields, "module": module, "tables": tables, "feature": feature})[:-1]
