"""Dynamic tables in sharded models: plans, CUDA graphs, replicas, checkpoints and statistics."""

import copy
import functools
import gc
import itertools
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder

import recsys_kernels
from recsys_kernels import DynamicIds
from recsys_monitoring import StatsReporterConfig
from recsys_pipeline import TrainPipeline
from recsys_sharding import (
    CheckpointManager,
    Publisher,
    apply_updates,
    load_checkpoint,
    save_checkpoint,
)
from recsys_sharding._checkpoint.files import chains, shards
from testkit import lookup_models as nets
from testkit import training as kit
from testkit.lookup_models import FUSED, PARAMS
from testkit.ranks import each_scenario, ranks_fixture, scenarios_in

WORLDS = [("cpu", 2), *(pytest.param(("cuda", n), marks=pytest.mark.gpu) for n in (1, 2, 4))]
BAGS, SEQUENCES = EmbeddingBagCollectionSharder(PARAMS), EmbeddingCollectionSharder(PARAMS)
KINDS = (nets.bags, BAGS), (nets.sequences, SEQUENCES)
# With the numbers that row-wise sharding makes of -1 on 2 and 4 ranks, and of its stand-ins.
RAW = [0, -2, 2**63 - 1, -(2**63), 2**62 - 1, 2**40, 2**41 + 1, 2**32]
RAW += [(number * 0x9E3779B97F4A7C15) % 2**64 - 2**63 for number in range(1, 2000)]
RAW = torch.tensor([*RAW, -1])
ROWS, COLUMNS = sharding_plan.row_wise(**FUSED), sharding_plan.column_wise
WHOLE = sharding_plan.table_wise(0, **FUSED)


