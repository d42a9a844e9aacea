"""Lists what programs can name in the five libraries and the command, and compares two listings.

A listing maps each name to its parameters, or to None if it is not called. A parameter is
`[kind, name]`, followed by its default if it has one. A command's arguments are positional
parameters, and its flags are keywords.
"""

import ast
import dataclasses
import enum
import importlib
import inspect
import json
import re
import sys
import typing
from pathlib import Path

import typer

from recsys_tools.__main__ import app

RELEASED_NAMES = Path(__file__).with_name("names.json")
LIBRARIES = ("kernels", "metrics", "monitoring", "pipeline", "sharding")
_OUTSIDE_ALL = {"recsys_metrics": ["PackedMetricModule"]}
_OPERATORS = {"__add__", "__call__", "__enter__", "__exit__", "__iter__", "__next__", "__str__"}
_POSITIONAL = ("positional_only", "positional_or_keyword", "var_positional")
_VARIADIC = ("var_positional", "var_keyword")


def list_names(*, inherited):
    """Only with `inherited` does it hold what our classes take from other projects' classes."""
    exported = {}
    for package in (importlib.import_module(f"recsys_{library}") for library in LIBRARIES):
        for name in [*package.__all__, *_OUTSIDE_ALL.get(package.__name__, [])]:
            exported[f"{package.__name__}.{name}"] = getattr(package, name)
    listing = dict(_command("recsys", typer.main.get_command(app)))
    for name, value in exported.items():
        if inspect.isclass(value):
            listing[name] = _parameters(value) if _has_our_constructor(value) else None
            listing.update(_members(name, value, inherited))
        else:
            listing.update(_function(name, value, inherited))
    return dict(sorted(listing.items()))


def documented(listing, root):
    """The part of `listing` that `--help`, or code on a user page under `root`, shows."""
    pages = [*root.glob("README.md"), *root.glob("packages/*/**/*.md"), *root.glob("tools/**/*.md")]
    pages = [page for page in pages if page.name not in ("internals.md", "CHANGELOG.md")]
    code = [span for page in pages for span in re.findall(r"(?s)(`+)(.+?)\1", page.read_text())]
    shown = {word for _, text in code for word in re.findall(r"\w+", text)} | _OPERATORS

    def shown_parameters(parameters):
        for kind, name, *default in parameters:
            if name in shown or kind in _VARIADIC:
                yield [kind, name, *default]
            elif kind in _POSITIONAL:  # It still takes up a position.
                yield ["positional_only", name, *default]

    kept = {}
    for name, parameters in listing.items():
        if name.split()[0] == "recsys":
            kept[name] = parameters
        elif shown.issuperset(re.findall(r"\w+", name.partition(" is a ")[0])):
            kept[name] = parameters and list(shown_parameters(parameters))
    return kept


def store_names(listing):
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in listing.items())
    RELEASED_NAMES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def breaks(released, today):
    """A sentence for each way in which a program written against `released` could now fail."""
    found = [f"{name} is gone" for name in released if name not in today]
    for name, parameters in released.items():
        if parameters is not None and name in today:
            found += [f"{name}: {change}" for change in _changes(parameters, today[name])]
    return found


def _changes(released, today):
    if today is None:
        yield "it is no longer called"
        return
    unmatched = list(today)
    positions = [parameter for parameter in today if parameter[0] in _POSITIONAL]
    for position, (kind, name, *default) in enumerate(released):
        # Callers never spell the name of a variadic or positional-only parameter.
        candidates = positions[position : position + 1] if kind in _POSITIONAL else today
        named = kind in ("positional_or_keyword", "keyword_only")
        kinds = (kind,) if kind in _VARIADIC else (kind, "positional_or_keyword")
        now = next((p for p in candidates if p[0] in kinds and (p[1] == name or not named)), None)
        if now is None:
            yield f"{name} was removed, renamed or moved"
            continue
        unmatched.remove(now)
        if default and default != now[2:]:
            yield f"the default of {name} was {default[0]}"
    for kind, name, *default in unmatched:
        if kind not in _VARIADIC and not default:
            yield f"{name} is new and required"


