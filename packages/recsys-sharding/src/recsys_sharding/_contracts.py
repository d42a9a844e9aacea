"""What this package asks of recsys-kernels, which it never imports."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class CountsSteps(Protocol):
    """An embedding module whose statistics go on after a restart. FBGEMM's is one too."""

    step: int  # Its forward calls so far. After a write, the next is reported as `step + 1`.

    def split_embedding_weights(self) -> list[Tensor]:
        """Tells it from other modules that have a `step`."""


class HeldGradient(Protocol):
    """A module's gradient between its backward passes and its step, from its `held_gradient()`.

    `accelerate` makes a module's attribute `average_gradient` this object's `average`.
    """

    average: object | None  # A `GradientSyncer`. While it is set, backward holds.
    claims: int  # Others who will call `step`.
    passes: int
    is_averaged: bool  # Both since the last pass.
    is_applied: bool
    seed: int | None  # Of the next step's stochastic rounding.

    def rows(self) -> Tensor:
        """Each held id's row among all the module's rows, or their number if it reads none."""

    def sum_by_row(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        """Become a sum for each of the ascending `rows`, of which each table has its count."""

    def rates(self) -> Tensor:
        """The learning rate and the other numbers of the last pass, which `step` will use."""

    def step(self) -> None: ...

    def zero_grad(self) -> None: ...


class HostRows(Protocol):
    """Rows of tables in host memory, wherever they lie now, from a module's `host_rows()`.

    `array` is 0 for the weights, and then each state. `rows` are numbered among all the module's.
    """

    def holds(self, table: int) -> bool: ...

    def read(self, array: int, rows: Tensor, values: Tensor) -> None: ...

    def write(self, array: int, rows: Tensor, values: Tensor) -> None: ...
