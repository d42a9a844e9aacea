"""What this package asks of recsys-kernels, which it never imports."""

from typing import Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class CountsSteps(Protocol):
    """An embedding module whose statistics go on after a restart. FBGEMM's is one too."""

    step: int  # Its forward calls so far. After a write, the next is reported as `step + 1`.

    def split_embedding_weights(self) -> list[Tensor]:
        """Tells it from other modules that have a `step`."""
