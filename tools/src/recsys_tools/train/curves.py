"""Training curves for TensorBoard."""

import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from recsys_tools.errors import describe, say


class Curves:
    """Writes at once and from this thread, so that a full disk costs only the curves.

    TensorBoard's `EventFileWriter` writes from a thread that dies of it, and can leave us waiting.
    """

    def __init__(self, folder: Path, first_step: int) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}.recsys"
        self._failed = False
        self._append(Event(file_version="brain.Event:2"))
        # Tells TensorBoard to drop what a killed run wrote after its last checkpoint.
        self._append(Event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, values: dict[str, float]) -> None:
        event = Event(step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._append(event)

    def _append(self, event: Event) -> None:
        if self._failed:
            return
        event.wall_time = time.time()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            self._failed = True
            say(f"{self._path.parent}: training goes on without curves ({describe(error)})")
