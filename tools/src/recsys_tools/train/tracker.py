"""The loss and the speed of a run, for the progress display and TensorBoard."""

import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from recsys_tools.errors import say
from recsys_tools.progress import Progress
from recsys_tools.train.curves import Curves
from recsys_tools.train.job import Job
from recsys_tools.train.logs import Logs
from recsys_tools.train.quality import require_finite

# The first steps compile kernels and capture graphs, so the speed is taken after them.
_WARM_UP_STEPS = 10


def steps_between_reports(steps: int) -> int:
    return min(max(steps // 50, 1), 100)


class Tracker:
    """Waits for the device and the other ranks at each report, not on every step."""

    def __init__(self, job: Job, logs: Logs | None, first_step: int, steps: int) -> None:
        leader = dist.get_rank() == 0
        self._interval = steps_between_reports(steps)
        earlier = (job.folder and job.folder.read_results()) or {}
        self.samples_per_second = earlier.get("samples_per_second", 0.0)  # If no step is left.
        self._steps = steps
        self._step_rows = job.train.rows * job.record.settings.epochs / steps
        self._warm_step = first_step + min(_WARM_UP_STEPS, (steps - first_step) // 2)
        self._clock_step = first_step
        self._losses: list[torch.Tensor] = []
        self._progress = Progress("Training", "steps", steps, shown=leader)
        self._curves = Curves(logs, first_step) if logs and leader else None
        if leader and first_step == steps:
            say("The run has finished already: testing its last checkpoint")
        elif leader and first_step:
            say(f"Resuming after step {first_step:,} of {steps:,}")
        elif leader and job.folder and job.resumes:
            say(f"{job.folder.path} has no checkpoint yet, so training starts from the beginning")

    def __enter__(self) -> "Tracker":
        self._progress.__enter__()
        self._clock_start = time.perf_counter()
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.__exit__(*error)

    def add(self, step: int, losses: Sequence[torch.Tensor], check_now: bool = False) -> None:
        """Collective. Raises on all ranks if the loss is not finite when it is checked."""
        self._losses += losses
        if not check_now and step % self._interval and step not in (self._warm_step, self._steps):
            return
        loss, self._losses = torch.stack(self._losses).mean(), []
        dist.all_reduce(loss)
        mean, now = loss.item() / dist.get_world_size(), time.perf_counter()
        require_finite(mean)
        rows = (step - self._clock_step) * self._step_rows
        self.samples_per_second = speed = rows / (now - self._clock_start)
        if step == self._warm_step:
            self._clock_step, self._clock_start = step, now
        self._progress.update(step, f", loss {mean:.4f}, {speed:,.0f} samples/s")
        if self._curves:
            self._curves.add(step, {"train/loss": mean, "train/samples_per_second": speed})

    def add_test_scores(self, scores: dict[str, float]) -> None:
        if self._curves:
            self._curves.add(self._steps, {f"test/{name}": value for name, value in scores.items()})
