"""Lookups inside a CUDA graph: possible on one rank, with recsys-kernels and fixed id counts."""

import contextlib
from collections import Counter
from typing import Any

from recsys_pipeline._compat import (
    kjts,
    nn_modules,
    sharded,
)
from recsys_pipeline._contracts import StepCounter, is_replayable
from recsys_pipeline._overlap.calls import Call
from recsys_pipeline._overlap.prefetch import Prefetch


def lookup_form(prefetch: Prefetch) -> list[Any] | None:
    """All that a graph of this step's lookups would freeze, or None if they must run as Python."""
    form: list[Any] = []
    for call in _lookups(prefetch):
        context, features = prefetch.results[call]
        kernels = sharded.local_kernels(call.module, context)
        if kernels is None or not all(map(is_replayable, kernels)):
            return None
        form += [
            (id(kernel), [(each.data_ptr(), each.requires_grad) for each in tensors])
            for kernel in kernels
            for tensors in [nn_modules.own_tensors(kernel)]
        ]
        for kjt in features:
            parts = {name: (t.shape, t.dtype) for name, t in kjts.lookup_parts(kjt).items()}
            form.append((parts, kjt.length_per_key()))
    return form or None


def _lookups(prefetch: Prefetch) -> list[Call]:
    return [call for call in prefetch.calls if call.is_lookup]


class StaticIds:
    """Copies of a step's distributed ids, at addresses that a graph can read at every replay."""

    def __init__(self, prefetch: Prefetch) -> None:
        self.kernels: list[Any] = []
        self._inputs: dict[str, tuple[Any, Any]] = {}
        self._parts = []
        for call in _lookups(prefetch):
            context, features = prefetch.results[call]
            copies = [kjts.clone_parts(kjt) for kjt in features]
            self._inputs[call.name] = context, type(features)(copies)
            self._parts += [kjts.lookup_parts(copy) for copy in copies]
            self.kernels += sharded.local_kernels(call.module, context) or []
        # A module that is called twice takes two steps of its own in each replay.
        self.counters: Counter[StepCounter] = Counter(
            filter(None, (kernel.step_counter() for kernel in self.kernels))
        )

    def is_reporting_step(self) -> bool:
        return any(counter.reports_within(steps) for counter, steps in self.counters.items())

    def look_up(self, call: Call) -> Any:
        with contextlib.ExitStack() as capturing:
            for counter in self.counters:
                capturing.enter_context(counter.uncounted())
            return call.module.compute_and_output_dist(*self._inputs.pop(call.name))  # type: ignore[operator]

    def refill(self, prefetch: Prefetch) -> None:
        """Use up the ids that `prefetch` received, which must have the same `lookup_form`."""
        received = [kjt for call in _lookups(prefetch) for kjt in prefetch.results.pop(call)[1]]
        for parts, kjt in zip(self._parts, received, strict=True):
            for name, tensor in kjts.lookup_parts(kjt).items():
                parts[name].copy_(tensor)
        for counter in self.counters.elements():
            counter.count_replayed_step()
