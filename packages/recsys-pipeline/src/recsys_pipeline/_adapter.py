"""Everything this package reads of the private parts of torch, TorchRec and recsys-kernels."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _python_dispatch, _pytree
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.distributed.embedding_sharding import (
    FusedKJTListSplitsAwaitable,
    KJTListSplitsAwaitable,
    KJTSplitsAllToAllMeta,
)
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.memory_stashing import MemoryStashingManager
from torchrec.distributed.train_pipeline.runtime_forwards import KJTAllToAllForward
from torchrec.distributed.types import LazyGetItemMixin, LazyNoWait, ShardedModule
from torchrec.sparse.jagged_tensor import KeyedJaggedTensor

TorchDispatchMode = _python_dispatch.TorchDispatchMode
without_dispatch_modes = _python_dispatch._disable_current_modes

# An instance attribute of this name replaces `module(...)` whole, hooks included.
WHOLE_CALL = "_compiled_call_impl"

_MISSING = object()


@contextlib.contextmanager
def overriding(name: str, replacements: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    """Give each object an instance attribute `name`, and put back what it had."""
    previous = [(vars(owner), vars(owner).get(name, _MISSING)) for owner, _ in replacements]
    for owner, replacement in replacements:
        vars(owner)[name] = replacement
    try:
        yield
    finally:
        for attributes, value in previous:
            if value is _MISSING:
                attributes.pop(name, None)
            else:
                attributes[name] = value


# Tensors and pytrees


def storage_users(storage: torch.UntypedStorage) -> int:
    return torch._C._storage_Use_Count(storage._cdata)


def version(tensor: torch.Tensor) -> int | None:
    """A number that in-place changes raise. Inference tensors have none."""
    return None if tensor.is_inference() else tensor._version


def parse_to(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any] | None:
    """The device and dtype that `Tensor.to(*args, **kwargs)` asks for, if that is all it asks."""
    if "copy" in kwargs or "memory_format" in kwargs or len(args) > 3:
        return None
    device, dtype, _, _ = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype


def unowned_alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, without keeping it allocated. `tensor` must be contiguous."""
    storage = torch._C._construct_storage_from_data_pointer(
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )
    return tensor.new_empty(0).set_(storage, 0, tensor.shape)  # type: ignore[call-overload]


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """A failed `capture_end` raises before it does this."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


def pytree_functions(kind: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """The flatten and unflatten functions registered for `kind`."""
    node = _pytree.SUPPORTED_NODES.get(kind)
    return None if node is None else (node.flatten_fn, node.unflatten_fn)


# Data loaders


def loader_position(iterator: Any) -> int | None:
    """How many batches a `DataLoader`'s iterator has given since its last reset."""
    if isinstance(iterator, torch.utils.data.dataloader._BaseDataLoaderIter):
        return iterator._num_yielded
    return None


# KeyedJaggedTensor


def kjt_tensors(kjt: KeyedJaggedTensor) -> list[torch.Tensor]:
    inverse = kjt._inverse_indices
    parts = (
        kjt._values,
        kjt._weights,
        kjt._lengths,
        kjt._offsets,
        kjt._stride_per_key_per_rank,
        None if inverse is None else inverse[1],
    )
    return [part for part in parts if part is not None]


def kjt_bag_sizes(kjt: KeyedJaggedTensor) -> torch.Tensor | None:
    """The lengths, or else the offsets: the part whose shape depends on batch size alone."""
    return kjt._lengths if kjt._lengths is not None else kjt._offsets


def kjt_has_lengths(kjt: KeyedJaggedTensor) -> bool:
    return kjt._lengths is not None


