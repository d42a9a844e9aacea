"""One model under any layout, from the same weights, and what an exact update must equal."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from recsys_kernels import accelerate
from recsys_pipeline import TrainPipeline
from recsys_sharding import ModelParallel2D
from recsys_sharding._sync.syncer import Syncer
from testkit import training as kit


class Model(kit.Model):
    def embed(self, batch):
        pooled = self.bags(batch.ids)  # The order of its columns depends on the plan.
        return torch.cat([pooled[key] for key in "abc"], 1)


class WithSequence(kit.WithSequence, Model):
    pass


def unsharded(kind=Model):
    torch.manual_seed(0)
    model = kind()
    for module in model.children():
        if any(each.is_meta for each in module.parameters()):
            module.to_empty(device="cpu")
            for table in module.parameters():
                torch.nn.init.uniform_(table, -0.5, 0.5)
    return model


def build(setup, size=None, ours=True, kind=Model, places=None, fused=None, **options):
    """A plain loop over a 1D model, or with `size` over a 2D one."""
    module = kind()
    if precision := options.pop("precision", None):
        for table in (tables := module.bags.embedding_bag_configs()):
            table.data_type = precision
        module.bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    plan = kit.make_plan(module, size or dist.get_world_size(), setup.device, **(places or {}))
    options.update(device=setup.device, plan=plan, sharders=kit.make_sharders(**(fused or {})))
    if size:
        model = ModelParallel2D(module, sharding_group_size=size, **options)
    else:
        model = DistributedModelParallel(module, **options)
    if ours:
        accelerate(model)
    initial = unsharded(kind).state_dict()
    for name, value in model.state_dict().items():
        for part, region in _parts(value):
            part.detach().copy_(initial[name][region])
    if size:
        model.sync()
    return kit.PlainLoop(model, kit.dense_optimizer(model), setup.device)


def pipeline_of(loop, setup, **options):
    return TrainPipeline(loop.model, loop.optimizer, setup.device, **setup.options, **options)


def _parts(value):
    if not isinstance(value, ShardedTensor):
        return [(value, ...)]
    return [
        (shard.tensor, tuple(slice(o, o + n) for o, n in zip(m.shard_offsets, m.shard_sizes)))  # noqa: B905
        for shard in value.local_shards()
        for m in [shard.metadata]
    ]


def whole_state(model, with_optimizer=True):
    """Every tensor, gathered. It asserts that all copies of a part have the same bits."""
    with mock.patch.object(Syncer, "sync_differences"):  # It would average copies that differ.
        state = dict(model.state_dict())
    for name, of_table in model.fused_optimizer.state_dict()["state"].items():
        if with_optimizer:
            state |= {f"{name}.{key}": value for key, value in of_table.items()}
    own = [
        (name, value.size(), region, part.detach().cpu().clone())
        for name, value in state.items()
        for part, region in _parts(value)
    ]
    gathered, whole = [None] * dist.get_world_size(), {}
    dist.all_gather_object(gathered, own)
    for name, size, region, part in (each for parts in gathered for each in parts):
        known = whole.setdefault(name, torch.full(size, torch.nan, dtype=part.dtype))[region]
        assert known.isnan().all() or torch.equal(known, part), f"the copies of {name} differ"
        known.copy_(part)
    return whole


def assert_same_state(loop, reference, tolerance=2e-5):
    found, expected = whole_state(loop.model), whole_state(reference.model)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def joined(batches):
    parts = [batch.ids[key] for key in kit.KEYS for batch in batches]
    values, lengths = (
        torch.cat([p.values() for p in parts]),
        torch.cat([p.lengths() for p in parts]),
    )
    ids = KeyedJaggedTensor(kit.KEYS, values, lengths=lengths)
    dense, labels = (torch.cat([getattr(b, name) for b in batches]) for name in ("dense", "labels"))
    return kit.Batch(dense, ids, labels, batches[0].tag)


def in_groups(batches, size):
    return [joined(batches[first : first + size]) for first in range(0, len(batches), size)]


def of_all_ranks(batch):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, batch)
    return joined(gathered)
