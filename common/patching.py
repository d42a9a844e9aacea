"""Temporary changes to the attributes of objects."""

from collections.abc import Iterable, Mapping

_MISSING = object()


class overriding:
    """A context manager that sets instance attributes, and restores them on exit.

    `overrides` pairs each object with its new values by name. It writes `__dict__` and is a class,
    because `nn.Module.__setattr__` and a generator cost too much, several times a step.
    """

    def __init__(self, overrides: Iterable[tuple[object, Mapping[str, object]]]) -> None:
        self._overrides = [(vars(owner), values) for owner, values in overrides]
        self._previous: list[tuple[dict[str, object], str, object]] = []

    def __enter__(self) -> None:
        for attributes, values in self._overrides:
            for name, value in values.items():
                self._previous.append((attributes, name, attributes.get(name, _MISSING)))
                attributes[name] = value

    def __exit__(self, *_: object) -> None:
        while self._previous:
            attributes, name, value = self._previous.pop()
            if value is _MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value
