"""Updates TorchRec's additive metrics, and their sliding windows, for many batches at once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchrec.metrics.rec_metric import RecMetric, RecMetricComputation, WindowBuffer

from recsys_metrics._torchrec.internals import computations

# Metrics whose update adds sums over the last dimension to its states and their windows, and does
# nothing else. The last four are newer than TorchRec 1.6.
_ADDITIVE_MODULES = frozenset(
    f"torchrec.metrics.{name}"
    for name in (
        *("accuracy", "average", "cali_free_ne", "calibration", "calibration_with_recalibration"),
        *("ctr", "mae", "mse", "ne", "ne_positive", "ne_with_recalibration", "nmse", "precision"),
        *("recall", "unweighted_ne", "weighted_avg"),
        *("num_missing_labels", "num_positive_samples", "sum_weights", "weighted_sum_predictions"),
    )
)


def is_additive(metric: nn.Module) -> bool:
    """Whether the updates of many batches can be computed at once, by `batch_sums`."""
    return (
        type(metric).__module__ in _ADDITIVE_MODULES
        and all(type(c).__module__ in _ADDITIVE_MODULES for c in computations(metric))
        and not metric._should_validate_update
        and not metric._fused_update_limit
        and not metric.enable_pt2_compile
    )


class _Recorder:
    """Takes a computation's place as `self` in `update`, and records what it would have added."""

    def __init__(self, computation: RecMetricComputation) -> None:
        self._computation = computation
        self.sums: dict[str, tuple[Tensor, int]] = {}

    def __getattr__(self, name: str) -> object:
        return self if name in self._computation._defaults else getattr(self._computation, name)

    def __iadd__(self, value: Tensor) -> "_Recorder":
        return self

    def _aggregate_window_state(self, name: str, state: Tensor, num_samples: int) -> None:
        self.sums[name] = (state, num_samples)


def batch_sums(
    metric: RecMetric, predictions: Tensor, labels: Tensor, weights: Tensor
) -> dict[str, tuple[Tensor, int]]:
    """Run TorchRec's own formulas on inputs of shape (tasks, batches, rows).

    Returns, for each state, its sums of shape (tasks, batches) and a batch's size in the window.
    """
    first, *others = computations(metric)
    tasks, batches, rows = predictions.shape
    # The first and last dimensions are those of one update: TorchRec sizes windows by either.
    shape = (tasks // (1 + len(others)), -1, rows)
    if predictions.dtype == torch.float64:
        predictions = predictions.clone()  # NE would clamp them in place
    recorder = _Recorder(first)
    type(first).update(
        recorder,
        predictions=predictions.view(shape),
        labels=labels.view(shape),
        weights=weights.view(shape),
    )
    return {name: (sums.view(tasks, batches), n) for name, (sums, n) in recorder.sums.items()}


def _oversized_batch_stays() -> bool:
    """Whether a window keeps its newest batch even if it is too large, as after TorchRec 1.6."""
    window = WindowBuffer(max_size=1, max_buffer_count=2)
    add = getattr(window, "_aggregate_state_impl", window.aggregate_state)
    add(torch.zeros(1, device="cpu"), torch.zeros(1, device="cpu"), 2)
    return bool(window.buffers)


_MIN_WINDOW_BATCHES = int(_oversized_batch_stays())


class Window:
    """One state's sliding window: a queue of batches' sums, and their total."""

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
        """Return TorchRec's order of adding a new batch (True) and dropping the oldest (False)."""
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
