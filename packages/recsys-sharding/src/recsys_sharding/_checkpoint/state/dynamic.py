"""Loads recsys-kernels' dynamic tables, whose rows have a meaning only with their ids.

A table decides itself where its saved ids go. Their rows and optimizer state then follow.
"""

import functools
from collections.abc import Collection

import torch
from torch import Tensor, nn

from recsys_sharding._adapters import sharded_model
from recsys_sharding._checkpoint.files import reading
from recsys_sharding._checkpoint.files.folders import VerifiedCheckpoint
from recsys_sharding._checkpoint.files.format import StateDict, canonical, tensor_entry
from recsys_sharding._checkpoint.files.reading import Growth, Moves
from recsys_sharding._checkpoint.state.matching import Matcher
from recsys_sharding._common.contracts import SavedIds, saved_ids
from recsys_sharding._common.tables import walk

_IDS = ".dynamic_ids."  # Stands between a table's path and the names of its ids' state.


def dynamic_tables(model: nn.Module) -> dict[str, SavedIds]:
    """Return the ids of each dynamic table, by the canonical name of its weight."""
    return {
        f"{canonical(node.path)}.weight": ids
        for node in walk(sharded_model.unwrapped(model), remove_duplicate=False)
        if (ids := saved_ids(node.module)) is not None
    }


def without_ids(weights: StateDict, tables: Collection[str]) -> StateDict:
    """Return a model's state without that of these tables' ids, whose names depend on the plan."""
    is_ids = {name for name in weights if _IDS in name and _weight_of(name) in tables}
    return {name: value for name, value in weights.items() if name not in is_ids}


def _weight_of(name_of_ids: str) -> str:
    return f"{name_of_ids.partition(_IDS)[0]}.weight"


class DynamicTableLoader:
    """Loads a model's dynamic tables: `skip_mismatched`, and then `plan_moves`.

    Attributes:
        weights: the names of the model's dynamic tables in its state dict.
        saved_keys: the keys of all the tables' ids in the checkpoint.
    """

    def __init__(self, model: nn.Module, checkpoint: VerifiedCheckpoint, matcher: Matcher) -> None:
        self._checkpoint, self._matcher = checkpoint, matcher
        tables = dynamic_tables(model)
        self._tables = {name.removesuffix(".weight"): ids for name, ids in tables.items()}
        self.weights = set(tables)
        self._saved: dict[str, list[str]] = {}  # The names of each table's state, by its path.
        keys = checkpoint.index.state_dict_metadata
        self.saved_keys = []
        for key in keys:
            owner, found, name = key.partition(_IDS)
            if found and owner.startswith("model.") and f"{owner}.weight" in keys:
                self._saved.setdefault(owner.removeprefix("model."), []).append(name)
                self.saved_keys.append(key)

    def skip_mismatched(self, wanted: StateDict) -> None:
        """Skip each table that is dynamic only in the model, or only in the checkpoint."""
        for path in sorted(self._tables.keys() ^ self._saved.keys()):
            if f"model.{path}.weight" in wanted:
                reason = (
                    "was saved with raw ids, so it needs accelerate(model, dynamic_ids=...) first"
                    if path in self._saved
                    else "is dynamic, and was saved without ids"
                )
                self._matcher.refuse_weight(f"{path}.weight", reason, wanted)

    def plan_moves(self, wanted: StateDict, weights: StateDict) -> None:
        """Put the ids' new state in `weights`, and give the matcher their rows' moves."""
        for path, table in self._tables.items():
            if (weight := f"model.{path}.weight") not in wanted:
                continue
            read = functools.partial(self._read, f"model.{path}{_IDS}")
            state, sources = table.convert(self._saved[path], read)
            weights |= {path + _IDS + name: value for name, value in state.items()}
            if sources is not None:
                saved_rows = tensor_entry(self._checkpoint.index, weight).size[0]
                moves = Moves(Growth(saved_rows, wanted[weight].size()[0]), sources)
                self._matcher.move_rows(f"{path}.weight", moves, wanted)

    def _read(self, prefix: str, name: str) -> Tensor:
        saved = tensor_entry(self._checkpoint.index, prefix + name)
        tensor = torch.empty(saved.size, dtype=saved.properties.dtype, device="cpu")
        reading.read_into(self._checkpoint, {prefix + name: tensor}, {})
        return tensor
