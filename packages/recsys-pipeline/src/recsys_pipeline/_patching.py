"""Replacing objects' methods for the length of one step."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

_MISSING = object()


@contextlib.contextmanager
def overriding(name: str, replacements: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    """Give each object an instance attribute `name`, and put back what it had."""
    previous = [(vars(owner), vars(owner).get(name, _MISSING)) for owner, _ in replacements]
    for owner, replacement in replacements:
        vars(owner)[name] = replacement
    try:
        yield
    finally:
        for attributes, value in previous:
            if value is _MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value
