"""Every ordinary kind of lookup goes inside the CUDA graph, and trains as in a plain loop."""

import contextlib
import functools
import gc
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torchrec import (
    EmbeddingBagCollection,
    JaggedTensor,
    KeyedTensor,
)
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.modules import feature_processor_, mc_embedding_modules, mc_modules
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from recsys_pipeline import TrainPipeline
from testkit import training as kit
from testkit.lookup_models import (
    FUSED,
    META,
    PARAMS,
    bags,
    build,
    sequences,
    variable,
    varied,
    with_ids,
    within_hosts,
)
from testkit.ranks import each_scenario, ranks_fixture, scenarios_in

WORLDS = [
    *(("cpu", n) for n in (1, 2)),
    *(pytest.param(("cuda", n), marks=pytest.mark.gpu) for n in (1, 2, 4)),
]


def everywhere(ranks):
    """Return a plan of each sharding type, and one that leaves the other ranks without a table."""
    last = ranks - 1
    return [
        {
            "a": sharding_plan.row_wise(**FUSED),
            "b": sharding_plan.data_parallel(),
            "c": sharding_plan.table_wise(last, **FUSED),
        },
        {
            "a": sharding_plan.column_wise([0, last], **FUSED),
            **dict.fromkeys("bc", sharding_plan.table_wise(last, **FUSED)),
        },
    ]


def compare(setup, *model, batches=None, outside=(), tolerance=2e-5, **options):
    """Train and evaluate beside a plain loop, and return the report of the training."""
    ours, plain = build(setup, *model, **options), kit.PlainLoop(*build(setup, *model, **options))
    pipeline, batches = TrainPipeline(*ours, cuda_graphs=True), batches or kit.make_batches(8)
    expected = plain.train(batches, after_step=getattr(plain.model, "maybe_sync", None))
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(list(pipeline.train(batches)), expected, **close)
    report = pipeline.report()
    assert (report.why_no_graph, set(report.outside_graph)) == (None, set(outside)), report
    assert report.graph_replays >= len(batches) - 5, report
    held_out = batches[:5]
    torch.testing.assert_close(list(pipeline.evaluate(held_out)), plain.evaluate(held_out), **close)
    return report


def check_data_parallel_tables_beside_the_others(setup):
    sharder, ranks = EmbeddingBagCollectionSharder(PARAMS), dist.get_world_size()
    for places in (everywhere(ranks)[0], dict.fromkeys("abc", sharding_plan.data_parallel())):
        assert compare(setup, bags, sharder, places, batches=varied()).lookups_in_graph


def check_tables_split_within_hosts(setup):
    with within_hosts() as places:
        compare(setup, bags, EmbeddingBagCollectionSharder(PARAMS), places, batches=varied())


def check_position_weights(setup):
    def together():
        processors = feature_processor_.PositionWeightedModuleCollection(dict.fromkeys("abc", 5))
        return FeatureProcessedEmbeddingBagCollection(bags(weighted=True), processors)

    def apart():
        processors = {key: feature_processor_.PositionWeightedModule(5) for key in "abc"}
        return FeatureProcessedEmbeddingBagCollection(bags(weighted=True), processors)

    sharder = FeatureProcessedEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder(PARAMS))
    row_wise, table_wise = everywhere(dist.get_world_size())
    for make, places in ((together, table_wise), (apart, table_wise), (together, row_wise)):
        compare(setup, make, sharder, places, batches=varied())


def check_a_feature_processor_that_sees_its_padding_stays_outside(setup):
    class Centring(feature_processor_.PositionWeightedModule):
        def forward(self, features):
            weights = super().forward(features).weights()
            weights = weights + features.values().float().mean().nan_to_num() / 100
            return JaggedTensor(features.values(), weights, features.lengths())

    def make():
        processors = {key: Centring(5) for key in "abc"}
        return FeatureProcessedEmbeddingBagCollection(bags(weighted=True), processors)

    sharder = FeatureProcessedEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder(PARAMS))
    ranks = dist.get_world_size()
    outside = ["tables", *["dense gradients", "optimizer"] * (ranks > 1)]
    report = compare(setup, make, sharder, everywhere(ranks)[1], outside=outside)
    assert kit.rank() not in (0, ranks - 1) or __file__ in report.outside_graph["tables"]


