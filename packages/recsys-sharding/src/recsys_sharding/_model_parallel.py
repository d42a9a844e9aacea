"""The two ways to train with replicas: `ModelParallel2D`, and `ReplicaSync` for a stock model."""

import functools
import logging
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, ClassVar, Literal, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torchrec.distributed.model_parallel import (
    DataParallelWrapper,
    DistributedModelParallel,
    DMPCollection,
)
from torchrec.distributed.planner import ParameterConstraints
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer

from recsys_sharding._adapters import sharded_model
from recsys_sharding._adapters.preparation import broadcast_lone_bags, prepare_tables
from recsys_sharding._adapters.tbe import find_sharded_tbes
from recsys_sharding._adapters.torch_core import AllReduceHook
from recsys_sharding._all_reduce import check_hook
from recsys_sharding._object_collectives import (
    failing_together,
    from_first_rank,
    gather,
    require_same,
)
from recsys_sharding._placement import plans
from recsys_sharding._placement.fully_sharded import FullyShardedTables
from recsys_sharding._placement.layout import Layout
from recsys_sharding._sync.exchange import SyncStats
from recsys_sharding._sync.syncer import GradientSyncer, Syncer, SyncOptions, find_replicated_tbes
from recsys_sharding._sync.tracking import DistributedIds, Withdraw

logger = logging.getLogger("recsys_sharding")

Average = Literal["weights", "gradients"] | None


class _SyncMethods:
    """The methods that `ModelParallel2D` and `ReplicaSync` share."""

    _syncer: Syncer

    def sync(self, include_optimizer_state: bool = True, *, dense: bool = False) -> SyncStats:
        """Average the replicas now, and return what that moved on this rank. Collective.

        Args:
            include_optimizer_state: if False, tables that average weights keep their own optimizer
                state. The next sync that includes it then moves all of their rows.
            dense: move every row, and not only those that changed.

        Raises:
            ValueError: the replicas disagree on `include_optimizer_state`.
        """
        return self._syncer.sync(include_optimizer_state, dense)

    def maybe_sync(self) -> SyncStats | None:
        """Count a step, and sync if `sync_every` have passed since the last sync. Collective.

        Returns what the sync moved on this rank, or None if no sync was due.
        """
        return self._syncer.maybe_sync()

    def expecting_ids(
        self, lookups: DistributedIds, ready: torch.cuda.Event | None
    ) -> AbstractContextManager[Withdraw]:
        """Announce a step's ids, so that the next sync need not wait for that step.

        recsys-pipeline runs each training step's forward and backward in the returned context.

        Args:
            lookups: sharded modules, each with the output of its `input_dist`.
            ready: the event after which those ids may be read. None on a CPU.

        Returns:
            A context that yields a function. Before backward, call it with each module that was
            also given other ids.
        """
        return self._syncer.expecting(lookups, ready)

    def set_all_reduce_hook(self, reduce_hook: AllReduceHook | None) -> None:
        """Have syncs average in place with `reduce_hook(group, tensors)`; None means the default.

        Raises:
            TypeError: the hook does not take those two arguments.
        """
        check_hook(reduce_hook)
        self._syncer.hook = reduce_hook


