"""The private and undocumented parts of torch, TorchRec and FBGEMM that this package relies on."""

import inspect
from importlib.metadata import version
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchmetrics
from packaging.version import Version
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.optim.lr_scheduler import ChainedScheduler, StepLR
from torchrec.distributed import comm, sharding_plan
from torchrec.distributed.embeddingbag import (
    EmbeddingBagSharder,
    VariableBatchEmbeddingBagCollectionAwaitable,
)
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.distributed.types import ShardedTensor, ShardingStrategy
from torchrec.metrics.auc import AUCMetricComputation
from torchrec.metrics.ne import NEMetricComputation
from torchrec.metrics.rec_metric import WindowBuffer
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule
from torchrec.optim.keyed import OptimizerWrapper

import recsys_sharding
from recsys_sharding._adapters.fused_options import fused_param_defaults
from testkit.upstream import assert_upstream_has

from . import kit

OURS = ["frozen_tables", "hides_padding", "restore_padding"]
NEW_TORCH = Version(torch.__version__) >= Version("2.14")
NEW_TORCHREC = Version(version("torchrec")) >= Version("1.9")


def first_wrapper(model):
    """Row-wise tables give every rank one."""
    return next(each for lookup in model.module.bags._lookups for each in lookup._emb_modules)


def of_torch():
    weight = torch.nn.Parameter(torch.zeros(1))
    _apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 0.1})
    gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
    return [
        (torch, "_C"),
        (torch._C, "_current_graph_task_id _set_storage_data_ptr_access_error_msg"),
        (torch.autograd.Variable, "_execution_engine"),
        (torch.autograd.Variable._execution_engine, "queue_callback"),
        (torch.nn.Module(), "_forward_pre_hooks _modules _register_load_state_dict_pre_hook"),
        (weight, "tolist _version _optimizer_classes _optimizer_kwargs _in_backward_optimizers"),
        (ZeroRedundancyOptimizer([weight], torch.optim.SGD), "_overlap_with_ddp optim"),
        (torch.nn.Module().state_dict(), "_metadata"),
        (torch.compile(torch.nn.Module(), backend="eager"), "_orig_mod"),
        (torch.utils.data.DataLoader([]), "batch_sampler sampler"),
        (dcp.filesystem, "_StorageInfo"),
        (torch.serialization, "_get_layout"),
        (ChainedScheduler([StepLR(torch.optim.SGD([weight]), 1)]), "_schedulers"),
        (ShardedTensor, "_init_from_local_shards_and_global_metadata"),
        (weight.untyped_storage(), "_cdata"),
        (dist.group.WORLD, "_get_backend allreduce_coalesced"),
        (dist.AllreduceCoalescedOptions(), "reduceOp"),
        (gloo, "name options"),
        (gloo.options, "_timeout"),
        (dist.ProcessGroupNCCL, "options"),
        (dist.ProcessGroupNCCL.Options(), "_timeout"),
    ]


def of_torchrec(kind):
    module, sharder = kit.Model(), kit.make_sharders()[0]
    stock = kit.build_stock(kind)
    stock.set_all_reduce_hook(lambda *_: None)
    with mock.patch("torch.cuda.Stream"):  # it makes one even on the CPU
        fully_sharded = kit.build_stock(kind, sharding_strategy=ShardingStrategy.FULLY_SHARDED)
    one_table = DistributedModelParallel(
        torch.nn.EmbeddingBag(8, 4, mode="sum", device="meta"), sharders=[EmbeddingBagSharder()]
    )
    collections = "_env _lookups _model_parallel_name_to_sharded_tensor module_sharding_plan"
    collections += " _table_name_to_config"
    wrapper = first_wrapper(stock)
    pending = VariableBatchEmbeddingBagCollectionAwaitable([], *[None] * 7)
    return [
        (pending, "_awaitables _batch_size_per_feature_pre_a2a _permute_op _resize_awaitables"),
        (pending, "_inverse_indices _inverse_indices_permute_indices _uncombined_embedding_dims"),
        (comm, "_INTRA_PG_2D _CROSS_PG_2D _NODE_GROUP_SIZE_2D"),
        (sharder, "fused_params"),
        (module.bags, "embedding_bag_configs"),
        (module.bags.embedding_bag_configs()[0], "pooling"),
        (module.seq, "embedding_configs"),
        (kit.make_plan(module, 2).plan["bags"]["rows"].sharding_spec, "shards"),
        (stock, "_env _optim _custom_all_reduce" + " _all_reduce_hook" * NEW_TORCHREC),
        (stock._env, "output_dtensor process_group replica_pg"),
        (kit.build(kind).state_dict()[kit.weight_key("rows")], "_process_group"),
        (OptimizerWrapper(stock.fused_optimizer), "_optimizer"),
        (stock.module.bags, collections),
        (stock.module.seq, collections),
        (stock.module.bags, "_device _embedding_dims _embedding_names"),
        (stock.module.bags, "_has_mean_pooling_callback _pooling_type_to_rs_features"),
        (one_table.module, "_lookup"),
        *(
            (lookup, "_emb_modules _feature_splits")
            for each in (stock.module.bags, stock.module.seq)
            for lookup in each._lookups
        ),
        (wrapper, "_feature_table_map config emb_module fused_optimizer"),
        (wrapper.fused_optimizer, "_emb_module"),
        (wrapper.config, "fused_params"),
        (wrapper.config.embedding_tables[0], "compute_kernel local_metadata name"),
        (
            first_wrapper(fully_sharded),
            "_all_gather_table_weights get_rs_awaitable weights_sharded",
        ),
    ]


