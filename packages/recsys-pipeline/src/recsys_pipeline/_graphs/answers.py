"""Stands for sharded modules and id transforms while Dynamo traces a forward for a capture."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from recsys_pipeline._common.patching import overriding
from recsys_pipeline._compat import nn_modules


class Answers:
    """Gives the calls of `modules` results that are known beforehand.

    Compiled code is valid only for the `forward` objects that it was traced with, so keep this one.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._left: list[object] = []
        self._calls: list[tuple[Any, ...]] = []
        self._forwards = {module: _Forward(self._left, self._calls) for module in modules}

    @contextlib.contextmanager
    def giving(self, results: Sequence[object]) -> Iterator[list[tuple[Any, ...]]]:
        """Answer with `results` in turn. Yields a list for each call's module, args and kwargs."""
        modules = {forward: module for module, forward in self._forwards.items()}
        calls: list[tuple[Any, ...]] = []
        self._left[:] = results
        try:
            with overriding((m, nn_modules.calling_only(f)) for m, f in self._forwards.items()):
                yield calls
            calls += [(modules[forward], *arguments) for forward, *arguments in self._calls]
        finally:
            self._left.clear()
            self._calls.clear()


class _Forward:
    def __init__(self, left: list[object], calls: list[tuple[Any, ...]]) -> None:
        self._left, self._calls = left, calls

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        self._calls.append((self, args, kwargs))
        return self._left.pop(0)
