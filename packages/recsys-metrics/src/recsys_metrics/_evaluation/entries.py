"""The things that users ask a value of: a torchmetrics metric or collection, or a RecMetric."""

from typing import Any

from torch import Tensor, nn
from torchmetrics import Metric

from recsys_metrics._common.patching import overriding
from recsys_metrics._torchmetrics.lifecycle import unsynced_compute
from recsys_metrics._torchmetrics.packing import PLAIN_RULES, Rules, find_metrics

Overrides = list[tuple[object, dict[str, Any]]]


class Entry:
    """`module` gives the value, from the states of the metrics in `members`."""

    def __init__(
        self, module: Any, members: dict[str, Metric], packable: bool, rules: Rules = PLAIN_RULES
    ) -> None:
        self.module = module
        self.members = members
        self.packable = packable
        self.rules = rules

    def flush(self) -> None:
        """Apply any updates that are being held back."""

    def prepare(self) -> Overrides:
        """Get the states ready to send. The result applies, last, while the value is computed."""
        return []

    def compute(self) -> Any:
        return self.module.compute()

    def compute_local(self) -> Any:
        members = self.members.values()
        with overriding((metric, unsynced_compute(metric)) for metric in members):
            return detached(self.module.compute())


def plain_entry(module: Any, metric: nn.Module, label: str) -> Entry:
    """`module` gives the value, from a torchmetrics metric or collection."""
    return Entry(module, *find_metrics(metric, label, PLAIN_RULES))


def detached(value: Any) -> Any:
    """A metric may return its own state, which the next update would change under the caller."""
    if isinstance(value, Tensor):
        return value.clone()
    if type(value) is dict:
        return {key: detached(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(detached(item) for item in value)
    return value