def of_fbgemm(kind):
    fused = first_wrapper(kit.build_bags(kind, [8])).emb_module
    place = sharding_plan.table_wise(0, compute_kernel="dense")
    dense = first_wrapper(kit.build_bags(kind, [8], place=place)).emb_module
    # A forward hook picks the ids out of the arguments by these names and positions.
    names = list(inspect.signature(fused.forward).parameters)
    assert [*names[:2], names[4]] == ["indices", "offsets", "batch_size_per_feature_per_rank"]
    return [
        (fused, "iter iter_cpu optimizer weights_dev weights_host"),
        (fused, "get_learning_rate last_reported_step set_learning_rate step"),
        (fused, "flush lxu_cache_weights prefetch_pipeline reset_cache_states"),
        (dense, "split_embedding_weights weights"),
    ]


def of_metrics():
    ne, auc = (
        kind(my_rank=0, batch_size=1, n_tasks=1, window_size=8)
        for kind in (NEMetricComputation, AUCMetricComputation)
    )
    total = torchmetrics.SumMetric()
    return [
        (total, "_cache _computed _defaults _is_synced _persistent _reductions _update_count"),
        (torchmetrics.MetricCollection([total]), "_compute_groups_create_state_ref"),
        (torchmetrics.MetricTracker(total), "_increment_called"),
        (torchmetrics.wrappers.Running(total), "_num_vals_seen"),
        (torchmetrics.regression.pearson, "_final_aggregation"),
        (ne, "_batch_window_buffers"),
        (WindowBuffer(1, 1), "_buffers _used_sizes _window_used_size"),
        (auc, "_num_samples"),
    ]


def of_managed_collisions():
    ids = MCHManagedCollisionModule(4, torch.device("cpu"), LFU_EvictionPolicy(), 1)
    return [
        (ids, "_mch_counts _mch_metadata _mch_remapped_ids_mapping _mch_sorted_raw_ids"),
        (ids, "_output_global_offset"),
        (ids, "_current_history_buffer_offset _current_iter _output_segments_tensor"),
    ]


def check_attributes(kind):
    owners = [*of_torch(), *of_torchrec(kind), *of_fbgemm(kind)]
    owners += [*of_metrics(), *of_managed_collisions()]
    only_in_new_torch = [
        (torch._C, "_clear_storage_data_ptr_access_error_msg"),
        (dist, "all_gather_single reduce_scatter_single"),
    ]
    elsewhere = ["_STR"]  # the end of some constants' names, which the last test covers
    elsewhere.append("_mch_")  # The start of some buffers' names.
    elsewhere += [*OURS]
    elsewhere += ["call_s3", "storage_options"]  # Of s3fs and universal-pathlib, both optional.
    if NEW_TORCH:
        owners += only_in_new_torch
    else:
        elsewhere += [name for _, names in only_in_new_torch for name in names.split()]
    if not NEW_TORCHREC:
        elsewhere.append("_all_reduce_hook")
    assert_upstream_has(recsys_sharding, owners, elsewhere)


def test_each_attribute_that_is_read_exists(gloo):
    gloo.run(check_attributes)


def test_the_options_that_torchrec_reads_itself_are_found_by_their_constants():
    assert {"res_store_shards", "enable_raw_embedding_streaming"} <= fused_param_defaults().keys()
