"""What the packages ask of each other. They meet through these protocols, and not by imports.

A promise about `forward` counts only on the class that defines that `forward`: a subclass that
overrides it must make the promise again.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, Protocol, cast, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor, nn

# What recsys-kernels provides.

NO_ID = -1  # Padding in a batch, and in a dynamic table a row that no id has.


class HeldGradient(Protocol):
    """A TBE's gradient between its backward passes and its update, from its `held_gradient()`.

    While it has a claim or an `average`, backward adds to it and leaves the tables as they are.
    """

    claims: int  # How many owners will call `step`.
    average: "ReplicaAverage | None"  # `accelerate` copies it from a TBE's `average_gradient`.
    passes: int  # How many backward passes it holds.
    is_averaged: bool  # Over the replicas, since the last pass.
    is_applied: bool  # To the tables, since the last pass.
    has_scaler: bool  # Whether the user's `GradScaler` has seen it, and so may skip its step.
    loss_scale: Tensor | None  # What the losses of the coming passes are multiplied by.
    seed: int | None  # Of the next step's stochastic rounding, which replicas must share.

    @property
    def is_on(self) -> bool:
        """Whether backward adds to it."""

    def before_pass(self) -> None:
        """Apply an update that waits for a replica sync. Call it before adding a claim."""

    def recording(self) -> AbstractContextManager[list[Callable[[], None]]]:
        """Wrap a CUDA graph's capture. Call each function of its list after every replay."""

    def rows(self) -> Tensor:
        """Each held id's row among all the TBE's rows. An id with no row gives their count."""

    def sum_by_row(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Reduce it to one float32 sum for each of `rows`, and return the sums to be averaged.

        `rows` ascend and include all that are held. `counts` is how many of them each table has.
        """

    def rates(self) -> Tensor:
        """The learning rate and other hyperparameters of the last pass."""

    def squared_norm(self, replicas: dist.ProcessGroup | None = None) -> Tensor:
        """This rank's share of the squared 2-norm, or of that of the mean over `replicas`."""

    def scale(self, factor: Tensor | float) -> None:
        """Multiply the passes so far by `factor`."""

    def step(self) -> None:
        """Update the tables."""

    def zero_grad(self) -> None:
        """Drop the gradient."""


class HostRows(Protocol):
    """The rows of a TBE's tables in host memory, cached or not, from its `host_rows()`.

    `array` is 0 for the weights, and 1 or 2 for an optimizer state. `rows` are distinct, and
    numbered among all the TBE's rows. `values` is contiguous, with one row for each.
    """

    def holds(self, table: int) -> bool:
        """Whether this table is in host memory."""

    def read(self, array: int, rows: Tensor, values: Tensor) -> None:
        """Copy the rows into `values`."""

    def write(self, array: int, rows: Tensor, values: Tensor) -> None:
        """Copy `values` into the rows."""

    def before_replay(self) -> None:
        """Call it before each replay of a CUDA graph that holds the TBE's forward and backward."""


class HostTables(Protocol):
    """A TBE that may have tables in host memory."""

    def host_rows(self) -> HostRows | None:
        """None if it has no such table."""

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: None,
        batch_size_per_feature_per_rank: list[list[int]] | None,
    ) -> None:
        """Start caching a later batch's rows. Call it on the stream that wrote the ids."""


class DynamicRows(Protocol):
    """The maps from raw ids to the rows of a TBE's dynamic tables, from its `dynamic_rows()`."""

    def latest_rows(self) -> Tensor:
        """Under 2D parallelism, the latest forward's ids, with raw ones as rows or -1."""

    def recording(self) -> AbstractContextManager[list[None]]:
        """Wrap a CUDA graph's capture. Its list gets an item for each forward that trains."""

    def before_replay(self, steps: int) -> None:
        """Call it before each replay of that graph, with the length of that list."""


