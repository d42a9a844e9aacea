"""Statistics as TensorBoard scalars."""

import io
import os
import re
import socket
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from operator import attrgetter
from typing import Any

from recsys_monitoring._event import Event
from recsys_monitoring._sinks.base import BatchSink, require_extra
from recsys_monitoring._sinks.files import append, local_path

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TABLES_IN_A_TAG = 3


@dataclass(frozen=True)
class TensorBoardSink(BatchSink):
    """Writes scalars tagged `name/module/table` to one run per rank, `log_dir/rank<N>`."""

    log_dir: str | os.PathLike[str]

    def __post_init__(self) -> None:
        require_extra(self, "tensorboard", "tensorboard")
        object.__setattr__(self, "log_dir", local_path(self.log_dir))

    def write(self, events: Sequence[Event]) -> None:
        for rank, group in groupby(events, attrgetter("rank")):
            path, header = _event_file(os.path.join(self.log_dir, f"rank{rank}"), os.getpid())
            append(path, _records(map(_scalars, _by_step(group))), header=header)


@cache
def _event_file(folder: str, pid: int) -> tuple[str, bytes]:
    """This process's file in a run, and the record that starts it."""
    from tensorboard.compat.proto import event_pb2

    now = time.time()
    name = f"events.out.tfevents.{int(now):010d}.{socket.gethostname()}.{pid}.recsys"
    header = event_pb2.Event(wall_time=now, file_version="brain.Event:2")
    return os.path.join(folder, name), _records([header])


def _records(messages: Iterable[Any]) -> bytes:
    # `EventFileWriter` would add a second thread and queue, and keep a torn record on a full disk.
    from tensorboard.summary.writer.record_writer import RecordWriter

    buffer = io.BytesIO()
    writer = RecordWriter(buffer)
    for message in messages:
        writer.write(message.SerializeToString())
    return buffer.getvalue()


def _by_step(events: Iterable[Event]) -> list[list[Event]]:
    return [list(group) for _, group in groupby(events, attrgetter("step"))]


def _scalars(events: list[Event]) -> Any:
    from tensorboard.compat.proto import event_pb2

    message = event_pb2.Event(wall_time=events[0].time, step=events[0].step)
    add = message.summary.value.add
    for event in events:
        tag = _tag(event.name, event.module, event.tables, event.feature)
        add(tag=tag, simple_value=event.value)
    return message


@lru_cache(maxsize=65536)
def _tag(name: str, module: str, tables: tuple[str, ...], feature: str | None) -> str:
    shown = ", ".join(tables[:_TABLES_IN_A_TAG])
    if len(tables) > _TABLES_IN_A_TAG:
        shown += f" and {len(tables) - _TABLES_IN_A_TAG} more"
    module = module[:8] if _UUID.fullmatch(module) else module
    return "/".join(part for part in (name, module, shown, feature) if part)
