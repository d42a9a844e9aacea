"""The classes and functions that `torch.load` builds under `weights_only=True`."""

from collections import Counter, OrderedDict, deque
from traceback import StackSummary
from typing import Any

from torch._utils import IMPORT_MAPPING, NAME_MAPPING
from torch._weights_only_unpickler import _get_allowed_globals as allowed_by_torch
from torch._weights_only_unpickler import _get_user_allowed_globals as allowed_by_user


def find_allowed(module: str, name: str) -> Any:
    """None unless it is allowed. `torch.save` spells built-in names as Python 2 did."""
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    return (allowed_by_torch() | allowed_by_user()).get(f"{module}.{name}")


def user_allows_a_container() -> bool:
    """Whether a class is allowed whose items torch's reader cannot fill in."""
    classes = {each for each in allowed_by_user().values() if isinstance(each, type)}
    classes -= {dict, list, OrderedDict, Counter}
    classes.discard(StackSummary)  # torch.distributed.checkpoint allows it, not the user.
    return any(issubclass(each, dict | list | deque) for each in classes)
