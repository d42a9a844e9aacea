"""`save_checkpoint`."""

import json
import os
from typing import Any

from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._adapters import sharded_model
from recsys_sharding._checkpoint import dense_state, fit, groups, objects
from recsys_sharding._checkpoint.folder import Folder
from recsys_sharding._checkpoint.format import FORMAT, HEADER, fused_tables, step_counters
from recsys_sharding._checkpoint.metrics import ModelMetrics
from recsys_sharding._checkpoint.names import plain_keys
from recsys_sharding._checkpoint.optimizer_tree import Optimizers, OptimizerTree
from recsys_sharding._checkpoint.place import Place
from recsys_sharding._checkpoint.shield import run_shielded
from recsys_sharding._checkpoint.writing import Writer
from recsys_sharding._model_parallel import ModelParallel2D
from recsys_sharding._object_collectives import failing_together, gather, require_same


def save_checkpoint(
    model: DistributedModelParallel, path: str | os.PathLike, *, optimizer: Optimizers = None
) -> None:
    """Sync the replicas, then save weights, fused state and `optimizer`'s state. Collective.

    `path` is a folder or an fsspec URL that all ranks see and that holds no checkpoint yet.
    """
    run_shielded(lambda _: _save(fit.uncompiled(model), path, optimizer))


def _save(model: Any, path: str | os.PathLike, optimizer: Optimizers) -> None:
    with failing_together():
        fit.check_model(model)
        folder = Folder(Place(path))
        folder.place.require_store()
        if folder.has_an_index():
            raise FileExistsError(
                f"{folder.place.path!r} holds a checkpoint, which a failed save over it would "
                "destroy; save to a new folder"
            )
    require_same({"the checkpoint's path": folder.place.path})
    Writer(collect_state(model, optimizer)).write(folder, step=None, group=None)


def collect_state(model: Any, optimizer: Optimizers) -> dict[str, Any]:
    """Sync the replicas, and give views of all that a checkpoint holds of a model. Collective."""
    if sharded_model.environment_2d(model) is not None and not isinstance(model, ModelParallel2D):
        model.sync()
    own_metrics = ModelMetrics(model)
    every = plain_keys(model.state_dict())  # A ModelParallel2D syncs here.
    weights = {name: value for name, value in every.items() if not own_metrics.owns(name)}
    fused = model.fused_optimizer.state_dict()
    with failing_together():
        tree = OptimizerTree(model, optimizer)
        dense = dense_state.as_stored(dense_state.collect(tree), tree, model, weights)
        of_metrics = objects.collect_model_metrics(own_metrics)
    return {
        "model": weights,
        "fused_optimizer": fused | {"state": plain_keys(fused["state"])},
        "optimizer": dense,
        objects.METRICS: of_metrics,
        HEADER: _header(model, tree),
    }


def _header(model: Any, tree: OptimizerTree) -> dict[str, Any]:
    """Collective, since each rank knows only its own tables."""
    of_tables: dict[str, dict[str, Any]] = {
        "steps": {table: kernel.optimizer_step for table, kernel in fused_tables(model)},
        "forwards": {key: module.step for keys, module in step_counters(model) for key in keys},
        "rates": groups.describe_tables(model),
    }
    for of_one_rank in gather(of_tables):
        for key, values in of_one_rank.items():
            of_tables[key] |= values
    return {
        "format": FORMAT,
        "checksums": "sha256",
        "steps": of_tables["steps"],
        "forwards": of_tables["forwards"],
        "rates": json.dumps(of_tables["rates"]),
        "optimizer": tree.kinds,
        "groups": json.dumps(groups.describe(tree)),
    }
