"""`load_checkpoint`."""

import json
import os
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.optim.keyed import KeyedOptimizer

from recsys_sharding._adapters.kernel import set_statistics_step
from recsys_sharding._agreement import failing_together, require_same
from recsys_sharding._checkpoint import dense_state, fit, groups
from recsys_sharding._checkpoint.folder import Folder
from recsys_sharding._checkpoint.format import (
    FORMAT,
    HEADER,
    fused_tables,
    section_template,
    step_counters,
)
from recsys_sharding._checkpoint.optimizer_tree import OptimizerTree
from recsys_sharding._model_parallel import ModelParallel2D


def load_checkpoint(
    model: DistributedModelParallel,
    path: str | os.PathLike,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    weights_only: bool = False,
) -> None:
    """Load what `save_checkpoint` wrote, under any world size, group size or plan. Collective.

    A checkpoint that is damaged or does not fit raises on every rank before anything is
    overwritten. `weights_only` leaves all optimizer state as it is.
    """
    with failing_together():
        fit.check_model(model)
        folder = Folder(path)
        if not folder.holds_a_checkpoint():
            raise FileNotFoundError(f"{os.fspath(path)!r} holds no complete checkpoint")
    require_same(
        {
            "the checkpoint's path": os.fspath(path),
            "weights_only": bool(weights_only),
            "whether an optimizer is given": optimizer is not None,
        }
    )
    metadata = folder.verify()
    header = _read_header(folder, metadata)

    state = {"model": model.state_dict()}
    with failing_together():
        fit.check_weights(state["model"], metadata)
    fit.check_nothing_is_left("model", state, metadata)
    if weights_only:
        folder.read(state)
        model.load_state_dict(state["model"])
    else:
        _load_with_optimizers(model, optimizer, state, folder, metadata, header)
    forwards = header.get("forwards", {})
    for keys, module in step_counters(model):
        if saved := [forwards[key] for key in keys if key in forwards]:
            set_statistics_step(module, max(saved))


def _read_header(folder: Folder, metadata: Metadata) -> dict[str, Any]:
    """Empty for a checkpoint that DCP wrote directly."""
    header = section_template(metadata, HEADER)
    if header:
        folder.read({HEADER: header})
        if header["format"] > FORMAT:
            raise ValueError(
                f"the checkpoint has format {header['format']}; this release of recsys-sharding "
                f"reads up to {FORMAT}"
            )
    return header


def _load_with_optimizers(
    model: Any,
    optimizer: Any,
    state: dict[str, Any],
    folder: Folder,
    metadata: Metadata,
    header: dict[str, Any],
) -> None:
    state["fused_optimizer"] = model.fused_optimizer.state_dict()
    saved_groups = json.loads(header.get("groups", "[]"))
    with failing_together():
        fit.check_fused_state(model.fused_optimizer, metadata)
        tree = OptimizerTree(model, optimizer)
        dense = dense_state.template(tree, state["model"], metadata)
        state["optimizer"] = dense_state.as_stored(dense, tree, model, state["model"])
        dense_state.check_classes(tree, saved_groups, header.get("optimizer", ""))
    fit.check_nothing_is_left("fused_optimizer", state, metadata)
    if optimizer is not None:
        fit.check_nothing_is_left("optimizer", state, metadata)

    folder.read(state)
    model.load_state_dict(state["model"])
    is_complete = "groups" in header
    dense_state.install(tree, dense, state["optimizer"], is_complete)
    groups.install(tree, saved_groups)
    if is_complete and isinstance(optimizer, KeyedOptimizer):
        optimizer.post_load_state_dict()  # A warm-up sets its rate here.
        for fused in tree.fused:
            fused.step()  # All it does is pass its rate to the kernel.
    for table, kernel in fused_tables(model):
        kernel.optimizer_step = header.get("steps", {}).get(table, 0)
    if isinstance(model, ModelParallel2D):
        model._assume_replicas_equal()
