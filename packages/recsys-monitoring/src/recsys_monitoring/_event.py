"""The record that sinks receive, and the form in which records wait for them."""

from collections.abc import Sequence
from typing import NamedTuple


class Event(NamedTuple):
    """One measurement. Read fields by name: later releases may add more."""

    name: str
    value: float
    unit: str
    step: int
    rank: int
    module: str
    tables: tuple[str, ...]
    feature: str | None
    time: float


class Subject(NamedTuple):
    """The fields of an event that are the same at every report."""

    name: str
    unit: str
    module: str
    tables: tuple[str, ...]
    feature: str | None


class Report(NamedTuple):
    """Events of one moment. Making each an `Event` is left to the sinks that need it."""

    subjects: tuple[Subject, ...]
    values: Sequence[float]
    step: int
    rank: int
    time: float

    @classmethod
    def of(cls, event: Event) -> "Report":
        subject = Subject(event.name, event.unit, event.module, event.tables, event.feature)
        return cls((subject,), (event.value,), event.step, event.rank, event.time)

    def events(self) -> list[Event]:
        subjects, values, step, rank, time = self
        new = tuple.__new__  # Skips a constructor that is written in Python.
        return [
            new(Event, (name, value, unit, step, rank, module, tables, feature, time))
            for (name, unit, module, tables, feature), value in zip(subjects, values, strict=True)
        ]
