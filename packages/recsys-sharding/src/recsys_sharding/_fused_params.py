"""Build the `fused_params` of a TorchRec sharder."""

import difflib
import enum
from collections.abc import Iterable
from typing import Any

from recsys_sharding._adapters import optimizers

# Names from torch.optim that are too unlike FBGEMM's for a spelling match.
_TORCH_NAMES = {"lr": "learning_rate", "betas": "beta1", "epsilon": "eps"}


def fused_params(**options: Any) -> dict[str, Any]:
    """Return `options` as a sharder's fused parameters, leaving out each that is None.

    An option whose default is an enum also takes a member's name, as in `optimizer="adam"`.
    A name that the installed TorchRec and FBGEMM do not know raises TypeError.
    """
    defaults = optimizers.fused_param_defaults()
    for name in options:
        if name in optimizers.SET_BY_TORCHREC:
            raise TypeError(
                f"{name!r} cannot be a fused parameter: TorchRec sets it from the tables' configs"
            )
        if name not in defaults:
            hint = _suggest(_TORCH_NAMES.get(name, name), defaults)
            raise TypeError(f"unknown fused parameter {name!r}; {hint}")
    return {
        name: _as_member(name, value, defaults[name])
        for name, value in options.items()
        if value is not None
    }


def _as_member(name: str, value: Any, default: Any) -> Any:
    if not isinstance(default, enum.Enum) or not isinstance(value, str):
        return value
    members = {member.name.lower(): member for member in type(default)}
    spelt_by_value = {member.value: member for member in type(default)}
    member = members.get(value.lower(), spelt_by_value.get(value.lower()))
    if member is None:
        raise ValueError(f"unknown {name} {value!r}; {_suggest(value, members)}")
    return member


def _suggest(word: str, known: Iterable[str]) -> str:
    names = sorted(known)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(names)}"
