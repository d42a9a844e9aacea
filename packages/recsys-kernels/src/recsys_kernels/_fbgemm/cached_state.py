"""Keeps a cache in step with the parts of TorchRec that hold views of its tables."""

import functools
from collections.abc import Iterable
from typing import Any

from torchrec.distributed.model_parallel import DMPCollection


def empty_before_syncing(model: Any, modules: list[Any]) -> None:
    """`DMPCollection.sync` averages whole tables at home, and knows of no cache."""
    if isinstance(model, DMPCollection) and modules:
        model.sync = functools.partial(_sync, model, modules)


def _sync(model: Any, modules: list[Any], *arguments: Any, **named: Any) -> Any:
    for module in modules:
        module.flush()
        module.reset_cache_states()
    result = type(model).sync(model, *arguments, **named)
    for module in modules:
        module.flush()  # No prefetch starts before this.
    return result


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