def check_a_variable_batch_of_bags(setup):
    mixed, table_wise = everywhere(dist.get_world_size())
    if setup.device.type == "cpu":  # Gloo cannot sum split rows for batches of unequal size.
        mixed["a"] = sharding_plan.table_wise(0, **FUSED)
    for places in (mixed, table_wise):
        compare(setup, bags, EmbeddingBagCollectionSharder(PARAMS), places, batches=variable())


def with_dedup_on_a_cpu(check):
    """FBGEMM dedups only on a GPU. On a CPU the plain loop keeps the duplicates instead."""

    def keep_all(_sizes, _tables, offsets, ids):
        return offsets.diff(), offsets, ids.clone(), torch.arange(len(ids))

    @functools.wraps(check)
    def run(setup):
        patch = mock.patch.object(torch.ops.fbgemm, "jagged_unique_indices", keep_all)
        with patch if setup.device.type == "cpu" else contextlib.nullcontext():
            check(setup)

    return run


@with_dedup_on_a_cpu
def check_sequences_with_and_without_dedup(setup):
    for places in everywhere(dist.get_world_size()):
        for dedups in (False, True):
            sharder = EmbeddingCollectionSharder(PARAMS, use_index_dedup=dedups)
            compare(setup, lambda: sequences(need_indices=True), sharder, places, batches=varied())


def check_a_variable_batch_of_sequences(setup):
    places, params = everywhere(dist.get_world_size())[0], PARAMS
    if setup.device.type == "cpu":  # There TorchRec gives these tables no gradient.
        places["b"], params = sharding_plan.table_wise(0, **FUSED), PARAMS | {"learning_rate": 0.0}
    batches = variable()
    with_ids(batches[6], 30, 40, bags=[3, 6, 2, 4])
    compare(setup, sequences, EmbeddingCollectionSharder(params), places, batches=batches)


def check_ids_that_crowd_onto_one_rank_are_never_cut_off(setup):
    """The batch has as many ids as the others, so only the device can tell."""
    batches = [with_ids(batch, 4, 6, 0, kit.ROWS) for batch in kit.make_batches(9, size=200)]
    if kit.rank() == 0:
        with_ids(batches[6], 4, 6, 0, 4)
    places = dict.fromkeys("abc", sharding_plan.row_wise(**FUSED))
    for make, sharder in (
        (bags, EmbeddingBagCollectionSharder),
        (sequences, EmbeddingCollectionSharder),
    ):
        report = compare(setup, make, sharder(PARAMS), places, batches=batches, tolerance=1e-4)
        assert report.graph_replays == 6
        assert report.graph_captures == 1 + (dist.get_world_size() > 1)


def check_padding_adds_little_to_steady_traffic(setup):
    if dist.get_world_size() == 1:
        return
    sent, all_to_all = [], dist.all_to_all_single

    def counting(output, input, *args, **kwargs):
        sent.append(input.nbytes)
        return all_to_all(output, input, *args, **kwargs)

    model = sequences, EmbeddingCollectionSharder(PARAMS), everywhere(dist.get_world_size())[0]
    batches = [with_ids(batch, 0, 8, 0, kit.ROWS) for batch in kit.make_batches(4, size=2048)]
    pipeline = TrainPipeline(*build(setup, *model), cuda_graphs=True)
    by_step = []
    with mock.patch.object(dist, "all_to_all_single", counting):
        for _ in pipeline.evaluate(batches):
            by_step.append(sent[:])
            sent.clear()
    # The last step has measured the ids' two all-to-alls, and then captured all three.
    padding = sum(by_step[-1][-3:]) / sum(by_step[1]) - 1
    assert 0 < padding < 0.15
    assert pipeline.report().padding == pytest.approx(padding, abs=0.03)


