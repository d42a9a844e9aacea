"""A folder of checkpoints, one for each step."""

import logging
import re
from typing import Any

from recsys_sharding._agreement import from_first_rank
from recsys_sharding._checkpoint.folder import Damage, Folder, Stored
from recsys_sharding._checkpoint.place import Place

logger = logging.getLogger("recsys_sharding")

_OURS = re.compile("step-([0-9]+)")
# Users of `save_checkpoint` name folders after their step too. All are read, and only ours removed.
_ANY = re.compile("(?:step[-_]?)?([0-9]+)")


class Series:
    """Only `newest_whole` is collective. The rest is the first rank's to call."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._damaged: set[str] = set()

    def folder_of(self, step: int) -> Folder:
        return self._folder(_name_of(step))

    def newest_whole(self, group: Any) -> Stored | None:
        """None if nothing was ever saved. Raises if all that was is damaged."""
        finished = from_first_rank(self._finished, group)
        while finished:
            step, name = finished.pop()
            try:
                return self._folder(name).verify(group, step)
            except Damage as damage:
                if not finished:
                    raise Damage(f"{damage}, and there is no earlier one") from None
                self._damaged.add(name)
                logger.warning("Trying an earlier checkpoint, since %s", damage)
        return None

    def require_later(self, step: int) -> None:
        """Or the checkpoint would replace another, or be the first to be removed."""
        if whole := [s for s, name in self._finished(step) if name not in self._damaged]:
            raise ValueError(
                f"{self._place.path!r} has a checkpoint of step {whole[-1]:,}, so it cannot take "
                f"one of step {step:,}. Go on from restore()'s step, or use another folder"
            )

    def make_room(self) -> None:
        for name in filter(_OURS.fullmatch, self._place.names()):
            if self._folder(name).is_unfinished():
                self._remove(name)
            else:
                (self._place / name).remove_if_empty()

    def keep_newest(self, count: int | None, saved_step: int) -> None:
        """A damaged checkpoint goes only now that a later save has worked."""
        self._damaged.discard(_name_of(saved_step))
        names = [name for _, name in self._finished() if _OURS.fullmatch(name)]
        whole = [name for name in names if name not in self._damaged]
        for name in set(names) - set(whole[-count:] if count else whole):
            self._remove(name)
            self._damaged.discard(name)

    def _finished(self, first_step: int = 0) -> list[tuple[int, str]]:
        """Steps and names, from the oldest on."""
        matches = filter(None, map(_ANY.fullmatch, self._place.names()))
        found = sorted((int(match[1]), match[0]) for match in matches)
        return [
            (s, name) for s, name in found if s >= first_step and self._folder(name).is_finished()
        ]

    def _remove(self, name: str) -> None:
        try:
            self._folder(name).remove()
        except Exception as error:  # Each object store has exceptions of its own.
            logger.warning("Cannot remove %r: %r", (self._place / name).path, error)

    def _folder(self, name: str) -> Folder:
        return Folder(self._place / name)


def _name_of(step: int) -> str:
    return f"step-{step:09d}"