class ModelParallel2D(_SyncMethods, DistributedModelParallel):
    """Shards a model's tables inside groups of ranks, and keeps the groups equal as replicas.

    Call `maybe_sync()` after each optimizer step. Building the model is collective, and so are
    `sync`, `state_dict`, `load_state_dict` and, when fully sharded, `eval`.

    Args:
        module: the model, usually with its tables on the meta device.
        device: this rank's device. A CUDA device becomes the current one.
        sharding_group_size: how many ranks share one copy of the tables. It must divide the world
            size.
        plan: a plan for one sharding group, in ranks 0 to `sharding_group_size - 1`. By default
            TorchRec's planner makes one.
        constraints: for the planner, TorchRec's constraints by table name. Not with `plan`.
        batch_size: for the planner, the samples in one rank's batch. Not with `plan`.
        sharders: TorchRec's sharders, or None for its default ones.
        average: what the replicas average. By default, tables that `recsys_kernels.accelerate` has
            switched average their gradients, and so train as under 1D sharding, unless
            `sync_every` or `fully_sharded` is set. Other tables apply their own gradient, and a
            sync averages the weights. "weights" does that for all tables. "gradients" requires
            recsys-kernels for all, and accumulates the backward passes before a sync.
        fully_sharded: between forward and backward, split each shard over its replicas.
        sync_every: `maybe_sync` syncs once in this many calls.
        touched_rows: sync only the rows that changed. False all-reduces every row.
        use_inter_host_allreduce: True makes each sharding group consecutive ranks, so replicas are
            on different hosts. False makes the replicas of a shard consecutive, on one host.
        all_reduce_hook: `hook(group, tensors)` averages tensors in place during a sync.
        init_data_parallel, init_parameters, data_parallel_wrapper: as in
            `DistributedModelParallel`.

    Raises:
        RuntimeError: there is no default process group.
        TypeError, ValueError: on every rank, if an option or the plan is invalid on any of them, or
            if they differ in their options or models.
    """

    forward_is_transparent: ClassVar[bool] = True  # See `contracts.TransparentWrapper`.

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
        data_parallel_wrapper: DataParallelWrapper | None = None,
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("call torch.distributed.init_process_group before ModelParallel2D")
        with failing_together():
            device = _select_device(device)
            average = _resolve_average(average, fully_sharded, sync_every)
            layout = Layout(
                dist.get_world_size(), sharding_group_size, bool(use_inter_host_allreduce)
            )
            sharders = get_default_sharders() if sharders is None else list(sharders)
            if plan is not None:
                plans.check_plan(plan, module, sharders, sharding_group_size)
            options = SyncOptions(sync_every, touched_rows, all_reduce_hook)
            plans.check_planner_options(module, sharders, plan, constraints, batch_size)
            settings = {
                "the device type": device.type,
                "sharding_group_size": sharding_group_size,
                "use_inter_host_allreduce": layout.inter_host,
                "fully_sharded": bool(fully_sharded),
                "init_data_parallel": bool(init_data_parallel),
                **options.describe(),
                "average": average,  # The first difference is reported, so its causes come first.
                **plans.describe_model(module, sharders),
                **plans.describe_plan(plan),
                **plans.describe_planner_options(constraints or {}, batch_size),
            }
        require_same(settings)
        fully_sharded = fully_sharded and layout.replicas > 1
        if plan is None:
            plan = from_first_rank(
                lambda: plans.make_plan(
                    module, sharders, device, layout, fully_sharded, constraints or {}, batch_size
                )
            )
        with failing_together():
            plans.check_fused_tables(plan, module, sharders, device)

        mesh = layout.make_mesh(device)
        node_group_size = plans.node_group_size(plan, sharding_group_size)
        env = sharded_model.make_environment(mesh, node_group_size, layout.inter_host)
        group_ranks = dist.get_process_group_ranks(mesh.get_group("shard"))
        global_plan = plans.in_global_ranks(plan, group_ranks, gather(str(device)))
        parameters = module.named_parameters(remove_duplicate=False)
        frozen = {name for name, parameter in parameters if not parameter.requires_grad}
        with sharded_model.own_host_groups():
            super().__init__(
                module,
                env=env,
                device=device,
                plan=global_plan,
                sharders=sharders,
                init_data_parallel=False,
                init_parameters=init_parameters,
                data_parallel_wrapper=data_parallel_wrapper,
            )
        sharded_model.keep_node_group_size(self)
        self._mesh, self._group_plan = mesh, plan

        seed = from_first_rank(torch.initial_seed)
        with failing_together():
            prepare_tables(self.module, frozen)
            tbes = find_replicated_tbes(self)
            self._fully_sharded = [FullyShardedTables(tbe) for tbe in tbes if fully_sharded]
            if average == "weights":
                self._syncer = Syncer(tbes, device, options)
            elif average == "gradients":  # Even with one replica, the update waits for the sync.
                tbes = find_sharded_tbes(self)
                self._syncer = GradientSyncer(tbes, device, options, seed, accumulates=True)
            else:
                self._syncer = GradientSyncer(tbes, device, options, seed, accumulates=False)
        self._syncer.before_sync = self._restore_tables
        broadcast_lone_bags(self.module)
        self._hook_into_state_dicts()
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
        """The fused tables' optimizer. Its `state_dict()` syncs first, and is collective."""
        return self._syncing_optimizer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, after applying any update that is still waiting for a sync."""
        self._restore_tables()
        self._syncer.before_forward()
        output = super().forward(*args, **kwargs)
        for tables in self._fully_sharded:  # Free those whose output the model has not used yet.
            tables.wait()
        return output

    def train(self, mode: bool = True) -> "ModelParallel2D":
        """Set the mode, as in `nn.Module`. When fully sharded, `train(False)` is collective."""
        if not mode:
            self._restore_tables()
        return super().train(mode)

    def state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Sync the replicas, including any table that differs, and return the state. Collective.

        The arguments are those of `DistributedModelParallel.state_dict`.
        """
        state = super().state_dict(*args, **kwargs)
        self._syncer.sync_differences()  # In place, so the state's views show the result.
        return state

    def reshard(self, *args: object, **kwargs: object) -> NoReturn:
        """Raise NotImplementedError. To change the plan, load a checkpoint into a new model."""
        raise NotImplementedError(
            "a ModelParallel2D cannot change its plan; load a checkpoint into a new one"
        )

    def _hook_into_state_dicts(self) -> None:
        sharded_model.prepare_state_dicts(self)
        self._has_warned_of_sync_on_save = False
        optimizers = super().fused_optimizer.optimizers
        self._syncing_optimizer = _SyncingOptimizer(optimizers, self._before_save)
        for _, sharded in sharded_model.sharded_modules(self.module):
            sharded.register_state_dict_pre_hook(lambda *_: self._before_save())
            sharded_model.before_load_state_dict(sharded, self._before_load)

    def _restore_tables(self) -> None:
        for tables in self._fully_sharded:
            tables.restore()

    def _before_load(self) -> None:
        """Apply a pending update now, so that it is not applied to the loaded weights."""
        self._restore_tables()
        if self._syncer.has_pending_update:
            self.sync()

    def _before_save(self) -> None:
        """Sync if needed: a checkpoint keeps only one replica's copy of each shard."""
        self._restore_tables()
        if self._syncer.has_pending_update or (self._syncer.out_of_sync and self._mesh.size(0) > 1):
            logger.log(
                logging.INFO if self._has_warned_of_sync_on_save else logging.WARNING,
                "The replicas are out of sync, so state_dict() syncs them first. "
                "Every rank must call it.",
            )
            self._has_warned_of_sync_on_save = True
            self.sync()

    def _assume_replicas_equal(self) -> None:
        """Spare the next sync from moving every row after all replicas loaded the same state."""
        for exchange in self._syncer.exchanges:
            exchange.assume_replicas_equal()


