"""Times a reporting step on its device."""

import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from recsys_kernels._engine import Engine

FORWARD_TIME = "tbe.forward_time"
BACKWARD_TIME = "tbe.backward_time"


class Owner(Protocol):
    """What a probe uses of its `StepReporter`."""

    step: int
    engine: Engine

    def submit(self, report: Callable[[], None], ready: torch.Event | None) -> None: ...

    def report_counts(self, step: int, per_feature: list[int]) -> None: ...

    def take_traffic(self, step: int) -> Callable[[], None] | None: ...

    def report_time(self, step: int, event: str, milliseconds: float) -> None: ...


class StepProbe:
    """Times the two passes of one reporting step. The counts are reported with the first."""

    def __init__(
        self, owner: Owner, on_gpu: bool, read_counts: Callable[[], list[int]] | None
    ) -> None:
        self._owner = owner
        self._step = owner.step
        self._on_gpu = on_gpu
        self._read_counts = read_counts

    def time_forward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._time(FORWARD_TIME, function, arguments)

    def time_backward(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._on_gpu and torch.cuda.is_current_stream_capturing():
            return function(*arguments)
        return self._time(BACKWARD_TIME, function, arguments)

    def _time(self, event: str, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        def report() -> None:
            if read_counts is not None:
                self._owner.report_counts(self._step, read_counts())
            if report_traffic is not None:
                report_traffic()
            elapsed = start.elapsed_time(end) if self._on_gpu else (end - start) * 1e3
            self._owner.report_time(self._step, event, elapsed)

        read_counts, self._read_counts = self._read_counts, None
        with self._owner.engine.on_device():
            start = self._now()
            try:
                return function(*arguments)
            finally:
                # Also after a failure: the counts may name the bad ids that caused it.
                end = self._now()
                is_forward = event == FORWARD_TIME
                report_traffic = self._owner.take_traffic(self._step) if is_forward else None
                ready = end if report_traffic is None else self._now()
                self._owner.submit(report, ready if self._on_gpu else None)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        # Unlike `torch.cuda.Event`, it finds the current stream without slow Python.
        event = torch.Event("cuda", enable_timing=True)
        event.record()
        return event
