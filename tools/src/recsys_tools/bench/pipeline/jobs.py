"""Each job's features, tables, sharding plan, optimizer and batches."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed._shard.metadata import ShardMetadata
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.datasets.utils import Batch
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ModuleSharder, ShardedModule, ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from recsys_kernels import DynamicIds, accelerate
from recsys_tools.bench.common import dlrm, dlrm_shape
from recsys_tools.bench.common.dlrm import Feature
from recsys_tools.bench.pipeline import models
from recsys_tools.bench.pipeline.results import LARGE_MODELS, Job, Model

Features = dict[str, Feature]

_META = torch.device("meta")
_FUSED = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.01, "eps": 1e-5}
_MILLION, _REPLICATED_BELOW = 1_000_000, 1000
_POSITIONS, _EVICTION_INTERVAL, _HASH_BUCKETS = 30, 5, 4
_BATCHES = 16
_IDS_PER_NEW_ID = 100


def _pooled(rows: list[int], **options: Any) -> Features:
    """Make a feature for each number of rows. A third have one id, and the rest ragged bags."""
    return {
        f"f{index}": Feature(count, length, is_ragged=length > 1, **options)
        for index, (count, length) in enumerate(zip(rows, itertools.cycle((1, 3, 12))))
    }


_USUAL = _pooled([_MILLION, 50_000, 900, 25] * 6)
_SHARED = {
    key: feature._replace(samples_per_bag=8 if index % 2 else 1)
    for index, (key, feature) in enumerate(_USUAL.items())
}
_RAW = _pooled([_MILLION] * 8, is_raw=True)
_MANY_SIZES = _pooled([round(_MILLION ** (power / 26)) for power in range(3, 27)])
_HISTORY = Feature(_MILLION, models.MEAN_SEQUENCE_LENGTH)
_MLPERF = dlrm.features(dlrm_shape.MOST_ROWS)
# Each model's features, and the width of their tables.
_SHAPES: dict[Model, tuple[Features, int]] = {
    Model.plain: (_USUAL, 32),
    Model.row_wise: (_pooled([_MILLION] * 8), 64),
    Model.small_tables_replicated: (_USUAL, 32),
    Model.position_weights: (_USUAL, 32),
    Model.experts: (_USUAL, 32),
    Model.shared_user_features: (_SHARED, 32),
    Model.longest_history: ({"item": Feature(_MILLION, 1, False), "history": _HISTORY}, 64),
    Model.framework: (_USUAL, 32),
    Model.raw_ids_sorted: (_RAW, 64),
    Model.raw_ids_hashed: (_RAW, 64),
    Model.raw_ids_dynamic: (_RAW, 64),
    Model.mixed_plan: (_MANY_SIZES | {"history": _HISTORY}, 32),
    Model.dlrm: (_MLPERF, dlrm_shape.WIDTH),
    Model.cross: (_MLPERF, dlrm_shape.WIDTH),
    Model.mlperf: (dlrm.features(dlrm_shape.MOST_ROWS, ragged=False), dlrm_shape.WIDTH),
    Model.sequence: ({"clicks": _HISTORY._replace(rows=10 * _MILLION), "searches": _HISTORY}, 64),
}


def _features(model: Model, max_rows: int, ragged: bool = True) -> Features:
    return {
        key: each._replace(rows=min(each.rows, max_rows), is_ragged=each.is_ragged and ragged)
        for key, each in _SHAPES[model][0].items()
    }


def table_bytes(model: Model, max_rows: int) -> int:
    """Return the tables' size, with one number of optimizer state for each row."""
    rows = sum(each.rows for each in _features(model, max_rows).values())
    return rows * (_SHAPES[model][1] + 1) * 4


def most_rows_within(model: Model, size: int) -> int:
    """Return the highest cap, in millions of rows, with which the tables fit in `size` bytes."""
    caps = range(dlrm_shape.MOST_ROWS, 0, -_MILLION)
    return next((cap for cap in caps if table_bytes(model, cap) <= size), _MILLION)


def make_batches(
    job: Job, max_rows: int, device: torch.device, ragged: bool, count: int | None = None
) -> list[Batch]:
    count = count or (dlrm.BATCHES if job.model in LARGE_MODELS else _BATCHES)
    features = _features(job.model, max_rows, ragged)
    batches = dlrm.draw_batches(features, job.batch_size, device, count)
    if job.model is Model.raw_ids_dynamic:
        lowest = -2 - (dist.get_rank() << 40)  # The known ids are not negative.
        for batch in batches:
            new = batch.sparse_features.values()[::_IDS_PER_NEW_ID]
            new.copy_(lowest - torch.arange(len(new)))
            lowest -= len(new)
    return batches


