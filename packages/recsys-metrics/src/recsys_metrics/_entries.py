"""The things that users ask a value of: a torchmetrics metric or collection, or a RecMetric."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from recsys_metrics import _torchmetrics

Overrides = list[tuple[object, dict[str, Any]]]

_ABSENT = object()


class Entry:
    """`module` gives the value, from the states of the metrics in `members`."""

    def __init__(self, module: Any, members: dict[str, Metric], packable: bool) -> None:
        self.module = module
        self.members = members
        self.packable = packable

    def flush(self) -> None:
        """Apply any updates that are being held back."""

    def prepare(self) -> Overrides:
        """Get the states ready to send. The result applies, last, while the value is computed."""
        return []

    def compute(self) -> Any:
        return self.module.compute()

    def compute_local(self) -> Any:
        members = self.members.values()
        with overridden((metric, _torchmetrics.unsynced_compute(metric)) for metric in members):
            return detached(self.module.compute())


def entry_of(name: object, module: nn.Module) -> Entry:
    if isinstance(module, Metric | MetricCollection):
        return Entry(module, *_torchmetrics.find_metrics(module, str(name)))
    # A program that holds a RecMetric has imported TorchRec; no other should have to.
    if "torchrec.metrics.rec_metric" in sys.modules:
        from recsys_metrics import _torchrec

        if isinstance(module, _torchrec.RecMetric):
            return _torchrec.entry_to_compute(module, str(name))
    raise TypeError(
        f"{name!r} is a {type(module).__name__}, not a torchmetrics Metric or MetricCollection "
        "or a TorchRec RecMetric"
    )


@contextmanager
def overridden(overrides: Iterable[tuple[object, dict[str, Any]]]) -> Iterator[None]:
    """Set instance attributes for a while, without the cost of `nn.Module.__setattr__`."""
    saved = []
    try:
        for owner, values in overrides:
            attributes = vars(owner)
            saved.append((attributes, {name: attributes.get(name, _ABSENT) for name in values}))
            attributes.update(values)
        yield
    finally:
        for attributes, values in reversed(saved):
            for name, value in values.items():
                if value is _ABSENT:
                    del attributes[name]
                else:
                    attributes[name] = value


def detached(value: Any) -> Any:
    """A metric may return its own state, which the next update would change under the caller."""
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) is dict:
        return {key: detached(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(detached(item) for item in value)
    return value
