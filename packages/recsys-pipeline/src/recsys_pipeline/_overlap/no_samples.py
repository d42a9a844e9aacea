"""A batch of no samples, on which TorchRec's sequence lookups and CUDA's split by rows crash.

The module is given one sample with no ids instead, and its result loses that sample again.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import Awaitable
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from recsys_pipeline._compat import nn_modules

_COLLECTIONS = (ShardedEmbeddingCollection, ShardedEmbeddingBagCollection)


def would_crash(module: nn.Module, arguments: list[Any]) -> bool:
    if len(arguments) != 1 or not isinstance(ids := arguments[0], KeyedJaggedTensor):
        return False
    return not ids.variable_stride_per_key() and ids.stride() == 0 and _has_collection(module)


def look_up(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    (ids,) = *args, *kwargs.values()
    return _without_samples(forward(_with_samples(ids, 1)))


def _has_collection(module: nn.Module) -> bool:
    inside = (_has_collection(child) for _, child in nn_modules.children(module))
    return isinstance(module, _COLLECTIONS) or any(inside)


def _with_samples(ids: KeyedJaggedTensor, count: int) -> KeyedJaggedTensor:
    lengths = ids.lengths().new_zeros(count * len(ids.keys()))
    return KeyedJaggedTensor(ids.keys(), ids.values(), ids.weights_or_none(), lengths, stride=count)


def _without_samples(result: Any) -> Any:
    if isinstance(result, Awaitable):
        result.callbacks.append(_without_samples)
    elif isinstance(result, KeyedJaggedTensor):
        return _with_samples(result, 0)
    elif isinstance(result, JaggedTensor):
        return JaggedTensor(result.values(), result.weights_or_none(), result.lengths()[:0])
    elif isinstance(result, KeyedTensor):
        return KeyedTensor(result.keys(), result.length_per_key(), result.values()[:0])
    elif isinstance(result, Tensor):  # a tower's
        return result[:0]
    elif isinstance(result, dict):
        return {key: _without_samples(part) for key, part in result.items()}
    elif isinstance(result, tuple):  # managed collisions return the remapped ids too
        return tuple(map(_without_samples, result))
    return result
