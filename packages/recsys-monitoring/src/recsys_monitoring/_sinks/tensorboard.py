"""A sink that writes TensorBoard scalars."""

import os
import socket
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from operator import attrgetter

from recsys_monitoring._event import Report, Series
from recsys_monitoring._sinks.base import BatchSink, append, local_path, require_extra

_TABLES_IN_A_TAG = 3


@dataclass(frozen=True)
class TensorBoardSink(BatchSink):
    """Writes scalars tagged `name/module/table`.

    Args:
        log_dir: A local folder. Each rank writes a run of its own, `log_dir/rank<N>`.
    """

    log_dir: str | os.PathLike[str]

    def __post_init__(self) -> None:
        require_extra(self, "tensorboard", "tensorboard")
        object.__setattr__(self, "log_dir", local_path(self.log_dir))

    def write_reports(self, reports: Sequence[Report]) -> None:
        for rank, group in groupby(reports, attrgetter("rank")):
            path, header = _event_file(os.path.join(self.log_dir, f"rank{rank}"), os.getpid())
            steps = (list(of_step) for _, of_step in groupby(group, attrgetter("step")))
            append(path, b"".join(_record(_scalars(step)) for step in steps), header=header)


@cache
def _event_file(folder: str, pid: int) -> tuple[str, bytes]:
    """Return the path of this process's file in a run, and the record that starts the file."""
    from tensorboard.compat.proto import event_pb2

    now = time.time()
    name = f"events.out.tfevents.{int(now):010d}.{socket.gethostname()}.{pid}.recsys"
    header = event_pb2.Event(wall_time=now, file_version="brain.Event:2")
    return os.path.join(folder, name), _record(header.SerializeToString())


def _record(message: bytes) -> bytes:
    """Return the bytes that TensorBoard's `RecordWriter` would write for `message`.

    `RecordWriter` checksums in a Python loop, which makes a report about four times as costly.
    `EventFileWriter` also adds a second thread and queue, and keeps a torn record on a full disk.
    """
    length = struct.pack("<Q", len(message))
    return length + _checksum(length) + message + _checksum(message)


def _checksum(data: bytes) -> bytes:
    """Return the CRC-32C, rotated and offset as the TFRecord format requires."""
    crc = _find_crc32c()(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


@cache
def _find_crc32c() -> Callable[[bytes], int]:
    try:
        from google_crc32c import value
    except ImportError:  # TensorBoard was installed without our extra.
        from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import crc32c

        return crc32c
    return value


def _scalars(reports: list[Report]) -> bytes:
    from tensorboard.compat.proto import event_pb2

    message = event_pb2.Event(wall_time=reports[0].time, step=reports[0].step)
    add = message.summary.value.add
    for report in reports:
        for tag, value in zip(_tags(report.series), report.values, strict=True):
            add(tag=tag, simple_value=value)
    return message.SerializeToString()


@lru_cache(maxsize=65536)
def _tags(all_series: tuple[Series, ...]) -> list[str]:
    return [_tag(series) for series in all_series]


def _tag(series: Series) -> str:
    name, _, module, tables, feature = series
    shown = ", ".join(tables[:_TABLES_IN_A_TAG])
    if len(tables) > _TABLES_IN_A_TAG:
        shown += f" and {len(tables) - _TABLES_IN_A_TAG} more"
    return "/".join(part for part in (name, module, shown, feature) if part)
