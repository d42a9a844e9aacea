"""Loads managed-collision tables, whose rows mean nothing without their map of raw ids.

Each rank maps the ids that are sent to it onto rows of its own shard. So when the shards change,
an id may belong to another rank, and its row and optimizer state must move with it.
"""

from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recsys_sharding._adapters import managed_collisions as maps
from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.managed_collisions import FREE, IDS, ROWS, SEGMENTS
from recsys_sharding._checkpoint import reading
from recsys_sharding._checkpoint.fit import Fit
from recsys_sharding._checkpoint.folder import Stored
from recsys_sharding._checkpoint.names import plain
from recsys_sharding._object_collectives import failing_together, gather


class _Table(NamedTuple):
    prefix: str  # Of the map's names.
    module: Any
    weight: str | None  # Unless the map stands alone.

    @property
    def can_move(self) -> bool:
        return self.weight is not None and maps.is_sorted(self.module)

    def key(self, buffer: str) -> str:
        return f"model.{self.prefix}{buffer}"


class ManagedTables:
    """Those of one model, through the stages of one load."""

    def __init__(self, model: Any, names: Collection[str], stored: Stored, fit: Fit) -> None:
        self._names, self._stored, self._fit = names, stored, fit
        self._tables: list[_Table] = []
        self._buffers: list[tuple[Tensor, Tensor]] = []  # With their new values.
        for path, module in maps.find_maps(sharded_model.unwrapped(model)):
            weight = next((name for name in maps.weight_names(plain(path)) if name in names), None)
            self._tables.append(_Table(plain(f"{path}.").lstrip("."), module, weight))

    @property
    def growing(self) -> list[str]:
        """The names of the maps' buffers that grow with their tables."""
        return [name for table in self._tables if table.can_move for name in self._names_of(table)]

    def leave_misfits(self, wanted: dict[str, Any]) -> None:
        """A table and its map are loaded together or not at all."""
        report = self._fit.report
        for table in self._tables:
            names = self._names_of(table)
            misfits = {*report.mismatched, *(() if table.can_move else report.grown)}
            if misfits.intersection(names):
                reason = "belongs to a managed-collision table whose ids cannot keep their rows"
                self._fit.leave_weights(names, reason, wanted)

    def plan_moves(self, wanted: dict[str, Any], group: Any) -> None:
        """Take out of `wanted` what `install` will set, and tell `fit` the rows. Collective."""
        evicted: Counter[str] = Counter()
        self._tables = [t for t in self._tables if t.key(IDS) in wanted and t.can_move]
        with failing_together(group):
            for table in self._tables:
                del wanted[table.key(SEGMENTS)]  # They describe the shards, so they stay.
                _, segments = next(reading.blocks(self._stored, table.key(SEGMENTS)))
                if not torch.equal(segments, getattr(table.module, SEGMENTS).cpu()):
                    evicted[str(table.weight)] = self._move(table, segments[segments >= 0], wanted)
        self._fit.report.evicted = dict(sum(gather(evicted, group), Counter()))

    def install(self) -> None:
        for buffer, values in self._buffers:
            buffer.copy_(values)
        for table in self._tables:
            maps.forget_history(table.module)

    def _move(self, table: _Table, old_segments: Tensor, wanted: dict[str, Any]) -> int:
        """Returns how many of this rank's ids get no row."""
        module, first = table.module, maps.first_row(table.module)
        size, shard = module.output_size(), getattr(module, SEGMENTS).tolist().index(first)
        usage = [name for name in maps.usage_buffers(module) if table.key(name) in wanted]
        saved = self._read_slots(table, shard, [IDS, ROWS, *usage])
        count = len(saved[IDS])
        if count >= size and self._fit.strict:
            raise ValueError(
                f"shard {shard} of {table.weight!r} has rows for {size - 1:,} ids, but now gets "
                f"{count:,} of those that were saved. Pass strict=False to load_checkpoint, which "
                "evicts the least used, or keeps all if you give the table more rows"
            )
        kept = saved[usage[0] if usage else ROWS].argsort(descending=True, stable=True)[: size - 1]
        kept = kept[saved[IDS][kept].argsort()]

        def padded(name: str, filler: int) -> Tensor:
            return torch.cat([saved[name][kept], kept.new_full([size - len(kept)], filler)])

        new = {name: padded(name, 0) for name in usage}
        new |= {IDS: padded(IDS, FREE), ROWS: torch.arange(first, first + size)}
        for name, values in new.items():
            del wanted[table.key(name)]
            self._buffers.append((getattr(module, name), values))
        rows = padded(ROWS, -1)
        rows[-1] = old_segments[shard * (len(old_segments) - 1) // module.buckets() + 1] - 1
        states = f"fused_optimizer.state.{table.weight}.", f"optimizer.{table.weight}."
        for key, value in wanted.items():
            is_state = key.startswith(states) and isinstance(value, Tensor) and value.size()
            if is_state or key == f"model.{table.weight}":
                self._fit.moves[key] = rows
        return count - len(kept)

    def _read_slots(self, table: _Table, shard: int, buffers: list[str]) -> dict[str, Tensor]:
        """The saved buffers' values for the ids that are sent to `shard` now."""
        slots = torch.cat(
            [
                start + ((ids != FREE) & (maps.shard_of_each(ids, table.module) == shard)).nonzero()
                for (start,), ids in reading.blocks(self._stored, table.key(IDS))
            ]
        ).flatten()
        values = {table.key(name): torch.empty_like(slots) for name in buffers}
        reading.fill(self._stored, values, dict.fromkeys(values, slots))
        return {name: values[table.key(name)] for name in buffers}

    def _names_of(self, table: _Table) -> list[str]:
        return [n for n in self._names if n.startswith(table.prefix) or n == table.weight]
