"""TorchRec's DLRM on multi-hot tables, and generated batches for it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import EmbeddingModuleShardingPlan, ModuleSharder, ShardingPlan
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recsys_tools.bench.common.dlrm_shape import BAGS, WIDTH, capped_rows

DENSE_FEATURES, _BOTTOM, _TOP = 13, [512, 256, WIDTH], [1024, 1024, 512, 256, 1]
_CROSS_LAYERS, _CROSS_RANK = 3, 512
_KEYS = [f"f{index}" for index in range(len(BAGS))]
_ZIPF = 1.05
_LEARNING_RATE, _EPS = 1e-3, 1e-5
BATCHES = 8
_RAW_ID_RANGE = 2**61 - 1


class Feature(NamedTuple):
    """A sparse feature, which has a table of its own.

    Attributes:
        rows: The table's rows.
        length: The mean number of ids in a bag.
        is_ragged: Whether lengths vary, evenly between 0 and twice the mean.
        is_raw: Whether ids are 61-bit numbers instead of row numbers.
        samples_per_bag: Above 1, about this many samples share a bag, as one user's samples do.
    """

    rows: int
    length: int
    is_ragged: bool = True
    is_raw: bool = False
    samples_per_bag: int = 1


def use_tf32_on_a_gpu(device: torch.device) -> None:
    torch.set_float32_matmul_precision("high" if device.type == "cuda" else "highest")


def build(
    max_rows: int, device: torch.device, cross_layers: bool = False, **fused_params: object
) -> tuple[DistributedModelParallel, CombinedOptimizer]:
    """Build the sharded DLRM and its optimizer, with the same weights at every call.

    With `cross_layers` it is MLPerf's DLRMv2.
    """
    torch.manual_seed(dist.get_rank())
    tables = [
        EmbeddingBagConfig(rows, WIDTH, key, feature_names=[key])
        for key, rows in zip(_KEYS, capped_rows(max_rows), strict=True)
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    shape = bags, DENSE_FEATURES, _BOTTOM, _TOP
    if cross_layers:
        module = DLRM_DCN(*shape, _CROSS_LAYERS, _CROSS_RANK, dense_device=device)
    else:
        module = DLRM(*shape, dense_device=device)
    path = "model.sparse_arch.embedding_bag_collection"
    return shard(
        DLRMTrain(module), path, tables, EmbeddingBagCollectionSharder, device, fused_params
    )


def shard(
    module: nn.Module,
    path: str,
    tables: Sequence[BaseEmbeddingConfig],
    make_sharder: Callable[..., ModuleSharder],
    device: torch.device,
    fused_params: dict[str, object],
) -> tuple[DistributedModelParallel, CombinedOptimizer]:
    """Shard the collection at `path` table-wise, and make Adagrad, row-wise for the tables.

    With a `cache_load_factor`, the tables that have a tenth of the most rows are in host memory.
    """
    ranks, most_rows = dist.get_world_size(), max(table.num_embeddings for table in tables)

    def kernel(table: BaseEmbeddingConfig) -> str:
        is_on_host = "cache_load_factor" in fused_params and 10 * table.num_embeddings >= most_rows
        return "fused_uvm_caching" if is_on_host else "fused"

    sharder = make_sharder(
        fused_params={
            "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            "learning_rate": _LEARNING_RATE,
            "eps": _EPS,
            **fused_params,
        }
    )
    placements = {
        table.name: sharding_plan.table_wise(index % ranks, compute_kernel=kernel(table))
        for index, table in enumerate(sorted(tables, key=lambda table: -table.num_embeddings))
    }
    plan = plan_tables(module.get_submodule(path), placements, sharder, device)
    return distribute(
        module,
        ShardingPlan({path: plan}),
        [sharder],
        device,
        lambda parameters: torch.optim.Adagrad(parameters, lr=_LEARNING_RATE, eps=_EPS),
    )


def plan_tables(
    collection: nn.Module,
    placements: dict[str, sharding_plan.ParameterShardingGenerator],
    sharder: ModuleSharder,
    device: torch.device,
) -> EmbeddingModuleShardingPlan:
    """Make a collection's plan from a placement for each of its tables."""
    ranks = dist.get_world_size()
    # Ranks may outnumber the GPUs, and the plan puts rank r on GPU r % local_size.
    local_size = torch.cuda.device_count() if device.type == "cuda" else ranks
    return sharding_plan.construct_module_sharding_plan(
        collection, placements, sharder, local_size, ranks, device.type
    )


