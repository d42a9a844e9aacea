"""All that this package reads of the private parts of TorchRec, FBGEMM and torch."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    DenseTableBatchedEmbeddingBagsCodegen,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.remote_device import _remote_device
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import batched_embedding_kernel, comm
from torchrec.distributed.embedding_sharding import USE_ONE_TBE_PER_TABLE
from torchrec.distributed.embedding_tower_sharding import (
    ShardedEmbeddingTower,
    ShardedEmbeddingTowerCollection,
)
from torchrec.distributed.itep_embeddingbag import (
    ShardedITEPEmbeddingBagCollection,
    ShardedITEPEmbeddingCollection,
)
from torchrec.distributed.mc_modules import ShardedManagedCollisionCollection
from torchrec.distributed.types import KeyValueParams, ShardedModule, ShardedTensor, ShardingEnv2D
from torchrec.distributed.utils import convert_to_fbgemm_types, optimizer_type_to_emb_opt_type

AllReduceHook = Callable[[dist.ProcessGroup, list[Tensor]], object]

_OWN_ROW_MAP = "each replica maps ids to rows in its own way, so their rows cannot be averaged"
_NO_2D = "TorchRec shards towers over the whole world, not inside a sharding group"
_UNSUPPORTED_MODULES = {
    ShardedManagedCollisionCollection: _OWN_ROW_MAP,
    ShardedITEPEmbeddingBagCollection: _OWN_ROW_MAP,
    ShardedITEPEmbeddingCollection: _OWN_ROW_MAP,
    ShardedEmbeddingTower: _NO_2D,
    ShardedEmbeddingTowerCollection: _NO_2D,
}
_AVERAGEABLE = (torch.float32, torch.float16, torch.bfloat16)

# TorchRec passes these to FBGEMM itself, so a fused parameter of the same name would collide.
SET_BY_TORCHREC = frozenset(
    {
        "device",
        "embedding_shard_info",
        "embedding_specs",
        "feature_table_map",
        "pooling_mode",
        "res_params",
        "table_names",
        "weights_precision",
    }
)
_READ_BY_TORCHREC = [USE_ONE_TBE_PER_TABLE] + [
    value
    for name, value in vars(batched_embedding_kernel).items()
    if name.startswith(("RES_", "ENABLE_")) and name.endswith("_STR")
]


class Kernel:
    """One table-batched embedding module, holding this rank's shards of some tables."""

    def __init__(self, wrapper: Any, path: str, env: Any) -> None:
        self._wrapper = wrapper
        self.env = env
        self.path = path
        self.module: Any = wrapper.emb_module
        self.table_names: list[str] = [table.name for table in wrapper.config.embedding_tables]
        self.compute_kernels: list[str] = [
            table.compute_kernel.value for table in wrapper.config.embedding_tables
        ]

    @property
    def is_fused(self) -> bool:
        """Whether backward updates the looked-up rows, and nothing else trains the tables."""
        fused = isinstance(self.module, SplitTableBatchedEmbeddingBagsCodegen)
        return fused and self.module.optimizer.value != "none"

    @property
    def is_fully_sharded(self) -> bool:
        return hasattr(self._wrapper, "get_rs_awaitable")

    @property
    def feature_tables(self) -> list[int]:
        return list(self._wrapper._feature_table_map)

    def tensors(self) -> list[list[Tensor]]:
        """For each table, views of its weights and then of each optimizer state, a row a row."""
        weights = self.module.split_embedding_weights()
        states = self.module.split_optimizer_states() if self.is_fused else []
        return [[table, *(states[i] if states else [])] for i, table in enumerate(weights)]

    def flat_weights(self) -> Tensor:
        """The buffer that holds the tables, unless they are in unified memory."""
        if isinstance(self.module, DenseTableBatchedEmbeddingBagsCodegen):
            return self.module.weights
        on_host = self.module.weights_host.numel() > 0
        return self.module.weights_host if on_host else self.module.weights_dev

    def check_can_sync(self) -> None:
        tables = f"tables {sorted(set(self.table_names))}"
        known = (SplitTableBatchedEmbeddingBagsCodegen, DenseTableBatchedEmbeddingBagsCodegen)
        if not isinstance(self.module, known):
            raise ValueError(
                f"{tables} use the compute kernel {self.compute_kernels[0]!r}; replicas can sync "
                "only 'fused', 'fused_uvm', 'fused_uvm_caching' and 'dense'"
            )
        if (dtype := self.module.split_embedding_weights()[0].dtype) not in _AVERAGEABLE:
            raise ValueError(f"{tables} are stored as {dtype}, which cannot be averaged")
        if self._has_cache() and self.module.prefetch_pipeline:
            raise ValueError(
                f"{tables} use prefetch_pipeline=True: a sync empties the cache, which would "
                "lose the rows prefetched for the next step"
            )

    def _has_cache(self) -> bool:
        cache = getattr(self.module, "lxu_cache_weights", None)
        return cache is not None and cache.numel() > 0

    def expose_tables(self) -> None:
        """Make `tensors()` the only copy of each row, ready to be read and overwritten."""
        if getattr(self._wrapper, "weights_sharded", False):  # TorchRec's own FULLY_SHARDED
            self._wrapper._all_gather_table_weights()
        if self._has_cache():
            self.module.flush()
            self.module.reset_cache_states()

    def wait_with_output(self, handle: Any) -> None:
        """Have TorchRec call `handle.wait()` when the model first uses the looked-up rows."""
        self._wrapper.get_rs_awaitable = lambda: handle

    @property
    def optimizer_step(self) -> int:
        """The count behind Adam's bias correction, which TorchRec's optimizer state leaves out."""
        return max(int(self.module.iter), int(self.module.iter_cpu))

    @optimizer_step.setter
    def optimizer_step(self, step: int) -> None:
        self.module.iter.fill_(step)
        self.module.iter_cpu.fill_(step)


