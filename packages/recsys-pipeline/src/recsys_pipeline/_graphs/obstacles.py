"""What keeps a step out of a CUDA graph, and where in the user's code it is."""

import sys
from dataclasses import dataclass
from types import FrameType

_LIBRARIES = frozenset(
    {"torch", "torchrec", "fbgemm_gpu", "numpy", "triton", *sys.stdlib_module_names}
    | {"recsys_kernels", "recsys_monitoring", "recsys_pipeline", "recsys_sharding"}
)


@dataclass(frozen=True)
class Obstacle:
    """One reason why a step cannot be captured.

    Attributes:
        what: What the model or the batch does.
        remedy: What to change.
        where: The user's file and line, as in "/src/model.py:12", or None if no line does it.
    """

    what: str
    remedy: str
    where: str | None = None

    @property
    def summary(self) -> str:
        """`what`, followed by `where`."""
        return self.what if self.where is None else f"{self.what} ({self.where})"

    def __str__(self) -> str:
        return f"{self.summary}. {self.remedy}."


class Uncapturable(Exception):
    """A step cannot be captured, because of `obstacles`."""

    def __init__(self, *obstacles: Obstacle) -> None:
        super().__init__("; ".join(obstacle.summary for obstacle in obstacles))
        self.obstacles = obstacles


def obstacles_of(error: Exception, activity: str = "the capture") -> tuple[Obstacle, ...]:
    """Return the obstacles to report for an error that `activity` raised."""
    if isinstance(error, Uncapturable):
        return error.obstacles
    first_line = str(error).partition("\n")[0]
    what = f"{activity} failed with {type(error).__name__}: {first_line}"
    return (Obstacle(what, "Move that call out of forward", raised_at(error)),)


def is_library(module_name: object) -> bool:
    """Return whether a Python module is part of the standard library, torch's stack or ours."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def users_line(frame: FrameType | None = None) -> str | None:
    """Return the file and line of the innermost caller that is not a library's."""
    frame = frame or sys._getframe()
    while frame is not None and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return None if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def raised_at(error: BaseException) -> str | None:
    """Return the user's innermost file and line in the traceback of `error`."""
    where, entry = None, error.__traceback__
    while entry is not None:
        if not is_library(entry.tb_frame.f_globals.get("__name__")):
            where = f"{entry.tb_frame.f_code.co_filename}:{entry.tb_lineno}"
        entry = entry.tb_next
    return where


def defined_at(function: object) -> str | None:
    """Return the file and line at which a function, a method or a callable object is defined."""
    for candidate in (function, getattr(function, "func", None), type(function).__call__):
        if (code := getattr(candidate, "__code__", None)) is not None:
            return f"{code.co_filename}:{code.co_firstlineno}"
    return None
