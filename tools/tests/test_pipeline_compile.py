"""`compile=True` beside the other packages."""

import contextlib
import copy
import sys

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_common import ComputeDevice, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import nn
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_pipeline import TrainPipeline
from recsys_pipeline._graphs import stand_ins
from testkit import simulated_graphs
from testkit import training as kit
from testkit.ranks import KINDS, each_scenario, ranks_fixture, scenarios_in

from .test_pipeline_ordinary_lookups import PARAMS, bags, build, everywhere

WORLDS = [("cpu", 2), *(pytest.param(("cuda", n), marks=pytest.mark.gpu) for n in (2, 4))]


def compare(setup, group_size=None, **options):
    """Train data-parallel and sharded tables with and without `compile`."""
    places = everywhere(group_size or dist.get_world_size())[0]
    model = setup, bags, EmbeddingBagCollectionSharder(PARAMS), places, group_size
    pipelines = [
        TrainPipeline(*build(*model), **own, **options)
        for own in ({"compile": True, **setup.options}, {})
    ]
    found, expected = (list(pipeline.train(kit.make_batches(8))) for pipeline in pipelines)
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=2e-5)
    report = pipelines[0].report()
    assert (report.compiled_graphs, report.not_compiled) == (1, {}), report
    assert report.lookups_in_graph == setup.options["cuda_graphs"], report


def check_accumulation_and_clipping(setup):
    compare(setup, accumulate=2, max_grad_norm=0.1, clip_tables=True)


def check_a_feature_processor_after_an_evaluation(setup):
    def make():
        weights = PositionWeightedModuleCollection(dict.fromkeys("abc", 5), setup.device)
        return FeatureProcessedEmbeddingBagCollection(bags(weighted=True), weights)

    sharder = FeatureProcessedEmbeddingBagCollectionSharder(EmbeddingBagCollectionSharder(PARAMS))
    model, batches = (
        (setup, make, sharder, everywhere(dist.get_world_size())[1]),
        kit.make_batches(6),
    )
    pipeline = TrainPipeline(*build(*model), compile=True, **setup.options)
    list(pipeline.evaluate(batches[:1]))
    expected = kit.PlainLoop(*build(*model)).train(batches)
    torch.testing.assert_close(list(pipeline.train(batches)), expected, rtol=2e-5, atol=2e-5)
    assert pipeline.report().compiled_graphs


def check_replicas(setup):
    compare(setup, dist.get_world_size() // 2)


ranks = ranks_fixture(WORLDS, timeout=240)


@pytest.mark.parametrize("cuda_graphs", [False, True], ids=["eager", "graphs"])
@each_scenario(scenarios_in(sys.modules[__name__]))
def test_scenario(ranks, scenario, cuda_graphs):
    ranks.run(kit.run_compiled, scenario, cuda_graphs)


class Bare(nn.Module):
    """A table-batched module that is not sharded, and whose per-sample weights are trained."""

    def __init__(self, table):
        super().__init__()
        self.table, self.weights = table, nn.Parameter(torch.ones(3))
        self.table.split_embedding_weights()[0].copy_(torch.arange(40.0).view(10, 4).sin())

    def forward(self, ids):
        rows = self.table(ids, torch.arange(4, device=ids.device), self.weights)
        return (loss := (rows * self.weights[0]).square().mean()), loss.detach()


def assert_trains_alike(make, device, **options):
    def losses(**own):
        model = Bare(make()).to(device)
        pipeline = TrainPipeline(model, torch.optim.SGD([model.weights], 0.1), device, **own)
        return list(pipeline.train([torch.tensor([1, 2, 7])] * 6)), pipeline.report()

    with simulated_graphs.without_inductor() if device == "cpu" else contextlib.nullcontext():
        found, report = losses(compile=True, **options)
    torch.testing.assert_close(found, losses(**options)[0], rtol=1e-4, atol=1e-4)
    return report


@pytest.mark.parametrize("device", KINDS)
def test_our_bare_module_is_compiled(device):
    def make():
        return TableBatchedEmbeddingBags([(10, 4)], learning_rate=0.5, device=device)

    report = assert_trains_alike(make, device, cuda_graphs=device == "cuda")
    assert (report.compiled_graphs, report.not_compiled) == (1, {})


def test_fbgemms_bare_module_runs_between_graphs_under_a_loss_scale():
    def make():
        specs = [(10, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)]
        return SplitTableBatchedEmbeddingBagsCodegen(specs, learning_rate=0.5)

    assert assert_trains_alike(make, "cpu", autocast=torch.float16).compiled_graphs


def test_a_rehearsal_neither_copies_nor_trains_a_bare_module():
    model = Bare(TableBatchedEmbeddingBags([(10, 4)], learning_rate=0.5, device="cpu"))
    before, address = copy.deepcopy(model.state_dict()), model.table.weights.data_ptr()
    with stand_ins.restoring(list(model.modules()), torch.device("cpu")):
        assert model.table.weights.data_ptr() == address
        model(torch.tensor([1, 2, 7]))[0].backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.table.held_gradient().passes == 0
