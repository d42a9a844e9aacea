"""Reads DCP's index, a pickle, without running any code that it names."""

import io
import pathlib
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata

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


def read_index(pickled: bytes) -> Metadata:
    index = _RecordsOnly(io.BytesIO(pickled)).load()
    if not isinstance(index, Metadata):
        raise pickle.UnpicklingError(f"it holds a {type(index).__name__}")
    return index
