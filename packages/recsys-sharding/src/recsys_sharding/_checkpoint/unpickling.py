"""Reads a checkpoint's pickles without running any code that they name."""

import io
import pathlib
import pickle
import re
import types
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

from recsys_sharding._adapters.serialization import find_allowed, user_allows_a_container

_RECORDS = {
    "torch": "Size",
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.distributed.checkpoint.metadata": "BytesStorageMetadata ChunkStorageMetadata Metadata "
    "MetadataIndex StorageMeta TensorProperties TensorStorageMetadata _MEM_FORMAT_ENCODING",
}


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):
            return pathlib.PurePath  # Where it was saved, which nothing reads.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _RECORDS.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no index holds")
        return super().find_class(module, name)


class _AllowedOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (found := find_allowed(module, name)) is None:
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return found


def read_index(pickled: bytes) -> Metadata:
    """DCP's index, of which only its own record types are built."""
    index = _RecordsOnly(io.BytesIO(pickled)).load()
    if not isinstance(index, Metadata):
        raise pickle.UnpicklingError(f"it holds a {type(index).__name__}")
    return index


def read_value(saved: bytes, what: str, on_cpu: bool = False) -> Any:
    """What `torch.save` wrote. A tensor from a GPU comes to this rank's, or else to the CPU."""

    def move(storage: Any, location: str) -> Any:
        on_gpu = location.startswith("cuda") and torch.cuda.is_initialized() and not on_cpu
        return storage.cuda() if on_gpu else storage

    try:
        try:
            return torch.load(io.BytesIO(saved), move, weights_only=True)
        except pickle.UnpicklingError:
            # torch's reader cannot fill a container such as a defaultdict, even an allowed one.
            if not user_allows_a_container():
                raise
        reader = types.SimpleNamespace(__name__=__name__, Unpickler=_AllowedOnly)
        return torch.load(io.BytesIO(saved), move, reader, weights_only=False)
    except pickle.UnpicklingError as error:
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(saved)))
        # Some classes, such as those of NumPy's dtypes, are built but never named.
        names = names or re.findall("but got <class '(.*?)'>", str(error))
        raise ValueError(
            f"{what} holds {names}, which cannot be loaded without running code. If you trust "
            "them, allow them with torch.serialization.safe_globals or add_safe_globals"
        ) from error
