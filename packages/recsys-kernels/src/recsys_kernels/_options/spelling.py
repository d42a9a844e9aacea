"""A choice may be spelled as FBGEMM's enum, its name, its number, or a torch dtype."""

import enum
from collections.abc import Mapping
from typing import Any, TypeVar

import torch

from recsys_kernels._options.values import UnsupportedOption

Choice = TypeVar("Choice")

DTYPES = {
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
}


def spell(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name.lower()
    if isinstance(value, str | torch.dtype):
        return str(value).lower().removeprefix("torch.")
    return value


def choose(option: str, value: Any, default: str, choices: Mapping[Any, Choice]) -> Choice:
    key = default if value is None else spell(value)
    if isinstance(key, str | int) and key in choices:
        return choices[key]
    names = {choice: name for name, choice in reversed(list(choices.items())) if type(name) is str}
    shown = key.upper() if isinstance(value, enum.Enum) else repr(value)
    raise UnsupportedOption(
        f"{option}={shown} is not supported; choose from {', '.join(sorted(names.values()))}"
    )
