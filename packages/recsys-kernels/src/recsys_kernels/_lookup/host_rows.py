"""What recsys-pipeline and recsys-sharding may do with a module's tables in host memory."""

from typing import Any, NamedTuple

from torch import Tensor


class HostRows(NamedTuple):
    """Reads and writes rows wherever they lie now, and leaves the cache as it is.

    `array` is 0 for the weights, and 1 or 2 for a state that is kept per element. `rows` are
    distinct, numbered among all the module's, and as wide as the contiguous `values`.
    """

    module: Any

    def holds(self, table: int) -> bool:
        return bool(self.module._engine.geometry.locations[table])

    def read(self, array: int, rows: Tensor, values: Tensor) -> None:
        self._copy(array, rows, values, writes=False)

    def write(self, array: int, rows: Tensor, values: Tensor) -> None:
        self._copy(array, rows, values, writes=True)

    def before_replay(self) -> None:
        """Whoever calls this before every replay of the module's lookups may go on prefetching."""
        with self.module._engine.on_device():
            self.module._engine.host.before_replay(self.module._storage())

    def _copy(self, array: int, rows: Tensor, values: Tensor, writes: bool) -> None:
        engine = self.module._engine
        with engine.on_device():
            keys = engine.reducer.keys(rows)
            engine.host.copy_rows(self.module._storage(), array, keys, values, writes)
