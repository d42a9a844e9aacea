"""What the pipeline asks of its sibling packages, which it never imports.

A promise about `forward` counts only on the class that defines that `forward`: a subclass that
overrides it must make the promise again.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn


class ReplicaSync(Protocol):
    """Keeps 2D replicas together, as recsys-sharding's `ModelParallel2D` and `ReplicaSync` do."""

    def maybe_sync(self) -> object:
        """Called on every rank after each optimizer step."""


class EarlySync(Protocol):
    """A `ReplicaSync` that can find a step's rows without waiting for that step."""

    def expecting_ids(
        self, lookups: Sequence[tuple[nn.Module, Any]], ready: torch.cuda.Event | None
    ) -> AbstractContextManager[Callable[[nn.Module], None]]:
        """A training step's forward and backward, or their capture, run inside it.

        `lookups` pairs sharded modules with what their `input_dist` gave, which may be read after
        `ready`. Before backward, its result is called with each that was given other ids too.
        """


class HeldGradient(Protocol):
    """A kernel's gradient between its backward passes and its step, from its `held_gradient()`."""

    claims: int  # While there are any, backward adds to it and updates nothing.
    is_applied: bool  # Since the last pass.
    has_scaler: bool  # Whether a `GradScaler` of the user's has stepped or skipped it.
    loss_scale: Tensor | None  # What the losses of the coming passes are multiplied by.

    @property
    def is_on(self) -> bool:
        """Whether backward adds to it, for a claim or for a replica sync."""

    def before_pass(self) -> None:
        """Apply an update that waits for a replica sync, which a claim would take over."""

    def recording(self) -> AbstractContextManager[list[Any]]:
        """The passes that are captured inside it go to the list."""

    def add(self, parts: Any, scalars: Any) -> None:
        """Called with each pair of that list after every replay."""

    def squared_norm(self, replicas: dist.ProcessGroup | None) -> Tensor:
        """This rank's share, whose sum over all ranks is the tables' whole."""

    def scale(self, factor: Tensor | float) -> None: ...

    def step(self) -> None: ...

    def zero_grad(self) -> None: ...


class HostRows(Protocol):
    def before_replay(self) -> None:
        """Called before each replay of a graph that holds the kernel's forward and backward."""


class HostTables(Protocol):
    """A kernel that may have tables in host memory."""

    def host_rows(self) -> HostRows | None:
        """None if it has no such table."""

    def prefetch(self, indices: Tensor, offsets: Tensor, stream: None, sizes: Any) -> None:
        """A hint, on the stream that wrote the ids. It waits for the last forward, and no more."""


class TransparentWrapper(Protocol):
    """A module whose `forward` returns what its one child does, and computes nothing else.

    A CUDA graph then holds the child alone. recsys-sharding's `ModelParallel2D` is one.
    """

    forward_is_transparent: ClassVar[bool]


class StepCounter(Protocol):
    """Counts a lookup's steps for its statistics, since a replay runs none of its Python."""

    def reports_within(self, steps: int) -> bool:
        """Whether any of the next `steps` measures itself, and so must not be replayed."""

    def count_replayed_step(self) -> None:
        """Called once for each forward that a replay stands for."""

    def uncounted(self) -> AbstractContextManager[None]:
        """Forwards inside it are being captured, and are not steps."""


class ReplayableLookup(Protocol):
    """An embedding kernel that a CUDA graph may replay, as recsys-kernels' modules are.

    Its forward and backward keep all that changes between steps on the device. FBGEMM's do not:
    they read the learning rate and count steps on the host.
    """

    def step_counter(self) -> StepCounter | None:
        """None if it reports no statistics."""

    def after_replay(self) -> None:
        """Do what its forward does on the host and cannot be left out, such as warn of bad ids."""


class ReplayableHook(Protocol):
    """A hook on a lookup whose device work a CUDA graph may repeat, without calling it again."""

    is_replayable: ClassVar[bool]


def as_replica_sync(candidate: Any) -> ReplicaSync | None:
    return candidate if callable(getattr(candidate, "maybe_sync", None)) else None


def as_early_sync(candidate: Any) -> EarlySync | None:
    return candidate if hasattr(type(candidate), "expecting_ids") else None


def held_gradient(module: Any) -> HeldGradient | None:
    return module.held_gradient() if hasattr(type(module), "held_gradient") else None


def host_rows(module: Any) -> HostRows | None:
    return module.host_rows() if hasattr(type(module), "host_rows") else None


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
