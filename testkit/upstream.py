"""Holds what a package reads of other libraries' insides against the installed versions."""

import ast
import re
from pathlib import Path

_PRIVATE = re.compile(r"_[A-Za-z]\w*")
_NAMED_TUPLE_API = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


def assert_upstream_has(package, owners, elsewhere=()):
    """Check that each owner has its attributes, and that the list misses none that `package` reads.

    `owners` holds pairs of a real object and the space-separated names that are read of it.
    `elsewhere` names the rest: those that this stack lacks, or that are not a library's.
    """
    listed = [(owner, name) for owner, names in owners for name in names.split()]
    missing = [f"{_label(owner)}.{name}" for owner, name in listed if not hasattr(owner, name)]
    assert not missing, f"{package.__name__} reads what the installed stack lacks: {missing}"
    unlisted = fragile_names(package) - {name for _, name in listed} - set(elsewhere)
    assert not unlisted, f"{package.__name__} reads {sorted(unlisted)}: list each with its owner"


def fragile_names(package):
    """The private names that `package` uses but does not define, and all that it probes for."""
    used, probed, defined = set(), set(), set(_NAMED_TUPLE_API)
    for path in Path(package.__file__).parent.rglob("*.py"):
        defined.update((path.stem, path.parent.name))
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                    defined.add(name)
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    defined.add(name)
                case ast.Attribute(_, name) | ast.Constant(str(name)):
                    used.add(name)
                case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), _]):
                    probed.add(name)
                case ast.Call(ast.Name("hasattr"), [_, ast.Constant(str(name))]):
                    probed.add(name)
    private = set(filter(_PRIVATE.fullmatch, used - defined))
    return private | {name for name in probed if not name.startswith("__")}


def _label(owner):
    return getattr(owner, "__name__", type(owner).__name__)
