"""Keeps the state of TorchRec's fused optimizer current, where part of it lives in a cache."""

from collections.abc import Iterable
from typing import Any


def flush_before_reading(optimizers: Iterable[Any], module: Any) -> None:
    """A combined optimizer saves and loads its members' states without calling the members."""
    for optimizer in optimizers:
        for parameter, state in optimizer.state.items():
            optimizer.state[parameter] = _TableState(state, module)


class _TableState(dict[str, Any]):
    """Views of one table's state at home."""

    def __init__(self, views: dict[str, Any], module: Any) -> None:
        super().__init__(views)
        self._module = module

    def __getitem__(self, name: str) -> Any:
        self._module.flush()
        return super().__getitem__(name)

    def items(self) -> Any:
        self._module.flush()
        return super().items()

    def values(self) -> Any:
        self._module.flush()
        return super().values()
