"""`accelerate` on tables with the dense compute kernel, on two ranks, against torch's lookups."""

import sys

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import BoundsCheckMode
from torch import nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as plans
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from recsys_kernels import accelerate
from recsys_kernels._common import contracts
from recsys_kernels._common.tables import find_table_groups
from recsys_sharding import ModelParallel2D
from testkit.ranks import KINDS, Ranks, each_scenario, scenarios_in
from testkit.training import plan_for

ROWS, RATE = 11, 0.05
WIDTHS = {"sum": 8, "mean": 5, "sequence": 8}
TABLES = {"a": "sum", "b": "sum", "c": "mean", "d": "sequence"}  # By feature.


class Model(nn.Module):
    def __init__(self):
        super().__init__()

        def config(kind, name, **options):
            features = [feature for feature, table in TABLES.items() if table == name]
            return kind(ROWS, WIDTHS[name], name, feature_names=features, **options)

        bags = [
            config(EmbeddingBagConfig, n, pooling=PoolingType[n.upper()]) for n in ("sum", "mean")
        ]
        self.bags = EmbeddingBagCollection(bags, True, torch.device("meta"))
        self.rows = EmbeddingCollection([config(EmbeddingConfig, "sequence")], torch.device("meta"))

    def forward(self, pooled, sequences):
        outputs = self.bags(pooled).values(), self.rows(sequences)["d"].values()
        return sum(output.sin().sum() for output in outputs)


def start():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(ROWS, width, generator=generator) for name, width in WIDTHS.items()}


def shard(kind, wrapper=DistributedModelParallel, places=(), fused_params=None, **options):
    device = torch.device(kind, torch.cuda.current_device() if kind == "cuda" else None)
    model, places = Model(), dict.fromkeys(WIDTHS, plans.data_parallel()) | dict(places)
    sharders = [EmbeddingBagCollectionSharder(fused_params), EmbeddingCollectionSharder()]
    sequences = {"sequence": places.pop("sequence")}
    plan = {
        "bags": plan_for(model.bags, places, sharders[0], 2, device),
        "rows": plan_for(model.rows, sequences, sharders[1], 2, device),
    }
    model = wrapper(model, device=device, plan=ShardingPlan(plan), sharders=sharders, **options)
    state = model.state_dict()
    model.load_state_dict({key: start()[key.split(".")[-2]].to(device) for key in state})
    return model


def make_bags(step, rank):
    """Each feature's three bags of (ids, weights), with padding and out-of-range ids."""
    generator = torch.Generator().manual_seed(2 * step + rank)
    lengths = [0, 0, 0] if (step, rank) == (1, 1) else [4, 0, 2]

    def bag(length):
        ids = torch.randint(-2, ROWS + 1, (length,), generator=generator)
        return ids, torch.rand(length, generator=generator)

    return {feature: list(map(bag, lengths)) for feature in TABLES}


def as_batch(bags, keys, variable=False):
    ids, weights = zip(*(bag for key in keys for bag in bags[key]), strict=True)
    options = {"lengths": torch.tensor(list(map(len, ids)))}
    if variable:
        options["stride_per_key_per_rank"] = [[3]] * len(keys)
        options["inverse_indices"] = keys, torch.arange(3).repeat(len(keys), 1)
    return KeyedJaggedTensor(keys, torch.cat(ids), torch.cat(weights), **options)


def plain_loss(tables, bags):
    loss = 0
    for feature, name in TABLES.items():
        for ids, weights in bags[feature]:
            rows = tables[name][ids % ROWS] * ((ids >= 0) & (ids < ROWS))[:, None]
            if name != "sequence":
                rows = weights.double() @ rows / (max(len(ids), 1) if name == "mean" else 1)
            loss = loss + rows.sin().sum()
    return loss


def train_and_compare(model, variable=False, frozen=()):
    report = accelerate(model)
    assert (set(report.switched), report.skipped) == (set(WIDTHS), {})
    assert accelerate(model) == report
    assert all(contracts.is_replayable(group.tbe) for group in find_table_groups(model))
    weights = {key.split(".")[-2]: weight for key, weight in model.named_parameters()}
    tables = {name: table.double().requires_grad_() for name, table in start().items()}
    optimizers = [torch.optim.SGD(each.values(), RATE) for each in (weights, tables)]
    for name in frozen:
        weights[name].requires_grad_(False)
        tables[name].requires_grad_(False)
    for step in range(3):
        bags = make_bags(step, dist.get_rank())
        batches = as_batch(bags, ["a", "b", "c"], variable), as_batch(bags, ["d"])
        loss = model(*(batch.to(model.device) for batch in batches))
        loss.backward()
        expected = [plain_loss(tables, make_bags(step, rank)) for rank in range(2)]
        (sum(expected) / 2).backward()
        assert loss.item() == pytest.approx(expected[dist.get_rank()].item(), abs=1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for key, found in model.state_dict().items():
        table = tables[key.split(".")[-2]].detach().float()
        if hasattr(found, "local_shards"):
            (own,) = found.local_shards()
            found, table = own.tensor, table[own.metadata.shard_offsets[0] :][: len(own.tensor)]
        torch.testing.assert_close(found.cpu(), table)


def check_ddp_averages_the_gradients_of_data_parallel_tables(kind):
    train_and_compare(shard(kind))


def check_variable_batches_and_a_frozen_table(kind):
    # TorchRec 1.6 cannot merge the variable batches of two data-parallel TBEs.
    places = {"mean": plans.row_wise(compute_kernel="dense")}
    train_and_compare(shard(kind, places=places), variable=True)
    train_and_compare(shard(kind), frozen=["sum"])


def check_tables_that_recsys_sharding_has_patched(kind):
    train_and_compare(shard(kind, ModelParallel2D, sharding_group_size=2))


def check_tables_that_are_split_by_rows(kind):
    places = dict.fromkeys(("sum", "mean"), plans.row_wise(compute_kernel="dense"))
    train_and_compare(shard(kind, places=places))


def check_the_sharders_bounds_check_mode_applies(kind):
    model = shard(kind, fused_params={"bounds_check_mode": BoundsCheckMode.IGNORE})
    accelerate(model)
    modes = {g.table_names[0]: g.tbe._engine.options.bounds_check for g in find_table_groups(model)}
    assert modes == {"sum": "ignore", "mean": "ignore", "sequence": "warning"}


@pytest.fixture(scope="module", params=KINDS)
def ranks(request):
    with Ranks(request.param, 2) as started:
        yield started


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_on_two_ranks(ranks, scenario):
    ranks.run(scenario)
