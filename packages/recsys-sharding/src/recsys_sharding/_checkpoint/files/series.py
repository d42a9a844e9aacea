"""A manager's folder: choosing the checkpoint to load or to build on, and removing old ones."""

import logging
import re

from recsys_sharding._checkpoint.files.chains import Base
from recsys_sharding._checkpoint.files.folders import (
    OUTER_MARKER,
    DamagedCheckpointError,
    StepFolder,
    Verdicts,
    VerifiedCheckpoint,
    folder_name,
)
from recsys_sharding._checkpoint.files.paths import CheckpointPath
from recsys_sharding._object_collectives import Ranks, from_first_rank

logger = logging.getLogger("recsys_sharding")

_MANAGER_STEP = re.compile("step-([0-9]{9}|[1-9][0-9]{9,})")
# Users of `save_checkpoint` name folders after their step too. Those are read, but never removed.
_ANY_STEP = re.compile("(?:step[-_]?)?([0-9]+)")


class CheckpointSeries:
    """A manager's folder, which has a `StepFolder` for each saved step.

    Only `newest_intact` is collective. The first rank calls the methods that change the folder.
    """

    def __init__(self, path: CheckpointPath) -> None:
        self._path = path
        self._damaged: set[str] = set()  # The folders that `newest_intact` has skipped.

    def folder_of(self, step: int) -> StepFolder:
        """Return the folder that `step` is saved to."""
        return self._folder(folder_name(step))

    def newest_intact(self, group: Ranks) -> VerifiedCheckpoint | None:
        """Return the newest intact checkpoint, or None if no save ever finished. Collective.

        Damaged ones are skipped with a warning. If all are, this raises `DamagedCheckpointError`.
        """
        candidates = from_first_rank(self._finished_steps, group)
        verdicts: Verdicts = {}
        while candidates:
            step, name = candidates.pop()
            try:
                return self._folder(name).verify(group, step, verdicts)
            except DamagedCheckpointError as error:
                if not candidates:
                    raise DamagedCheckpointError(
                        f"{error}, and there is no earlier one. To start afresh, use another folder"
                    ) from None
                self._damaged.add(name)
                logger.warning("Trying an earlier checkpoint, since %s", error)
        return None

    def base(self) -> Base | None:
        """Return the newest checkpoint, if the next one can build on it."""
        for _, name in reversed(self._steps()):
            if name not in self._damaged and (folder := self._folder(name)).is_finished():
                return folder.as_base()
        return None

    def require_later(self, step: int) -> None:
        """Raise unless `step` exceeds every intact checkpoint's, and its folder may be written."""
        later = [(s, name) for s, name in self._steps() if s >= step and name not in self._damaged]
        if intact := [s for s, name in later if self._folder(name).is_finished()]:
            raise ValueError(
                f"{self._path!r} has a checkpoint of step {intact[-1]:,}, so it cannot take one of "
                f"step {step:,}. Go on from restore()'s step, or use another folder"
            )
        folder = self.folder_of(step)
        if (folder.is_finished() or folder.is_unfinished()) and not folder.is_managed():
            raise ValueError(
                f"{folder.path!r} is a link, or was not saved by a CheckpointManager, so step "
                f"{step:,} cannot replace it. Move it away"
            )

    def remove_unfinished(self) -> None:
        """Remove what killed saves and removals have left behind."""
        names = self._path.names()
        folder_names = {name.removesuffix(OUTER_MARKER) for name in names}
        for name in filter(_MANAGER_STEP.fullmatch, folder_names):
            folder = self._folder(name)
            was_left_empty = name + OUTER_MARKER in names and not folder.is_finished()
            if (was_left_empty or folder.is_unfinished()) and not folder.path.is_link():
                self._remove(name)

    def keep_newest(self, count: int | None, saved_step: int) -> None:
        """Remove the damaged checkpoints, and the intact ones that the newest `count` do not need.

        Call it once `saved_step` is committed. A `count` of None keeps every intact checkpoint.
        """
        self._damaged.discard(folder_name(saved_step))
        candidates = [name for _, name in self._steps() if count or name in self._damaged]
        names = list(filter(_MANAGER_STEP.fullmatch, candidates))
        managed = [name for name in names if self._folder(name).is_managed()]
        intact = [n for n in managed if n not in self._damaged and self._folder(n).is_finished()]
        kept = set(intact[-count:] if count else ())
        needs = {name: self._folder(name).needed_folders() for _, name in self._steps() if count}
        # A chain's checkpoints share files, so another full one stays in case those are damaged.
        kept.update(
            [name for name in intact if not needs[name]][-2:] if count and count > 1 else ()
        )
        for name in reversed(needs):  # From the newest on, since it needs only earlier ones.
            if name in kept or name not in managed:
                kept |= needs[name]
        for name in reversed(managed):  # So a kill leaves none without those that it needs.
            if name not in kept:
                self._remove(name)
        for name in set(names) - set(managed):
            (self._path / name).remove_if_empty()

    def _steps(self) -> list[tuple[int, str]]:
        """Return the step and name of each folder that is named after a step, oldest first."""
        self._path.require_reachable()
        matches = filter(None, map(_ANY_STEP.fullmatch, self._path.names()))
        return sorted((int(match[1]), match[0]) for match in matches)

    def _finished_steps(self) -> list[tuple[int, str]]:
        """Return those of `_steps` that are intact or damaged, including emptied folders."""
        steps, names = self._steps(), self._path.names()

        def was_finished(name: str) -> bool:
            folder = self._folder(name)
            if folder.is_finished():
                return True
            if name + OUTER_MARKER in names or folder.is_unfinished():
                return False
            return bool(_MANAGER_STEP.fullmatch(name)) or not folder.path.names()

        return [(step, name) for step, name in steps if was_finished(name)]

    def _remove(self, name: str) -> None:
        try:
            self._folder(name).remove()
            self._damaged.discard(name)
        except Exception as error:  # Each object store has exceptions of its own.
            logger.warning("Cannot remove %r: %r", self._path / name, error)

    def _folder(self, name: str) -> StepFolder:
        return StepFolder(self._path, name)
