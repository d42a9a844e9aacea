"""Save and load a sharded model, with its optimizers, through torch.distributed.checkpoint.

Format 1 is a checkpoint of this dictionary:

    model            model.state_dict()
    fused_optimizer  model.fused_optimizer.state_dict()
    optimizer        {parameter name: {state name: value}}, for the dense optimizer
    recsys_sharding  {"format": 1, "steps": {table: the fused optimizer's step count},
                      "optimizer": the dense optimizer's class names, or ""}
"""

import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, OptimizerWrapper

from recsys_sharding import _adapter, _agreement
from recsys_sharding._model_parallel import ModelParallel2D

_FORMAT = 1
_HEADER = "recsys_sharding"
_OFFER = "Pass weights_only=True to load the weights without any optimizer state."


def save_checkpoint(
    model: DistributedModelParallel,
    path: str | os.PathLike,
    *,
    optimizer: torch.optim.Optimizer | None = None,
) -> None:
    """Sync the replicas, then save weights, fused state and `optimizer`'s state. Collective.

    `path` is a folder that all ranks see and that holds no checkpoint yet.
    """
    with _agreement.failing_together():
        _check_model(model)
        if os.path.exists(os.path.join(path, ".metadata")):
            raise FileExistsError(
                f"{os.fspath(path)!r} holds a checkpoint, which a failed save over it would "
                "destroy; save to a new folder"
            )
        dense = {
            name: dict(owner.state[parameter])
            for name, parameter, owner in _dense_parameters(model, optimizer)
            if owner.state.get(parameter)
        }
        _refuse_state_of_shards(model, dense)
    _agreement.require_same({"the checkpoint's path": os.fspath(path)})
    if _adapter.environment_2d(model) is not None and not isinstance(model, ModelParallel2D):
        model.sync()
    weights = model.state_dict()  # a ModelParallel2D syncs here if it has trained since the last
    if isinstance(model, ModelParallel2D):
        model.sync()  # for direct writes, which state_dict() cannot know of on other ranks
    steps: dict[str, int] = {}
    for of_one_rank in _agreement.gather(
        {table: kernel.optimizer_step for table, kernel in _fused_tables(model)}
    ):
        steps |= of_one_rank
    state = {
        "model": weights,
        "fused_optimizer": model.fused_optimizer.state_dict(),
        "optimizer": dense,
        _HEADER: {"format": _FORMAT, "steps": steps, "optimizer": _kind(model, optimizer)},
    }
    dcp.save(state, checkpoint_id=path)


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
    with _agreement.failing_together():
        _check_model(model)
        if not os.path.exists(os.path.join(path, ".metadata")):
            raise FileNotFoundError(f"{os.fspath(path)!r} holds no complete checkpoint")
        metadata = dcp.FileSystemReader(path).read_metadata()
    _agreement.require_same(
        {
            "the checkpoint's path": os.fspath(path),
            "weights_only": bool(weights_only),
            "whether an optimizer is given": optimizer is not None,
        }
    )
    header = _template(metadata, _HEADER)
    if header:
        dcp.load({_HEADER: header}, checkpoint_id=path)
        if header["format"] > _FORMAT:
            raise ValueError(
                f"the checkpoint has format {header['format']}; this release of recsys-sharding "
                f"reads up to {_FORMAT}"
            )

    state = {"model": model.state_dict()}
    with _agreement.failing_together():
        _check_weights(state["model"], metadata)
        if not weights_only:
            state["fused_optimizer"] = model.fused_optimizer.state_dict()
            _check_fused_state(model.fused_optimizer, metadata)
            state["optimizer"] = _dense_template(model, optimizer, metadata)
            if (kind := _kind(model, optimizer)) not in ("", header.get("optimizer", "")):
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
    _install_dense_state(model, optimizer, state["optimizer"])
    for table, kernel in _fused_tables(model):
        kernel.optimizer_step = header.get("steps", {}).get(table, 0)
    if isinstance(model, ModelParallel2D):
        model._assume_replicas_equal()


def _check_model(model: Any) -> None:
    if not isinstance(model, DistributedModelParallel):
        raise TypeError(f"model must be a DistributedModelParallel, not {type(model).__name__}")


def _fused_tables(model: Any) -> Iterator[tuple[str, _adapter.Kernel]]:
    for kernel in _adapter.find_kernels(model):
        if kernel.is_fused:
            yield from ((f"{kernel.path}/{name}", kernel) for name in kernel.table_names)


def _template(metadata: Metadata, section: str) -> dict[str, Any]:
    """Empty values, nested as one section of the checkpoint was, for `dcp.load` to fill."""
    template: dict[str, Any] = {}
    for key, (top, *names) in (metadata.planner_data or {}).items():
        if top == section and names:
            node = template
            for name in names[:-1]:
                node = node.setdefault(name, {})
            saved = metadata.state_dict_metadata[key]
            node[names[-1]] = None
            if isinstance(saved, TensorStorageMetadata):
                node[names[-1]] = torch.empty(saved.size, dtype=saved.properties.dtype)
    return template