class ReplicaSync(_SyncMethods):
    """The touched-rows sync for a stock `DMPCollection`. Call its `sync` instead of the model's.

    Building it is collective. It compares the replicas once, so the model may have trained already.

    Args:
        model: the sharded model.
        sync_every: `maybe_sync` syncs once in this many calls.
        touched_rows: sync only the rows that changed. False all-reduces every row.
        all_reduce_hook: `hook(group, tensors)` averages tensors in place during a sync. The default
            is the model's custom reducer, if it has one.

    Raises:
        TypeError: `model` is not sharded in two dimensions, or is a `ModelParallel2D`.
        ValueError: on every rank, if an option is invalid or differs between ranks, or if the model
            has tables that replicas cannot average.
    """

    def __init__(
        self,
        model: DMPCollection,
        *,
        sync_every: int = 1,
        touched_rows: bool = True,
        all_reduce_hook: AllReduceHook | None = None,
    ) -> None:
        env = sharded_model.environment_2d(model)
        if env is None:
            raise TypeError(
                f"ReplicaSync needs a DMPCollection; this {type(model).__name__} has no replicas"
            )
        if isinstance(model, ModelParallel2D):
            raise TypeError("a ModelParallel2D syncs touched rows itself: call its sync()")
        with failing_together(env.process_group):
            options = SyncOptions(sync_every, touched_rows, all_reduce_hook)
            tbes = find_replicated_tbes(model)
        require_same(options.describe(), env.process_group)
        for tbe in tbes:
            tbe.expose_tables()
        self._syncer = Syncer(tbes, model.device, options)
        self._syncer.default_hook = functools.partial(sharded_model.stock_all_reduce_hook, model)
        if touched_rows:
            for exchange in self._syncer.exchanges:
                exchange.mark_differences()


class _SyncingOptimizer(CombinedOptimizer):
    """A fused optimizer that syncs in `state_dict`, which may be called without the model's."""

    def __init__(
        self, optimizers: list[tuple[str, KeyedOptimizer]], before_save: Callable[[], None]
    ) -> None:
        super().__init__(optimizers)
        self._before_save = before_save

    def state_dict(self) -> dict[str, object]:
        self._before_save()
        return super().state_dict()


def _resolve_average(average: Average, fully_sharded: bool, sync_every: int) -> Average:
    """Check `average`, and return "weights" if the other options allow nothing else."""
    if average not in (None, "weights", "gradients"):
        raise ValueError(f"average must be 'weights' or 'gradients', not {average!r}")
    if not fully_sharded and sync_every == 1:
        return average
    if average == "gradients":
        option = "fully_sharded=True" if fully_sharded else f"sync_every={sync_every}"
        raise ValueError(
            f"{option} needs average='weights', because 'gradients' exchanges gradients at every "
            "step and never moves weights"
        )
    return "weights"


def _select_device(device: torch.device | str) -> torch.device:
    """Check `device`, make it current if it is a GPU, and return it with its index."""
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
        torch.cuda.set_device(device)  # NCCL and FBGEMM work on the current device.
    return torch.device("cuda", torch.cuda.current_device())
