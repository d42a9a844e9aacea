"""Statistics as log lines."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from recsys_monitoring._event import Event
from recsys_monitoring._sinks.base import BatchSink
from recsys_monitoring._text import format_size

_DEFAULT_LOGGER = "recsys_monitoring.stats"


@dataclass(frozen=True)
class LoggingSink(BatchSink):
    """Logs a line per step and table, to a logger or the logger of that name."""

    logger: str | logging.Logger = _DEFAULT_LOGGER
    level: int = logging.INFO

    def __post_init__(self) -> None:
        if not isinstance(self.logger, str | logging.Logger):
            raise TypeError(f"logger must be a Logger or its name, not {self.logger!r}")
        if not isinstance(self.level, int):
            raise TypeError(f"level must be a number such as logging.INFO, not {self.level!r}")

    def write(self, events: Sequence[Event]) -> None:
        logger = logging.getLogger(self.logger) if isinstance(self.logger, str) else self.logger
        if logger.name == _DEFAULT_LOGGER and logger.level == logging.NOTSET:
            # Whoever chose this sink wants its lines, which the root's WARNING would hide.
            logger.setLevel(logging.INFO)
        if logger.isEnabledFor(self.level):
            for subject, group in groupby(events, _subject):
                logger.log(self.level, "%s: %s", subject, ", ".join(map(_measurement, group)))


def _subject(event: Event) -> str:
    # `repr` escapes quotes, newlines and terminal controls, and leaves other scripts readable.
    text = f"rank {event.rank} step {event.step} module {event.module!r} tables {[*event.tables]}"
    return text if event.feature is None else f"{text} feature {event.feature!r}"


def _measurement(event: Event) -> str:
    name = repr(event.name)[1:-1]
    if event.unit == "count":
        return f"{name} {event.value}"
    if event.unit == "bytes":
        size = format_size(event.value) if event.value >= 1 << 20 else f"{event.value} bytes"
        return f"{name} {size}"
    return f"{name} {event.value:.3f} {event.unit}"
