"""`ModelParallel2D`: tables sharded inside groups of ranks, and the groups kept as replicas."""

import logging
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.preparation import broadcast_lone_bags, prepare_tables
from recsys_sharding._adapters.tbe import ShardedTBE, find_sharded_tbes
from recsys_sharding._adapters.torch_core import AllReduceHook
from recsys_sharding._all_reduce import check_hook
from recsys_sharding._object_collectives import (
    failing_together,
    from_first_rank,
    gather,
    require_same,
)
from recsys_sharding._placement import planner, plans
from recsys_sharding._placement.fully_sharded import FullyShardedTables
from recsys_sharding._placement.layout import Layout
from recsys_sharding._sync.exchange import SyncStats
from recsys_sharding._sync.gradient_syncer import GradientSyncer
from recsys_sharding._sync.syncer import Syncer, replicated_kernels, sync_settings

logger = logging.getLogger("recsys_sharding")

Average = Literal["weights", "gradients"] | None


class ModelParallel2D(DistributedModelParallel):
    """Shard `module` inside groups of `sharding_group_size` ranks; each group is a replica.

    Call `maybe_sync()` after each optimizer step. Building the model is collective, and so are
    `sync`, `state_dict`, `load_state_dict` and, when fully sharded, `eval`.

    Args:
        module: the model, usually with its tables on the meta device.
        device: this rank's device.
        sharding_group_size: ranks that share one copy of the tables; it divides the world size.
        plan: a plan for one sharding group, in ranks 0 to `sharding_group_size - 1`.
        constraints: for the planner, TorchRec's constraints by table name. Not with `plan`.
        batch_size: for the planner, the samples in one rank's batch. Not with `plan`.
        sharders: TorchRec sharders; its defaults if None.
        average: by default, tables on `recsys_kernels.accelerate` apply the replicas' mean gradient
            and so train as one replica would, unless `sync_every` or `fully_sharded` is set. The
            others apply their own, and a sync averages the results. "weights" does that for all.
            "gradients" requires the kernels, and adds up the backward passes before a sync.
        fully_sharded: keep only a share of the tables between forward and backward.
        sync_every: `maybe_sync` syncs on every call of this many.
        touched_rows: sync only the rows that changed; False all-reduces every row.
        use_inter_host_allreduce: True makes sharding groups consecutive ranks, so that replicas
            are on different hosts. False makes replicas consecutive, so that they share a host.
        all_reduce_hook: `hook(group, tensors)` averages tensors in place during a sync.
        init_data_parallel, init_parameters, data_parallel_wrapper: as in
            `DistributedModelParallel`.
    """

    # Tells recsys-pipeline that forward returns what its one child returns, and computes nothing
    # else.
    forward_is_transparent: ClassVar[bool] = True

    def __init__(
        self,
        module: nn.Module,
        *,
        device: torch.device | str,
        sharding_group_size: int,
        plan: ShardingPlan | None = None,
        constraints: Mapping[str, ParameterConstraints] | None = None,
        batch_size: int | None = None,
        sharders: list[ModuleSharder] | None = None,
        average: Average = None,
        fully_sharded: bool = False,
        sync_every: int = 1,
        touched_rows: bool = True,
        use_inter_host_allreduce: bool = False,
        all_reduce_hook: AllReduceHook | None = None,
        init_data_parallel: bool = True,
        init_parameters: bool = True,
        data_parallel_wrapper: Any = None,
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group before ModelParallel2D")
        with failing_together():
            device = _claim_device(device)
            average = _checked_average(average, fully_sharded, sync_every)
            layout = Layout(
                dist.get_world_size(), sharding_group_size, bool(use_inter_host_allreduce)
            )
            sharders = get_default_sharders() if sharders is None else list(sharders)
            if plan is not None:
                plans.check_plan(plan, module, sharders, sharding_group_size)
            settings = {
                "the device type": device.type,
                "sharding_group_size": sharding_group_size,
                "use_inter_host_allreduce": layout.inter_host,
                "fully_sharded": bool(fully_sharded),
                "init_data_parallel": bool(init_data_parallel),
                **sync_settings(sync_every, touched_rows, all_reduce_hook),
                "average": average,  # After the options that it follows from.
                **plans.describe_model(module, sharders),
                **plans.describe_plan(plan),
                **planner.planner_settings(module, sharders, plan, constraints, batch_size),
            }
        require_same(settings)
        fully_sharded = fully_sharded and layout.replicas > 1
        if plan is None:
            plan = from_first_rank(
                lambda: planner.make_plan(
                    module, sharders, device, layout, fully_sharded, constraints or {}, batch_size
                )
            )
        with failing_together():
            plans.check_kernels(plan, module, sharders, device)

        mesh = layout.make_mesh(device)
        hosts = plans.node_group_size(plan, sharding_group_size)
        env = sharded_model.make_environment(mesh, hosts, layout.inter_host)
        group_ranks = dist.get_process_group_ranks(mesh.get_group("shard"))
        placed = plans.place_plan(plan, group_ranks, gather(str(device)))
        every = module.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in every if not parameter.requires_grad}
        with sharded_model.own_host_groups():
            super().__init__(
                module,
                env=env,
                device=device,
                plan=placed,
                sharders=sharders,
                init_data_parallel=False,
                init_parameters=init_parameters,
                data_parallel_wrapper=data_parallel_wrapper,
            )
        sharded_model.keep_node_group_size(self)
        seed, hook = from_first_rank(torch.initial_seed), lambda: self._reduce_hook
        with failing_together():
            prepare_tables(self.module, frozen)
            kernels = replicated_kernels(self)
            self._shares = [_shard_fully(kernel) for kernel in kernels if fully_sharded]
            if accumulates := average == "gradients":  # Then one replica too updates at the sync.
                kernels = find_sharded_tbes(self)
            self._syncer = (
                GradientSyncer(kernels, device, touched_rows, hook, seed, accumulates)
                if average != "weights"
                else Syncer(kernels, device, sync_every, touched_rows, hook)
            )
        broadcast_lone_bags(self.module)
        sharded_model.prepare_state_dicts(self)
        self._mesh = mesh
        self._group_plan = plan
        self._reduce_hook: AllReduceHook | None = all_reduce_hook
        self._said_that_saving_syncs = False
        self._fused = _SyncingOptimizer(super().fused_optimizer.optimizers, self._before_save)
        for _, sharded in sharded_model.sharded_modules(self.module):
            sharded.register_state_dict_pre_hook(lambda *_: self._before_save())
            sharded_model.before_load_state_dict(sharded, self._before_load)
        for exchange in self._syncer.exchanges:
            exchange.copy_first_replica()
        if init_data_parallel:
            self.init_data_parallel()

    @property
    def device_mesh(self) -> DeviceMesh:
        """The ranks, along the dimensions "replicate" and "shard"."""
        return self._mesh

    @property
    def plan(self) -> ShardingPlan:
        """The plan for one sharding group, the same on every rank."""
        return self._group_plan

    @property
    def fused_optimizer(self) -> CombinedOptimizer:
        return self._fused

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._restore_tables()
        self._syncer.before_forward()
        output = super().forward(*args, **kwargs)
        for share in self._shares:  # those whose looked-up rows the model has not used yet
            share.wait()
        return output

    def train(self, mode: bool = True) -> "ModelParallel2D":
        if not mode:
            self._restore_tables()
        return super().train(mode)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Sync the replicas, with any table that was written to, and give the state. Collective."""
        state = super().state_dict(*args, **kwargs)
        self._syncer.sync_differences()  # In place, so the state's views show the result.
        return state

    def sync(self, include_optimizer_state: bool = True, *, dense: bool = False) -> SyncStats:
        """Average the replicas now; `dense` moves every row. Collective."""
        self._restore_tables()
        return self._syncer.sync(include_optimizer_state, dense)

    def maybe_sync(self) -> SyncStats | None:
        """Count one step, and sync if it is the `sync_every`th since the last sync."""
        return self._syncer.maybe_sync()

    def expecting_ids(self, lookups: Any, ready: torch.cuda.Event | None) -> Any:
        """recsys-pipeline runs each training step inside it."""
        return self._syncer.expecting(lookups, ready)

    def set_all_reduce_hook(self, reduce_hook: AllReduceHook | None) -> None:
        """Average with `reduce_hook(group, tensors)`, in place; None restores the default."""
        check_hook(reduce_hook)
        self._reduce_hook = reduce_hook

    def reshard(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            "a ModelParallel2D cannot change its plan; load a checkpoint into a new one"
        )

    def _restore_tables(self) -> None:
        for share in self._shares:
            share.restore()

    def _before_load(self) -> None:
        """An update that is still waiting must not be applied to the loaded weights."""
        self._restore_tables()
        if self._syncer.has_waiting_update:
            self.sync()

    def _before_save(self) -> None:
        """A checkpoint keeps one replica's copy of each shard, so that copy must be the average."""
        self._restore_tables()
        if self._syncer.has_waiting_update or (self._syncer.out_of_sync and self._mesh.size(0) > 1):
            logger.log(
                logging.INFO if self._said_that_saving_syncs else logging.WARNING,
                "The replicas are out of sync, so state_dict() syncs them first. "
                "Every rank must call it.",
            )
            self._said_that_saving_syncs = True
            self.sync()

    def _assume_replicas_equal(self) -> None:
        for exchange in self._syncer.exchanges:
            exchange.assume_replicas_equal()


