"""A sink that writes a JSON Lines file."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from math import isfinite
from operator import attrgetter

from recsys_monitoring._event import Report, Series
from recsys_monitoring._sinks.base import BatchSink, append, local_path

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class JsonLinesSink(BatchSink):
    """Appends one JSON object per event to a file.

    Args:
        path: A local file. All ranks share it, unless the path contains `{rank}`.
    """

    path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", local_path(self.path))

    def write_reports(self, reports: Sequence[Report]) -> None:
        for rank, group in groupby(reports, attrgetter("rank")):
            path = os.fspath(self.path).replace("{rank}", str(rank))
            append(path, "".join(map(_lines, group)).encode(), terminator=b"\n")


def _lines(report: Report) -> str:
    middle, end = f', "step": {report.step}, "value": ', f', "time": {report.time:.3f}}}\n'
    pairs = zip(_line_starts(report.series, report.rank), report.values, strict=True)
    lines = [
        f"{start}{middle}{value if isfinite(value) else 'null'}{end}" for start, value in pairs
    ]
    return "".join(lines)


# Encoding holds the interpreter lock that training needs, so the fields that repeat are cached.
@lru_cache(maxsize=65536)
def _line_starts(all_series: tuple[Series, ...], rank: int) -> list[str]:
    return [
        json.dumps({"version": _FORMAT_VERSION, **series._asdict(), "rank": rank})[:-1]
        for series in all_series
    ]
