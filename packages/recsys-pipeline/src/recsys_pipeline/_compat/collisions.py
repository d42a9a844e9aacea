"""Splits TorchRec's managed collisions into what must run eagerly and what a graph can do.

They count ids and evict rows on the host. So they run just before their step, and not a step early,
when they would evict rows that are still being trained.
"""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import ShardedModule
from torchrec.modules.mc_modules import MCHManagedCollisionModule
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor

_SORTED_BUFFERS = ("_mch_sorted_raw_ids", "_mch_remapped_ids_mapping")


def why_not_splittable(module: ShardedModule) -> str | None:
    """Return why a `Remapper` would not do what the module's managed collisions do, or None."""
    collection = module._managed_collision_collection
    if module._return_remapped_features:
        return "it returns its remapped ids"
    tables = collection._managed_collision_modules.values()
    if vars(collection).get("_use_2d_weights") or any(
        t._enable_per_feature_lookups for t in tables
    ):
        return "its managed collisions write weights, or remap each feature apart"
    return None


class Remapper:
    """The managed collisions of a pooled sharded module.

    TorchRec's sorted tables remap with a search that changes nothing, and that a graph can make.
    Any other kind remaps eagerly.

    Attributes:
        slots: The dict and key of each tensor that `in_graph` reads.
    """

    def __init__(self, module: ShardedModule) -> None:
        self._module, self._collection = module, module._managed_collision_collection
        self._tables: dict[str, Any] = dict(self._collection._managed_collision_modules)
        self._is_sorted = all(
            type(table) is MCHManagedCollisionModule and "remap" not in vars(table)
            for table in self._tables.values()
        )
        searched = list(self._tables.values()) if self._is_sorted else []
        self.slots = [(table._buffers, key) for table in searched for key in _SORTED_BUFFERS]

    def before_replay(self, received: KJTList) -> KJTList:
        """Run the eager part on the result of the input dist, and return the graph's input."""
        remapped = [self._profile_and_remap(sharding, ids) for sharding, ids in enumerate(received)]
        self._module._evict(self._collection.evict())
        return KJTList(remapped)

    def _profile_and_remap(self, sharding: int, ids: KeyedJaggedTensor) -> KeyedJaggedTensor:
        tables, counts = list(self._by_table(sharding, ids)), ids.length_per_key()
        lengths = ids.lengths().split(
            [(keys.stop - keys.start) * ids.stride() for *_, keys in tables]
        )
        offsets = [None] * len(tables)
        if not self._is_sorted and len(set(map(len, lengths))) == 1:  # One launch for all tables.
            sums = ids.lengths().view(len(tables), -1).cumsum(1, dtype=ids.lengths().dtype)
            offsets = list(torch.nn.functional.pad(sums, (1, 0)))
        results = []
        for (name, values, keys), *sizes in zip(tables, lengths, offsets, strict=True):
            by_key = torch.tensor(counts[keys], device="cpu")  # TorchRec passes these as weights.
            features = self._tables[name].profile({name: JaggedTensor(values, by_key, *sizes)})
            if not self._is_sorted:
                results.append(self._tables[name].remap(features)[name])
        if self._is_sorted:
            return ids
        remapped = torch.cat([each.values() for each in results])
        new_lengths = [each.lengths() for each in results]
        is_same = all(map(operator.is_, new_lengths, lengths))  # A table may drop its misses.
        all_lengths = ids.lengths() if is_same else torch.cat(new_lengths)
        return KeyedJaggedTensor(ids.keys(), remapped, ids.weights_or_none(), all_lengths)

    def in_graph(self, sharding: int, ids: KeyedJaggedTensor) -> Tensor:
        """Return this rank's row for each value of one of the results of `before_replay`."""
        rows = []
        for name, values, _ in self._by_table(sharding, ids):
            if self._is_sorted:
                table = self._tables[name]
                known, mapping = map(table._buffers.get, _SORTED_BUFFERS)
                places = torch.searchsorted(known[:-1], values)
                shared_row = table._output_global_offset + table._zch_size - 1
                values = torch.where(known[places] == values, mapping[places], shared_row)
            first_row = self._collection._table_to_offset[name]
            rows.append(values - first_row if first_row else values)
        return torch.cat(rows)

    def _by_table(
        self, sharding: int, ids: KeyedJaggedTensor
    ) -> Iterator[tuple[str, Tensor, slice]]:
        """Yield each table's name, its ids and its keys."""
        splits = self._collection._sharding_per_table_feature_splits[sharding]
        keys = [
            *itertools.starmap(slice, itertools.pairwise(itertools.accumulate(splits, initial=0)))
        ]
        values = ids.values().split([sum(ids.length_per_key()[own]) for own in keys])
        return zip(self._collection._sharding_tables[sharding], values, keys, strict=True)
