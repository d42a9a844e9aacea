"""Loads managed-collision tables, whose rows have a meaning only with their map of raw ids.

Each rank maps the ids that are sent to it onto rows of its own shard. When the shards change, an id
may belong to another rank, and its row and optimizer state must move with it.
"""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec.modules.mc_modules import ManagedCollisionModule

from recsys_sharding._adapters import managed_collisions as id_maps
from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.managed_collisions import FREE_SLOT, IDS, ROWS, SEGMENTS
from recsys_sharding._checkpoint.files import reading
from recsys_sharding._checkpoint.files.folders import VerifiedCheckpoint
from recsys_sharding._checkpoint.files.format import StateDict, canonical
from recsys_sharding._checkpoint.state.matching import Matcher
from recsys_sharding._object_collectives import Ranks, failing_together, gather


class _ManagedTable(NamedTuple):
    prefix: str  # Of the id map's names in the state dict.
    id_map: ManagedCollisionModule
    weight: str | None  # The table's name in the state dict. None for an id map without a table.

    @property
    def can_move_rows(self) -> bool:
        return self.weight is not None and id_maps.is_sorted(self.id_map)

    def key(self, buffer: str) -> str:
        """Return the checkpoint's key for a buffer of the id map."""
        return f"model.{self.prefix}{buffer}"


class ManagedCollisionLoader:
    """Loads a model's managed-collision tables: `skip_mismatched`, `plan_moves`, then `install`.

    The first two edit `wanted`, the values that the caller will read, by the checkpoint's keys.

    Args:
        model: the model to load into.
        names: the canonical names of its state dict.
        checkpoint: what to read.
        matcher: gets the row maps, and reports evictions.
    """

    def __init__(
        self,
        model: nn.Module,
        names: Collection[str],
        checkpoint: VerifiedCheckpoint,
        matcher: Matcher,
    ) -> None:
        self._names, self._checkpoint, self._matcher = names, checkpoint, matcher
        self._tables: list[_ManagedTable] = []
        self._new_buffers: list[tuple[Tensor, Tensor]] = []  # Each buffer with its new values.
        root = sharded_model.unwrapped(model)
        for path, id_map in sharded_model.modules_of_type(ManagedCollisionModule, root):
            weight = next((n for n in id_maps.weight_names(canonical(path)) if n in names), None)
            self._tables.append(_ManagedTable(canonical(f"{path}.").lstrip("."), id_map, weight))

    @property
    def growable_names(self) -> list[str]:
        """The names of the tables that can be loaded with more rows, and of their id maps."""
        return [name for t in self._tables if t.can_move_rows for name in self._names_of(t)]

    def skip_mismatched(self, wanted: StateDict) -> None:
        """Skip a table and its id map together, if either does not match."""
        report = self._matcher.report
        for table in self._tables:
            names = self._names_of(table)
            mismatched = {*report.mismatched, *(() if table.can_move_rows else report.grown)}
            if mismatched.intersection(names):
                reason = "belongs to a managed-collision table whose ids cannot keep their rows"
                self._matcher.skip_weights(names, reason, wanted)

    def plan_moves(self, wanted: StateDict, group: Ranks) -> None:
        """Build new id maps and row maps for the tables whose shards have changed. Collective."""
        evicted: Counter[str] = Counter()
        self._tables = [t for t in self._tables if t.key(IDS) in wanted and t.can_move_rows]
        with failing_together(group):
            for table in self._tables:
                del wanted[table.key(SEGMENTS)]  # They describe the present shards, so they stay.
                _, segments = next(reading.read_blocks(self._checkpoint, table.key(SEGMENTS)))
                if not torch.equal(segments, getattr(table.id_map, SEGMENTS).cpu()):
                    old_segments = segments[segments >= 0]
                    evicted[str(table.weight)] = self._plan_move(table, old_segments, wanted)
        self._matcher.report.evicted = dict(sum(gather(evicted, group), Counter()))

    def install(self) -> None:
        """Put the new id maps in the model. Call it once `wanted` has been read."""
        for buffer, values in self._new_buffers:
            buffer.copy_(values)
        for table in self._tables:
            id_maps.reset_history(table.id_map)

    def _plan_move(self, table: _ManagedTable, old_segments: Tensor, wanted: StateDict) -> int:
        """Give this rank's saved ids the first rows of its shard. Return how many do not fit."""
        id_map, first_row = table.id_map, id_maps.first_row(table.id_map)
        size, shard = id_map.output_size(), getattr(id_map, SEGMENTS).tolist().index(first_row)
        usage = [name for name in id_maps.usage_buffers(id_map) if table.key(name) in wanted]
        saved = self._read_slots(table, shard, [IDS, ROWS, *usage])
        count, capacity = len(saved[IDS]), size - 1  # The last row is for unknown ids.
        if count > capacity and self._matcher.strict:
            raise ValueError(
                f"shard {shard} of {table.weight!r} has rows for {capacity:,} ids, but now gets "
                f"{count:,} of those that were saved. Pass strict=False to load_checkpoint, which "
                "evicts the least used, or keeps all if you give the table more rows"
            )
        kept = saved[usage[0] if usage else ROWS].argsort(descending=True, stable=True)[:capacity]
        kept = kept[saved[IDS][kept].argsort()]

        def new_buffer(name: str, unused: int) -> Tensor:
            return torch.cat([saved[name][kept], kept.new_full([size - len(kept)], unused)])

        new = {name: new_buffer(name, 0) for name in usage}
        new |= {IDS: new_buffer(IDS, FREE_SLOT), ROWS: torch.arange(first_row, first_row + size)}
        for name, values in new.items():
            del wanted[table.key(name)]
            self._new_buffers.append((getattr(id_map, name), values))
        saved_rows = new_buffer(ROWS, -1)
        # Unknown ids get the last row of the saved shard at the same relative position.
        old_shard = shard * (len(old_segments) - 1) // id_map.buckets()
        saved_rows[-1] = old_segments[old_shard + 1] - 1
        self._matcher.move_rows(str(table.weight), saved_rows, wanted)
        return count - len(kept)

    def _read_slots(
        self, table: _ManagedTable, shard: int, buffers: list[str]
    ) -> dict[str, Tensor]:
        """Return the saved values of `buffers` for the ids that are sent to `shard` now."""
        found = []
        for (start,), ids in reading.read_blocks(self._checkpoint, table.key(IDS)):
            is_own = (ids != FREE_SLOT) & (id_maps.shard_of(ids, table.id_map) == shard)
            found.append(start + is_own.nonzero().flatten())
        slots = torch.cat(found)
        values = {table.key(name): torch.empty_like(slots) for name in buffers}
        reading.read_into(self._checkpoint, values, dict.fromkeys(values, slots))
        return {name: values[table.key(name)] for name in buffers}

    def _names_of(self, table: _ManagedTable) -> list[str]:
        return [n for n in self._names if n.startswith(table.prefix) or n == table.weight]
