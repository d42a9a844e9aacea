"""Device time, wall time and peak memory of a step."""

import statistics
from collections.abc import Callable

import torch

from recsys_tools.bench.common.timing import seconds_when_idle

Step = Callable[[int], object]

_ROUNDS = 5
_STEPS = 8
_WALL_ROUNDS = {"cuda": 9, "cpu": 3}
_WALL_STEPS = 24
_HEAD_START_CYCLES = 40_000_000


def device_ms(step: Step, steps: int = _STEPS) -> float:
    """Return the median device time of a step.

    The GPU sleeps while the host queues the steps, so that none waits for its launches.
    """
    times: list[float] = []
    cycles = _HEAD_START_CYCLES
    while len(times) < _ROUNDS:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(cycles)
        start.record()
        for number in range(steps):
            step(number)
        end.record()
        host_was_ahead = not start.query()
        end.synchronize()
        if host_was_ahead:
            times.append(start.elapsed_time(end) / steps)
        elif (cycles := 2 * cycles) > 64 * _HEAD_START_CYCLES:
            raise RuntimeError("the step waits for the device, so its device time is unknown")
    return statistics.median(times)


def wall_ms(steps: list[Step], device: torch.device) -> list[float]:
    """Return each step's median time in a plain loop.

    They take turns, so that a slow spell of the host does not fall on one.
    """
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(_WALL_ROUNDS[device.type]):
        for step, its_times in zip(steps, times, strict=True):
            start = seconds_when_idle(device.type)
            for number in range(_WALL_STEPS):
                step(number)
            its_times.append((seconds_when_idle(device.type) - start) * 1e3 / _WALL_STEPS)
    return list(map(statistics.median, times))


def peak_bytes(step: Step) -> int:
    """Return the most memory that one step uses at once, its output included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    step(0)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before


def copy_bytes_per_ms(device: torch.device) -> float:
    source = torch.empty(1 << 30, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / device_ms(lambda _: target.copy_(source))
