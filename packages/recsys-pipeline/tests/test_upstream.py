"""Each private part of torch and TorchRec that the pipeline reads is still there."""

import inspect
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, dataloader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.composable.table_batched_embedding_slice import TableBatchedEmbeddingSlice
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext
from torchrec.distributed.sharding.twrw_sharding import TwRwSparseFeaturesDist
from torchrec.distributed.train_pipeline import TrainPipelineSparseDist
from torchrec.distributed.types import ShardingEnv2D, ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.optim.clipping import GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper

import recsys_pipeline
from recsys_pipeline._compat import nn_modules
from testkit.ranks import run_once
from testkit.training import Setup, WithSequence, make_batch, make_sharders, plan_for
from testkit.upstream import assert_upstream_has

CPU = torch.device("cpu")
# Asked of users' objects, any of which may lack them.
USERS_OWN = ["copy", "is_replayable", "maybe_sync", "state_dict", "step", "to", "_fields"]
USERS_OWN += ["expecting_ids", "held_gradient", "host_rows", "param_groups", "func", "tolist"]
USERS_OWN += ["padded_kjt", "is_embedding", "dtype", "restore_ids"]
ONLY_IN_NEWER = ["_last_total_grad_norm", "_track_grad_norm"]
ONLY_IN_NEWER_COLLISIONS = ["_use_2d_weights"]
NOT_ATTRIBUTES = ["_abc_", "_functools", "_global", "_operator", "_optimizer_step", "_thread"]


def feature_processed_bags():
    tables = [EmbeddingBagConfig(8, 4, "a", feature_names=["a"])]
    bags = FeatureProcessedEmbeddingBagCollection(
        EmbeddingBagCollection(tables, is_weighted=True, device=torch.device("meta")),
        PositionWeightedModuleCollection({"a": 4}),
    )
    sharder = FeatureProcessedEmbeddingBagCollectionSharder(make_sharders()[0])
    places = {"a": sharding_plan.table_wise(0, compute_kernel="fused")}
    plan = ShardingPlan({"": plan_for(bags, places, sharder, 2, CPU)})
    return DistributedModelParallel(bags, device=CPU, plan=plan, sharders=[sharder]).module


def managed_bags():
    tables = [EmbeddingBagConfig(8, 4, "a", feature_names=["a"])]
    remapper = mc_modules.MCHManagedCollisionModule(8, CPU, mc_modules.LFU_EvictionPolicy(), 2)
    bags = ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection(tables, device=torch.device("meta")),
        mc_modules.ManagedCollisionCollection({"a": remapper}, tables),
    )
    sharder = ManagedCollisionEmbeddingBagCollectionSharder(make_sharders()[0])
    places = {"a": sharding_plan.row_wise(compute_kernel="fused")}
    plan = ShardingPlan({"": plan_for(bags, places, sharder, 2, CPU)})
    return DistributedModelParallel(bags, device=CPU, plan=plan, sharders=[sharder]).module


def environment_2d():
    mesh = dist.init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
    return ShardingEnv2D(
        sharding_pg=mesh.get_group("shard"),
        replica_pg=mesh.get_group("replicate"),
        global_pg=dist.group.WORLD,
        device_mesh=mesh,
    )


def with_buffer_hook(ddp):
    ddp._register_buffer_comm_hook(None, lambda *_: None)
    return ddp