def _is_ours(kind):
    return inspect.isclass(kind) and kind.__module__.startswith("recsys_")


def _has_our_constructor(kind):
    return _is_ours(next(k for k in kind.__mro__ if vars(k).keys() & {"__init__", "__new__"}))


def _members(prefix, kind, inherited):
    for owner in reversed(kind.__mro__):
        if _is_ours(owner):
            yield from ((f"{prefix}.{name}", None) for name in _fields(owner) if name[0] != "_")
        elif owner.__name__ not in ("object", "ABC", "Generic") and (
            inherited or any(owner in ours.__bases__ for ours in filter(_is_ours, kind.__mro__))
        ):
            yield f"{prefix} is a {owner.__name__}", None
    for name in dir(kind):
        owner = next(k for k in kind.__mro__ if name in vars(k))
        if (name[0] == "_" and name not in _OPERATORS) or not (inherited or _is_ours(owner)):
            continue
        member = getattr(kind, name)
        if inspect.isfunction(member) or inspect.ismethod(member):
            yield from _function(f"{prefix}.{name}", member, inherited)
        else:
            yield f"{prefix}.{name}", None
            if isinstance(member, property) and _is_ours(owner):
                yield from _result(f"{prefix}.{name}", member.fget, inherited)


def _fields(kind):
    """The attributes that the class annotates, or that its methods set."""
    yield from inspect.get_annotations(kind)
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def _function(name, function, inherited):
    yield name, _parameters(function)
    yield from _result(f"{name}()", function, inherited)


def _result(prefix, function, inherited):
    """The members of what the function returns, if that class is ours and has no exported name."""
    function = inspect.unwrap(function)
    annotation = function.__annotations__.get("return")
    if isinstance(annotation, str) and function.__module__.startswith("recsys_"):
        annotation = eval(annotation, function.__globals__)
    for kind in filter(_is_ours, _parts(annotation)):
        package = sys.modules[kind.__module__.partition(".")[0]]
        if getattr(package, kind.__name__, None) is not kind:
            yield from _members(prefix, kind, inherited)


def _parts(annotation):
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _parameters(function):
    return [
        [p.kind.name.lower(), p.name, *([] if p.default is p.empty else [_spelt(p.default)])]
        for p in inspect.signature(function).parameters.values()
    ]


def _spelt(default):
    if isinstance(default, list | tuple):
        return f"({', '.join(map(_spelt, default))})"
    if dataclasses.is_dataclass(default):  # It may gain fields, whose defaults are listed with it.
        return type(default).__name__
    return repr(default.value if isinstance(default, enum.Enum) else default)


def _command(prefix, command):
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from _command(f"{prefix} {name}", subcommand)
    annotations = typing.get_type_hints(command.callback) if command.params else {}
    arguments, flags = [], []
    for parameter in command.params:
        default = [] if parameter.required else [_spelt(parameter.default)]
        spellings = [*parameter.opts, *parameter.secondary_opts]
        if parameter.param_type_name == "argument":
            arguments.append(["positional_only", parameter.name, *default])
            spellings = [f"argument {len(arguments)}"]
            forms = ["repeats"] * (parameter.nargs == -1)
        else:
            flags += [["keyword_only", spelling, *default] for spelling in spellings]
            forms = ["takes no value" if parameter.is_flag else "takes a value"]
            forms += ["repeats"] * parameter.multiple
        forms += [f"accepts {choice}" for choice in _choices(annotations[parameter.name])]
        yield from ((f"{prefix} {name} {form}", None) for name in spellings for form in forms)
    yield prefix, arguments + flags


def _choices(annotation):
    for part in _parts(annotation):
        if isinstance(part, enum.EnumMeta):
            yield from (member.value for member in part)
        elif typing.get_origin(part) is typing.Literal:
            yield from typing.get_args(part)
