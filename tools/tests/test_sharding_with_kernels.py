"""`accelerate` under 2D parallelism trains as FBGEMM's kernels do."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan, ShardingStrategy

import recsys_kernels
from recsys_sharding import ModelParallel2D, ReplicaSync, fused_params
from recsys_sharding._adapters.preparation import prepare_tables
from recsys_sharding._common.tables import walk
from testkit.ranks import Ranks, run_once
from testkit.stock import stock_collection

ROWS = {"whole": 901, "rows": 1203, "columns": 701}
WIDTH, BATCH = 16, 8


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [
            EmbeddingBagConfig(ROWS[name], WIDTH, name, feature_names=[name]) for name in ROWS
        ]
        self.bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.head = nn.Linear(WIDTH * len(ROWS), 1)

    def forward(self, batch):
        return (self.head(self.bags(batch).values()) - 1).square().mean()


def build(kind, stock, fully_sharded, optimizer):
    torch.manual_seed(dist.get_rank())
    module = Model()
    options = fused_params(optimizer=optimizer, learning_rate=0.1, eps=1e-3)
    sharder = EmbeddingBagCollectionSharder(fused_params=options)
    placements = {
        "whole": sharding_plan.table_wise(0, compute_kernel="fused"),
        "rows": sharding_plan.row_wise(compute_kernel="fused"),
        "columns": sharding_plan.column_wise(ranks=[0, 1], compute_kernel="fused"),
    }
    plan = sharding_plan.construct_module_sharding_plan(
        module.bags, placements, sharder, 2, 2, kind
    )
    shared = {
        "device": torch.device(kind, torch.cuda.current_device() if kind == "cuda" else None),
        "sharding_group_size": 2,
        "plan": ShardingPlan({"bags": plan}),
        "sharders": [sharder],
    }
    if not stock:
        return ModelParallel2D(module, average="weights", fully_sharded=fully_sharded, **shared)
    strategy = ShardingStrategy.FULLY_SHARDED if fully_sharded else ShardingStrategy.DEFAULT
    return stock_collection(module, sharding_strategy=strategy, **shared)


def make_batch(step, model):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    lengths = torch.randint(4, (len(ROWS), BATCH), generator=generator)
    # A few are out of range, but not for a stock model, in which they would train row 0.
    beyond = 50 * isinstance(model, ModelParallel2D)
    ids = [
        torch.randint(rows + beyond, (count,), generator=generator)
        for rows, count in zip(ROWS.values(), lengths.sum(1).tolist(), strict=True)
    ]
    return KeyedJaggedTensor(list(ROWS), torch.cat(ids), lengths=lengths.view(-1))


def train(model, syncs, evaluate):
    """Every loss, then this rank's weights and optimizer state. `syncs` are used in turn."""
    dense = torch.optim.SGD(model.module.head.parameters(), lr=0.1)
    results, stats = [], []
    for step, sync in enumerate([None, syncs[0], syncs[-1], None, syncs[-1]]):
        dense.zero_grad()
        loss = model(make_batch(step, model).to(model.device))
        loss.backward()
        dense.step()
        results.append(loss)
        if sync:
            stats.append(sync())
        if sync and evaluate:
            with torch.no_grad():
                results.append(model.eval()(make_batch(9, model).to(model.device)))
            model.train()
    for lookup in model.module.bags._lookups:
        for tbe in (wrapper.emb_module for wrapper in lookup._emb_modules):
            results += tbe.split_embedding_weights()
            results += [state for states in tbe.split_optimizer_states() for state in states]
    return [result.detach().cpu() for result in results], stats[-1]


def compare(kind, cases):
    for stock, fully_sharded, optimizer in cases:
        plain, fast = (build(kind, stock, fully_sharded, optimizer) for _ in range(2))
        report = recsys_kernels.accelerate(fast)
        assert {"rows", "columns"} <= set(report.switched)
        assert not report.skipped
        evaluate = not (stock and fully_sharded)  # that leaves a reduce-scatter pending
        expected, _ = train(plain, [plain.sync], evaluate)
        syncs = [fast.sync, ReplicaSync(fast).sync] if stock else [fast.sync]
        found, stats = train(fast, syncs, evaluate)
        case = f"{stock=} {fully_sharded=} {optimizer}"
        torch.testing.assert_close(
            found, expected, rtol=1e-4, atol=1e-5, msg=lambda text, case=case: f"{case}: {text}"
        )
        if not (stock and fully_sharded):  # its all-gather counts as a write to every row
            assert stats.rows > 0, case
            assert stats.dense_tables == 0, case


ROWWISE = "exact_rowwise_adagrad"


@pytest.fixture(scope="module")
def gloo():
    with Ranks("cpu", 4, timeout=240) as ranks:
        yield ranks


def test_both_models_on_gloo(gloo):
    cases = [(False, False, ROWWISE), (False, True, ROWWISE), (True, False, ROWWISE)]
    gloo.run(compare, cases)


def patches(model, with_tbes=True):
    """Each module's class, hooks and replaced methods."""
    return [
        (
            type(module),
            [*module._forward_pre_hooks.values(), *module._forward_hooks.values()],
            {name: value for name, value in vars(module).items() if callable(value)},
        )
        for module, _, _ in walk(model)
        if with_tbes or not hasattr(module, "split_optimizer_states")
    ]


def patched_once(kind):
    ours = build(kind, False, False, ROWWISE)
    before = patches(ours, with_tbes=False)
    recsys_kernels.accelerate(ours)
    assert patches(ours, with_tbes=False) == before

    # ModelParallel2D takes no sharded model, so the other order calls its patching directly.
    stock = build(kind, True, False, ROWWISE)
    before = patches(stock, with_tbes=False)
    recsys_kernels.accelerate(stock)
    assert patches(stock, with_tbes=False) != before
    for model in (ours, stock):
        before = patches(model)
        prepare_tables(model.module, frozen=set())
        recsys_kernels.accelerate(model)
        assert patches(model) == before


def test_the_two_packages_patch_a_model_once_in_any_order(gloo):
    gloo.run(patched_once)


@pytest.mark.gpu
def test_model_parallel_2d_on_nccl():
    cases = [(False, False, ROWWISE), (False, True, ROWWISE), (False, True, "adam")]
    run_once("cuda", 4, compare, cases)


@pytest.mark.gpu
def test_stock_dmp_collection_on_nccl():
    cases = [(True, False, ROWWISE), (True, True, ROWWISE)]
    run_once("cuda", 4, compare, cases)