def check_every_name(_kind):
    model, _ = Setup(CPU).build(WithSequence)
    batch = make_batch(0)
    model(batch)[0].backward()
    bags, world = model.module.bags, dist.group.WORLD
    lookup = next(each for each in bags._lookups if len(each._emb_modules))
    hooks = " ".join(nn_modules._HOOKS)
    ids = "_values _weights _lengths _offsets _stride_per_key_per_rank _inverse_indices"
    tensor = torch.ones(1, requires_grad=True)
    sgd = torch.optim.SGD([tensor], 0.1)
    torch.optim.lr_scheduler.ExponentialLR(sgd, 0.5)
    clipper = GradientClippingOptimizer(KeyedOptimizerWrapper({"a": tensor}, lambda _: sgd))
    sgd.step()
    managed, sequence, aten = managed_bags(), model.module.sequence, torch.ops.aten
    collisions = managed._managed_collision_collection
    by_rows = "_feature_block_sizes_tensor _has_feature_processor _need_pos"
    owners = [
        (tensor.untyped_storage(), "_cdata"),
        (torch, "_ops"),
        (tensor, "_base"),
        (torch._C, "_autograd"),
        (torch._C._autograd, "_get_sequence_nr"),
        (torch.ones(1, requires_grad=True).neg().grad_fn, "_sequence_nr"),
        (torch._C, "_only_lift_cpu_tensors _set_only_lift_cpu_tensors"),
        (aten, "_index_put_impl_ _pin_memory _to_copy"),
        (aten.add.Tensor, "_schema overloadpacket"),
        (sgd, "_opt_called"),
        (type(sgd).step, "hooked"),
        (batch.ids, "_stride_per_key"),
        (model, "_dmp_wrapped_module"),
        (bags, "_embedding_dims"),
        (sequence, "_embedding_dim _sharding_type_to_sharding"),
        (sequence._input_dists[0], f"{by_rows} _world_size _is_sequence _keep_original_indices"),
        (sequence._input_dists[0], "_has_multiple_blocks_per_shard"),
        (
            TwRwSparseFeaturesDist(world, 2, [1, 1], [8]),
            f"{by_rows} _local_size _sf_staggered_shuffle",
        ),
        (
            TableBatchedEmbeddingSlice(torch.ones(4), 0, 4, 2, 2),
            "_original_tensor _start_offset _end_offset",
        ),
        (PositionWeightedModuleCollection, "pre_process_input"),
        (managed, "_embedding_module _managed_collision_collection _evict"),
        (managed, "_return_remapped_features"),
        (collisions, "_managed_collision_modules _sharding_tables _table_to_offset"),
        (collisions, "_sharding_per_table_feature_splits"),
        (
            collisions._managed_collision_modules["a"],
            "_enable_per_feature_lookups _output_global_offset _zch_size _mch_sorted_raw_ids"
            " _mch_remapped_ids_mapping",
        ),
        (sys, "_getframe"),
        (torch, "_C _utils _dynamo _functorch"),
        (torch.amp, "_enter_autocast _exit_autocast"),
        (torch._dynamo.eval_frame, "_stance"),
        (torch.compile(nn.ReLU(), backend="eager"), "_orig_mod"),
        (torch.ops.aten, "_addmm_activation _unsafe_index _unsafe_masked_index _unsafe_view"),
        (torch.ops.aten.view.default, "is_view"),
        (torch._utils, "_flatten_dense_tensors _unflatten_dense_tensors"),
        (torch.autograd.profiler, "_is_profiler_enabled"),
        (torch._C, "_nn _construct_storage_from_data_pointer"),
        (torch._C, "_cuda_endAllocateToPool _cuda_getCurrentStream _is_cow_tensor"),
        (tensor, "_lazy_clone"),
        (torch._C._nn, "_parse_to"),
        (torch._C._CudaStreamBase, "priority"),
        (tensor, "_version _values _indices _post_accumulate_grad_hooks"),
        (tensor.sum().grad_fn.next_functions[0][0], "variable"),
        (dataloader, "_BaseDataLoaderIter"),
        (iter(DataLoader([0])), "_num_yielded _num_workers _index_sampler _reset"),
        (StatefulDataLoader([0]), "_iterator"),
        (nodes.Loader(nodes.IterableWrapper([0])), "_it"),
        (nn.Module(), f"_call_impl _compiled_call_impl _modules _parameters _buffers {hooks}"),
        (nn.modules.module, " ".join(f"_global{kind}" for kind in nn_modules._HOOKS)),
        (world, "_get_backend _device_types"),
        (world._get_backend(CPU).options, "_timeout"),
        (world._get_backend(CPU), "_get_sequence_number_for_group"),
        (dist.distributed_c10d, "_world"),
        (batch.ids, f"{ids} _length_per_key _offset_per_key _jt_dict"),
        (model._dmp_wrapped_module, "static_graph"),
        (model._dmp_wrapped_module, "_comm_hooks process_group _join_config _sync_buffers"),
        (model._dmp_wrapped_module, "_module_parameters _delay_all_reduce_params"),
        (
            torch,
            "_foreach_add_ _foreach_copy_ _foreach_mul_ _fused_sgd_ _fused_adagrad_ _fused_adam_",
        ),
        (torch, "_fused_adamw_"),
        (with_buffer_hook(model._dmp_wrapped_module), "buffer_hook"),
        (sgd, "_optimizer_step_pre_hooks _optimizer_step_post_hooks"),
        (sgd.step, "_wrapped_by_lr_sched"),
        (
            clipper,
            "_optimizer _clipping _max_gradient _norm_type _replicate_params _sharded_params",
        ),
        (bags.embedding_bags["b"].weight, "_in_backward_optimizers"),
        (bags.create_context(), "sharding_contexts divisor"),
        (TrainPipelineSparseDist(model, None, CPU), "_model_fwd _next_batch _backward"),
        (model, "_env"),
        (model._env, "process_group"),
        (environment_2d(), "sharding_pg replica_pg"),
        (bags, "_env _module_fqn _lookups _input_dists _output_dists module_sharding_plan"),
        (model.module.sequence, "_use_index_dedup"),
        (SequenceShardingContext(), "unbucketize_permute_tensor"),
        (bags, "post_lookup_tracker_fn post_odist_tracker_fn"),
        (bags._input_dists[0], "_dist"),
        (bags._input_dists[0]._dist, "_pg _splits _stagger"),
        (lookup, "_emb_modules _feature_splits _feature_processor optim_state_tracker_fn"),
        (lookup._emb_modules[0], "_emb_module emb_module"),
        (lookup._emb_modules[0].emb_module, "optimizer output_dtype"),
        (
            feature_processed_bags(),
            "_row_wise_sharded _embedding_bag_collection _feature_processors",
        ),
    ]
    if "track_grad_norm" in inspect.signature(GradientClippingOptimizer).parameters:
        owners.append((clipper, " ".join(ONLY_IN_NEWER)))
    assert_upstream_has(
        recsys_pipeline,
        owners,
        [*USERS_OWN, *ONLY_IN_NEWER, *ONLY_IN_NEWER_COLLISIONS, *NOT_ATTRIBUTES],
    )


def test_every_private_name_exists():
    run_once("cpu", 2, check_every_name)