def check_collectives_in_16_bits(setup):
    # Gloo has no all-to-all of bfloat16.
    backward = CommType.BF16 if setup.device.type == "cuda" else CommType.FP16
    codecs = get_qcomm_codecs_registry(QCommsConfig(CommType.FP16, backward), device=setup.device)
    places = everywhere(dist.get_world_size())[0]
    for make, sharder in (
        (bags, EmbeddingBagCollectionSharder),
        (sequences, EmbeddingCollectionSharder),
    ):
        compare(setup, make, sharder(PARAMS, qcomm_codecs_registry=codecs), places, tolerance=2e-3)


@with_dedup_on_a_cpu
def check_replicas_with_every_kind_of_table(setup):
    size = max(dist.get_world_size() // 2, 1)
    places = everywhere(size)[0]
    compare(setup, bags, EmbeddingBagCollectionSharder(PARAMS), places, group_size=size)
    sharder = EmbeddingCollectionSharder(PARAMS, use_index_dedup=True)
    compare(setup, sequences, sharder, places, group_size=size)


def check_managed_collisions(setup):
    def managed(kind, make, **options):
        tables = make()
        pooled = isinstance(tables, EmbeddingBagCollection)
        configs = tables.embedding_bag_configs() if pooled else tables.embedding_configs()
        policy = mc_modules.LFU_EvictionPolicy
        # FBGEMM resets an evicted row only on a GPU.
        interval = 2 if setup.device.type == "cuda" else 100
        remappers = {
            table.name: mc_modules.MCHManagedCollisionModule(kit.ROWS, META, policy(), interval)
            for table in configs
        }
        return kind(tables, mc_modules.ManagedCollisionCollection(remappers, configs), **options)

    def seeded(rows):
        return rows.detach().copy_(torch.arange(rows.shape[1], device=rows.device).sin() / 10)

    def pooled(**options):
        kind = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
        return lambda: managed(kind, lambda: bags(init_fn=seeded), **options)

    places = dict.fromkeys("abc", sharding_plan.row_wise(**FUSED))
    sharder = ManagedCollisionEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder(PARAMS))
    batches = varied(first=10**6, rows=10**6 + 200)
    assert compare(setup, pooled(), sharder, places, batches=batches).lookups_in_graph
    returning = pooled(return_remapped_features=True)
    compare(setup, returning, sharder, places, batches=batches, outside=["tables"])
    if setup.device.type == "cpu":
        kind = mc_embedding_modules.ManagedCollisionEmbeddingCollection
        sharder = ManagedCollisionEmbeddingCollectionSharder(EmbeddingCollectionSharder(PARAMS))
        compare(setup, lambda: managed(kind, sequences), sharder, places, outside=["tables"])


def check_embeddings_are_freed_without_garbage_collection(setup):
    def alive():
        found = [each.values() for each in gc.get_objects() if type(each) is KeyedTensor]
        return sum(values is not None and not values.is_meta for values in found)

    places = dict.fromkeys("abc", sharding_plan.table_wise(0, **FUSED))
    model = build(setup, bags, EmbeddingBagCollectionSharder(PARAMS), places)
    pipeline = TrainPipeline(*model, cuda_graphs=True)
    gc.collect()
    before = alive()
    gc.disable()  # As it is during a capture.
    try:
        list(pipeline.train(kit.make_batches(5)))
        assert alive() == before
    finally:
        gc.enable()
    assert pipeline.report().lookups_in_graph


def check_sequences_on_fbgemms_kernels_stay_outside(setup):
    places = dict.fromkeys("ab", sharding_plan.row_wise(**FUSED))
    sharder = EmbeddingCollectionSharder(PARAMS)
    compare(setup, sequences, sharder, places, accelerate=False, outside=["tables"])


ranks = ranks_fixture(WORLDS)


@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario):
    ranks.run(kit.run_scenario, scenario, {"cuda_graphs": True})
