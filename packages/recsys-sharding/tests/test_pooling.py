"""Means and weights give what the unsharded model gives, under every plan."""

import sys

import pytest
import torch
import torch.distributed as dist
import torchrec
from torchrec import PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_modules
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from recsys_kernels import accelerate
from testkit.ranks import each_scenario, scenarios_in

from . import table_kit as tk

BAGS = [[3, 200, -1], [], [120], [7, 7]]
WEIGHTS = torch.tensor([3.0, 5, 2, 0, 4, -4])


def assert_close(found, wanted):
    torch.testing.assert_close(found.detach().cpu(), wanted.float(), rtol=1e-5, atol=1e-5)


def check_weighted_means_under_every_placement(kind):
    names = ["whole", "rows", "columns", "host", "grid", "copies"]
    trained = tk.START.double().requires_grad_()
    tk.expected(BAGS, "MEAN", WEIGHTS, tk.GRID_WIDTH, trained).sum().backward()
    for fast in (False, True):
        model = tk.shard(kind, tk.Tables(names, "MEAN", weighted=True), group=4, fast=fast)
        for rows in tk.step(model, BAGS, weights=WEIGHTS).values():
            assert_close(rows.float(), tk.expected(BAGS, "MEAN", WEIGHTS, rows.shape[1]))
        tables = tk.tables_of(model)
        for name in names[:-1]:
            assert_close(tables[name], (trained - 0.1 * trained.grad)[:, : tables[name].shape[1]])


def check_means_beside_sums_that_read_the_same_feature(kind):
    poolings = {"whole": "SUM", "whole2": "MEAN", "rows": "MEAN", "rows2": "SUM", "columns": "SUM"}
    for names, wrapper in (([*poolings], "ours"), ([*poolings][:-1], "stock 2d")):
        module = tk.Tables(names)
        for table in module.tables.embedding_bag_configs():
            table.feature_names, table.pooling = ["f"], PoolingType[poolings[table.name]]
        model = tk.shard(kind, module, wrapper, fast=wrapper != "ours")
        # The collection is not weighted, so it ignores the weights.
        found = model.module.tables(tk.batch_of(["other", "f"], BAGS, WEIGHTS).to(model.device))
        for name in names:
            assert_close(found[f"f@{name}"], tk.expected(BAGS, poolings[name]))


def check_means_in_a_variable_batch(kind):
    model = tk.shard(kind, tk.Tables(["whole", "rows", "rows2"], "MEAN"), fast=True)
    bags = {"rows2": BAGS[2:], "whole": BAGS[:1], "rows": BAGS}
    picks = {"rows": [3, 0, 1, 2, 0], "rows2": [1, 0, 0, 1, 1], "whole": [0] * 5}
    flat = [bag for each in bags.values() for bag in each]
    batch = torchrec.KeyedJaggedTensor(
        [*bags],
        torch.tensor([row for bag in flat for row in bag]),
        lengths=torch.tensor([len(bag) for bag in flat]),
        stride_per_key_per_rank=[[len(each)] for each in bags.values()],
        inverse_indices=([*picks], torch.tensor([*picks.values()])),
    )
    reordered = batch.permute([2, 0, 1])
    reordered._inverse_indices = [*picks][::-1], torch.tensor([*picks.values()][::-1])
    for each in (batch, reordered):
        for name, rows in model(each.to(model.device)).items():
            assert_close(rows, tk.expected(bags[name], "MEAN")[picks[name]])


def check_a_later_batch_may_have_its_keys_in_another_order(kind):
    model = tk.shard(kind, tk.Tables(["whole", "rows"], "MEAN"), fast=True)
    bags = {"whole": BAGS[:2], "unread": BAGS[1:3], "rows": BAGS[2:]}

    def batch_of(keys):
        flat = [bag for key in keys for bag in bags[key]]
        ids, lengths = [row for bag in flat for row in bag], [*map(len, flat)]
        batch = torchrec.KeyedJaggedTensor(keys, torch.tensor(ids), lengths=torch.tensor(lengths))
        return batch.to(model.device)

    for keys in ([*bags], [*bags][::-1], ["rows", "whole"]):
        for name, rows in model(batch_of(keys)).items():
            assert_close(rows, tk.expected(bags[name], "MEAN"))
    with pytest.raises(KeyError, match=r"lacks the features .'rows'."):
        model(batch_of(["whole", "unread"]))


def accelerated(module, sharder, places):
    """A plain `DistributedModelParallel` on the CPU, whose tables all hold `tk.START`."""
    plan = construct_module_sharding_plan(module, places, sharder, 4, 4, "cpu")
    model = DistributedModelParallel(
        torch.nn.Sequential(module),
        device=torch.device("cpu"),
        plan=ShardingPlan({"0": plan}),
        sharders=[sharder],
    )
    state = model.state_dict()
    tables = {key: tk.START[:, : tk.WIDTH] for key in state if ".embedding_bags." in key}
    model.load_state_dict(state | tables)
    accelerate(model)
    return model


def feature_processors(_kind):
    bags = [[3, 200, 9], [], [120]]
    for name in ("copies", "rows"):
        weighing = PositionWeightedModuleCollection({name: 3})
        collection = tk.Tables([name], "MEAN", weighted=True).tables
        module = FeatureProcessedEmbeddingBagCollection(collection, weighing)
        sharder = FeatureProcessedEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder())
        model = accelerated(module, sharder, {name: tk.PLACEMENTS[name]})
        (by_position,) = weighing.parameters()
        by_position.data.copy_(WEIGHTS[:3])
        plain = WEIGHTS[:3].clone().requires_grad_()
        wanted = tk.expected(bags, "MEAN", plain[[0, 1, 2, 0]])
        found = model(tk.batch_of([name], bags))[name]
        assert_close(found, wanted.detach())
        found.sum().backward()
        wanted.sum().backward()
        dist.all_reduce(by_position.grad, dist.ReduceOp.AVG)  # DDP misses a lazy output.
        assert_close(by_position.grad, plain.grad)


def managed_collisions(_kind):
    collection = tk.Tables(["rows"], "MEAN").tables
    policy, meta = mc_modules.DistanceLFU_EvictionPolicy(), torch.device("meta")
    remapper = mc_modules.MCHManagedCollisionModule(tk.ROWS, meta, policy, 1000, 2**62)
    configs = collection.embedding_bag_configs()
    remappers = mc_modules.ManagedCollisionCollection({"rows": remapper}, configs)
    module = ManagedCollisionEmbeddingBagCollection(collection, remappers)
    sharder = ManagedCollisionEmbeddingBagCollectionSharder()
    model = accelerated(module, sharder, {"rows": tk.PLACEMENTS["rows"]}).eval()
    # An id that is not known yet has the last row of its shard.
    found, _ = model(tk.batch_of(["rows"], [[10**9, 2**62 - 5], []], torch.tensor([3.0, 4])))
    assert_close(found["rows"], tk.expected([[50, tk.ROWS - 1], []], "MEAN"))


@each_scenario([feature_processors, managed_collisions])
def test_modules_around_a_collection(gloo, scenario):
    gloo.run(scenario)


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(scenario)
