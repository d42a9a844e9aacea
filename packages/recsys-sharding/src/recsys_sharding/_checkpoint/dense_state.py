"""The state of the dense optimizer, kept under its parameters' names."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, OptimizerWrapper

from recsys_sharding._adapters import optimizers, sharded_model
from recsys_sharding._checkpoint.fit import WEIGHTS_ONLY_OFFER
from recsys_sharding._checkpoint.format import section_template


def _parameters(model: Any, optimizer: Any) -> Iterator[tuple[str, Tensor, Any]]:
    """The name of each parameter that `optimizer` trains, and the optimizer with its state."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    pending = [] if optimizer is None else [optimizer]
    while pending:
        owner = pending.pop()
        if isinstance(owner, CombinedOptimizer):
            pending += [part for _, part in owner.optimizers]
        elif isinstance(owner, OptimizerWrapper):
            pending.append(optimizers.wrapped_optimizer(owner))
        elif not isinstance(owner, FusedOptimizer):
            for group in owner.param_groups:
                for parameter in group["params"]:
                    if id(parameter) not in names:
                        raise ValueError("the optimizer has a parameter that is not the model's")
                    yield names[id(parameter)], parameter, owner


def optimizer_names(model: Any, optimizer: Any) -> str:
    kinds = {type(owner).__name__ for _, _, owner in _parameters(model, optimizer)}
    return " and ".join(sorted(kinds))


def _refuse_state_of_shards(model: Any, dense: dict[str, Any]) -> None:
    for name in sharded_model.sharded_parameter_names(model) & dense.keys():
        raise ValueError(
            f"{name!r} is sharded but has no fused optimizer, so its optimizer state cannot be "
            "saved or loaded; plan it with compute_kernel='fused', or leave the optimizer out"
        )


def collect(model: Any, optimizer: Any) -> dict[str, Any]:
    state = {
        name: dict(owner.state[parameter])
        for name, parameter, owner in _parameters(model, optimizer)
        if owner.state.get(parameter)
    }
    _refuse_state_of_shards(model, state)
    return state


def template(model: Any, optimizer: Any, metadata: Metadata) -> dict[str, Any]:
    if optimizer is None:
        return {}
    saved = section_template(metadata, "optimizer")
    names = [name for name, _, _ in _parameters(model, optimizer)]
    state = {name: saved[name] for name in names if name in saved}
    _refuse_state_of_shards(model, state)
    for name in names:
        if any(
            k.startswith(f"fused_optimizer.state.{name}.") for k in metadata.state_dict_metadata
        ):
            raise ValueError(
                f"{name!r} was saved with fused optimizer state, but this plan leaves it to the "
                f"dense optimizer. {WEIGHTS_ONLY_OFFER}"
            )
    return state


def install(model: Any, optimizer: Any, loaded: dict[str, Any]) -> None:
    for name, parameter, owner in _parameters(model, optimizer):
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