class SavedIds(Protocol):
    """The `dynamic_ids` child of a dynamic table's module, whose state differs between ranks."""

    def convert(
        self, names: Collection[str], read: Callable[[str], Tensor]
    ) -> tuple[dict[str, Tensor], dict[int, Tensor] | None]:
        """Make this rank's state dict from those of all ranks under any plan, and change nothing.

        It raises `ValueError` if an id would be lost. `read` gives the value of one of `names`.

        Returns:
            That state dict, and None if each id keeps its row's number. Otherwise, by the first row
            of each of this rank's shards, the saved row for each of its rows, or -1.
        """

    def ids_by_row(self, first_row: int, first_column: int) -> Tensor:
        """A new tensor with each row's id or `NO_ID`, for this rank's shard at that place."""

    def replace_ids(self, ids: Tensor) -> None:
        """In a table that is not sharded, give each row this id or `NO_ID`, which never expires."""


class RawIdSender(Protocol):
    """A row-wise input dist of dynamic tables, whose hook has replaced their ids with stand-ins.

    Its collection has the attribute `has_raw_ids`, like any with dynamic tables. Such ids may have
    any value, so they must not be clamped or offset.
    """

    def restore_ids(self, split: Tensor) -> Tensor:
        """Return the ids for the values that the latest batch has after its split by shard."""


class StepCounter(Protocol):
    """Counts a TBE's steps for its statistics, since a replay runs none of its Python."""

    def reports_within(self, steps: int) -> bool:
        """Whether any of the next `steps` measures itself, and so must not be replayed."""

    def count_replayed_step(self) -> None:
        """Call it once for each forward that a replay stands for."""

    def uncounted(self) -> AbstractContextManager[None]:
        """Wrap a capture, whose forwards are not steps."""


class ReplayableLookup(Protocol):
    """A TBE that a CUDA graph may replay, because all that changes between steps is on the device.

    FBGEMM's are not: they read the learning rate and count steps on the host.
    """

    def step_counter(self) -> StepCounter | None:
        """None if it reports no statistics."""

    def after_replay(self) -> None:
        """Do the host's part of forward that a replay skips, such as warning of bad ids."""


class ReplayableHook(Protocol):
    """A sharded module's hook or patch whose device work a CUDA graph may repeat without it."""

    is_replayable: ClassVar[bool]


# What recsys-sharding provides.


class ReplicaAverage(Protocol):
    """Averages held gradients over the replicas of a 2D model."""

    replicas: int

    @property
    def divides(self) -> bool:
        """Whether TorchRec divides a gradient by its group's ranks. If not, the replicas add up."""

    def compute(self) -> None:
        """Make each held gradient the replicas' mean, unless that is done. Collective."""

    def catch_up(self) -> None:
        """Apply the gradients that wait for a sync, unless they are to accumulate. Collective."""


class ReplicaSync(Protocol):
    """Keeps 2D replicas equal, as `ModelParallel2D` and the class `ReplicaSync` do."""

    def maybe_sync(self) -> object:
        """Call it on every rank after each optimizer step."""


class EarlySync(Protocol):
    """A `ReplicaSync` that can find a step's rows without waiting for that step."""

    def expecting_ids(
        self, lookups: Sequence[tuple[nn.Module, object]], ready: torch.cuda.Event | None
    ) -> AbstractContextManager[Callable[[nn.Module], None]]:
        """Wrap a training step's forward and backward, or their capture.

        `lookups` pairs sharded modules with what their `input_dist` gave, which may be read after
        `ready`. Before backward, call the result with each module that was given other ids too.
        """


class TransparentWrapper(Protocol):
    """A module, such as `ModelParallel2D`, whose `forward` only calls its one child.

    A CUDA graph then holds the child alone.
    """

    forward_is_transparent: ClassVar[bool]


# What recsys-monitoring provides.


class Reporter(Protocol):
    """The methods of FBGEMM's `TBEStatsReporter` that recsys-kernels calls."""

    def register_stats(self, stats_name: str) -> None:
        """Called once for each event's name, before the first step."""

    def should_report(self, iteration_step: int) -> bool:
        """Whether to measure this step. A TBE's first is step 1."""

    def report_duration(
        self,
        iteration_step: int,
        event_name: str,
        duration_ms: float,
        embedding_id: str,
        tbe_id: str,
    ) -> None:
        """Report one pass's time. On a GPU it comes during a later step."""

    def report_data_amount(
        self,
        iteration_step: int,
        event_name: str,
        data_bytes: float,
        embedding_id: str,
        tbe_id: str,
    ) -> None:
        """Report one count or size. On a GPU it comes during a later step."""


