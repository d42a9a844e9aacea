"""Attributes that are replaced for a while."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def overridden(overrides: Iterable[tuple[object, dict[str, Any]]]) -> Iterator[None]:
    """Set instance attributes for a while, without the cost of `nn.Module.__setattr__`."""
    saved = []
    try:
        for owner, values in overrides:
            attributes = vars(owner)
            saved.append((attributes, {name: attributes.get(name, _ABSENT) for name in values}))
            attributes.update(values)
        yield
    finally:
        for attributes, values in reversed(saved):
            for name, value in values.items():
                if value is _ABSENT:
                    del attributes[name]
                else:
                    attributes[name] = value
