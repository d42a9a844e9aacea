"""TorchRec's sliding windows, moved past many batches at once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchrec.metrics.rec_metric import RecMetricComputation, WindowBuffer


def _oversized_batch_stays() -> bool:
    """After TorchRec 1.6, a window keeps its newest batch even if that alone is too large."""
    window = WindowBuffer(max_size=1, max_buffer_count=2)
    add = getattr(window, "_aggregate_state_impl", window.aggregate_state)
    add(torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu"), 2)
    return bool(window.buffers)


_MIN_WINDOW_BATCHES = int(_oversized_batch_stays())


class Window:
    """A window state: the sum of a queue of batches' sums."""

    __slots__ = ("_buffer", "state")

    def __init__(self, computation: RecMetricComputation, state_name: str) -> None:
        name = computation.get_window_state_name(state_name)
        self.state: Tensor = getattr(computation, name)
        self._buffer: WindowBuffer = computation._batch_window_buffers[name]

    def moves_like(self, other: "Window") -> bool:
        """Whether the two would drop batches at the same points."""
        ours, theirs = self._buffer, other._buffer
        return (
            ours._max_size == theirs._max_size
            and ours._max_buffer_count == theirs._max_buffer_count
            and ours._used_sizes == theirs._used_sizes
        )

    def steps(self, new_sizes: Sequence[int]) -> list[bool]:
        """The order in which TorchRec would add the next batch (True) and drop the oldest."""
        buffer = self._buffer
        sizes, rows, steps = buffer._used_sizes.copy(), buffer._window_used_size, []
        for size in new_sizes:
            if len(sizes) == buffer._max_buffer_count:
                rows -= sizes.popleft()
                steps.append(False)
            sizes.append(size)
            rows += size
            steps.append(True)
            while rows > buffer._max_size and len(sizes) > _MIN_WINDOW_BATCHES:
                rows -= sizes.popleft()
                steps.append(False)
        return steps

    def __len__(self) -> int:
        return len(self._buffer._buffers)

    def pop(self, count: int) -> list[Tensor]:
        """Take the oldest batches' sums from the queue. The caller updates the state."""
        buffer, oldest = self._buffer, []
        for _ in range(count):
            oldest.append(buffer._buffers.popleft())
            buffer._window_used_size -= buffer._used_sizes.popleft()
        return oldest

    def push(self, sums: Sequence[Tensor], sizes: Sequence[int]) -> None:
        buffer = self._buffer
        buffer._buffers.extend(sums)
        buffer._used_sizes.extend(sizes)
        buffer._window_used_size += sum(sizes)
