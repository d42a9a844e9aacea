"""What a run reports while it trains: progress, TensorBoard curves and embedding statistics."""

import contextlib
import io
import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import torch
import torch.distributed as dist
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from recsys_tools.errors import describe, say
from recsys_tools.locations import Url
from recsys_tools.progress import Progress
from recsys_tools.train.job import Job
from recsys_tools.train.metrics import Scores, require_finite
from recsys_tools.train.run_folder import CURVES, STATISTICS, RunFolder, repeating

_SECONDS_BETWEEN_UPLOADS = 10
# The first steps compile kernels and capture graphs, so the speed is measured after them.
_WARM_UP_STEPS = 10


class DiskLogs:
    """The log files in a local `folder`. Every rank appends to them directly.

    Attributes:
        statistics_path: The file to which this rank writes its embedding statistics.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._has_failed = False
        self.statistics_path = str(folder / STATISTICS)

    def append(self, name: str, data: bytes) -> None:
        """Append `data` to the file `name`. After a failure, warn once and write no more."""
        if self._has_failed:
            return
        path = self._folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "ab") as file:
                file.write(data)
        except OSError as error:
            self._has_failed = True
            say(f"{path.parent}: training continues without curves ({describe(error)})")

    def gather_statistics(self) -> None:
        """Do nothing, since the statistics are in the folder already."""


class UploadedLogs:
    """The log files at the URL `folder`.

    An object store cannot append, so rank 0 keeps each file in memory and uploads all of it. Each
    rank writes its embedding statistics to the local file `statistics`, through `statistics_path`.
    """

    def __init__(self, folder: Url, statistics: IO[bytes]) -> None:
        self._folder, self._statistics = folder, statistics
        self._chunks: dict[str, list[bytes]] = {}
        self._before_resume: dict[str, bytes] = {}
        self._uploaded_chunks: dict[str, int] = {}
        self._unfinished_line, self._has_failed = b"", False
        self.statistics_path = f"/proc/self/fd/{statistics.fileno()}"

    def append(self, name: str, data: bytes) -> None:
        """Add `data` to the file `name`, for the next upload."""
        self._chunks.setdefault(name, []).append(data)

    def gather_statistics(self) -> None:
        """Send each rank's new lines of statistics to rank 0. Collective."""
        text = self._unfinished_line + self._statistics.read()
        lines, newline, self._unfinished_line = text.rpartition(b"\n")
        by_rank = None if dist.get_rank() else [b""] * dist.get_world_size()
        dist.gather_object(lines + newline, by_rank)
        if by_rank:
            self.append(STATISTICS, b"".join(by_rank))

    def upload(self) -> None:
        """Upload the files that have grown. After a failure, warn once; the next call retries."""
        try:
            for name, chunks in self._chunks.copy().items():
                if (count := len(chunks)) > self._uploaded_chunks.get(name, 0):
                    file = self._folder / name
                    if name not in self._before_resume:
                        self._before_resume[name] = file.read_bytes() if file.exists() else b""
                    file.write_bytes(b"".join([self._before_resume[name], *chunks[:count]]))
                    self._uploaded_chunks[name] = count
        except OSError as error:
            if not self._has_failed:
                say(f"{self._folder}: cannot upload curves and statistics ({describe(error)})")
            self._has_failed = True


Logs = DiskLogs | UploadedLogs


@contextlib.contextmanager
def open_logs(folder: RunFolder | None) -> Iterator[Logs | None]:
    """Yield the logs of `folder`, if any. A URL's are uploaded regularly, and at the end."""
    if folder is None:
        yield None
    elif isinstance(folder.path, Path):
        yield DiskLogs(folder.path)
    else:
        with tempfile.TemporaryFile(buffering=0) as statistics:
            logs = UploadedLogs(folder.path, statistics)
            try:
                with repeating(logs.upload, _SECONDS_BETWEEN_UPLOADS):
                    yield logs
            finally:
                logs.upload()


