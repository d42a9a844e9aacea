"""`CheckpointManager`."""

import logging
import operator
import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._adapters.torch_core import world_timeout
from recsys_sharding._checkpoint import fit
from recsys_sharding._checkpoint import objects as other_objects
from recsys_sharding._checkpoint.load import load
from recsys_sharding._checkpoint.optimizer_tree import Optimizers
from recsys_sharding._checkpoint.place import Place
from recsys_sharding._checkpoint.save import collect_state
from recsys_sharding._checkpoint.series import Series
from recsys_sharding._checkpoint.shield import Release, run_shielded
from recsys_sharding._checkpoint.writing import Writer, writing_together
from recsys_sharding._object_collectives import (
    ALONE,
    failing_together,
    from_first_rank,
    require_same,
)

logger = logging.getLogger("recsys_sharding")


class CheckpointManager:
    """Keeps a folder of checkpoints, and resumes from the newest whole one.

    Every rank makes it and calls its methods, and an error on one rank is raised on all. If a
    signal's handler raises during `save` or `wait`, the save is finished first.

    Args:
        model: a `ModelParallel2D` or any other `DistributedModelParallel`.
        path: a folder or an fsspec URL that all ranks see, and that no other job writes to.
        optimizer: one, or a list. The fused optimizer is saved in any case.
        objects: anything else with `state_dict` and `load_state_dict`, by name.
        keep: how many checkpoints to keep, or None for all.
        background: let `save` return once the state is copied to host memory. Call `wait` before
            the program ends.
    """

    def __init__(
        self,
        model: DistributedModelParallel,
        path: str | os.PathLike,
        *,
        optimizer: Optimizers = None,
        objects: Mapping[str, Any] | None = None,
        keep: int | None = 3,
        background: bool = False,
    ) -> None:
        model = fit.uncompiled(model)
        with failing_together():
            fit.check_model(model)
            self._objects = dict(objects or {})
            other_objects.check(self._objects)
            if keep is not None and operator.index(keep) < 1:
                raise ValueError(f"keep must be at least 1, or None to keep all, not {keep}")
            place = Place(path)
        settings = {
            "the checkpoints' path": place.path,
            "the objects": sorted(self._objects),
            "background": bool(background),
            "whether an optimizer is given": optimizer is not None,
        }
        require_same(settings)
        self._model, self._optimizer, self._series = model, optimizer, Series(place)
        self._keep, self._background, self._is_first = keep, background, dist.get_rank() == 0
        self._saving = threading.Lock()  # Never the main thread's, as a handler may call `wait`.
        self._failure: BaseException | None = None  # Of the last save, until it is raised.
        self._last_step: int | None = None
        self._open_calls: set[object] = set()  # Those since that save that have not returned.
        self._own_group: Any = None
        if background and dist.get_world_size() > 1:
            # The thread's collectives must not mix with those of training. The reference is weak
            # because a gloo group that lives until Python exits can abort the process.
            group = dist.new_group(backend="gloo", timeout=world_timeout(model.device))
            self._own_group = weakref.ref(group)

    def restore(self) -> int | None:
        """Load the newest whole checkpoint and return its step, or None if none was saved.

        A damaged one is passed over with a warning. If all are damaged, this raises.
        """
        self.wait()
        self._last_step = None
        if (stored := self._series.newest_whole(None)) is None:
            return None
        states = other_objects.read(self._objects, stored)
        load(self._model, stored, self._optimizer)
        other_objects.install(self._objects, states, self._model)
        return stored.step

    def save(self, step: int) -> None:
        """Sync the replicas and save. Older checkpoints go only once this one is whole.

        Raises an `OSError` if this save cannot write, or if the last one in the background could
        not. Then it can be called again.
        """
        self._open_calls.add(call := object())
        is_writing = run_shielded(lambda release: self._save(step, call, release))
        self._open_calls.discard(call)
        if not is_writing:
            self._raise_failure()

    def wait(self) -> None:
        """Return when the last save is whole, or raise its error."""
        self._open_calls.add(call := object())
        if self._saving.locked():
            run_shielded(self._join)
        self._open_calls.discard(call)
        self._raise_failure()

    def _raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _join(self, _: Release) -> None:
        with self._saving:
            pass

    def _save(self, step: int, call: object, release: Release) -> None:
        with self._saving:
            is_released = False
            try:
                if self._failure is not None or self._is_saved(step, call):
                    return
                self._open_calls &= {call}
                writer, step = self._prepare(step), operator.index(step)
                self._last_step, group = None, None
                if self._background:
                    group = self._own_group() if self._own_group else ALONE
                    is_released = True
                    release()
                self._write(writer, step, group)
                self._last_step = step
            except BaseException as error:
                self._failure = error
                if is_released:  # No call may follow that would raise it.
                    logger.error("The save of step %d failed: %s", step, error)

    def _is_saved(self, step: int, call: object) -> bool:
        """Whether this call repeats a save that was finished despite an interruption.

        It runs no collective, since the signal may have reached only some ranks.
        """
        if self._last_step is None or step != self._last_step:
            return False
        if self._open_calls - {call}:
            return True
        self._series.require_later(step)
        return False

    def _prepare(self, step: int) -> Writer:
        with failing_together():
            if (step := operator.index(step)) < 0:
                raise ValueError(f"step must not be negative, but is {step}")
        require_same({"the step": step})
        from_first_rank(lambda: self._series.require_later(step))
        state = collect_state(self._model, self._optimizer)
        state[other_objects.SECTION] = other_objects.collect(self._objects, self._model)
        writer = Writer(state)
        with failing_together():
            writer.require_plain_values()
            if self._background:
                writer.copy_to_host()
        return writer

    def _write(self, writer: Writer, step: int, group: Any) -> None:
        folder = self._series.folder_of(step)
        with writing_together(folder, group):
            if self._is_first:
                self._series.make_room()
        writer.write(folder, step, group)
        with failing_together(group):
            if self._is_first:
                self._series.keep_newest(self._keep, step)
