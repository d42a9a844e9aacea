"""`load_checkpoint`."""

import os

import torch
import torch.distributed.checkpoint as dcp
from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._agreement import failing_together, require_same
from recsys_sharding._checkpoint import dense_state, fit
from recsys_sharding._checkpoint.format import FORMAT, HEADER, fused_tables, section_template
from recsys_sharding._model_parallel import ModelParallel2D


def load_checkpoint(
    model: DistributedModelParallel,
    path: str | os.PathLike,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    weights_only: bool = False,
) -> None:
    """Load what `save_checkpoint` wrote, under any world size, group size or plan. Collective.

    A checkpoint that does not fit raises on every rank before anything is overwritten.
    `weights_only` leaves all optimizer state as it is.
    """
    with failing_together():
        fit.check_model(model)
        if not os.path.exists(os.path.join(path, ".metadata")):
            raise FileNotFoundError(f"{os.fspath(path)!r} holds no complete checkpoint")
        metadata = dcp.FileSystemReader(path).read_metadata()
    require_same(
        {
            "the checkpoint's path": os.fspath(path),
            "weights_only": bool(weights_only),
            "whether an optimizer is given": optimizer is not None,
        }
    )
    header = section_template(metadata, HEADER)
    if header:
        dcp.load({HEADER: header}, checkpoint_id=path)
        if header["format"] > FORMAT:
            raise ValueError(
                f"the checkpoint has format {header['format']}; this release of recsys-sharding "
                f"reads up to {FORMAT}"
            )

    state = {"model": model.state_dict()}
    with failing_together():
        fit.check_weights(state["model"], metadata)
        if not weights_only:
            state["fused_optimizer"] = model.fused_optimizer.state_dict()
            fit.check_fused_state(model.fused_optimizer, metadata)
            state["optimizer"] = dense_state.template(model, optimizer, metadata)
            kind = dense_state.optimizer_names(model, optimizer)
            if kind not in ("", header.get("optimizer", "")):
                raise ValueError(
                    f"the checkpoint was saved with {header.get('optimizer') or 'no optimizer'}, "
                    f"so it has no state for {kind}; leave out optimizer= to start that afresh"
                )
    # Flattening drops the tables that this rank holds no shard of, and the planner then takes the
    # checkpoint for one of torch 2.3, whose keys differ.
    planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
    dcp.load(state, checkpoint_id=path, planner=planner)
    model.load_state_dict(state["model"])
    if weights_only:
        return
    dense_state.install(model, optimizer, state["optimizer"])
    for table, kernel in fused_tables(model):
        kernel.optimizer_step = header.get("steps", {}).get(table, 0)
    if isinstance(model, ModelParallel2D):
        model._assume_replicas_equal()
