"""Device memory that batches are copied into again and again."""

import torch

from recsys_pipeline._compat import torch_core

# Three batches are in flight, and a caller often holds the last output or two.
_BUFFERS_PER_TENSOR = 6


class _Buffer:
    def __init__(self, size: int, dtype: torch.dtype, device: torch.device) -> None:
        self.size = size
        self.tensor = torch.empty(size, dtype=dtype, device=device)
        self.free = False
        self._storage = self.tensor.untyped_storage()
        self._own_users = torch_core.storage_users(self._storage)

    def is_unused(self) -> bool:
        return torch_core.storage_users(self._storage) == self._own_users


class BufferPool:
    """Device buffers, each reused only when no tensor anywhere still points into it.

    So an output that aliases its batch, as DLRM's labels do, is never overwritten.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[int, torch.dtype], list[_Buffer]] = {}

    def reclaim(self) -> None:
        for buffers in self._buffers.values():
            for buffer in buffers:
                buffer.free = buffer.free or buffer.is_unused()

    def clear(self) -> None:
        self._buffers.clear()

    def take(self, position: int, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Room for the batch's `position`-th tensor, which must be contiguous."""
        buffers = self._buffers.setdefault((position, dtype), [])
        size = like.numel()
        buffer = next((each for each in buffers if each.free and each.size >= size), None)
        if buffer is None:
            sizes = {each.size for each in buffers}
            if sizes - {size}:
                # Sizes vary, so leave room: otherwise every new largest batch would allocate.
                size = max(sizes) if size <= max(sizes) else size + size // 16
            buffers[:] = [each for each in buffers if not each.free][1 - _BUFFERS_PER_TENSOR :]
            buffer = _Buffer(size, dtype, self._device)
            buffers.append(buffer)
        buffer.free = False
        return buffer.tensor.as_strided(like.shape, like.stride())
