"""Save and restore a run's checkpoints, and load its parent's last one, with recsys-sharding."""

import contextlib
import errno
import logging
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel

from recsys_sharding import CheckpointManager, load_checkpoint
from recsys_tools.errors import UserError, say
from recsys_tools.train import placement
from recsys_tools.train.job import Job, parent_folder
from recsys_tools.train.record import RunRecord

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


def load_parent(
    record: RunRecord, model: DistributedModelParallel, optimizer: torch.optim.Optimizer
) -> None:
    """Load the last checkpoint of `record`'s parent into `model` and `optimizer`. Collective.

    A table that has grown is filled with copies of its old rows. An id's row is its hash modulo the
    number of rows, so every id keeps its vector and its optimizer state.
    """
    path, parent = record.settings.from_run, record.parent
    assert parent is not None
    last = str(parent_folder(record).checkpoints / f"step-{parent.steps:09d}")
    try:
        with reporting_load_errors(show_warnings=False):
            report = load_checkpoint(model, last, optimizer=optimizer, strict=False)
    except UserError as error:
        raise UserError(f"{error}; --out {path} --resume rebuilds it") from None
    if report.new or report.mismatched or report.dropped or report.state_left:
        raise UserError(f"the checkpoint {last} does not belong to the run in {path}")
    if report.grown:
        weights, states = model.state_dict(), model.fused_optimizer.state_dict()["state"]
        for name, (old_rows, _) in report.grown.items():
            for tensor in (weights[name], *states.get(name, {}).values()):
                for shard in tensor.local_shards():  # Table-wise, so a shard is the full table.
                    copies = shard.tensor.detach().unflatten(0, (-1, old_rows))
                    copies[1:] = copies[0]
        model.load_state_dict(weights)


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
