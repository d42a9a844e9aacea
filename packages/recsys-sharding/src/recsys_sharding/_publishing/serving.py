"""`apply_updates`: brings an unsharded model level with a publisher's newest update."""

import os
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from recsys_sharding._adapters import sharded_model
from recsys_sharding._checkpoint.files.format import StateDict, canonical
from recsys_sharding._checkpoint.files.paths import CheckpointPath
from recsys_sharding._checkpoint.files.reading import require_representable
from recsys_sharding._checkpoint.save_load import collect_weights, uncompiled
from recsys_sharding._checkpoint.state.dynamic import dynamic_tables, without_ids
from recsys_sharding._common.contracts import NO_ID
from recsys_sharding._publishing.folders import (
    Manifest,
    Rows,
    Update,
    UpdateFolder,
    finished_updates,
)


def apply_updates(
    model: nn.Module, path: str | os.PathLike, *, after: Update | None = None
) -> Update | None:
    """Apply a `Publisher`'s updates to an unsharded model, which must not be called meanwhile.

    Args:
        model: the trainer's model without sharding, on a real device, with the same dynamic tables.
        path: the publisher's folder, for all new updates, or the folder of one update.
        after: the last update that this model got. Without it, a full update comes first.

    Returns:
        The update that the model is now at. That is `after` if there is no new one.

    Raises:
        TypeError: if the model is sharded.
        ValueError: if an update is missing, is damaged or does not fit. Nothing is overwritten.
    """
    if any(sharded_model.sharded_modules(model := uncompiled(model))):
        raise TypeError("apply_updates needs a model that is not sharded")
    if not (updates := _updates_since(after, CheckpointPath(path))):
        return after
    dynamic = dynamic_tables(model)
    weights = without_ids(collect_weights(model), dynamic)
    old_ids = {name: table.ids_by_row(0, 0).cpu() for name, table in dynamic.items()}
    ids = {name: own.clone() for name, own in old_ids.items()}
    placements = [_check_and_place(folder, manifest, weights, ids) for folder, manifest in updates]

    # Overwrite the model. Nothing is refused from here on.
    dense = {}
    for (folder, manifest), placed in zip(updates, placements, strict=True):
        for name, placement in placed.items():
            for rows, columns in placement.cleared:
                weights[name][rows, columns] = 0
        for part in folder.read(manifest):
            if isinstance(part, Rows):
                table = weights[part.table]
                rows = placed[part.table].rows_of(part.ids) if part.table in placed else part.ids
                table[rows, part.columns] = part.vectors.to(table)
            else:
                dense[part[0]] = part[1]
    names = {canonical(name): name for name in model.state_dict()}
    model.load_state_dict({names[name]: value for name, value in dense.items()}, strict=False)
    for name, own in ids.items():
        if not torch.equal(own, old_ids[name]):
            dynamic[name].replace_ids(own)
    return folder.describe(manifest)


def _updates_since(
    after: Update | None, path: CheckpointPath
) -> list[tuple[UpdateFolder, Manifest]]:
    """Return the updates that lead from `after`, or from a full one, to the newest."""
    folders: Iterable[UpdateFolder] = [UpdateFolder(path)]
    if not UpdateFolder(path).is_finished():
        folders = (folder for _, folder in finished_updates(path))
    found: list[tuple[UpdateFolder, Manifest]] = []
    for folder in folders:
        manifest = folder.read_manifest()
        if found and manifest["id"] != found[-1][1]["previous"]:
            break
        if after and manifest["id"] == after.id:
            return []
        found.append((folder, manifest))
        if manifest["full"] or (after and manifest["previous"] == after.id):
            return found[::-1]
    if found:
        has = f"is at {after.path!r}" if after else "has had no update"
        raise ValueError(
            f"the update before {found[-1][0].path!r} is missing, and the model {has}. Apply the "
            "updates between them, or call publish(full=True) in the trainer"
        )
    return []


class _Placement(NamedTuple):
    """Where one update's ids go in a dynamic table."""

    ids: Tensor  # Ascending.
    rows: Tensor
    cleared: list[tuple[Tensor, slice]]  # Rows and columns to zero before the vectors are written.

    def rows_of(self, ids: Tensor) -> Tensor:
        return self.rows[torch.searchsorted(self.ids, ids)]


def _check_and_place(
    folder: UpdateFolder, manifest: Manifest, weights: StateDict, ids: dict[str, Tensor]
) -> dict[str, _Placement]:
    """Raise unless the update fits `weights`, and enter its raw ids in each table's `ids`."""

    def require(fits: bool, name: str, problem: str) -> None:
        if not fits:
            raise ValueError(f"the update {folder.path!r} does not fit: {name!r} {problem}")

    def require_shape(name: str, shape: list[int]) -> None:
        require(name in weights, name, "is not in the model")
        own, compared = list(weights[name].shape), slice(name in ids, None)
        require(own[compared] == shape[compared], name, f"has shape {shape} there, and {own} here")
        require(not weights[name].is_meta, name, "is on the meta device")

    for name, table in manifest["tables"].items():
        require_shape(name, [table["rows"], table["width"]])
        needs = "has raw ids, so it needs accelerate(model, dynamic_ids=...) first"
        problem = needs if table["dynamic"] else "is dynamic only in the model"
        require(table["dynamic"] == (name in ids), name, problem)
    changes: dict[str, list[Rows]] = {}
    missing = weights.keys() - manifest["tables"]
    for part in folder.read(manifest):
        if isinstance(part, Rows):
            name, values = part.table, part.vectors
            if name in ids:  # The vectors are read again later, so only their width is kept.
                changes.setdefault(name, []).append(part._replace(vectors=values.to("meta")))
        else:
            name, values = part
            require_shape(name, list(values.shape))
            missing.discard(name)
        require_representable(name, values, weights[name].dtype, "update")
    require(not missing, min(missing, default=""), "is only in the model")
    if manifest["full"]:
        for own in ids.values():
            own.fill_(NO_ID)
    return {
        name: _place(name, parts, ids[name], weights[name].shape[1])
        for name, parts in changes.items()
    }


def _place(name: str, parts: list[Rows], held: Tensor, width: int) -> _Placement:
    """Give the new ids of `parts` rows. `held` has each row's id, and is changed in place."""
    ids = torch.cat([each for part in parts for each in (part.ids, part.evicted)]).unique()
    places = torch.searchsorted(ids, held).clamp_(max=len(ids) - 1)
    known = (ids[places] == held).nonzero().view(-1)
    rows = torch.full_like(ids, -1).index_copy_(0, places[known], known)

    # Column-wise shards may evict an id at different times. It keeps its row until all have.
    lost_columns, is_sent, cleared = torch.zeros_like(ids), torch.zeros_like(ids).bool(), []
    for part in parts:
        evicted = torch.searchsorted(ids, part.evicted)
        lost_columns[evicted] += part.vectors.shape[1]
        is_sent[torch.searchsorted(ids, part.ids)] = True
        cleared.append((rows[evicted][rows[evicted] >= 0], part.columns))
    held[rows[(lost_columns >= width) & ~is_sent & (rows >= 0)]] = NO_ID

    new, free = (is_sent & (rows < 0)).nonzero().view(-1), (held == NO_ID).nonzero().view(-1)
    if len(new) > len(free):
        raise ValueError(
            f"{name!r} would have {len(held) - len(free) + len(new):,} ids, which do not fit its "
            f"{len(held):,} rows; give it more rows"
        )
    rows[new] = free[: len(new)]
    held[rows[new]] = ids[new]
    return _Placement(ids, rows, [*cleared, (rows[new], slice(None))])
