"""Training curves for TensorBoard."""

import io
import os
import time

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter

from recsys_tools.train.logs import Logs
from recsys_tools.train.run_folder import CURVES


class Curves:
    """Writes at once and from this thread, so that a full disk costs only the curves.

    TensorBoard's `EventFileWriter` writes from a thread that dies of it, and can leave us waiting.
    """

    def __init__(self, logs: Logs, first_step: int) -> None:
        self._logs = logs
        self._name = f"{CURVES}/events.out.tfevents.{int(time.time())}.{os.getpid()}.recsys"
        self._append(Event(file_version="brain.Event:2"))
        # Tells TensorBoard to drop what a killed run wrote after its last checkpoint.
        self._append(Event(step=first_step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, step: int, values: dict[str, float]) -> None:
        event = Event(step=step)
        for tag, value in values.items():
            event.summary.value.add(tag=tag, simple_value=value)
        self._append(event)

    def _append(self, event: Event) -> None:
        event.wall_time = time.time()
        RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
        self._logs.append(self._name, record.getvalue())
