"""Unpickles a checkpoint's index and values without running any code that they name."""

import io
import pathlib
import pickle
import re
import types
from collections import Counter, OrderedDict, deque
from traceback import StackSummary
from typing import Any

import torch
from torch._utils import IMPORT_MAPPING, NAME_MAPPING
from torch._weights_only_unpickler import _get_allowed_globals as allowed_by_torch
from torch._weights_only_unpickler import _get_user_allowed_globals as allowed_by_user
from torch.distributed.checkpoint.metadata import Metadata

# All that an index of torch.distributed.checkpoint (DCP) may name, besides dtypes and paths.
_INDEX_GLOBALS = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata "
    "MetadataIndex StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
}


def unpickle_index(pickled: bytes) -> Metadata:
    """Return DCP's index. Raise `pickle.UnpicklingError` if it holds anything else."""
    index = _IndexUnpickler(io.BytesIO(pickled)).load()
    if not isinstance(index, Metadata):
        raise pickle.UnpicklingError(f"it holds a {type(index).__name__}")
    return index


def unpickle_value(saved: bytes, description: str, on_cpu: bool = False) -> Any:
    """Return what `torch.save` wrote, building only the classes that torch or the user allows.

    Args:
        saved: the bytes of `torch.save`.
        description: names the value in an error.
        on_cpu: put all tensors on the CPU. Otherwise those from a GPU go to this rank's, if any.

    Raises:
        ValueError: if the value needs a class that is not allowed. The message names it.
    """

    def move(storage: Any, location: str) -> Any:
        on_gpu = location.startswith("cuda") and torch.cuda.is_initialized() and not on_cpu
        return storage.cuda() if on_gpu else storage

    try:
        try:
            return torch.load(io.BytesIO(saved), move, weights_only=True)
        except pickle.UnpicklingError:
            # torch's unpickler cannot fill a container such as a defaultdict, even an allowed one.
            if not user_allows_a_container():
                raise
        pickle_module = types.SimpleNamespace(__name__=__name__, Unpickler=_AllowListUnpickler)
        return torch.load(io.BytesIO(saved), move, pickle_module, weights_only=False)
    except pickle.UnpicklingError as error:
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(saved)))
        # Some classes, such as those of NumPy's dtypes, are built but never named.
        names = names or re.findall("but got <class '(.*?)'>", str(error))
        raise ValueError(
            f"{description} holds {names}, which cannot be loaded without running code. If you "
            "trust them, allow them with torch.serialization.safe_globals or add_safe_globals"
        ) from error


def user_allows_a_container() -> bool:
    """Return whether the user has allowed a container class that torch's unpickler cannot fill."""
    classes = {allowed for allowed in allowed_by_user().values() if isinstance(allowed, type)}
    classes -= {dict, list, OrderedDict, Counter}
    classes.discard(StackSummary)  # DCP allows it, not the user.
    return any(issubclass(allowed, dict | list | deque) for allowed in classes)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return pathlib.PurePath  # DCP records the checkpoint's path, which nothing reads.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _INDEX_GLOBALS.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no index holds")
        return super().find_class(module, name)


class _AllowListUnpickler(pickle.Unpickler):
    """Python's unpickler, limited to what `torch.load` allows under `weights_only=True`."""

    def find_class(self, module: str, name: str) -> object:
        # `torch.save` spells built-in names as Python 2 did.
        current = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
        if (found := (allowed_by_torch() | allowed_by_user()).get(".".join(current))) is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return found