class _CurveWriter:
    """Writes TensorBoard events synchronously, so that a full disk costs only the curves.

    TensorBoard's `EventFileWriter` has a thread that dies on a full disk and can block training.
    """

    def __init__(self, logs: Logs, first_step: int) -> None:
        self._logs = logs
        self._name = f"{CURVES}/events.out.tfevents.{int(time.time())}.{os.getpid()}.recsys"
        self._append(Event(file_version="brain.Event:2"))
        # Tells TensorBoard to drop what a killed run wrote after its last checkpoint.
        self._append(Event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._append(event)

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        self._logs.append(self._name, record.getvalue())


def steps_between_reports(steps: int) -> int:
    """Return the interval that gives about 50 reports in `steps`, and is at most 100."""
    return min(max(steps // 50, 1), 100)


class Tracker:
    """Reports a run's loss and speed on the progress display and to TensorBoard.

    It waits for the device and the other ranks only at a report, not at every step. Enter it as a
    context manager around the training loop.

    Args:
        job: The run.
        logs: Where the curves go, or None for no curves.
        first_step: The number of steps that were done before this process started.
        steps: The run's total number of steps.

    Attributes:
        samples_per_second: The speed of all ranks together, as of the last report.
    """

    def __init__(self, job: Job, logs: Logs | None, first_step: int, steps: int) -> None:
        is_first_rank = dist.get_rank() == 0
        self._interval = steps_between_reports(steps)
        # A finished run that is resumed takes no step, so it keeps its stored speed.
        results = (job.folder and job.folder.read_results()) or {}
        self.samples_per_second = results.get("samples_per_second", 0.0)
        self._steps = steps
        self._rows_per_step = job.train.rows * job.record.settings.epochs / steps
        self._last_warm_up_step = first_step + min(_WARM_UP_STEPS, (steps - first_step) // 2)
        self._timer_step = first_step
        self._losses: list[torch.Tensor] = []
        self._progress = Progress("Training", "steps", steps, shown=is_first_rank)
        self._curves = _CurveWriter(logs, first_step) if logs and is_first_rank else None
        if not is_first_rank:
            return
        if first_step == steps:
            say("The run has finished already: testing its last checkpoint")
        elif first_step:
            say(f"Resuming after step {first_step:,} of {steps:,}")
        elif job.folder and job.resumes:
            say(f"{job.folder.path} has no checkpoint yet, so training starts from the beginning")

    def __enter__(self) -> "Tracker":
        self._progress.__enter__()
        self._timer_start = time.perf_counter()
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.__exit__(*error)

    def add(self, step: int, losses: Sequence[torch.Tensor], report_now: bool = False) -> None:
        """Record the `losses` of `step`'s micro-batches, and report if it is time. Collective.

        `report_now` forces a report. A report raises `UserError` on every rank if the mean loss
        since the last one is not finite.
        """
        self._losses += losses
        is_due = step % self._interval == 0 or step in (self._last_warm_up_step, self._steps)
        if not (report_now or is_due):
            return
        loss, self._losses = torch.stack(self._losses).mean(), []
        dist.all_reduce(loss)
        mean, now = loss.item() / dist.get_world_size(), time.perf_counter()
        require_finite(mean)
        rows = (step - self._timer_step) * self._rows_per_step
        self.samples_per_second = speed = rows / (now - self._timer_start)
        if step == self._last_warm_up_step:
            self._timer_step, self._timer_start = step, now
        self._progress.update(step, f", loss {mean:.4f}, {speed:,.0f} samples/s")
        if self._curves:
            self._curves.add(step, {"train/loss": mean, "train/samples_per_second": speed})

    def add_test_scores(self, scores: Scores) -> None:
        """Write the test `scores` to TensorBoard, at the last step."""
        groups = {"test": scores} | {
            f"test/{n}": own for n, own in scores.get("labels", {}).items()
        }
        for group, own in groups.items():
            values = {f"{group}/{n}": value for n, value in own.items() if isinstance(value, float)}
            if self._curves:
                self._curves.add(self._steps, values)