@runtime_checkable
class BatchedReporter(Reporter, Protocol):
    """A reporter with three more methods, which make reporting cheaper."""

    def next_report_step(self, step: int) -> int:
        """The first step from `step` on that reports. Those before it skip `should_report`."""

    def report_data_amounts(
        self, step: int, names: tuple[tuple[str, str], ...], amounts: Sequence[float], tbe_id: str
    ) -> None:
        """Like one `report_data_amount` for each pair of event name and embedding id."""

    def before_flush(self, deliver: Callable[[], None]) -> None:
        """Have each flush begin with `deliver`, which reports what is still on the GPU.

        Every reporting step on a GPU passes the same function again.
        """


@runtime_checkable
class NamingReporter(Protocol):
    """A reporter that gives TBEs names that stay the same from run to run."""

    def name_module(self, place: str, tables: Sequence[str]) -> str:
        """The `tbe_id` of a TBE with these tables. `place` is its path in the model, or ""."""


@runtime_checkable
class CountsSteps(Protocol):
    """A TBE, ours or FBGEMM's, whose statistics go on after a restart."""

    step: int  # Its forward calls so far. After a write, the next is reported as `step + 1`.

    def split_embedding_weights(self) -> list[Tensor]:
        """Tells it from other modules that have a `step`."""


def set_statistics_step(tbe: CountsSteps, step: int) -> None:
    """Have `tbe` report its next forward call as `step + 1`."""
    tbe.step = step
    if hasattr(tbe, "last_reported_step"):  # FBGEMM averages its cache statistics from there on.
        tbe.last_reported_step = step


# Finding the providers.


def held_gradient(tbe: object) -> HeldGradient | None:
    """None unless `tbe` runs on recsys-kernels."""
    method = getattr(type(tbe), "held_gradient", None)
    return None if method is None else method(tbe)


def host_rows(tbe: object) -> HostRows | None:
    """None unless `tbe` runs on recsys-kernels and has tables in host memory."""
    method = getattr(type(tbe), "host_rows", None)
    return None if method is None else method(tbe)


def dynamic_rows(tbe: object) -> DynamicRows | None:
    """None unless `tbe` runs on recsys-kernels and has dynamic tables."""
    method = getattr(type(tbe), "dynamic_rows", None)
    return None if method is None else method(tbe)


def saved_ids(table: nn.Module) -> SavedIds | None:
    """None unless `table` is the module of a dynamic table, in one of TorchRec's collections."""
    child = table._modules.get("dynamic_ids")
    return cast(SavedIds, child) if hasattr(child, "convert") else None


def as_replica_sync(candidate: object) -> ReplicaSync | None:
    """`candidate`, if it is a `ReplicaSync`."""
    is_sync = callable(getattr(candidate, "maybe_sync", None))
    return cast(ReplicaSync, candidate) if is_sync else None


def as_early_sync(candidate: object) -> EarlySync | None:
    """`candidate`, if it is an `EarlySync`."""
    return cast(EarlySync, candidate) if hasattr(type(candidate), "expecting_ids") else None


def is_transparent_wrapper(module: nn.Module) -> bool:
    """Whether `module` is a `TransparentWrapper`."""
    return vars(forward_owner(module)).get("forward_is_transparent") is True


def is_replayable(module: nn.Module) -> bool:
    """Whether `module` is a `ReplayableLookup`."""
    return vars(forward_owner(module)).keys() >= {"step_counter", "after_replay"}


def is_replayable_hook(hook: object) -> bool:
    """Whether `hook` is a `ReplayableHook`."""
    return getattr(type(hook), "is_replayable", None) is True


def forward_owner(module: nn.Module) -> object:
    """The class that defines the module's `forward`, or the module if it has one of its own."""
    return next(each for each in (module, *type(module).__mro__) if "forward" in vars(each))
