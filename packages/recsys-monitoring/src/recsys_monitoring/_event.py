"""The events that sinks receive, and the compact form in which they are queued."""

from collections.abc import Callable, Sequence
from typing import NamedTuple


class Event(NamedTuple):
    """One measurement. Read its fields by name, because later releases may add more.

    Attributes:
        name: What was measured, such as "tbe.ids".
        value: The measurement, in `unit`.
        unit: "count", "bytes", "ratio" or a unit of time, usually "ms".
        step: The module's forward call at which it was measured, counted from 1.
        rank: The rank on which it was measured.
        module: The name of the TBE (table-batched embedding module).
        tables: The name of one table, or the names of all the TBE's tables.
        feature: The feature's name or index, or None for a measurement of tables.
        time: The Unix time at which the result reached the host.
    """

    name: str
    value: float
    unit: str
    step: int
    rank: int
    module: str
    tables: tuple[str, ...]
    feature: str | None
    time: float


Sink = Callable[[Event], object]


class Series(NamedTuple):
    """The fields of an event that are the same at every step."""

    name: str
    unit: str
    module: str
    tables: tuple[str, ...]
    feature: str | None


class Report(NamedTuple):
    """A value for each of several series, at one step. Most sinks need no `Event` objects."""

    series: tuple[Series, ...]
    values: Sequence[float]
    step: int
    rank: int
    time: float

    @classmethod
    def of(cls, event: Event) -> "Report":
        """Return a report of `event` alone."""
        series = Series(event.name, event.unit, event.module, event.tables, event.feature)
        return cls((series,), (event.value,), event.step, event.rank, event.time)

    def events(self) -> list[Event]:
        """Return an event for each value."""
        series, values, step, rank, time = self
        new = tuple.__new__  # Faster than `Event`'s constructor, which is written in Python.
        return [
            new(Event, (name, value, unit, step, rank, module, tables, feature, time))
            for (name, unit, module, tables, feature), value in zip(series, values, strict=True)
        ]