def kjt_copy(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """The same tensors with caches of their own."""
    copy = object.__new__(type(kjt))
    vars(copy).update(vars(kjt))
    return copy


def kjt_map(
    kjt: KeyedJaggedTensor, function: Callable[[torch.Tensor], torch.Tensor]
) -> KeyedJaggedTensor:
    copy = kjt_copy(kjt)
    copy._jt_dict = None
    for name in ("_values", "_weights", "_lengths", "_offsets"):
        if (tensor := getattr(kjt, name)) is not None:
            setattr(copy, name, function(tensor))
    if (inverse := kjt._inverse_indices) is not None:
        copy._inverse_indices = (inverse[0], function(inverse[1]))
    return copy


def kjt_parts(kjt: KeyedJaggedTensor) -> dict[str, torch.Tensor]:
    """The tensors that a lookup needs, by attribute."""
    names = ("_values", "_weights", "_lengths" if kjt_has_lengths(kjt) else "_offsets")
    return {name: part for name in names if (part := getattr(kjt, name)) is not None}


def kjt_clone_parts(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    copy = kjt_copy(kjt)
    copy._jt_dict = copy._offsets = None
    vars(copy).update((name, part.clone()) for name, part in kjt_parts(kjt).items())
    return copy


def kjt_after_copy(kjt: KeyedJaggedTensor, origins: dict[int, torch.Tensor]) -> None:
    """Count each key's ids from the host's lengths, so that nothing reads them off the device.

    `origins` maps the `id` of a copy to the host tensor it came from.
    """
    kjt._jt_dict = None  # `KeyedJaggedTensor.to` carries this cache of host tensors along
    origin = origins.get(id(kjt_bag_sizes(kjt)))
    if kjt._length_per_key is None and origin is not None:
        host = kjt_copy(kjt)
        host._lengths, host._offsets = (origin, None) if kjt_has_lengths(kjt) else (None, origin)
        kjt._length_per_key = host.length_per_key()


def kjt_forget_counts(kjt: KeyedJaggedTensor) -> None:
    kjt._length_per_key = kjt._offset_per_key = None


class IdsWereRead(Exception):
    """Code asked a sealed `KeyedJaggedTensor` for something whose size varies."""


class _SealedKJT(KeyedJaggedTensor):
    def __getattr__(self, name: str) -> Any:
        if name in _SEALED:
            raise IdsWereRead
        raise AttributeError(name)


_SEALED = ("_values", "_weights", "_length_per_key", "_offset_per_key", "_jt_dict")


def kjt_sealed(kjt: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """A copy with keys, stride and lengths of its own, whose ids raise `IdsWereRead`."""
    sealed: Any = object.__new__(_SealedKJT)
    vars(sealed).update({name: value for name, value in vars(kjt).items() if name not in _SEALED})
    sealed._lengths = sealed._offsets = None
    if (sizes := kjt_bag_sizes(kjt)) is not None:
        setattr(sealed, "_lengths" if kjt_has_lengths(kjt) else "_offsets", sizes.clone())
    return sealed


# Sharded modules


class ReadyOutput(LazyGetItemMixin, LazyNoWait):
    """Stands in for the awaitable that a sharded `EmbeddingBagCollection` returns."""


def why_not_splittable(module: ShardedModule) -> str | None:
    """Why `input_dist` cannot run a step early, apart from the rest of `forward`."""
    if "forward" in vars(module) or type(module).forward is not ShardedModule.forward:
        return "its forward is overridden (is another pipeline attached to the model?)"
    if getattr(module, "_row_wise_sharded", False):
        return "its row-wise feature processors apply trained weights before the all-to-all"
    return None


def model_group(module: nn.Module) -> dist.ProcessGroup | None:
    """All the ranks that step `module` together, if it says."""
    for holder in (getattr(module, "_env", None), module):
        group = getattr(holder, "process_group", None)
        if isinstance(group, dist.ProcessGroup):
            return group
    return None


def sharding_group(module: ShardedModule) -> dist.ProcessGroup | None:
    """The ranks that exchange ids for `module`: under 2D parallelism, one replica's."""
    return getattr(getattr(module, "_env", None), "sharding_pg", None) or model_group(module)


def replicated_parameters(module: ShardedModule) -> list[nn.Parameter]:
    """`sharded_parameter_names` alone will not do: it lists data-parallel tables too."""
    whole = tuple(f".{table}.weight" for table in _data_parallel_tables(module))
    sharded = {name for name in module.sharded_parameter_names() if not name.endswith(whole)}
    return [each for name, each in module.named_parameters() if name not in sharded]


def _data_parallel_tables(module: nn.Module) -> list[str]:
    plan = getattr(module, "module_sharding_plan", None) or {}
    own = [name for name, table in plan.items() if table.sharding_type == "data_parallel"]
    return own + [name for _, child in children(module) for name in _data_parallel_tables(child)]


_CALLBACKS = ("post_lookup_tracker_fn", "post_odist_tracker_fn", "optim_state_tracker_fn")


def replayable_kernels(module: Any, context: Any) -> list[nn.Module] | None:
    """The kernels behind `module`, if its lookup has no collective, and no Python that matters."""
    group = model_group(module)
    if type(module) is not ShardedEmbeddingBagCollection or (group and group.size() > 1):
        return None
    if context.divisor is not None or context.variable_batch_per_feature:
        return None
    if MemoryStashingManager.is_enabled():
        return None
    kernels, around = [], [module, *module._output_dists]
    for lookup in module._lookups:
        if isinstance(lookup, DistributedDataParallel) or lookup._feature_processor is not None:
            return None
        around += [lookup, *lookup._emb_modules]
        kernels += [getattr(each, "emb_module", each) for each in lookup._emb_modules]
    for each in (*around, *kernels):
        if has_hooks(each) or any(map(vars(each).get, _CALLBACKS)):
            return None
    for kernel in kernels:
        # FBGEMM's forward reads its learning rate and counts its steps on the host.
        is_ours = getattr(kernel.forward, "__module__", "").startswith("recsys_kernels.")
        if not is_ours:
            return None
    return kernels


def step_reporter(kernel: Any) -> Any:
    """What counts the steps of a recsys-kernels module that has statistics, or None."""
    return kernel._step_reporter


def gloo_beside(group: dist.ProcessGroup) -> Any:
    """A gloo backend over the ranks of `group`. Unlike `new_group`, it needs no other rank."""
    timeout = timedelta(minutes=30)
    with contextlib.suppress(AttributeError, IndexError, RuntimeError):
        timeout = group._get_backend(group._device_types[0]).options._timeout
    store = dist.PrefixStore("recsys_pipeline", group.get_group_store())
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


def id_exchanges(module: nn.Module) -> list[KJTAllToAll]:
    """The multi-rank all-to-alls that `module.input_dist` uses. They exist after its first call."""
    found = [getattr(each, "_dist", None) for each in getattr(module, "_input_dists", ())]
    own = [each for each in found if isinstance(each, KJTAllToAll) and each._pg.size() > 1]
    return own + [each for _, child in children(module) for each in id_exchanges(child)]


def deferring_sizes(exchanges: Sequence[KJTAllToAll]) -> contextlib.AbstractContextManager[None]:
    """Make `input_dist` leave its all-to-all of sizes to `exchange_sizes`."""
    return overriding(
        "forward",
        [(each, KJTAllToAllForward(each._pg, each._splits, each._stagger)) for each in exchanges],
    )


def exchange_sizes(requests: Sequence[Any], contexts: Sequence[Any]) -> Callable[[], list[Any]]:
    """Start one all-to-all of sizes per process group, for all of `requests`.

    The result waits for the sizes, starts the all-to-alls of ids, and returns their awaitables.
    """
    members: dict[dist.ProcessGroup, list[int]] = {}
    for index, request in enumerate(requests):
        parts = request.awaitables if isinstance(request, KJTListSplitsAwaitable) else ()
        if groups := [part.pg for part in parts if isinstance(part, KJTSplitsAllToAllMeta)]:
            members.setdefault(groups[0], []).append(index)
    fused = [
        FusedKJTListSplitsAwaitable([requests[i] for i in own], [contexts[i] for i in own], group)
        for group, own in members.items()
    ]

    def send_ids() -> list[Any]:
        sent: dict[int, Any] = {}
        for own, sizes in zip(members.values(), fused, strict=True):
            sent.update(zip(own, sizes.wait(), strict=True))
        return [sent[i] if i in sent else request.wait() for i, request in enumerate(requests)]

    return send_ids


# Modules


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """TorchRec's overrides of `named_children` and `named_modules` hide some of these."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """What `module(...)` does when `WHOLE_CALL` is not overridden."""
    return module._call_impl(*args, **kwargs)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    tensors = itertools.chain(module._parameters.values(), module._buffers.values())
    return [tensor for tensor in tensors if tensor is not None]


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


# What every module has besides these is bookkeeping that no forward reads.
INERT_ATTRIBUTES = frozenset(vars(nn.Module())) - {
    "training",
    "_parameters",
    "_buffers",
    "_modules",
    *_HOOKS,
}


def has_hooks(module: nn.Module) -> bool:
    return any(getattr(module, kind) for kind in _HOOKS)


def has_global_hooks() -> bool:
    return any(getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS)


def reduces_nothing(ddp: DistributedDataParallel) -> bool:
    """Whether DDP's all-reduce would leave every gradient as it is."""
    return ddp.process_group.size() == 1 and not ddp._comm_hooks
