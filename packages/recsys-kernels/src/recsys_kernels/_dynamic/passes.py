"""Knows which steps' rows a backward pass or a held gradient may still update."""

import weakref

import torch
from torch import Tensor, UntypedStorage

_ALWAYS = -(2**30)


class OpenPasses:
    """Counts a module's steps, and follows each forward for as long as its backward may run.

    That is until a backward without `retain_graph`, or until the `scalars` that it saved are freed.

    Attributes:
        first_needed: The first step whose rows the latest backward or replay may update.
    """

    def __init__(self) -> None:
        self._steps = self.first_needed = 0
        # Each with its step, or with the step before it if it was none.
        self._training: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._evaluating: weakref.WeakKeyDictionary[UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), ()

    def begin(self, steps: int, held_since: int | None) -> int:
        """Count some steps that run together, and return how many before them are still open."""
        self.first_needed = start = self._steps + 1
        oldest = min((*self._training.values(), start if held_since is None else held_since))
        self._steps += steps
        return min(start - oldest, -_ALWAYS)

    def note(self, scalars: Tensor, is_step: bool) -> None:
        """Follow the forward that has just saved `scalars`."""
        (self._training if is_step else self._evaluating)[scalars.untyped_storage()] = self._steps

    def begin_backward(self, scalars: Tensor) -> None:
        """Note that the backward of the forward that saved `scalars` is running.

        Raises:
            RuntimeError: If that forward was no step, and so has not kept its rows through one.
        """
        forward = scalars.untyped_storage()
        if self._evaluating.get(forward, self._steps) != self._steps:
            raise RuntimeError(
                "a dynamic table was looked up in evaluation mode and has trained since, so its "
                "rows may now be other ids'; call backward before the next training step"
            )
        self.first_needed = self._training.get(forward, _ALWAYS)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._training.pop(forward, None)
