"""What these kernels ask of a statistics reporter and of a replica sync. They import neither."""

from collections.abc import Callable, Sequence
from typing import Protocol, runtime_checkable


class Reporter(Protocol):
    """The part of FBGEMM's `TBEStatsReporter` that is called. Any reporter has it."""

    def register_stats(self, stats_name: str) -> None:
        """Called once for each event's name, before the first step."""

    def should_report(self, iteration_step: int) -> bool:
        """Whether to measure this step. A module's first is step 1."""

    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str,
        tbe_id: str,
    ) -> None:
        """One pass's time. On a GPU it comes during a later step."""

    def report_data_amount(
        self, iteration_step: int, event_name: str, data_bytes: int, embedding_id: str, tbe_id: str
    ) -> None:
        """One count or size. On a GPU it comes during a later step."""


@runtime_checkable
class BatchedReporter(Reporter, Protocol):
    """A reporter that costs a step less, as that of recsys-monitoring. It has all three methods."""

    def next_report_step(self, step: int) -> int:
        """The first step from `step` on that reports. Those before it skip `should_report`."""

    def report_data_amounts(
        self, step: int, names: tuple[tuple[str, str], ...], amounts: list[int], tbe_id: str
    ) -> None:
        """In place of a `report_data_amount` for each pair of event name and embedding id."""

    def before_flush(self, deliver: Callable[[], None]) -> None:
        """Call `deliver` at the start of each flush: it hands over what a GPU still holds.
        Every reporting step on a GPU passes the same function again."""


@runtime_checkable
class NamingReporter(Protocol):
    """A reporter that gives modules lasting names, as that of recsys-monitoring does."""

    def name_module(self, place: str, tables: Sequence[str]) -> str:
        """The `tbe_id` of a module with these tables. `place` is its path in the model, or ""."""


class ReplicaAverage(Protocol):
    """Averages held gradients over the replicas of a 2D model, as recsys-sharding does."""

    replicas: int

    @property
    def divides(self) -> bool:
        """Whether TorchRec divides a gradient by its group's ranks. If not, the replicas add up."""

    def compute(self) -> None:
        """Make each held gradient the replicas' mean, unless that is done. Collective."""

    def catch_up(self) -> None:
        """Apply the gradients that wait for a sync, unless they are to accumulate. Collective."""
