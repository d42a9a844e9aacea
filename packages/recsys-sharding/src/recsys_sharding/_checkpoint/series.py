"""A folder of checkpoints, one for each step."""

import logging
import re
from typing import Any

from recsys_sharding._checkpoint.folder import (
    OUTER_MARKER,
    Damage,
    StepFolder,
    Stored,
    name_of_step,
)
from recsys_sharding._checkpoint.place import Place
from recsys_sharding._object_collectives import from_first_rank

logger = logging.getLogger("recsys_sharding")

_OURS = re.compile("step-([0-9]{9}|[1-9][0-9]{9,})")
# Users of `save_checkpoint` name folders after their step too. All are read, and only ours removed.
_ANY = re.compile("(?:step[-_]?)?([0-9]+)")


class Series:
    """Only `newest_whole` is collective. The rest is the first rank's to call."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._damaged: set[str] = set()

    def folder_of(self, step: int) -> StepFolder:
        return self._folder(name_of_step(step))

    def newest_whole(self, group: Any) -> Stored | None:
        """None if nothing was ever saved. Raises if all that was is damaged."""
        saved = from_first_rank(self._ever_finished, group)
        while saved:
            step, name = saved.pop()
            try:
                return self._folder(name).verify(group, step)
            except Damage as damage:
                if not saved:
                    cure = "To start afresh, use another folder"
                    raise Damage(f"{damage}, and there is no earlier one. {cure}") from None
                self._damaged.add(name)
                logger.warning("Trying an earlier checkpoint, since %s", damage)
        return None

    def require_later(self, step: int) -> None:
        """Raise unless `step` exceeds every intact checkpoint's, and its folder may be written."""
        later = [(s, name) for s, name in self._steps() if s >= step and name not in self._damaged]
        if intact := [s for s, name in later if self._folder(name).is_finished()]:
            raise ValueError(
                f"{self._place.path!r} has a checkpoint of step {intact[-1]:,}, so it cannot take "
                f"one of step {step:,}. Go on from restore()'s step, or use another folder"
            )
        folder = self.folder_of(step)
        if (folder.is_finished() or folder.is_unfinished()) and not folder.is_a_managers():
            raise ValueError(
                f"{folder.place.path!r} is a link, or was not saved by a CheckpointManager, so "
                f"step {step:,} cannot replace it. Move it away"
            )

    def make_room(self) -> None:
        """Remove what killed saves have left."""
        names = self._place.names()
        for name in filter(_OURS.fullmatch, {each.removesuffix(OUTER_MARKER) for each in names}):
            folder = self._folder(name)
            is_left = name + OUTER_MARKER in names and not folder.is_finished()
            if (is_left or folder.is_unfinished()) and not folder.place.is_link():
                self._remove(name)

    def keep_newest(self, count: int | None, saved_step: int) -> None:
        """A damaged checkpoint goes only now that a later save has worked."""
        self._damaged.discard(name_of_step(saved_step))
        steps = [name for _, name in self._steps() if count or name in self._damaged]
        names = list(filter(_OURS.fullmatch, steps))
        ours = [name for name in names if self._folder(name).is_a_managers()]
        intact = [n for n in ours if n not in self._damaged and self._folder(n).is_finished()]
        for name in set(ours) - set(intact[-count:] if count else ()):
            self._remove(name)
        for name in set(names) - set(ours):
            (self._place / name).remove_if_empty()

    def _steps(self) -> list[tuple[int, str]]:
        """Steps and names, from the oldest on."""
        self._place.require_store()
        matches = filter(None, map(_ANY.fullmatch, self._place.names()))
        return sorted((int(match[1]), match[0]) for match in matches)

    def _ever_finished(self) -> list[tuple[int, str]]:
        """The steps and names of checkpoints, and of folders that have lost theirs."""
        steps, names = self._steps(), self._place.names()

        def was_finished(name: str) -> bool:
            folder = self._folder(name)
            if folder.is_finished():
                return True
            if name + OUTER_MARKER in names or folder.is_unfinished():
                return False
            return bool(_OURS.fullmatch(name)) or not folder.place.names()

        return [(step, name) for step, name in steps if was_finished(name)]

    def _remove(self, name: str) -> None:
        try:
            self._folder(name).remove()
            self._damaged.discard(name)
        except Exception as error:  # Each object store has exceptions of its own.
            logger.warning("Cannot remove %r: %r", (self._place / name).path, error)

    def _folder(self, name: str) -> StepFolder:
        return StepFolder(self._place, name)
