"""TorchRec's DLRM on multi-hot tables, and generated batches for it."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ModuleSharder, ShardingPlan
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
    # Ranks may outnumber the GPUs, and the plan puts rank r on GPU r % local_size.
    local_size = torch.cuda.device_count() if device.type == "cuda" else ranks
    plan = sharding_plan.construct_module_sharding_plan(
        module.get_submodule(path), placements, sharder, local_size, ranks, device.type
    )
    model = DistributedModelParallel(
        module,
        device=device,
        plan=ShardingPlan({path: plan}),
        sharders=[sharder],
    )
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.Adagrad(parameters, lr=_LEARNING_RATE, eps=_EPS),
    )
    return model, CombinedOptimizer([model.fused_optimizer, dense])


def make_batches(
    max_rows: int, size: int, device: torch.device, ragged: bool = False, count: int = BATCHES
) -> list[Batch]:
    features = dict(zip(_KEYS, zip(BAGS, capped_rows(max_rows), strict=True), strict=True))
    return draw_batches(features, size, device, ragged, count)


def draw_batches(
    features: dict[str, tuple[int, int]], size: int, device: torch.device, ragged: bool, count: int
) -> list[Batch]:
    """Draw host batches like TorchRec's Criteo loader's: pinned, with each key's ids counted.

    Each feature has a mean length and a number of rows. Ragged lengths go up to twice the mean.
    """
    means, row_counts = zip(*features.values(), strict=True)
    generator = torch.Generator(device).manual_seed(dist.get_rank())
    batches = []
    for _ in range(count):
        lengths = torch.tensor(means, device=device).unsqueeze(1).expand(-1, size)
        if ragged:
            draws = torch.rand(lengths.shape, generator=generator, device=device)
            lengths = (draws * (2 * lengths + 1)).long()
        counts = lengths.sum(1).tolist()
        ids = [
            _power_law_ids(length, rows, generator)
            for length, rows in zip(counts, row_counts, strict=True)
        ]
        dense = torch.randn(size, DENSE_FEATURES, generator=generator, device=device)
        sparse = KeyedJaggedTensor(
            list(features), torch.cat(ids), lengths=lengths.flatten().int(), length_per_key=counts
        )
        batch = Batch(dense, sparse, (dense[:, 0] > 0.5).int()).to(torch.device("cpu"))
        batches.append(batch.pin_memory() if device.type == "cuda" else batch)
    return batches


def _power_law_ids(count: int, rows: int, generator: torch.Generator) -> torch.Tensor:
    uniform = torch.rand(count, generator=generator, device=generator.device, dtype=torch.float64)
    power = 1 - _ZIPF
    popularity = ((1 + uniform * ((rows + 1) ** power - 1)) ** (1 / power)).long() - 1
    # A stride that shares no factor with `rows` scatters the hot rows and merges none.
    stride = next(each for each in range(2_654_435_761, 2**32) if math.gcd(each, rows) == 1)
    return popularity * stride % rows
