"""Looking up a batch that has no samples.

TorchRec's sequence lookups, and its row-wise input dist on CUDA, crash on such a batch. So the
module is given one sample without ids, and that sample is removed from the result.
"""

from collections.abc import Callable

from torch import Tensor, nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import Awaitable
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from recsys_pipeline._common.tables import walk

_COLLECTIONS = (ShardedEmbeddingCollection, ShardedEmbeddingBagCollection)


def would_crash(module: nn.Module, arguments: list[object]) -> bool:
    """Return whether this is a call of a sharded collection with no samples."""
    if len(arguments) != 1 or not isinstance(ids := arguments[0], KeyedJaggedTensor):
        return False
    return not ids.variable_stride_per_key() and ids.stride() == 0 and _has_collection(module)


def look_up(forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """Call `forward` safely with its one argument, a `KeyedJaggedTensor` of no samples."""
    (ids,) = *args, *kwargs.values()
    return _without_samples(forward(_with_samples(ids, 1)))


def _has_collection(module: nn.Module) -> bool:
    return any(isinstance(node.module, _COLLECTIONS) for node in walk(module))


def _with_samples(ids: KeyedJaggedTensor, count: int) -> KeyedJaggedTensor:
    lengths = ids.lengths().new_zeros(count * len(ids.keys()))
    return KeyedJaggedTensor(ids.keys(), ids.values(), ids.weights_or_none(), lengths, stride=count)


def _without_samples(result: object) -> object:
    if isinstance(result, Awaitable):
        result.callbacks.append(_without_samples)
    elif isinstance(result, KeyedJaggedTensor):
        return _with_samples(result, 0)
    elif isinstance(result, JaggedTensor):
        return JaggedTensor(result.values(), result.weights_or_none(), result.lengths()[:0])
    elif isinstance(result, KeyedTensor):
        return KeyedTensor(result.keys(), result.length_per_key(), result.values()[:0])
    elif isinstance(result, Tensor):  # An embedding tower returns one.
        return result[:0]
    elif isinstance(result, dict):
        return {key: _without_samples(part) for key, part in result.items()}
    elif isinstance(result, tuple):  # Managed collisions return the remapped ids too.
        return tuple(map(_without_samples, result))
    return result
