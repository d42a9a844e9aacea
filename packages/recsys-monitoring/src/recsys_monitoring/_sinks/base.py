"""What the built-in sinks share."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Sequence

from recsys_monitoring._event import Event, Report


class BatchSink(ABC):
    """A sink that is cheaper when given all waiting events at once."""

    @abstractmethod
    def write_reports(self, reports: Sequence[Report]) -> None: ...

    def __call__(self, event: Event) -> None:
        self.write_reports([Report.of(event)])


def require_extra(sink: object, module: str, distribution: str) -> None:
    """Refuse a sink whose client is missing now, rather than losing its events later."""
    if importlib.util.find_spec(module) is None:
        raise ModuleNotFoundError(
            f"{type(sink).__name__} needs its client library: pip install {distribution}",
            name=module,
        )
