"""Finds the attributes and globals that a forward uses, from the lines that this thread runs."""

import contextlib
import dis
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, Protocol

from recsys_pipeline._compat import dynamo
from recsys_pipeline._graphs.obstacles import is_library, users_line

_UNTRACED = ("recsys_pipeline.", "torch._", "torch.utils._", "torch.overrides", "triton")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR", "LOAD_SUPER_ATTR")
_BY_STRING = {"getattr", "hasattr", "setattr"}
_BY_ANY_NAME = {"vars", "__dict__", "attrgetter", "methodcaller", "__getattribute__", "__getattr__"}
_BUILDS_STRINGS = ("FORMAT_", "BUILD_STRING", "BINARY_")


class Listener(Protocol):
    """Is told of each use, just before its line runs. `where` is the user's file and line."""

    def note_attribute(self, owner: object, name: str | None, where: str | None) -> None:
        """`owner.name` is used, or with None any attribute of `owner`."""

    def note_name(self, name: str, where: str | None) -> None:
        """An attribute of this name is used, of an object that is not known."""

    def note_global(self, namespace: dict[str, Any], name: str, where: str | None) -> None:
        """Code that is not a library's uses one of its globals."""

    def note_compiled_code(self) -> None:
        """Something that `torch.compile` returned is called, even during a pause."""


@dataclass
class _Line:
    """The names on one line of code."""

    attributes: set[tuple[str, str]] = field(default_factory=set)  # As in `variable.attribute`.
    names: set[str] = field(default_factory=set)  # The attributes of any other expression.
    globals: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)
    assigned: set[str] = field(default_factory=set)
    strings: set[str] = field(default_factory=set)
    builds_strings: bool = False

    @functools.cached_property
    def words(self) -> set[str]:
        return self.names | self.globals | {name for _, name in self.attributes}

    @property
    def computes_names(self) -> bool:
        """Whether it may use an attribute whose name is in no constant and no variable."""
        is_literal = self.strings and not (self.builds_strings or self.words & {"format", "join"})
        return bool(self.words & _BY_ANY_NAME or (self.words & _BY_STRING and not is_literal))


@functools.lru_cache(maxsize=4096)
def _lines_of(code: CodeType) -> dict[int | None, _Line]:
    numbers = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    lines: dict[int | None, _Line] = defaultdict(_Line)
    variable = None  # The one that the previous instruction loaded.
    for instruction in dis.get_instructions(code):
        op, value = instruction.opname, instruction.argval
        line = lines[numbers.get(instruction.offset)]
        if op == "EXTENDED_ARG":
            continue
        if op in _ATTRIBUTES:
            if variable is None or instruction.is_jump_target or op == "LOAD_SUPER_ATTR":
                line.names.add(value)
            else:
                line.attributes.add((variable, value))
        elif op in ("LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL"):
            line.globals.add(value)
        elif op == "LOAD_CONST" and isinstance(value, str):
            line.strings.add(value)
        elif op == "LOAD_CONST" and isinstance(value, CodeType):  # It may run only in backward.
            for inner in _lines_of(value).values():
                line.names |= inner.words
                line.globals |= inner.globals
        line.builds_strings |= op.startswith(_BUILDS_STRINGS)
        variables = value if isinstance(value, tuple) else (value,)  # Some instructions have two.
        if op.startswith(("STORE_FAST", "STORE_DEREF")):
            line.assigned.update(variables)
        variable = variables[-1] if "LOAD_FAST" in op or op == "LOAD_DEREF" else None
        if variable is not None:
            line.variables.update(variables)
    for line in lines.values():
        line.names |= {name for variable, name in line.attributes if variable in line.assigned}
    return dict(lines)


@contextlib.contextmanager
def tracing(listener: Listener, is_paused: Callable[[], bool]) -> Iterator[None]:
    """Tell `listener` what this thread's Python uses inside the block, unless `is_paused()`."""
    seen: dict[tuple[object, ...], object] = {}  # It keeps the objects, so that no id is reused.

    def on_call(frame: FrameType, _event: str, _argument: object) -> Any:
        if dynamo.enters_compiled_code(frame):
            listener.note_compiled_code()
        is_wanted = not str(frame.f_globals.get("__name__")).startswith(_UNTRACED)
        return on_line if is_wanted and not is_paused() else None

    def on_line(frame: FrameType, event: str, _argument: object) -> Any:
        line = _lines_of(frame.f_code).get(frame.f_lineno) if event == "line" else None
        if line is not None and line.words and not is_paused():
            live = frame.f_locals
            values = {name: live[name] for name in line.variables if name in live}
            if (key := (id(line), *map(id, values.values()))) not in seen:
                seen[key] = line, [*filter(_may_own_state, values.values())]
                _report(listener, frame, line, values)
        return frame.f_trace  # This function. Naming it would make a cycle that keeps `seen`.

    previous = sys.gettrace()  # A debugger's or a coverage tool's.
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(previous)


def _may_own_state(value: object) -> bool:
    """Return False for tensors and plain containers, which would keep activations alive."""
    return type(value).__module__ not in ("torch", "builtins") or type(value) is str


def _report(listener: Listener, frame: FrameType, line: _Line, values: dict[str, object]) -> None:
    where = users_line(frame)
    for variable, name in line.attributes:
        if variable in values:
            listener.note_attribute(values[variable], name, where)
    names = line.names
    if line.words & _BY_STRING:
        names = names | line.strings | {each for each in values.values() if type(each) is str}
    for name in names:
        listener.note_name(name, where)
    if is_library(frame.f_globals.get("__name__")):
        return
    for name in line.globals:
        listener.note_global(frame.f_globals, name, where)
    if line.computes_names:
        for owner in (*values.values(), *map(frame.f_globals.get, line.globals)):
            listener.note_attribute(owner, None, where)
