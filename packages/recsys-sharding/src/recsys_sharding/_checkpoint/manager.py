"""`CheckpointManager`: periodic saves, retention and resuming."""

import logging
import operator
import os
import threading
from collections.abc import Mapping

import torch.distributed as dist
from torch.distributed.checkpoint.stateful import Stateful
from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._checkpoint.files.paths import CheckpointPath
from recsys_sharding._checkpoint.files.series import CheckpointSeries
from recsys_sharding._checkpoint.files.shards import RowRecord, all_local_shards
from recsys_sharding._checkpoint.files.writing import CheckpointWriter, writing_together
from recsys_sharding._checkpoint.save_load import (
    collect_state,
    collect_tables,
    load_state,
    require_sharded,
    uncompiled,
)
from recsys_sharding._checkpoint.shield import Release, run_shielded
from recsys_sharding._checkpoint.state.objects import (
    OBJECTS,
    check_objects,
    collect_objects,
    install_objects,
    read_objects,
)
from recsys_sharding._checkpoint.state.optimizers import Optimizers
from recsys_sharding._common.channel import Channel
from recsys_sharding._object_collectives import (
    Ranks,
    failing_together,
    from_first_rank,
    require_same,
)

logger = logging.getLogger("recsys_sharding")


class CheckpointManager:
    """Saves checkpoints to a folder, removes old ones, and resumes from the newest intact one.

    The constructor and the methods are collective, and an error on one rank is raised on all. If a
    signal handler raises during `save` or `wait`, the save is finished first.

    Args:
        model: a `ModelParallel2D` or any other `DistributedModelParallel`.
        path: a folder or an fsspec URL that all ranks see, and that no other job writes to.
        optimizer: an optimizer or a list of them. The fused optimizer is saved in any case.
        objects: other things to save, by name. Each has `state_dict` and `load_state_dict`.
        keep: how many checkpoints to keep, or None for all.
        background: whether `save` returns as soon as the state is copied to host memory. Call
            `wait` before the program ends.
        incremental: whether `save` writes only the rows that changed since the last checkpoint,
            where that is cheaper. The checkpoints that a kept one builds on are kept too.

    Raises:
        TypeError: if the model is not sharded, or an object has no state dict or is an optimizer.
        ValueError: if `path` or `keep` is invalid, or the ranks pass different arguments.
    """

    def __init__(
        self,
        model: DistributedModelParallel,
        path: str | os.PathLike,
        *,
        optimizer: Optimizers = None,
        objects: Mapping[str, Stateful] | None = None,
        keep: int | None = 3,
        background: bool = False,
        incremental: bool = False,
    ) -> None:
        model = uncompiled(model)
        with failing_together():
            require_sharded(model)
            self._objects = dict(objects or {})
            check_objects(self._objects)
            if keep is not None and operator.index(keep) < 1:
                raise ValueError(f"keep must be at least 1, or None to keep all, not {keep}")
            root = CheckpointPath(path)
        settings = {
            "the checkpoints' path": str(root),
            "the objects": sorted(self._objects),
            "background": bool(background),
            "incremental": bool(incremental),
            "whether an optimizer is given": optimizer is not None,
        }
        require_same(settings)
        self._model, self._optimizer, self._series = model, optimizer, CheckpointSeries(root)
        self._keep, self._background, self._is_first = keep, background, dist.get_rank() == 0
        self._record = RowRecord() if incremental else None
        # Only the threads of `run_shielded` take it: a signal handler may call `wait` or `save`.
        self._saving = threading.Lock()
        self._error: BaseException | None = None  # The last save's, until a call has raised it.
        self._last_step: int | None = None  # The last save's, if it succeeded.
        # A token for each `save` and `wait` since the last save began that has not returned. An
        # interrupted call leaves its token here.
        self._open_calls: set[object] = set()
        # A background thread's collectives must not mix with those of training.
        self._writers = Channel(range(dist.get_world_size())) if background else None

    def restore(self) -> int | None:
        """Load the newest intact checkpoint and return its step, or None if none was saved.

        It waits for a background save first. A damaged checkpoint is skipped with a warning.

        Raises:
            ValueError: if every checkpoint is damaged, or the newest intact one does not fit.
            OSError: if the folder cannot be read.
        """
        self.wait()
        self._last_step = None
        if (checkpoint := self._series.newest_intact(group=None)) is None:
            return None
        states = read_objects(self._objects, checkpoint)
        load_state(self._model, checkpoint, self._optimizer)
        install_objects(self._objects, states, self._model)
        if self._record is not None:  # So that the next save can build on this checkpoint.
            self._record, tables = RowRecord(), collect_tables(self._model)
            with failing_together():
                shards = [shard for shard in all_local_shards(tables) if shard.is_tracked]
                self._record.accept(self._record.compare(shards))
        return checkpoint.step

    def save(self, step: int, *, full: bool = False) -> None:
        """Sync the replicas and save as `step`. Older checkpoints are removed once it is intact.

        With `full`, an incremental manager writes a checkpoint that needs no other.

        Raises:
            ValueError: if `step` does not exceed every intact checkpoint's, or if the state holds
                a value that `restore` could not load.
            OSError: if this save cannot write, or the last background save could not. Nothing is
                saved then, and the call can be repeated.
        """
        self._open_calls.add(call := object())
        is_writing = run_shielded(lambda release: self._save(step, full, call, release))
        self._open_calls.discard(call)
        if not is_writing:
            self._raise_error()

    def wait(self) -> None:
        """Wait until the last save is intact, or raise its error."""
        self._open_calls.add(call := object())
        if self._saving.locked():
            run_shielded(self._wait_for_save)
        self._open_calls.discard(call)
        self._raise_error()

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _wait_for_save(self, _: Release) -> None:
        with self._saving:
            pass

    def _save(self, step: int, full: bool, call: object, release: Release) -> None:
        """Run one save in its thread. In the background, release the caller before writing."""
        with self._saving:
            is_released = False
            try:
                if self._error is not None or self._repeats_interrupted_save(step, call):
                    return
                self._open_calls &= {call}
                writer, step = self._prepare(step, full), operator.index(step)
                self._last_step = None
                if self._background:
                    is_released = True
                    release()
                self._write(writer, step, self._writers)
                self._last_step = step
            except BaseException as error:
                self._error = error
                if is_released:  # The program may end without a call that would raise it.
                    logger.error("The save of step %d failed: %s", step, error)

    def _repeats_interrupted_save(self, step: int, call: object) -> bool:
        """Return whether `step` was just saved, but a signal kept the caller from learning that.

        It runs no collective, since the signal may have reached only some ranks. For the same
        reason, any other repeat of the last step is refused here.
        """
        if self._last_step is None or step != self._last_step:
            return False
        if self._open_calls - {call}:
            return True
        self._series.require_later(step)
        return False

    def _prepare(self, step: int, full: bool) -> CheckpointWriter:
        """Do the part of a save for which training must pause. Collective."""
        with failing_together():
            if (step := operator.index(step)) < 0:
                raise ValueError(f"step must not be negative, but is {step}")
        require_same({"the step": step, "full": bool(full)})
        from_first_rank(lambda: self._series.require_later(step))
        state = collect_state(self._model, self._optimizer)
        state[OBJECTS] = collect_objects(self._objects, self._model)
        writer = CheckpointWriter(
            state, self._record, lambda: None if full else self._series.base()
        )
        with failing_together():
            writer.require_loadable()
            if self._background:
                writer.copy_to_host()
        return writer

    def _write(self, writer: CheckpointWriter, step: int, group: Ranks) -> None:
        folder = self._series.folder_of(step)
        with writing_together(folder.path, group):
            if self._is_first:
                self._series.remove_unfinished()
        writer.write(folder, step, group)
        with failing_together(group):
            if self._is_first:
                self._series.keep_newest(self._keep, step)