def build_on_full_tables(
    job: Job, max_rows: int, device: torch.device, is_dynamic: bool
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Build raw-ids-dynamic, or its baseline with hashed collisions, and fill the tables."""
    features = _features(job.model, max_rows)
    model, optimizer = build(
        job if is_dynamic else job._replace(model=Model.raw_ids_hashed), max_rows, device
    )
    if is_dynamic:
        accelerate(model, dynamic_ids=dict.fromkeys(features, DynamicIds()))
    (rows,) = {each.rows for each in features.values()}
    for popularity in torch.arange(rows, device=device).split(job.batch_size):
        ids = torch.cat([dlrm.ids_of(popularity, each) for each in features.values()])
        bags = KeyedJaggedTensor(list(features), ids, lengths=torch.ones_like(ids).int())
        model.module.pool(Batch(ids, bags, ids)).values()  # type: ignore[operator,union-attr]
    return model, optimizer


def repeat(model: Model, batches: list[Batch]) -> Iterator[Batch]:
    """Return an endless iterator over `batches`, as the model's loader would give them."""
    if model is not Model.framework:
        return itertools.cycle(batches)
    return (
        models.FrameworkBatch(
            **vars(batch), reader_position={"file": step // 9, "row": step}, request_id=f"r{step}"
        )
        for step, batch in enumerate(itertools.cycle(batches))
    )


def build(
    job: Job, max_rows: int, device: torch.device, **fused_params: Any
) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Build the sharded model, with the same weights at every call, and its optimizer.

    Only `LARGE_MODELS` and mlperf take `fused_params`.
    """
    model = job.model
    if model in (Model.dlrm, Model.cross, Model.mlperf):
        return dlrm.build(max_rows, device, cross_layers=model is not Model.dlrm, **fused_params)
    torch.manual_seed(dist.get_rank())
    module = _make_module(model, _features(model, max_rows), _SHAPES[model][1], device)
    if model is Model.sequence:
        tables = module.get_submodule("sequences").embedding_configs()  # type: ignore[operator]
        return dlrm.shard(
            module, "sequences", tables, EmbeddingCollectionSharder, device, fused_params
        )
    bags = EmbeddingBagCollectionSharder(dict(_FUSED))
    sharders: list[Any] = [
        bags,
        EmbeddingCollectionSharder(dict(_FUSED)),
        FeatureProcessedEmbeddingBagCollectionSharder(bags),
        ManagedCollisionEmbeddingBagCollectionSharder(bags),
    ]
    make_plan = _plan_with_planner if model is Model.mixed_plan else _plan_by_hand
    sharded, optimizer = dlrm.distribute(
        module,
        make_plan(job, module, sharders, device),
        sharders,
        device,
        lambda parameters: torch.optim.Adam(parameters, lr=1e-3, fused=True),
    )
    return sharded, models.CountingOptimizer(optimizer) if model is Model.framework else optimizer


def compile_dense_modules(module: nn.Module) -> None:
    """Compile each outermost module that has no sharded one, as a user of stock TorchRec can."""
    has_tables = any(isinstance(each, ShardedModule) for each in module.modules())
    if not has_tables and isinstance(module, nn.Sequential):
        vars(module)["forward"] = torch.compile(module.forward)  # `compile()` would do nothing.
    elif not has_tables and not isinstance(module, nn.ModuleList):
        module.compile()
    elif not isinstance(module, ShardedModule):
        for child in module.children():
            compile_dense_modules(child)


def _make_module(model: Model, features: Features, width: int, device: torch.device) -> nn.Module:
    total_width = width * len(features)
    match model:
        case Model.position_weights:
            weights = PositionWeightedModuleCollection(dict.fromkeys(features, _POSITIONS), device)
            bags = _bags(features, width, is_weighted=True)
            return models.Ranker(FeatureProcessedEmbeddingBagCollection(bags, weights), total_width)
        case Model.experts:
            return models.Experts(_bags(features, width))
        case Model.longest_history:
            return models.LongestHistory(_sequences(features, width))
        case Model.framework:
            return models.FrameworkRanker(_bags(features, width), total_width)
        case Model.raw_ids_sorted | Model.raw_ids_hashed:
            tables = _managed_collisions(features, width, device, model is Model.raw_ids_hashed)
            return models.RawIdRanker(tables, total_width)
        case Model.mixed_plan:
            history = {"history": features.pop("history")}
            return models.Attention(_sequences(history, width), _bags(features, width))
        case Model.sequence:
            return models.Attention(_sequences(features, width))
        case _:
            return models.Ranker(_bags(features, width), total_width)


def _bags(features: Features, width: int, is_weighted: bool = False) -> EmbeddingBagCollection:
    tables = [
        EmbeddingBagConfig(each.rows, width, key, feature_names=[key])
        for key, each in features.items()
    ]
    return EmbeddingBagCollection(tables, is_weighted, _META)


def _sequences(features: Features, width: int) -> EmbeddingCollection:
    tables = [
        EmbeddingConfig(each.rows, width, key, feature_names=[key])
        for key, each in features.items()
    ]
    return EmbeddingCollection(tables, _META)


def _managed_collisions(
    features: Features, width: int, device: torch.device, is_hashed: bool
) -> ManagedCollisionEmbeddingBagCollection:
    # The ranks must divide the buckets evenly, and the buckets the rows.
    buckets = math.lcm(_HASH_BUCKETS, dist.get_world_size())
    features = {
        key: each._replace(rows=each.rows + -each.rows % buckets) for key, each in features.items()
    }
    remappers: dict[str, mc_modules.ManagedCollisionModule] = {
        key: HashZchManagedCollisionModule(each.rows, device, buckets, name=key)
        if is_hashed
        else mc_modules.MCHManagedCollisionModule(
            each.rows, device, mc_modules.LFU_EvictionPolicy(), _EVICTION_INTERVAL
        )
        for key, each in features.items()
    }
    bags = _bags(features, width)
    collisions = mc_modules.ManagedCollisionCollection(remappers, bags.embedding_bag_configs())
    return ManagedCollisionEmbeddingBagCollection(bags, collisions)


def _plan_by_hand(
    job: Job, module: nn.Module, sharders: list[ModuleSharder], device: torch.device
) -> ShardingPlan:
    """Plan the module's one collection, with its tables dealt out to the ranks by default."""

    def place(index: int, feature: Feature) -> sharding_plan.ParameterShardingGenerator:
        if job.model is Model.row_wise or feature.is_raw:  # Managed collisions are only row-wise.
            return sharding_plan.row_wise()
        if job.model is Model.small_tables_replicated and feature.rows < _REPLICATED_BELOW:
            return sharding_plan.data_parallel()
        return sharding_plan.table_wise(index % dist.get_world_size())

    path, collection = next(module.named_children())
    sharder = next(each for each in sharders if each.module_type is type(collection))
    by_size = sorted(_SHAPES[job.model][0].items(), key=lambda item: -item[1].rows)
    placements = {key: place(index, feature) for index, (key, feature) in enumerate(by_size)}
    plan = dlrm.plan_tables(collection, placements, sharder, device)
    for table in plan.values():
        table.compute_kernel = "dense" if table.sharding_type == "data_parallel" else "fused"
    return ShardingPlan({path: plan})


def _plan_with_planner(
    job: Job, module: nn.Module, sharders: list[ModuleSharder], device: torch.device
) -> ShardingPlan:
    """Let TorchRec's planner place the tables, as if each rank had a device to itself."""
    # Both of these kernels keep a table on the device.
    constraints = {
        key: ParameterConstraints(compute_kernels=["dense", "fused"], pooling_factors=[each.length])
        for key, each in _SHAPES[job.model][0].items()
    }
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), device.type), job.batch_size, constraints=constraints
    )
    plan = planner.collective_plan(module, sharders, dist.group.WORLD)
    if device.type == "cuda":
        _share_gpus(plan, torch.cuda.device_count())
    return plan


def _share_gpus(plan: ShardingPlan, gpus: int) -> None:
    """Move the shards of rank r to GPU r % gpus, which is the one that the rank uses."""
    collections: Any = plan.plan.values()
    for table in (table for collection in collections for table in collection.values()):
        if table.sharding_spec is not None:
            table.sharding_spec.shards = [
                ShardMetadata(
                    shard.shard_offsets, shard.shard_sizes, f"rank:{rank}/cuda:{rank % gpus}"
                )
                for shard, rank in zip(table.sharding_spec.shards, table.ranks, strict=True)
            ]
