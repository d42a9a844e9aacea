"""Lookups inside a CUDA graph: possible on one rank, with recsys-kernels and fixed id counts."""

from collections import Counter
from typing import Any

from torch import nn

from recsys_pipeline import _adapter
from recsys_pipeline._lookahead import Call, Prefetch


def lookup_form(prefetch: Prefetch) -> list[Any] | None:
    """All that a graph of this step's lookups would freeze, or None if they must run as Python."""
    form: list[Any] = []
    for call in _lookups(prefetch):
        context, features = prefetch.results[call]
        kernels = _adapter.replayable_kernels(call.module, context)
        if kernels is None:
            return None
        form += [
            (id(kernel), [(each.data_ptr(), each.requires_grad) for each in tensors])
            for kernel in kernels
            for tensors in [_adapter.own_tensors(kernel)]
        ]
        for kjt in features:
            parts = {name: (t.shape, t.dtype) for name, t in _adapter.kjt_parts(kjt).items()}
            form.append((parts, kjt.length_per_key()))
    return form or None


def _lookups(prefetch: Prefetch) -> list[Call]:
    return [call for call in prefetch.calls if call.is_lookup]


class StaticIds:
    """Copies of a step's distributed ids, at addresses that a graph can read at every replay."""

    def __init__(self, prefetch: Prefetch) -> None:
        self.kernels: list[nn.Module] = []
        self._inputs: dict[str, tuple[Any, Any]] = {}
        self._parts = []
        for call in _lookups(prefetch):
            context, features = prefetch.results[call]
            copies = [_adapter.kjt_clone_parts(kjt) for kjt in features]
            self._inputs[call.name] = context, type(features)(copies)
            self._parts += [_adapter.kjt_parts(copy) for copy in copies]
            self.kernels += _adapter.replayable_kernels(call.module, context) or []
        # A module that is called twice takes two steps of its own in each replay.
        self.reporters = Counter(filter(None, map(_adapter.step_reporter, self.kernels)))

    def is_reporting_step(self) -> bool:
        return any(reporter.reports_within(steps) for reporter, steps in self.reporters.items())

    def look_up(self, call: Call) -> Any:
        steps = {reporter: reporter.step for reporter in self.reporters}
        try:
            return call.module.compute_and_output_dist(*self._inputs.pop(call.name))  # type: ignore[operator]
        finally:
            for reporter, step in steps.items():  # A capture is not a step.
                reporter.step = step

    def refill(self, prefetch: Prefetch) -> None:
        """Use up the ids that `prefetch` received, which must have the same `lookup_form`."""
        received = [kjt for call in _lookups(prefetch) for kjt in prefetch.results.pop(call)[1]]
        for parts, kjt in zip(self._parts, received, strict=True):
            for name, tensor in _adapter.kjt_parts(kjt).items():
                parts[name].copy_(tensor)
        for reporter in self.reporters.elements():
            reporter.count_replayed_step()