def uneven(*arguments):
    ranks = dist.get_world_size()
    sizes = [40, *[24 // (ranks - 1)] * (ranks - 1)] if ranks > 1 else [kit.ROWS]
    plan = ROWS(*arguments)
    for at, shard in enumerate(plan.sharding_spec.shards):
        shard.shard_offsets[0], shard.shard_sizes[0] = sum(sizes[:at]), sizes[at]
    return plan


def plans():
    ranks = dist.get_world_size()
    return [
        {"a": ROWS, "b": COLUMNS([0, ranks - 1], **FUSED), "c": ROWS},
        {"a": WHOLE, "b": uneven, "c": WHOLE},
    ]


def wide(rows):
    return functools.partial(nets.bags, rows=rows)


def build(setup, places, tables=nets.bags, sharder=BAGS, dynamic=None, **options):
    model, optimizer, device = nets.build(setup, tables, sharder, places, **options)
    recsys_kernels.accelerate(model, dynamic_ids=dict.fromkeys("ab", dynamic or DynamicIds()))
    return model, optimizer, device


def with_raw_ids(batch):
    """Return a batch whose keys have raw ids for their numbers, except the static "c"."""
    ids = batch.ids
    is_static = torch.tensor([key == "c" for key in ids.keys()])  # noqa: SIM118
    is_static = is_static.repeat_interleave(torch.tensor(ids.length_per_key()))
    values = ids.values().where(is_static, RAW[ids.values()])
    strides = ids.stride_per_key_per_rank() if ids.variable_stride_per_key() else None
    options = {"stride_per_key_per_rank": strides, "inverse_indices": ids.inverse_indices_or_none()}
    ids = KeyedJaggedTensor(ids.keys(), values, lengths=ids.lengths(), **options)
    return kit.Batch(batch.dense, ids, batch.labels, batch.tag)


def raw_batches(count=8, rows=300, **options):
    return [*map(with_raw_ids, nets.varied(count, rows=rows, **options))]


def every_id(count, keys=kit.KEYS):
    """Return a batch with one sample for each of the first raw ids."""
    numbers = torch.cat([torch.arange(count) % (kit.ROWS if key == "c" else count) for key in keys])
    ids = KeyedJaggedTensor(keys, numbers, lengths=torch.ones(len(numbers)).int())
    return with_raw_ids(
        kit.Batch(torch.zeros(count, kit.DENSE), ids, torch.zeros(count), torch.zeros(1))
    )


def vectors(model, device, count=300):
    """Return what "a" and "b" give for the first raw ids, as `[2, count, width]`."""
    with torch.no_grad():
        found = getattr(model, "module", model).tables(every_id(count).ids.to(device))
        rows = [found[key] for key in "ab"]
        return torch.stack(
            [each.values() if hasattr(each, "lengths") else each + 0 for each in rows]
        )


def ids_by_shard(model):
    return {
        key: ids.cpu().clone() for key, ids in model.state_dict().items() if key.endswith(".ids")
    }


def check_every_plan_trains_as_static_tables_do_on_the_ids_numbers(setup):
    for (tables, sharder), places in itertools.product(KINDS, plans()):
        assert_trains_as_static_tables_do(setup, places, tables, sharder)


def check_tables_split_within_hosts(setup):
    with nets.within_hosts() as places:
        assert_trains_as_static_tables_do(setup, places | {"b": places["c"]}, nets.bags, BAGS)


def assert_trains_as_static_tables_do(setup, places, tables, sharder, known=12):
    # A step without an update shows the new rows, which the static tables then start from.
    start = build(setup, dict.fromkeys("abc", WHOLE), tables, sharder)[0]
    start(every_id(known).to(setup.device))
    first_rows = vectors(start, setup.device, known)
    assert first_rows.abs().max() <= kit.ROWS**-0.5
    assert len(first_rows.flatten(0, 1).unique(dim=0)) == 2 * known
    ours = kit.PlainLoop(*build(setup, places, tables, sharder))
    static = kit.PlainLoop(*nets.build(setup, tables, sharder, places))
    for name, rows in zip("ab", first_rows, strict=True):
        (weight,) = (v for k, v in static.model.state_dict().items() if f".{name}." in k)
        for shard in weight.local_shards():
            row, column = shard.metadata.shard_offsets
            own = rows[row:, column:][: len(shard.tensor), : shard.tensor.shape[1]]
            shard.tensor[: len(own)] = own
    batches = nets.varied(4, rows=known)
    torch.testing.assert_close(ours.train(map(with_raw_ids, batches)), static.train(batches))


def check_sequential_and_strided_ids_spread_evenly(setup):
    for stride in (1, dist.get_world_size(), 2**32):
        model, batch = build(setup, plans()[0], wide(8000))[0], every_id(2000)
        batch.ids = kit.with_values(batch.ids, torch.arange(2000).repeat(4) * stride)
        model(batch.to(setup.device))
        (own,) = (ids for key, ids in ids_by_shard(model).items() if ".a." in key)
        assert int((own != -1).sum()) == pytest.approx(2000 / dist.get_world_size(), rel=0.15)


def compare(setup, *model, batches, accumulate=1, **options):
    """Train with CUDA graphs and without, on ids that keep evicting each other."""
    built = [build(setup, *model, **options) for _ in range(2)]
    ours, eager = (
        TrainPipeline(*each, cuda_graphs=graphs, accumulate=accumulate)
        for each, graphs in zip(built, (True, False), strict=True)
    )
    close = {"rtol": 2e-5, "atol": 2e-5}
    torch.testing.assert_close(list(ours.train(batches)), list(eager.train(batches)), **close)
    report = ours.report()
    assert (report.why_no_graph, set(report.outside_graph) - {"optimizer"}) == (None, set()), report
    torch.testing.assert_close(*(ids_by_shard(each[0]) for each in built))
    torch.testing.assert_close(
        *(list(each.evaluate(batches[:5])) for each in (ours, eager)), **close
    )
    return built[0][0]


def check_cuda_graphs_hold_the_maps(setup):
    every_option = DynamicIds(eviction="lfu", admit_after=2, expire_after=4)
    compare(setup, plans()[0], batches=raw_batches(10), accumulate=3)
    compare(
        setup, plans()[1], nets.sequences, SEQUENCES, every_option, batches=raw_batches(rows=90)
    )
    # Gloo cannot sum split rows for batches of unequal size.
    places = plans()[0] | ({"a": WHOLE, "c": WHOLE} if setup.device.type == "cpu" else {})
    compare(setup, places, batches=[*map(with_raw_ids, nets.variable())])


def check_index_dedup_leaves_raw_ids_alone(setup):
    deduping = EmbeddingCollectionSharder(PARAMS, use_index_dedup=True)
    ours, plain = (build(setup, plans()[0], nets.sequences, each) for each in (deduping, SEQUENCES))
    torch.testing.assert_close(
        *(kit.PlainLoop(*each).train(raw_batches(2)) for each in (ours, plain))
    )


def check_replicas_keep_equal_maps(setup):
    if (ranks := dist.get_world_size()) == 1:
        return
    places = dict.fromkeys("abc", ROWS)
    for options in ({}, {"average": "weights", "sync_every": 2}):
        model = compare(setup, places, batches=raw_batches(), group_size=ranks // 2, **options)
        own, all_maps = ids_by_shard(model), [None] * ranks
        dist.all_gather_object(all_maps, own)
        torch.testing.assert_close(
            [each for each in all_maps if each.keys() == own.keys()], [own] * 2
        )
        dist.broadcast(first := (found := vectors(model, setup.device)).clone(), 0)
        assert torch.equal(found, first)
    roomy = [build(setup, places, wide(999), group_size=size) for size in (ranks // 2, None)]
    batches = raw_batches(4, first=0)
    for batch in batches:  # The static table starts from other values under each layout.
        batch.ids.values()[: batch.ids.length_per_key()[0]] = -1
    torch.testing.assert_close(*(list(TrainPipeline(*each).train(batches)) for each in roomy))


def check_a_dropped_forward_keeps_no_rows_until_garbage_is_collected(setup):
    later = every_id(200)
    later.ids = kit.with_values(later.ids, later.ids.values().abs() % 2**40 + 2**50)

    def assert_replaces_all_ids(model):
        ids = every_id(200).ids.to(setup.device)
        model.module.tables(ids)  # Never waited for.
        model(every_id(200).to(setup.device))
        before = ids_by_shard(model)
        model(later.to(setup.device))[0].backward()
        assert all((ids != before[key]).all() for key, ids in ids_by_shard(model).items())

    gc.disable()
    try:
        for (tables, sharder), places in itertools.product(KINDS, plans()):
            assert_replaces_all_ids(build(setup, places, tables, sharder)[0])
        with nets.within_hosts() as places:
            assert_replaces_all_ids(build(setup, places | {"b": places["c"]})[0])
    finally:
        gc.enable()


def check_frozen_tables_keep_their_ids(setup):
    loop = kit.PlainLoop(*build(setup, dict.fromkeys("abc", ROWS)))
    loop.train(raw_batches(1))
    loop.model.module.tables.embedding_bags["a"].weight.requires_grad_(False)
    before = vectors(loop.model, setup.device)
    loop.train(raw_batches(3))
    assert (vectors(loop.model, setup.device) == before).flatten(1).all(1).tolist() == [True, False]


def check_statistics_count_what_came_and_went(setup):
    events = []
    config = StatsReporterConfig(1, [events.append])
    sharder = EmbeddingBagCollectionSharder(PARAMS | {"stats_reporter_config": config})
    model = build(setup, dict.fromkeys("abc", WHOLE), sharder=sharder)[0]
    later = every_id(100)
    later.ids = kit.with_values(later.ids, later.ids.values().roll(-30) + 2**50)
    for batch in (every_id(16), later):
        model(batch.to(setup.device))[0].backward()
    config.flush()
    found = {(e.step, e.name[4:]): e.value for e in events if e.tables == ("a",)}
    names = "fill", "inserted_ids", "evicted_ids", "turned_away_ids", "out_of_range_ids"
    if kit.rank() == 0:
        assert [found[1, name] for name in names] == [0.25, 16, 0, 0, 0]
        assert [found[2, name] for name in names] == [1, 64, 16, 36 * dist.get_world_size(), 0]


def check_what_cannot_be_dynamic_says_why(setup):
    places = {"a": sharding_plan.data_parallel(), "b": WHOLE, "c": ROWS}
    model = nets.build(setup, nets.bags, BAGS, places)[0]
    for table, error in (("a", "its plan is data_parallel"), ("d", "names the table 'd'")):
        with pytest.raises(ValueError, match=error):
            recsys_kernels.accelerate(model, dynamic_ids={table: DynamicIds()})
    for _ in range(2):
        recsys_kernels.accelerate(model, dynamic_ids={"c": DynamicIds()})
    with pytest.raises(ValueError, match="dynamic already"):
        recsys_kernels.accelerate(model, dynamic_ids={"c": DynamicIds(seed=1)})
    with pytest.raises(ValueError, match="shard the model first"):
        recsys_kernels.accelerate(nets.bags(), dynamic_ids={"c": DynamicIds()})


def check_a_bare_module_in_the_pipeline(setup):
    class Bare(torch.nn.Module):
        def __init__(self):
            super().__init__()
            options = {"device": setup.device, "dynamic_ids": {0: DynamicIds(expire_after=3)}}
            self.tables = recsys_kernels.TableBatchedEmbeddingBags([(20, 4)], **options)

        def forward(self, ids):
            loss = self.tables(ids, torch.arange(len(ids) + 1, device=ids.device)).square().sum()
            return loss, loss.detach()

    batches = list(RAW[torch.randint(60, (9, 8), generator=torch.manual_seed(0))])
    models, losses = [Bare(), Bare()], []
    for model, graphs in zip(models, (True, False), strict=True):
        losses.append(
            list(TrainPipeline(model, None, setup.device, cuda_graphs=graphs).train(batches))
        )
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(model.state_dict() for model in models))


def full_and_saved(setup, folder, places, dynamic=None):
    """Train until every row has an id, save, and return the loop."""
    loop = kit.PlainLoop(*build(setup, places, dynamic=dynamic))
    loop.train(raw_batches(20 if dynamic is None else 4))
    save_checkpoint(loop.model, folder, optimizer=loop.optimizer)
    return loop


def resumes_bit_for_bit(setup, folder):
    every_option = DynamicIds(eviction="lfu", admit_after=2, expire_after=5)
    first = full_and_saved(setup, folder, plans()[0], every_option)
    second = kit.PlainLoop(*build(setup, plans()[0], dynamic=every_option))
    second.train(raw_batches(2, rows=999))
    assert not load_checkpoint(second.model, folder, optimizer=second.optimizer).grown
    batches, exact = raw_batches(9)[4:], {"rtol": 0, "atol": 0}
    torch.testing.assert_close(second.train(batches), first.train(batches), **exact)
    torch.testing.assert_close(ids_by_shard(second.model), ids_by_shard(first.model))


def loads_under_any_plan(setup, folder):
    places, ranks = plans(), dist.get_world_size()
    first = full_and_saved(setup, folder, places[0] | {"a": WHOLE, "b": ROWS})
    assert all((ids != -1).all() for ids in ids_by_shard(first.model).values())
    expected = vectors(first.model, setup.device)
    # One more step on the ids that both have tells whether the optimizer's state moved with them.
    step = every_id(300)
    known = torch.ones(4, 300, dtype=torch.bool)
    known[[kit.KEYS.index(key) for key in "ab"]] = expected.any(2).cpu()
    step.ids = kit.with_values(step.ids, step.ids.values().where(known.flatten(), -1))
    first.train([step])
    stepped = vectors(first.model, setup.device)
    for own, options in (
        (dict.fromkeys("abc", ROWS), {}),
        (places[1] | {"a": ROWS}, {}),
        (dict.fromkeys("abc", ROWS), {"group_size": max(ranks // 2, 1)}),
    ):
        loop = kit.PlainLoop(*build(setup, own, **options))
        load_checkpoint(loop.model, folder, optimizer=loop.optimizer)
        assert torch.equal(vectors(loop.model, setup.device), expected)
        loop.train([step], after_step=getattr(loop.model, "maybe_sync", None))
        torch.testing.assert_close(vectors(loop.model, setup.device), stepped)
    model = build(setup, places[0] | {"a": COLUMNS([0, ranks - 1], **FUSED)})[0]
    load_checkpoint(model, folder, weights_only=True)
    assert torch.equal(vectors(model, setup.device), expected)


def unsharded(setup, tables=nets.bags):
    configs = tables().embedding_bag_configs()
    return nets.Net(EmbeddingBagCollection(configs, device=setup.device)).to(setup.device)


@mock.patch.object(shards, "TRACKED_BYTES", 0)
@mock.patch.object(chains, "MAX_SHARE", 1000)
def follows_evictions_and_replays(setup, folder):
    for name, dynamic in (("full", DynamicIds()), ("expiring", DynamicIds(expire_after=3))):
        model, optimizer, device = build(setup, plans()[0], dynamic=dynamic)
        pipeline = TrainPipeline(model, optimizer, device, accumulate=2, **setup.options)
        manager = CheckpointManager(model, folder / name, optimizer=optimizer, incremental=True)
        publisher, served, update = Publisher(model, folder / name), unsharded(setup).eval(), None
        recsys_kernels.accelerate(served, dynamic_ids=dict.fromkeys("ab", dynamic))
        batches, known = raw_batches(16), []
        for step in range(4):
            list(pipeline.train(batches[4 * step :][:4]))
            manager.save(step)
            assert publisher.publish().is_full == (step == 0)
            known.append((expected := vectors(model, device)).any(2))
            if step != 2:  # Then two are applied at once.
                update = apply_updates(served, folder / name, after=update)
                assert torch.equal(vectors(served, device), expected)
        assert (known[0] & ~known[-1]).any(1).all()
        assert (folder / name / "step-000000003/.incremental").exists()
        other = build(setup, plans()[1] | {"a": ROWS}, dynamic=dynamic)[0]
        load_checkpoint(other, folder / name, weights_only=True)
        assert torch.equal(vectors(other, device), expected)
    small = unsharded(setup, wide(5))
    with pytest.raises(ValueError, match="has raw ids, so it needs accelerate"):
        apply_updates(unsharded(setup), folder / name)
    small.tables.embedding_bags["c"] = served.tables.embedding_bags["c"]
    recsys_kernels.accelerate(small, dynamic_ids=dict.fromkeys("ab", dynamic))
    with pytest.raises(ValueError, match="ids, which do not fit its 5 rows"):
        apply_updates(small, folder / name)


def grows_and_serves(setup, folder):
    first = full_and_saved(setup, folder, plans()[0])
    expected, batches = vectors(first.model, setup.device), raw_batches(2, first=0)
    larger = build(setup, plans()[0], wide(100))[0]
    report = load_checkpoint(larger, folder, strict=False)
    assert (set(report.grown.values()), report.state_left) == ({(kit.ROWS, 100)}, {})
    assert torch.equal(vectors(larger, setup.device), expected)

    served = unsharded(setup)
    with pytest.raises(ValueError, match="saved with raw ids, so it needs accelerate"):
        load_checkpoint(served, folder)
    recsys_kernels.accelerate(served, dynamic_ids=dict.fromkeys("ab", DynamicIds()))
    load_checkpoint(served, folder)
    for batch in batches:
        batch.ids.values()[: batch.ids.length_per_key()[0]] %= kit.ROWS
    with pytest.raises(RuntimeError, match="trains only in a sharded model"):
        served(batches[0].to(setup.device))
    scores = kit.PlainLoop(copy.deepcopy(served), None, setup.device).evaluate(batches)
    torch.testing.assert_close(scores, first.evaluate(batches))


def refuses_to_lose_ids(setup, folder):
    full_and_saved(setup, folder, plans()[0])
    smaller = kit.PlainLoop(*build(setup, plans()[0], wide(60)))
    smaller.train(raw_batches(1))
    before = vectors(smaller.model, setup.device)
    with pytest.raises(ValueError, match="saved with 64 ids, which do not fit its 60 rows"):
        load_checkpoint(smaller.model, folder, strict=False)
    assert torch.equal(vectors(smaller.model, setup.device), before)


@pytest.mark.parametrize(
    "scenario", [resumes_bit_for_bit, loads_under_any_plan, grows_and_serves, refuses_to_lose_ids]
)
def test_a_checkpoint(ranks, scenario, tmp_path):
    ranks.run(kit.run_scenario, functools.partial(scenario, folder=tmp_path / "saved"), {})


def test_incremental_checkpoints_and_updates(ranks, tmp_path):
    scenario = functools.partial(follows_evictions_and_replays, folder=tmp_path)
    ranks.run(kit.run_scenario, scenario, {"cuda_graphs": True})


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(kit.run_scenario, scenario, {"cuda_graphs": True})


ranks = ranks_fixture(WORLDS, timeout=240)