def distribute(
    module: nn.Module,
    plan: ShardingPlan,
    sharders: list[ModuleSharder],
    device: torch.device,
    make_dense_optimizer: Callable[..., torch.optim.Optimizer],
) -> tuple[DistributedModelParallel, CombinedOptimizer]:
    """Shard `module`, and combine its tables' fused optimizer with one for the other parameters."""
    model = DistributedModelParallel(module, device=device, plan=plan, sharders=sharders)
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())), make_dense_optimizer
    )
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def features(max_rows: int, ragged: bool = True) -> dict[str, Feature]:
    shapes = zip(_KEYS, capped_rows(max_rows), BAGS, strict=True)
    return {key: Feature(rows, length, ragged) for key, rows, length in shapes}


def make_batches(max_rows: int, size: int, device: torch.device) -> list[Batch]:
    """Draw the DLRM's batches, with bags of fixed lengths."""
    return draw_batches(features(max_rows, ragged=False), size, device, BATCHES)


def draw_batches(
    features: Mapping[str, Feature], size: int, device: torch.device, count: int
) -> list[Batch]:
    """Draw host batches like TorchRec's Criteo loader's: pinned, with each key's ids counted."""
    generator = torch.Generator(device).manual_seed(dist.get_rank())
    batches = []
    for index in range(count):
        sparse = _draw_bags(features, size, index, generator)
        dense = torch.randn(size, DENSE_FEATURES, generator=generator, device=device).cpu()
        batch = Batch(dense, sparse, (dense[:, 0] > 0.5).int())
        batches.append(batch.pin_memory() if device.type == "cuda" else batch)
    return batches


def _draw_bags(
    features: Mapping[str, Feature], size: int, index: int, generator: torch.Generator
) -> KeyedJaggedTensor:
    """Draw the sparse features of batch number `index`, on the host."""
    lengths, ids = [], []
    for feature in features.values():
        # The number of users differs from batch to batch.
        bags = min(size, max(1, size // feature.samples_per_bag) + index)
        own = torch.full((bags,), feature.length, dtype=torch.int32, device=generator.device)
        if feature.is_ragged:
            own.random_(2 * feature.length + 1, generator=generator)
        lengths.append(own.cpu())
        ids.append(_power_law_ids(int(lengths[-1].sum()), feature, generator))
    strides = inverse_indices = None
    if any(feature.samples_per_bag > 1 for feature in features.values()):
        strides = [[len(own)] for own in lengths]
        bag_of_sample = torch.arange(size) * torch.tensor(strides) // size
        inverse_indices = list(features), bag_of_sample
    return KeyedJaggedTensor(
        list(features),
        torch.cat(ids).cpu(),
        lengths=torch.cat(lengths),
        length_per_key=[len(own) for own in ids],
        stride_per_key_per_rank=strides,
        inverse_indices=inverse_indices,
    )


def _power_law_ids(count: int, feature: Feature, generator: torch.Generator) -> torch.Tensor:
    rows = feature.rows
    uniform = torch.rand(count, generator=generator, device=generator.device, dtype=torch.float64)
    power = 1 - _ZIPF
    popularity = ((1 + uniform * ((rows + 1) ** power - 1)) ** (1 / power)).long() - 1
    return ids_of(popularity, feature)


def ids_of(popularity: torch.Tensor, feature: Feature) -> torch.Tensor:
    """Return the ids that have these places in the order of popularity."""
    rows = feature.rows
    # A stride that shares no factor with `rows` scatters the hot rows and merges none.
    stride = next(each for each in range(2_654_435_761, 2**32) if math.gcd(each, rows) == 1)
    return popularity * stride % (_RAW_ID_RANGE if feature.is_raw else rows)
