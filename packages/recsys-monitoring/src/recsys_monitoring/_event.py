"""The record that sinks receive."""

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
