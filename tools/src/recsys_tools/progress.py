"""Progress on standard error: a bar on a terminal, an occasional line in a log."""

import sys
import time

import rich.console
import rich.progress

from recsys_tools.errors import say

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Shows the progress of one task. Enter it as a context manager around the work.

    Args:
        title: The task, such as "Reading".
        unit: What is counted, such as "rows".
        total: The final count, if it is known.
        shown: If False, nothing is printed, as on ranks other than the first.
    """

    def __init__(self, title: str, unit: str, total: int | None = None, shown: bool = True) -> None:
        self._title, self._unit, self._total, self._shown = title, unit, total, shown
        self._started = self._last_line = time.monotonic()
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TimeRemainingColumn(),
            console=rich.console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task(title, total=total)
        self._on_terminal = shown and sys.stderr.isatty()

    def __enter__(self) -> "Progress":
        if self._on_terminal:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._on_terminal:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        """The time since it was created."""
        return time.monotonic() - self._started

    def update(self, done: int, detail: str = "") -> None:
        """Show that `done` units are complete, followed by the text `detail`."""
        of_total = f"/{self._total:,}" if self._total else ""
        text = f"{self._title}: {done:,}{of_total} {self._unit}{detail}"
        due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES or done == self._total
        if self._on_terminal:
            self._bar.update(self._task, completed=done, description=text)
        elif self._shown and due:
            self._last_line = time.monotonic()
            say(text)
