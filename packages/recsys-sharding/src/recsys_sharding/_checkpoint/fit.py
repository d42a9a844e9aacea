"""Check that a checkpoint fits a model, before anything is overwritten."""

import functools
import operator
from typing import Any

from torch import Tensor
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata
from torchrec.distributed.model_parallel import DistributedModelParallel

from recsys_sharding._adapters.dcp import flatten_state_dict
from recsys_sharding._agreement import gather

WEIGHTS_ONLY_OFFER = "Pass weights_only=True to load the weights without any optimizer state."
_CURES = {
    "model": "Load it into the model that saved it.",
    "fused_optimizer": WEIGHTS_ONLY_OFFER,
    "optimizer": "Pass an optimizer like the one that was saved, or leave out optimizer=.",
}
_KEYS_IN_A_MESSAGE = 20


def check_model(model: Any) -> None:
    if not isinstance(model, DistributedModelParallel):
        raise TypeError(f"model must be a DistributedModelParallel, not {type(model).__name__}")


def check_weights(weights: dict[str, Any], metadata: Metadata) -> None:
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


def check_nothing_is_left(section: str, state: dict[str, Any], metadata: Metadata) -> None:
    """Raise if the checkpoint's `section` has keys that no rank will load. Collective."""
    wanted, _ = flatten_state_dict({section: state[section]})
    saved = sorted(key for key in metadata.state_dict_metadata if key.startswith(f"{section}."))
    # One bit for each key, as a thousand ranks' lists of names would be large.
    mine = sum(1 << place for place, key in enumerate(saved) if key in wanted)
    taken = functools.reduce(operator.or_, gather(mine))
    left = [key[len(section) + 1 :] for place, key in enumerate(saved) if not taken >> place & 1]
    if left:
        more = len(left) - _KEYS_IN_A_MESSAGE
        raise ValueError(
            f"the checkpoint has {left[:_KEYS_IN_A_MESSAGE]}{f' and {more} more' * (more > 0)}, "
            f"which the {section.replace('_', ' ')} lacks. {_CURES[section]}"
        )


def check_fused_state(fused: Any, metadata: Metadata) -> None:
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
                f"model's optimizer keeps {_listed(wanted)}. {WEIGHTS_ONLY_OFFER}"
            )
        saved_weight: Any = metadata.state_dict_metadata[f"model.{name}"]
        before = sorted({chunk.offsets[1] for chunk in saved_weight.chunks})
        now = sorted({shard.shard_offsets[1] for shard in weight.metadata().shards_metadata})
        if before != now and 1 in shapes.values():
            raise ValueError(
                f"the optimizer state of {name!r} cannot be resharded: row-wise momentum is kept "
                f"for each column shard, and the shards started at columns {before} but now start "
                f"at {now}. Plan the same column split. Or: {WEIGHTS_ONLY_OFFER}"
            )


def _listed(state: dict[str, Any]) -> dict[str, list[int]]:
    return {
        key: list(value.size() if isinstance(value, Tensor) else value.size)
        for key, value in state.items()
    }
