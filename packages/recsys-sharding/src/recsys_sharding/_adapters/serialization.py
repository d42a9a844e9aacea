"""The classes and functions that `torch.load` builds under `weights_only=True`."""

from typing import Any

from torch._utils import IMPORT_MAPPING, NAME_MAPPING
from torch._weights_only_unpickler import _get_allowed_globals as allowed_by_torch
from torch._weights_only_unpickler import _get_user_allowed_globals as allowed_by_user

__all__ = ["allowed_by_user", "find_allowed"]


def find_allowed(module: str, name: str) -> Any:
    """None unless it is allowed. `torch.save` spells built-in names as Python 2 did."""
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    return (allowed_by_torch() | allowed_by_user()).get(f"{module}.{name}")
