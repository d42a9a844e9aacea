"""Clocks and memory gauges."""

import contextlib
import gc
import itertools
import json
import re
import resource
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from recsys_tools.bench.common.timing import synchronize

_DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_HOST_CALLS = ("cuda_runtime", "cuda_driver")
_GIVES_WORK = re.compile(r"cu(da)?(Launch(Cooperative)?Kernel|GraphLaunch|Memcpy|Memset)")


def step_times(step: Callable[[], object], count: int, device: torch.device) -> list[float]:
    """Return the milliseconds from the end of each step to the end of the next."""
    if device.type == "cpu":
        ends = []
        for _ in range(count + 1):
            step()
            ends.append(time.perf_counter())
        return [1000 * (end - start) for start, end in itertools.pairwise(ends)]
    # Events see a step end whether the host or the device is behind, and make neither wait.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
    stream = torch.cuda.current_stream(device)
    for event in events:
        step()
        event.record(stream)
    torch.cuda.synchronize(device)
    return [start.elapsed_time(end) for start, end in itertools.pairwise(events)]


def profile_steps(
    step: Callable[[], object], count: int, device: torch.device, trace: Path | None
) -> tuple[float | None, float | None]:
    """Profile `count` steps, and write the profile to `trace` if it is given.

    Returns a step's milliseconds in which any stream was busy, and its launches and copies.
    """
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CUDA] * on_gpu + [ProfilerActivity.CPU] * (trace is not None)
    synchronize(device.type)
    with profile(activities=activities) as profiler:
        for _ in range(count):
            step()
        synchronize(device.type)
    with tempfile.TemporaryDirectory() as folder:
        path = trace or Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        if not on_gpu:
            return None, None
        events = json.loads(path.read_text(errors="replace"), strict=False)["traceEvents"]
    spans = [(e["ts"], e["ts"] + e["dur"]) for e in events if e.get("cat") in _DEVICE_WORK]
    launches = sum(
        e.get("cat") in _HOST_CALLS and bool(_GIVES_WORK.match(e["name"])) for e in events
    )
    return (covered(spans) / count / 1000, launches / count) if spans else (None, None)


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """Return the length of the spans' union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def release_memory(device: torch.device) -> None:
    """Free unused memory. No CUDA graph may be replayed afterwards: it would lack its workspace."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        # cuBLAS keeps a workspace for each thread and stream that ever used it.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def reset_peaks(device: torch.device) -> None:
    # Where Linux refuses this, peak RSS is the process's so far.
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        torch.cuda.reset_accumulated_memory_stats(device)


def memory_in_use(device: torch.device) -> dict[str, int]:
    """Return the bytes now in use, under the names that `read_peaks` gives their peaks."""
    in_use = {"peak_rss_bytes": _status_bytes("VmRSS") or 0}
    if device.type == "cuda":
        in_use["peak_allocated_bytes"] = torch.cuda.memory_allocated(device)
        in_use["peak_reserved_bytes"] = torch.cuda.memory_reserved(device)
    return in_use


def read_peaks(device: torch.device) -> dict[str, Any]:
    stats = torch.cuda.memory_stats(device) if device.type == "cuda" else {}
    rss = _status_bytes("VmHWM") or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "peak_rss_bytes": rss,
        "peak_allocated_bytes": stats.get("allocated_bytes.all.peak"),
        "peak_reserved_bytes": stats.get("reserved_bytes.all.peak"),
        "allocation_retries": stats.get("num_alloc_retries"),
    }


def _status_bytes(name: str) -> int | None:
    found = re.search(rf"^{name}:\s*(\d+)", Path("/proc/self/status").read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else None