def _check_weights(weights: dict[str, Any], metadata: Metadata) -> None:
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor):
            continue
        saved = metadata.state_dict_metadata.get(f"model.{name}")
        if not isinstance(saved, TensorStorageMetadata):
            raise ValueError(f"the checkpoint has no {name!r}")
        if saved.size != tensor.size():
            raise ValueError(
                f"{name!r} is {list(saved.size)} in the checkpoint and {list(tensor.size())} in "
                "the model"
            )


def _check_fused_state(fused: Any, metadata: Metadata) -> None:
    for name, weight in fused.params.items():
        prefix = f"fused_optimizer.state.{name}."
        wanted = fused.state[weight]
        saved: dict[str, Any] = {
            key.removeprefix(prefix): entry
            for key, entry in metadata.state_dict_metadata.items()
            if key.startswith(prefix)
        }
        shapes = {key: tensor.dim() for key, tensor in wanted.items()}
        if shapes != {key: len(entry.size) for key, entry in saved.items()}:
            raise ValueError(
                f"{name!r} was saved with the fused optimizer state {_listed(saved)}, but this "
                f"model's optimizer keeps {_listed(wanted)}. {_OFFER}"
            )
        saved_weight: Any = metadata.state_dict_metadata[f"model.{name}"]
        before = sorted({chunk.offsets[1] for chunk in saved_weight.chunks})
        now = sorted({shard.shard_offsets[1] for shard in weight.metadata().shards_metadata})
        if before != now and 1 in shapes.values():
            raise ValueError(
                f"the optimizer state of {name!r} cannot be resharded: row-wise momentum is kept "
                f"for each column shard, and the shards started at columns {before} but now start "
                f"at {now}. Plan the same column split. Or: {_OFFER}"
            )


def _listed(state: dict[str, Any]) -> dict[str, list[int]]:
    return {
        key: list(value.size() if isinstance(value, Tensor) else value.size)
        for key, value in state.items()
    }


def _dense_parameters(model: Any, optimizer: Any) -> Iterator[tuple[str, Tensor, Any]]:
    """The name of each parameter that `optimizer` trains, and the optimizer with its state."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    pending = [] if optimizer is None else [optimizer]
    while pending:
        owner = pending.pop()
        if isinstance(owner, CombinedOptimizer):
            pending += [part for _, part in owner.optimizers]
        elif isinstance(owner, OptimizerWrapper):
            pending.append(_adapter.wrapped_optimizer(owner))
        elif not isinstance(owner, FusedOptimizer):
            for group in owner.param_groups:
                for parameter in group["params"]:
                    if id(parameter) not in names:
                        raise ValueError("the optimizer has a parameter that is not the model's")
                    yield names[id(parameter)], parameter, owner


def _kind(model: Any, optimizer: Any) -> str:
    kinds = {type(owner).__name__ for _, _, owner in _dense_parameters(model, optimizer)}
    return " and ".join(sorted(kinds))


def _refuse_state_of_shards(model: Any, dense: dict[str, Any]) -> None:
    for name in _adapter.sharded_parameter_names(model) & dense.keys():
        raise ValueError(
            f"{name!r} is sharded but has no fused optimizer, so its optimizer state cannot be "
            "saved or loaded; plan it with compute_kernel='fused', or leave the optimizer out"
        )


def _dense_template(model: Any, optimizer: Any, metadata: Metadata) -> dict[str, Any]:
    if optimizer is None:
        return {}
    saved = _template(metadata, "optimizer")
    names = [name for name, _, _ in _dense_parameters(model, optimizer)]
    template = {name: saved[name] for name in names if name in saved}
    _refuse_state_of_shards(model, template)
    for name in names:
        if any(
            k.startswith(f"fused_optimizer.state.{name}.") for k in metadata.state_dict_metadata
        ):
            raise ValueError(
                f"{name!r} was saved with fused optimizer state, but this plan leaves it to the "
                f"dense optimizer. {_OFFER}"
            )
    return template


def _install_dense_state(model: Any, optimizer: Any, loaded: dict[str, Any]) -> None:
    for name, parameter, owner in _dense_parameters(model, optimizer):
        if name not in loaded:
            owner.state.pop(parameter, None)  # it had not been trained when it was saved
            continue
        # torch.optim keeps step counts on the CPU unless its update runs wholly on the device.
        on_device = any(g.get("capturable") or g.get("fused") for g in owner.param_groups)
        state = owner.state[parameter]
        for key, value in loaded[name].items():
            if isinstance(value, Tensor) and isinstance(state.get(key), Tensor):
                state[key].copy_(value)  # a captured CUDA graph may hold its address
            elif isinstance(value, Tensor) and (key != "step" or on_device):
                state[key] = value.to(parameter.device)
            else:
                state[key] = value
