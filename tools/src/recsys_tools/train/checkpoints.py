"""Save and restore a run's checkpoints with recsys-sharding."""

import contextlib
import errno
import logging
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel

from recsys_sharding import CheckpointManager
from recsys_tools.errors import UserError, say
from recsys_tools.train import placement
from recsys_tools.train.job import Job

_CHECKPOINTS_KEPT = 2


class Checkpoints:
    """The checkpoints of `model` and `optimizer` in `job`'s folder. Without one, none are kept.

    Every call is collective, and raises `UserError` if the files cannot be read or written.
    """

    def __init__(
        self, job: Job, model: DistributedModelParallel, optimizer: torch.optim.Optimizer
    ) -> None:
        self._manager = None
        if job.folder is None:
            return
        # Saving in the background needs a copy of the tables in host memory.
        table_bytes = 4 * sum(job.record.features.table_rows) * job.record.settings.embedding_dim
        by_rank = placement.measure_free_memory(model.device)
        self._manager = CheckpointManager(
            model,
            str(job.folder.checkpoints),
            optimizer=optimizer,
            keep=_CHECKPOINTS_KEPT,
            background=all(2 * table_bytes < memory.on_host for memory in by_rank),
            incremental=True,
        )

    def restore(self) -> int:
        """Load the newest intact checkpoint and return its step, or 0 if there is none."""
        with reporting_load_errors():
            return (self._manager and self._manager.restore()) or 0

    def save(self, step: int, is_last: bool) -> None:
        """Start saving a checkpoint of `step`. The last is full, so that it needs no other."""
        if self._manager:
            with _reporting_save_errors():
                self._manager.save(step, full=is_last)

    def wait(self) -> None:
        """Wait until the last checkpoint is written."""
        if self._manager:
            with _reporting_save_errors():
                self._manager.wait()


@contextlib.contextmanager
def reporting_load_errors(show_warnings: bool = True) -> Iterator[None]:
    """Raise the errors of loading a checkpoint as `UserError`.

    With `show_warnings`, rank 0 prints recsys-sharding's warnings as the command's own notes.
    """

    def intercept(record: logging.LogRecord) -> bool:
        if show_warnings and not (dist.is_initialized() and dist.get_rank()):
            say(record.getMessage())
        return False

    logging.getLogger("recsys_sharding").addFilter(intercept)
    try:
        yield
    except (OSError, ValueError) as error:
        raise UserError(str(error)) from None
    finally:
        logging.getLogger("recsys_sharding").removeFilter(intercept)


@contextlib.contextmanager
def _reporting_save_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise UserError(
            f"{error.strerror or error}; {'free some space' if is_full else 'fix that'}, then "
            "continue from the last intact checkpoint with --resume"
        ) from None
