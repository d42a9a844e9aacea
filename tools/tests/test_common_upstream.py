"""What `common/` reads of the private parts of torch, TorchRec and FBGEMM."""

import torch
import torch.distributed as dist
import torchrec
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import (
    EmbeddingBagCollectionSharder,
    EmbeddingBagSharder,
    VariableBatchEmbeddingBagCollectionAwaitable,
)
from torchrec.distributed.types import ShardingEnv

from recsys_tools import _common
from testkit.ranks import run_once
from testkit.upstream import assert_upstream_has

# The start of the names of a collection's buffers, which a number ends.
PREFIXES = ["_hash_size_cumsum_tensor_"]
# What one of our packages looks for on another's objects.
OURS = "expecting_ids frozen_tables held_gradient host_rows is_replayable maybe_sync"
OURS += " convert dynamic_rows"


def _shard(module, sharder, place):
    world = dist.get_world_size()
    places = dict.fromkeys(sharder.shardable_parameters(module), place)
    plan = sharding_plan.construct_module_sharding_plan(
        module, places, sharder, world, world, "cpu"
    )
    env = ShardingEnv.from_process_group(dist.group.WORLD)
    return sharder.shard(module, plan, env, torch.device("cpu"))


def owners():
    shape, rows = (40, 8, "t"), sharding_plan.row_wise(compute_kernel="fused")
    pooled = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(*shape)])
    unpooled = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(*shape, feature_names=["f"])])
    bags = _shard(pooled, EmbeddingBagCollectionSharder(), rows)
    by_host = _shard(pooled, EmbeddingBagCollectionSharder(), sharding_plan.table_row_wise(0))
    sequences = _shard(unpooled, EmbeddingCollectionSharder(use_index_dedup=True), rows)
    sequences._create_input_dist(["f"])
    lone = _shard(torch.nn.EmbeddingBag(40, 8, mode="sum"), EmbeddingBagSharder(), rows)
    pending = VariableBatchEmbeddingBagCollectionAwaitable([], *[None] * 7)
    return [
        (torch, "_C"),
        (torch._C, "_distributed_c10d"),
        (torch._C._distributed_c10d, "_register_process_group _resolve_process_group"),
        (dist.group.WORLD, "_device_types _get_backend"),
        (dist.ProcessGroupGloo, "_Options create_default_device create_device recv send"),
        (dist.ProcessGroupGloo._Options(), "_devices _threads _timeout"),
        (bags, "_embedding_bag_configs _embedding_shardings _input_dists _lookups"),
        (bags, "_embedding_dims _embedding_names _has_mean_pooling_callback"),
        (bags, "_table_name_to_config"),
        (sequences, "_table_name_to_config"),
        (bags._embedding_shardings[0], "_grouped_embedding_configs _pg _world_size"),
        (by_host._embedding_shardings[0], "_grouped_embedding_configs_per_node _local_size _pg"),
        (by_host._embedding_shardings[0].create_input_dist(), "_feature_block_sizes_tensor"),
        (lone._input_dist, "_feature_block_sizes_tensor"),
        (torchrec.KeyedJaggedTensor.empty(), "_values _weights"),
        (pending, "_awaitables _batch_size_per_feature_pre_a2a _permute_op _resize_awaitables"),
        (pending, "_inverse_indices _inverse_indices_permute_indices _uncombined_embedding_dims"),
        (bags._lookups[0], "_emb_modules"),
        (bags._lookups[0]._emb_modules[0], "config emb_module _emb_module"),
        (bags._lookups[0]._emb_modules[0], "_embedding_table_index_type _feature_table_map"),
        (bags._lookups[0]._emb_modules[0].emb_module, "bounds_check_mode_int bounds_check_version"),
        (bags.embedding_bags["t"], "weight"),
        (sequences, "_dedup_indices _sharding_type_to_sharding _use_index_dedup"),
        (sequences, f"{PREFIXES[0]}0"),
        (lone, "_embedding_sharding _input_dist _lookup"),
        (bags, "_env _modules"),
        (bags._lookups[0]._emb_modules[0].emb_module, "split_optimizer_states table_names"),
        (bags._lookups[0]._emb_modules[0].emb_module, "last_reported_step"),
    ]


def check_the_stack(kind):
    assert_upstream_has(
        _common, owners(), [*PREFIXES, *OURS.split(), "replica_pg"]
    )  # The last is of 2D.


def test_the_installed_stack_has_all_that_we_read():
    run_once("cpu", 1, check_the_stack)  # Sharding needs a process group.
