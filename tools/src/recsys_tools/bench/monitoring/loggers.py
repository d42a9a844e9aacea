"""Time log calls that emit nothing."""

import logging
import os
import timeit
from unittest import mock

from recsys_monitoring import one_time_logger, one_time_rank0_logger

_CALLS = 10_000
_REPEATS = 5


def measure_calls() -> dict[str, float]:
    """Nanoseconds a call, by case: the best of a few runs."""
    plain = logging.getLogger(__name__)
    plain.setLevel(logging.WARNING)
    plain.propagate = False
    plain.handlers = [logging.NullHandler()]
    cases = {
        "one_time_logger, after its one emission": one_time_logger(__name__).warning,
        "one_time_rank0_logger, on another rank": one_time_rank0_logger(__name__).warning,
        "one_time_logger, below its level": one_time_logger(__name__).debug,
        "a plain logger, below its level": plain.debug,
        "a plain logger, with a NullHandler": plain.warning,
    }
    timers = {
        case: timeit.Timer("log('step %d', 1)", globals={"log": log}) for case, log in cases.items()
    }
    with mock.patch.dict(os.environ, RANK="1"):
        return {
            case: min(timer.repeat(_REPEATS, _CALLS)) / _CALLS * 1e9
            for case, timer in timers.items()
        }
