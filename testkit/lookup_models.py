"""A model around any one collection of tables, its plans, and batches with awkward ids."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import recsys_kernels
from recsys_sharding import ModelParallel2D
from testkit import training as kit

META = torch.device("meta")
FUSED = {"compute_kernel": "fused"}
PARAMS = kit.make_sharders()[0].fused_params
LONGEST = 6


class Net(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.top = tables, nn.Linear(3 * kit.WIDTH + kit.DENSE, 1)

    def forward(self, batch):
        found = self.tables(batch.ids)
        found = found[0] if isinstance(found, tuple) else found
        if isinstance(found.values(), torch.Tensor):
            by_key = found.to_dict()  # torch 2.11 cannot trace a sort of its items.
            rows = torch.cat([by_key[key] for key in sorted(by_key)], 1)
        else:
            rows = torch.cat([self.pool(found[key]) for key in sorted(found.keys())], 1)
        logits = self.top(torch.cat([rows.tanh(), batch.dense], 1)).squeeze(1)
        loss = (logits - batch.labels).square().mean()
        return loss, {"loss": loss.detach(), "logits": logits.detach(), "tag": batch.tag}

    def pool(self, sequence):
        rows = sequence.to_padded_dense(LONGEST)
        if (ids := sequence.weights_or_none()) is not None:
            ids = JaggedTensor(ids[:, None].float(), lengths=sequence.lengths())
            rows = rows * ids.to_padded_dense(LONGEST).cos()
        return (rows / torch.arange(1, LONGEST + 1, device=rows.device)[:, None]).sum(1)


def bags(weighted=False, rows=kit.ROWS, **options):
    pooling = {"a": PoolingType.SUM, "b": PoolingType.MEAN, "c": PoolingType.SUM}
    tables = [
        EmbeddingBagConfig(rows, kit.WIDTH, key, feature_names=[key], pooling=kind, **options)
        for key, kind in pooling.items()
    ]
    return EmbeddingBagCollection(tables, is_weighted=weighted, device=META)


def sequences(**options):
    features = {"a": ["a", "s"], "b": ["b"]}
    tables = [EmbeddingConfig(kit.ROWS, kit.WIDTH, k, feature_names=v) for k, v in features.items()]
    return EmbeddingCollection(tables, device=META, **options)


def build(setup, make_tables, sharder, places, group_size=None, accelerate=True, **options):
    torch.manual_seed(0)
    net, size = Net(make_tables()), group_size or dist.get_world_size()
    names = {name.split(".")[0] for name in sharder.shardable_parameters(net.tables)}
    places = {name: place for name, place in places.items() if name in names}
    plan = ShardingPlan({"tables": kit.plan_for(net.tables, places, sharder, size, setup.device)})
    options |= {"device": setup.device, "plan": plan, "sharders": [sharder]}
    if group_size:
        model = ModelParallel2D(net, sharding_group_size=group_size, **options)
    else:
        model = DistributedModelParallel(net, **options)
    if accelerate:
        assert not recsys_kernels.accelerate(model).skipped
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adam = KeyedOptimizerWrapper(dense, lambda each: torch.optim.Adam(each, 0.02, eps=1e-3))
    return model, CombinedOptimizer([model.fused_optimizer, adam]), setup.device


def with_ids(batch, low, high, first=-1, rows=2 * kit.ROWS, bags=None):
    """Give a batch other ids: by default, padding and out-of-range ones too."""
    generator = torch.Generator().manual_seed(int(batch.tag) + 100 * kit.rank())
    size, options = len(batch.labels), {}
    if bags:
        inverse = torch.stack([torch.randint(n, (size,), generator=generator) for n in bags])
        strides = [[n] for n in bags]
        options = {"stride_per_key_per_rank": strides, "inverse_indices": (kit.KEYS, inverse)}
    count = sum(bags) if bags else size * len(kit.KEYS)
    lengths = torch.randint(low, high + 1, (count,), generator=generator, dtype=torch.int32)
    values = torch.randint(first, rows, (int(lengths.sum()),), generator=generator)
    batch.ids = KeyedJaggedTensor(kit.KEYS, values, lengths=lengths, **options)
    return batch


def varied(count=8, **options):
    return [with_ids(batch, 0, 5, **options) for batch in kit.make_batches(count)]


def variable(count=9):
    return [
        with_ids(batch, 0, 4, bags=[2 + (at + kit.rank()) % 3, 6, 1 + at % 2, 4])
        for at, batch in enumerate(kit.make_batches(count))
    ]


@contextlib.contextmanager
def within_hosts():
    """Yield places that split tables within two hosts, or one, for a model built in the block."""
    ranks = dist.get_world_size()
    local = max(ranks // 2, 1)
    places = {
        "a": sharding_plan.table_row_wise(ranks // local - 1),
        "b": sharding_plan.table_row_wise(0),
        "c": sharding_plan.grid_shard([ranks // local - 1]),
    }

    def plan_for(module, places, sharder, ranks, device):
        plan = sharding_plan.construct_module_sharding_plan(
            module, places, sharder, local, ranks, "cpu"
        )
        for table in plan.values():
            table.compute_kernel = "fused"
            for shard in table.sharding_spec.shards:  # The ranks may share one GPU.
                shard.placement._device = device
        return plan

    with (
        mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=str(local)),
        mock.patch.object(kit, "plan_for", plan_for),
        # TorchRec would reuse an earlier test's groups, which have been destroyed.
        mock.patch.multiple("torchrec.distributed.comm", _INTRA_PG=None, _CROSS_PG=None),
    ):
        yield places
