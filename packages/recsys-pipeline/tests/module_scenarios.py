"""Run on every rank: TorchRec's less common modules and inputs."""

import torch
import torch.distributed as dist
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recsys_pipeline import TrainPipeline
from testkit.training import (
    KEYS,
    ROWS,
    WIDTH,
    Model,
    PlainLoop,
    assert_same,
    dense_optimizer,
    make_batch,
    make_batches,
    make_sharders,
    plan_for,
    rank,
)

from .overlap_scenarios import train_both

META = torch.device("meta")


def make_tables():
    return [EmbeddingBagConfig(ROWS, WIDTH, key, feature_names=[key]) for key in "abc"]


def compare(setup, kind, sharder, place):
    def build():
        torch.manual_seed(rank())
        module, places = kind(), dict.fromkeys("abc", place)
        plan = plan_for(module.bags, places, sharder, dist.get_world_size(), setup.device)
        model = DistributedModelParallel(
            module, device=setup.device, plan=ShardingPlan({"bags": plan}), sharders=[sharder]
        )
        return model, dense_optimizer(model), setup.device

    pipeline, batches = TrainPipeline(*build(), **setup.options), make_batches(6)
    assert_same(pipeline.train(batches), PlainLoop(*build()).train(batches))
    return pipeline.report()


def check_position_weighted_bags(setup):
    class Weighted(Model):
        def __init__(self):
            super().__init__()
            self.bags = FeatureProcessedEmbeddingBagCollection(
                EmbeddingBagCollection(make_tables(), is_weighted=True, device=META),
                PositionWeightedModuleCollection(dict.fromkeys("abc", 4), device=setup.device),
            )

    sharder = FeatureProcessedEmbeddingBagCollectionSharder(make_sharders()[0])
    place = sharding_plan.table_wise(0, compute_kernel="fused")
    assert compare(setup, Weighted, sharder, place).overlapped == {"bags": "batch.ids"}


def remapping(tables):
    # No eviction within these steps: FBGEMM has none on a CPU.
    remappers = {
        table.name: mc_modules.MCHManagedCollisionModule(
            ROWS, META, mc_modules.LFU_EvictionPolicy(), 100, input_hash_size=ROWS
        )
        for table in tables
    }
    return mc_modules.ManagedCollisionCollection(remappers, tables)


def check_managed_sequences_of_no_samples(setup):
    class Managed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            tables = [EmbeddingConfig(ROWS, WIDTH, key, feature_names=[key]) for key in KEYS]
            self.sequence = ManagedCollisionEmbeddingCollection(
                EmbeddingCollection(tables, device=META), remapping(tables), True
            )

        def forward(self, batch):
            rows, remapped = self.sequence(batch.ids)
            return None, (len(rows["s"].lengths()), remapped.wait().stride())

    module, sharder = Managed(), ManagedCollisionEmbeddingCollectionSharder(make_sharders()[1])
    places = dict.fromkeys(KEYS, sharding_plan.row_wise(compute_kernel="fused"))
    plan = plan_for(module.sequence, places, sharder, dist.get_world_size(), setup.device)
    model = DistributedModelParallel(
        module, device=setup.device, plan=ShardingPlan({"sequence": plan}), sharders=[sharder]
    )
    sizes = [3, 2 * rank(), 3]
    outputs = TrainPipeline(model, None, setup.device).evaluate(map(make_batch, range(3), sizes))
    assert list(outputs) == [(size, size) for size in sizes]


def check_managed_collisions(setup):
    class Managed(Model):
        def __init__(self):
            super().__init__()
            tables = make_tables()
            self.bags = ManagedCollisionEmbeddingBagCollection(
                EmbeddingBagCollection(tables, device=META),
                remapping(tables),
            )

        def embed(self, batch):
            return self.bags(batch.ids)[0].values()

    sharder = ManagedCollisionEmbeddingBagCollectionSharder(make_sharders()[0])
    compare(setup, Managed, sharder, sharding_plan.row_wise(compute_kernel="fused"))


def check_a_variable_batch_size_per_feature(setup):
    def deduplicated(tag):
        batch = make_batch(tag)
        sizes = [1 + (tag + index + rank()) % 4 for index in range(len(KEYS))]
        lengths = batch.ids.lengths()[: sum(sizes)]
        batch.ids = KeyedJaggedTensor(
            KEYS,
            batch.ids.values()[: lengths.sum()],
            lengths=lengths,
            stride_per_key_per_rank=[[size] for size in sizes],
            inverse_indices=(KEYS, torch.stack([torch.arange(6) % size for size in sizes])),
        )
        return batch

    # On a CPU, TorchRec can do this neither row-wise nor with two kinds of pooling on one rank.
    places = {"b": sharding_plan.table_wise(dist.get_world_size() - 1, compute_kernel="fused")}
    assert train_both(setup, Model, lambda: map(deduplicated, range(5)), places).overlapped


def check_torchrecs_clipping_optimizer(setup):
    def build():
        model, _ = setup.build(b=sharding_plan.data_parallel())
        dense = KeyedOptimizerWrapper(
            dict(in_backward_optimizer_filter(model.named_parameters())),
            lambda parameters: torch.optim.SGD(parameters, lr=0.5),
        )
        clipping = GradientClippingOptimizer(dense, GradientClipping.NORM, 0.05)
        return model, CombinedOptimizer([model.fused_optimizer, clipping]), setup.device

    batches = make_batches(7)
    expected = PlainLoop(*build()).train(batches)
    assert_same(TrainPipeline(*build(), **setup.options).train(batches), expected)
    model, optimizer, device = build()
    unclipped = optimizer.optimizers[1][1]._optimizer
    pipeline = TrainPipeline(model, unclipped, device, max_grad_norm=0.05, **setup.options)
    torch.testing.assert_close(list(pipeline.train(batches)), expected)
