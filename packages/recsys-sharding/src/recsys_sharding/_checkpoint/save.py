"""`save_checkpoint`."""

import os

import torch
import torch.distributed.checkpoint as dcp
from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._adapters import environment
from recsys_sharding._agreement import failing_together, gather, require_same
from recsys_sharding._checkpoint import dense_state, fit
from recsys_sharding._checkpoint.format import FORMAT, HEADER, fused_tables
from recsys_sharding._model_parallel import ModelParallel2D


def save_checkpoint(
    model: DistributedModelParallel,
    path: str | os.PathLike,
    *,
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Sync the replicas, then save weights, fused state and `optimizer`'s state. Collective.

    `path` is a folder that all ranks see and that holds no checkpoint yet.
    """
    with failing_together():
        fit.check_model(model)
        if os.path.exists(os.path.join(path, ".metadata")):
            raise FileExistsError(
                f"{os.fspath(path)!r} holds a checkpoint, which a failed save over it would "
                "destroy; save to a new folder"
            )
        dense = dense_state.collect(model, optimizer)
    require_same({"the checkpoint's path": os.fspath(path)})
    if environment.environment_2d(model) is not None and not isinstance(model, ModelParallel2D):
        model.sync()
    weights = model.state_dict()  # a ModelParallel2D syncs here if it has trained since the last
    if isinstance(model, ModelParallel2D):
        model.sync()  # for direct writes, which state_dict() cannot know of on other ranks
    steps: dict[str, int] = {}
    for of_one_rank in gather(
        {table: kernel.optimizer_step for table, kernel in fused_tables(model)}
    ):
        steps |= of_one_rank
    state = {
        "model": weights,
        "fused_optimizer": model.fused_optimizer.state_dict(),
        "optimizer": dense,
        HEADER: {
            "format": FORMAT,
            "steps": steps,
            "optimizer": dense_state.optimizer_names(model, optimizer),
        },
    }
    dcp.save(state, checkpoint_id=path)
