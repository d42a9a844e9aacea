"""Where torch's autograd engine is in a backward pass."""

from collections.abc import Callable

import torch


def backward_id() -> int:
    """Tells one backward pass from another; -1 outside any."""
    return torch._C._current_graph_task_id()


def in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
