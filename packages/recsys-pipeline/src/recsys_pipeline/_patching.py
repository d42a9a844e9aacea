"""Replacing objects' methods for the length of one step."""

from collections.abc import Sequence
from typing import Any

_MISSING = object()


class overriding:
    """Give each object an instance attribute `name`, and put back what it had.

    It is no generator, which would cost more, several times a step.
    """

    def __init__(self, name: str, replacements: Sequence[tuple[Any, Any]]) -> None:
        self._name, self._replacements = name, replacements
        self._previous: list[tuple[dict[str, Any], Any]] = []

    def __enter__(self) -> None:
        for owner, replacement in self._replacements:
            attributes = owner.__dict__
            self._previous.append((attributes, attributes.get(self._name, _MISSING)))
            attributes[self._name] = replacement

    def __exit__(self, *_: object) -> None:
        while self._previous:
            attributes, value = self._previous.pop()
            if value is _MISSING:
                attributes.pop(self._name, None)
            else:
                attributes[self._name] = value
