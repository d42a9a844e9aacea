"""A sink that writes log lines."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from operator import itemgetter

from recsys_monitoring._event import Report, Series
from recsys_monitoring._loggers import format_size
from recsys_monitoring._sinks.base import BatchSink

_DEFAULT_LOGGER = "recsys_monitoring.stats"


@dataclass(frozen=True)
class LoggingSink(BatchSink):
    """Logs one line per step and table.

    Args:
        logger: A logger, or its name. The default one shows INFO unless its level has been set.
        level: The level of the lines.
    """

    logger: str | logging.Logger = _DEFAULT_LOGGER
    level: int = logging.INFO

    def __post_init__(self) -> None:
        if not isinstance(self.logger, str | logging.Logger):
            raise TypeError(f"logger must be a Logger or its name, not {self.logger!r}")
        if not isinstance(self.level, int):
            raise TypeError(f"level must be a number such as logging.INFO, not {self.level!r}")

    def write_reports(self, reports: Sequence[Report]) -> None:
        logger = logging.getLogger(self.logger) if isinstance(self.logger, str) else self.logger
        if logger.name == _DEFAULT_LOGGER and logger.level == logging.NOTSET:
            # Whoever chose this sink wants its lines, which the root's WARNING would hide.
            logger.setLevel(logging.INFO)
        if logger.isEnabledFor(self.level):
            pieces = [piece for report in reports for piece in _pieces(report)]
            for heading, group in groupby(pieces, itemgetter(0)):
                logger.log(self.level, "%s: %s", heading, ", ".join(map(itemgetter(1), group)))


def _pieces(report: Report) -> list[tuple[str, str]]:
    """Return each value's text, paired with the heading of the line that it belongs on."""
    moment = f"rank {report.rank} step {report.step} "
    return [
        (moment + source, f"{name} {value if unit == 'count' else _amount(value, unit)}")
        for (source, name, unit), value in zip(_labels(report.series), report.values, strict=True)
    ]


@lru_cache(maxsize=65536)
def _labels(all_series: tuple[Series, ...]) -> list[tuple[str, str, str]]:
    # `repr` escapes quotes, newlines and terminal controls, and leaves other scripts readable.
    return [(_source(series), repr(series.name)[1:-1], series.unit) for series in all_series]


def _source(series: Series) -> str:
    text = f"module {series.module!r} tables {[*series.tables]}"
    return text if series.feature is None else f"{text} feature {series.feature!r}"


def _amount(value: float, unit: str) -> str:
    if unit == "bytes":
        return format_size(value) if value >= 1 << 20 else f"{value} bytes"
    return f"{value:.3f} {unit}"
