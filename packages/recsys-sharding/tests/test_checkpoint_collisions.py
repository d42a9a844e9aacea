"""Each raw id of a managed-collision table keeps its vector and momentum when the shards change."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as FusedTables,
)
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from recsys_sharding import load_checkpoint, save_checkpoint

from . import kit

WEIGHT = "tables._embedding_module.embedding_bags.t.weight"
# A quarter of them lie beyond the input's size, where TorchRec sends ids to ranks by another rule.
IDS = torch.randint(2**62 // 3 * 4, (40,), generator=torch.Generator().manual_seed(0))


def unsharded(rows, device="cpu"):
    device = torch.device(device)
    configs = [EmbeddingBagConfig(rows, 4, "t", feature_names=["a"])]
    ids = mc_modules.MCHManagedCollisionModule(
        rows, device, mc_modules.DistanceLFU_EvictionPolicy(), 1, input_hash_size=2**62
    )
    tables = ManagedCollisionEmbeddingBagCollection(
        EmbeddingBagCollection(configs, device=device),
        mc_modules.ManagedCollisionCollection({"t": ids}, configs),
    )
    return torch.nn.ModuleDict({"tables": tables})


def sharded(kind, rows):
    torch.manual_seed(rows + dist.get_rank())
    module, size = unsharded(rows, "meta"), dist.get_world_size()
    sharder = ManagedCollisionEmbeddingBagCollectionSharder(kit.make_sharders()[0])
    per_host = torch.cuda.device_count() if kind == "cuda" else size
    plan = sharding_plan.construct_module_sharding_plan(
        module.tables, {"t": sharding_plan.row_wise()}, sharder, per_host, size, kind
    )
    plan["t"].compute_kernel = "fused"
    return DistributedModelParallel(
        module, device=kit.my_device(kind), sharders=[sharder], plan=ShardingPlan({"tables": plan})
    )


def vectors(module, ids=IDS):
    batch = KeyedJaggedTensor(["a"], ids, lengths=torch.ones_like(ids))
    # FBGEMM cannot reset the momentum of a new id's row on a CPU.
    with mock.patch.object(FusedTables, "reset_embedding_weight_momentum"):
        return module.tables(batch.to(getattr(module.tables, "_device", "cpu")))[0]["a"]


def train(model):
    """The same step on any number of ranks, since TorchRec averages their gradients."""
    vectors(model.train().module).sin().sum().backward()
    return vectors(model.eval().module).detach().cpu()


def first_day(kind, path):
    model = sharded(kind, 100)
    saved = train(model)
    save_checkpoint(model, path)
    return saved, train(model)


def next_day(kind, path, rows, again=None):
    model = sharded(kind, rows)
    report = load_checkpoint(model, path, strict=rows == 100)
    assert (report.evicted, report.mismatched, report.state_left) == ({}, {}, {})
    loaded = vectors(model.eval().module).detach().cpu()
    if again:
        save_checkpoint(model, again)
    return loaded, train(model)


def test_on_other_ranks_and_with_more_rows(ranks, three, tmp_path):
    expected = three.run(first_day, tmp_path / "3")[0]
    assert len(expected[0].unique(dim=0)) == len(IDS)
    for world, arguments in [
        (ranks, (tmp_path / "3", 100, tmp_path / "4")),
        (three, (tmp_path / "4", 100)),
        (ranks, (tmp_path / "4", 150)),
    ]:
        torch.testing.assert_close(world.run(next_day, *arguments)[0], expected)
    load_checkpoint(plain := unsharded(100), tmp_path / "4")
    assert torch.equal(vectors(plain.eval()), expected[0])
    report = load_checkpoint(plain := unsharded(150), tmp_path / "4", strict=False)
    assert report.grown[WEIGHT] == (100, 150)
    assert torch.equal(vectors(plain.eval()), expected[0])


def crowded(kind, path):
    """These ids fill two of three shards, and all belong to two of four."""
    model = sharded(kind, 24)
    ids = torch.cat([torch.arange(1, 8), 2**62 // 3 + torch.arange(1, 8)])
    if dist.get_world_size() == 3:
        vectors(model.module, torch.cat([ids, ids[:5], ids[7:12]]))
        save_checkpoint(model, path)
    else:
        before = kit.whole_tensors(model.state_dict())
        with pytest.raises(ValueError, match="has rows for 5 ids, but now gets 7"):
            load_checkpoint(model, path)
        torch.testing.assert_close(kit.whole_tensors(model.state_dict()), before)
        assert load_checkpoint(model, path, strict=False).evicted == {WEIGHT: 4}
    return vectors(model.eval().module, torch.cat([ids[:5], ids[7:12]])).detach()


def test_ids_without_a_row_are_refused_or_the_least_used_are_evicted(gloo, three, tmp_path):
    assert torch.equal(three.run(crowded, tmp_path)[0], gloo.run(crowded, tmp_path)[0])
    smaller = unsharded(20)
    before = {name: value.clone() for name, value in smaller.state_dict().items()}
    with pytest.raises(ValueError, match="nothing in the checkpoint fits"):
        load_checkpoint(smaller, tmp_path, strict=False)
    torch.testing.assert_close(smaller.state_dict(), before)
