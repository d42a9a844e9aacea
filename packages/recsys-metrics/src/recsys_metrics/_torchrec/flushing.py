"""Applies buffered updates before anything uses a RecMetric's states."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torchrec.metrics.rec_metric import RecMetric


def do_nothing(*args: object, **kwargs: object) -> None:
    pass


class _FlushingList(nn.ModuleList):
    """Replaces a RecMetric's list of computations, by which all its methods reach the states."""

    flush: Callable[[], None] = staticmethod(do_nothing)

    def __iter__(self) -> Iterator[nn.Module]:
        self.flush()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.flush()
        return super().__getitem__(index)

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        self.flush()
        return super().named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.flush()
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.flush()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.flush()
        return super()._apply(*args, **kwargs)


def call_before_use(metric: RecMetric, flush: Callable[[], None]) -> None:
    """Have `flush` called before anything reads, replaces or updates the metric's states."""
    if getattr(metric._metrics_computations, "flush", None) != flush:
        flushing = _FlushingList(list(metric._metrics_computations))
        flushing.flush = flush
        metric._metrics_computations = flushing