def sharded_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each sharded module under `module`; their own `named_modules` hides the nested ones."""
    if isinstance(module, ShardedModule):
        yield path, module
    for name, child in module._modules.items():
        if child is not None:
            yield from sharded_modules(child, f"{path}.{name}" if path else name)


def find_kernels(model: Any) -> list[Kernel]:
    """The kernels of a DistributedModelParallel, without those of data-parallel tables."""
    kernels: dict[int, Kernel] = {}
    for path, sharded in sharded_modules(model.module):
        lookups = [sharded._lookup] if hasattr(sharded, "_lookup") else []
        for lookup in lookups or getattr(sharded, "_lookups", []):
            if isinstance(lookup, DistributedDataParallel):
                continue
            for wrapper in lookup._emb_modules:
                if wrapper.config.embedding_tables[0].local_metadata is not None:
                    env = getattr(sharded, "_env", model._env)
                    kernels.setdefault(id(wrapper), Kernel(wrapper, path, env))
    return list(kernels.values())


def check_modules_can_sync(model: Any) -> None:
    for path, sharded in sharded_modules(model.module):
        for kind, reason in _UNSUPPORTED_MODULES.items():
            if isinstance(sharded, kind):
                raise ValueError(f"module {path!r} is a {kind.__name__}: {reason}")


def environment_2d(model: Any) -> Any:
    """The model's ShardingEnv2D, or None if it is not sharded in two dimensions."""
    env = getattr(model, "_env", None)
    return env if isinstance(env, ShardingEnv2D) else None


def make_environment(mesh: DeviceMesh, node_group_size: int, inter_host: bool) -> Any:
    env = ShardingEnv2D(
        sharding_pg=mesh.get_group("shard"),
        replica_pg=mesh.get_group("replicate"),
        global_pg=dist.group.WORLD,
        device_mesh=mesh,
        node_group_size=node_group_size,
        use_inter_host_allreduce=inter_host,
    )
    # State dicts then hold ShardedTensors, as those of DistributedModelParallel do.
    env.output_dtensor = False
    # TorchRec keeps the first model's per-host groups, which are wrong under another layout.
    comm._INTRA_PG_2D = comm._CROSS_PG_2D = None
    return env


def bind_state_to_the_world(model: Any) -> None:
    """Put the state dicts' ShardedTensors in the default group, as they are under 1D sharding.

    Their shards name global ranks, so `gather`, pickling and deep copies fail in any other group.
    """
    tensors = [
        tensor
        for _, sharded in sharded_modules(model.module)
        for tensor in getattr(sharded, "_model_parallel_name_to_sharded_tensor", {}).values()
    ]
    tensors += [tensor for state in model._optim.state.values() for tensor in state.values()]
    for tensor in tensors:
        if isinstance(tensor, ShardedTensor):
            tensor._process_group = dist.group.WORLD


def placement(rank: int, device: str) -> Any:
    return _remote_device(f"rank:{rank}/{device}")


def stock_all_reduce_hook(model: Any) -> AllReduceHook | None:
    """A DMPCollection's custom reducer, as `(group, tensors)` whichever way it was given."""
    if (hook := getattr(model, "_all_reduce_hook", None)) is not None:  # TorchRec 1.9
        return hook
    if (custom := getattr(model, "_custom_all_reduce", None)) is not None:
        return lambda _group, tensors: custom(tensors)
    return None


