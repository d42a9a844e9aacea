"""Count the collectives and tensor operators that a block of code runs."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class Traffic(TorchDispatchMode):
    """Counts at the dispatcher, so it sees a collective whichever Python function started it.

    `nbytes` is the size of the collectives' results on this rank. `operators` leaves out views,
    which launch no kernel.
    """

    def __init__(self) -> None:
        super().__init__()
        self.collectives = 0
        self.nbytes = 0
        self.operators = 0

    def __torch_dispatch__(
        self,
        func: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func.namespace == "c10d":
            self.collectives += 1
            self.nbytes += 0 if "barrier" in func.name() else _nbytes(args[0])
        elif func.namespace != "profiler" and not func.is_view:
            self.operators += 1
        return func(*args, **(kwargs or {}))


def _nbytes(tensors: Tensor | list) -> int:
    return tensors.nbytes if isinstance(tensors, Tensor) else sum(map(_nbytes, tensors))
