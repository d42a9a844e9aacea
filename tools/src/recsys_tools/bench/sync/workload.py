"""The model whose replicas the benchmark syncs, and its batches."""

import functools
import sys
from dataclasses import dataclass
from enum import Enum, auto

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, table_wise
from torchrec.distributed.types import ShardingPlan

from recsys_kernels import accelerate
from recsys_sharding import ModelParallel2D, fused_params
from recsys_tools._common.tables import find_table_groups
from recsys_tools.bench.common.timing import my_device


@dataclass(frozen=True)
class Settings:
    group_size: int
    inter_host: bool
    tables: int  # on each rank
    rows: int  # on each rank, over all its tables
    dim: int
    batch_size: int
    ids_per_bag: int
    steps: list[int]
    percents: list[float]
    repeats: int


class Kind(Enum):
    """How a model is replicated. The first two run FBGEMM's kernels, and the others ours."""

    weights = auto()
    fully_sharded = auto()
    gradients = auto()
    one_replica = auto()  # All ranks share one copy of the tables.


class _Model(nn.Module):
    """Lookups and one linear layer, where tracking rows costs the largest share of a step."""

    def __init__(self, names: list[str], rows: int, dim: int) -> None:
        super().__init__()
        configs = [EmbeddingBagConfig(rows, dim, name, feature_names=[name]) for name in names]
        for seed, config in enumerate(configs):
            config.init_fn = functools.partial(_initialise, seed=seed)
        self.bags = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.head = nn.Linear(len(names) * dim, 1)

    def forward(self, batch: KeyedJaggedTensor) -> Tensor:
        return (self.head(self.bags(batch).values()).tanh() - 0.5).square().mean()


@torch.no_grad()
def _initialise(table: Tensor, seed: int) -> Tensor:
    """Fill `table` with values that are the same on every rank."""
    generator = None if table.is_meta else torch.Generator(table.device).manual_seed(seed)
    return table.uniform_(-0.01, 0.01, generator=generator)


class Workload:
    """A table-wise sharded model in each sharding group, trained by row-wise Adagrad."""

    def __init__(self, settings: Settings, kind: Kind = Kind.weights) -> None:
        self._settings = settings
        self._rows = settings.rows // settings.tables
        size, device = settings.group_size, my_device()
        self._names = [f"table_{index}" for index in range(settings.tables * size)]
        torch.manual_seed(dist.get_rank())
        module = _Model(self._names, self._rows, settings.dim)
        options = fused_params(optimizer="exact_rowwise_adagrad", learning_rate=0.01, eps=1e-4)
        sharder = EmbeddingBagCollectionSharder(fused_params=options)
        owners = {
            name: table_wise(index % size, compute_kernel="fused")
            for index, name in enumerate(self._names)
        }
        ranks = dist.get_world_size() if kind is Kind.one_replica else size
        plan = construct_module_sharding_plan(
            module.bags, owners, sharder, ranks, ranks, device.type
        )
        self.model = ModelParallel2D(
            module,
            device=device,
            sharding_group_size=ranks,
            plan=ShardingPlan({"bags": plan}),
            sharders=[sharder],
            average="gradients" if kind is Kind.gradients else "weights",
            sync_every=1 if kind is Kind.gradients else sys.maxsize,  # It syncs when it chooses.
            fully_sharded=kind is Kind.fully_sharded,
            use_inter_host_allreduce=settings.inter_host,
        )
        if kind in (Kind.gradients, Kind.one_replica):
            accelerate(self.model)
        self.replicas = self.model.device_mesh.get_group("replicate")
        self.tbes = [group.tbe for group in find_table_groups(self.model)]
        self._optimizer = torch.optim.SGD(module.head.parameters(), lr=0.01)
        replica = dist.get_rank(self.replicas)
        self._replica_generator = torch.Generator(device).manual_seed(replica)

    def tensors(self) -> list[list[Tensor]]:
        """Return this rank's weights, and its optimizer states."""
        return [
            [table for tbe in self.tbes for table in tbe.split_embedding_weights()],
            [s for tbe in self.tbes for of in tbe.split_optimizer_states() for s in of],
        ]

    def random_batch(self) -> KeyedJaggedTensor:
        count = self._settings.batch_size * self._settings.ids_per_bag
        return self._batch(torch.randint(self._rows, (len(self._names), count), device=my_device()))

    def batch_touching(self, percent: float) -> KeyedJaggedTensor:
        """Make a batch with which each replica updates its own random `percent` of every table."""
        count = max(round(self._rows * percent / 100), 1)
        me = self.model.device_mesh.get_local_rank("shard")
        rows = [
            torch.randperm(self._rows, generator=self._replica_generator, device=my_device())
            for _ in self._names
        ]
        return self._batch(torch.stack(rows)[:, me : count : self._settings.group_size])

    def step(self, batch: KeyedJaggedTensor) -> None:
        self._optimizer.zero_grad()
        self.model(batch).backward()
        self._optimizer.step()

    def look_up(self, batch: KeyedJaggedTensor) -> Tensor:
        with torch.no_grad():
            return self.model.module.bags(batch).values()

    def _batch(self, ids: Tensor) -> KeyedJaggedTensor:
        """Spread each table's row of `ids` evenly over the bags."""
        bags = self._settings.batch_size
        lengths = (torch.arange(bags + 1, device=ids.device) * ids.shape[1] // bags).diff()
        return KeyedJaggedTensor(
            self._names, ids.contiguous().view(-1), lengths=lengths.repeat(len(ids))
        )
