"""recsys-sharding's checkpoints, with their errors and warnings as the command's."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from recsys_sharding import CheckpointManager
from recsys_tools.errors import UserError, say
from recsys_tools.train import placement
from recsys_tools.train.job import Job

_KEPT = 2


class Checkpoints:
    """Those of a run, if it has a folder. Every rank makes each call."""

    def __init__(self, job: Job, model: Any, optimizer: torch.optim.Optimizer) -> None:
        self._manager = None
        if job.folder is None:
            return
        size = 4 * sum(job.record.features.table_rows) * job.record.settings.embedding_dim
        has_room = all(2 * size < room.on_host for room in placement.measure_rooms(model.device))
        self._manager = CheckpointManager(
            model, str(job.folder.checkpoints), optimizer=optimizer, keep=_KEPT, background=has_room
        )

    def restore(self) -> int:
        with loading():
            return (self._manager and self._manager.restore()) or 0

    def save(self, step: int) -> None:
        if self._manager:
            with _saving():
                self._manager.save(step)

    def wait(self) -> None:
        if self._manager:
            with _saving():
                self._manager.wait()


@contextlib.contextmanager
def loading(is_quiet: bool = False) -> Iterator[None]:
    def tell(record: logging.LogRecord) -> bool:
        if not is_quiet and not (dist.is_initialized() and dist.get_rank()):
            say(record.getMessage())
        return False

    logging.getLogger("recsys_sharding").addFilter(tell)
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(str(error)) from None
    finally:
        logging.getLogger("recsys_sharding").removeFilter(tell)


@contextlib.contextmanager
def _saving() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise UserError(
            f"{error.strerror or error}; {'make room' if is_full else 'fix that'}, then continue "
            "from the last intact one with --resume"
        ) from None