class _SyncingOptimizer(CombinedOptimizer):
    """The fused optimizer, whose state may be saved before or without the model's."""

    def __init__(self, optimizers: list, before_save: Callable[[], None]) -> None:
        super().__init__(optimizers)
        self._before_save = before_save

    def state_dict(self) -> dict[str, Any]:
        self._before_save()
        return super().state_dict()


def _checked_average(average: Average, fully_sharded: bool, sync_every: int) -> Average:
    if average not in (None, "weights", "gradients"):
        raise ValueError(f"average must be 'weights' or 'gradients', not {average!r}")
    if not fully_sharded and sync_every == 1:
        return average
    if average == "gradients":
        option = "fully_sharded=True" if fully_sharded else f"sync_every={sync_every}"
        raise ValueError(
            f"{option} needs average='weights': 'gradients' moves the touched rows' gradients "
            "at every step, and no weights"
        )
    return "weights"


def _claim_device(device: torch.device | str) -> torch.device:
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"device must be a CPU or a CUDA device, not {device}")
    if f"{device.type}:" not in (backends := dist.get_backend_config()):
        raise ValueError(f"the process group ({backends}) has no backend for device {device}")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch sees no CUDA device")
    if device.index is not None:
        torch.cuda.set_device(device)  # NCCL and FBGEMM work on the current device
    return torch.device("cuda", torch.cuda.current_device())


def _shard_fully(kernel: ShardedTBE) -> FullyShardedTables:
    for name, kind in zip(kernel.table_names, kernel.compute_kernels, strict=True):
        if kind != "fused":
            raise ValueError(
                f"fully_sharded needs compute_kernel='fused', but table {name!r} has {kind!r}"
            )
    return FullyShardedTables(kernel)