def sharded_parameter_names(model: Any) -> set[str]:
    """The parameters of tables that are split over ranks, not copied to each."""
    names = set()
    for path, sharded in sharded_modules(model.module):
        for table, sharding in getattr(sharded, "module_sharding_plan", {}).items():
            if sharding.sharding_type != "data_parallel":
                every = sharded.named_parameters(path)
                names |= {name for name, _ in every if name.endswith(f".{table}.weight")}
    return names


def wrapped_optimizer(wrapper: Any) -> Any:
    return wrapper._optimizer


def before_load_state_dict(module: nn.Module, callback: Callable[[], None]) -> None:
    module._register_load_state_dict_pre_hook(lambda *_: callback())


def fused_param_defaults() -> dict[str, Any]:
    """The fused parameters that the installed stack accepts, with FBGEMM's defaults."""
    names = [field.name for field in dataclasses.fields(KeyValueParams)]
    defaults: dict[str, Any] = dict.fromkeys([*names, *_READ_BY_TORCHREC])
    for name, option in inspect.signature(SplitTableBatchedEmbeddingBagsCodegen).parameters.items():
        if name not in SET_BY_TORCHREC:
            defaults[name] = option.default
    return defaults


def attached_optimizer(parameter: Tensor) -> tuple[Any, Any]:
    """The classes and arguments that `apply_optimizer_in_backward` left on a parameter."""
    classes = getattr(parameter, "_optimizer_classes", None)
    return classes, getattr(parameter, "_optimizer_kwargs", None)


def kernel_options(sharder: Any, weight: Tensor) -> dict[str, Any]:
    """The options that TorchRec will hand FBGEMM for a table, without those that have effects."""
    classes, arguments = attached_optimizer(weight)
    attached = dict(arguments[0]) if arguments else {}
    if classes and classes[0] and "optimizer" not in attached:
        attached["optimizer"] = optimizer_type_to_emb_opt_type(classes[0])
    if "lr" in attached:
        attached["learning_rate"] = attached.pop("lr")
    options = (getattr(sharder, "fused_params", None) or {}) | attached
    left_out = (*_READ_BY_TORCHREC, "stats_reporter_config")
    return convert_to_fbgemm_types(
        {name: value for name, value in options.items() if name not in left_out and name[0] != "_"}
    )


def try_kernel(options: dict[str, Any], device: torch.device) -> None:
    """Build a one-row table, so that FBGEMM raises if it refuses the options."""
    on_cuda = (EmbeddingLocation.DEVICE, ComputeDevice.CUDA)
    place = on_cuda if device.type == "cuda" else (EmbeddingLocation.HOST, ComputeDevice.CPU)
    SplitTableBatchedEmbeddingBagsCodegen([(1, 4, *place)], device=device, **options)


def world_timeout(device: torch.device) -> timedelta | None:
    """The timeout given to `init_process_group`, which new groups do not inherit."""
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(device), "options", None)
    return getattr(options, "_timeout", None)


def uses_nccl(group: Any, device: torch.device) -> bool:
    return group._get_backend(device).name() == "nccl"


def all_reduce_together(tensors: list[Tensor], group: Any, op: Any) -> None:
    """One NCCL launch that reduces each tensor where it lies."""
    options = dist.AllreduceCoalescedOptions()
    options.reduceOp = op
    group.allreduce_coalesced(tensors, options).wait()


def all_gather_into(output: Tensor, part: Tensor, group: dist.ProcessGroup) -> None:
    # Newer torch renames this pair of collectives, and warns about the old names.
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(output, part, group=group)


def start_reduce_scatter(part: Tensor, whole: Tensor, group: dist.ProcessGroup) -> dist.Work:
    collective: Any = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return collective(part, whole, op=dist.ReduceOp.AVG, group=group, async_op=True)


def write_count(tensor: Tensor) -> int:
    """How often torch has seen the tensor, or any view of it, changed in place."""
    return tensor._version


def storage_id(tensor: Tensor) -> int:
    """Identifies a storage even while it is resized, which changes its address."""
    return tensor.untyped_storage()._cdata


def can_guard(device: torch.device) -> bool:
    """Whether freed memory can raise when used. Torch 2.11 cannot lift such a guard again."""
    return device.type == "cpu" and hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg")


def free_storage(storage: torch.UntypedStorage, reason: str) -> None:
    """Free the memory. With a guard, using a view of it raises `reason` instead of crashing."""
    storage.resize_(0)
    if can_guard(storage.device):
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, reason)


def reallocate_storage(storage: torch.UntypedStorage, nbytes: int) -> None:
    if can_guard(storage.device):
        torch._C._clear_storage_data_ptr_access_error_msg(storage._cdata)
    storage.resize_(nbytes)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass in progress ends."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)
