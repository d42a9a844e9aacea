"""Run on every rank of a GPU: streams, and what only a real capture can show."""

import itertools

import torch
import torch.distributed as dist
from torchrec import KeyedTensor
from torchrec.sparse.jagged_tensor import permute_multi_embedding, regroup_kts

from recsys_pipeline import TrainPipeline
from testkit.training import (
    Batch,
    Model,
    assert_same,
    make_batch,
    make_batches,
    rank,
)

from .overlap_scenarios import train_both

CYCLES_PER_MS = 1_500_000


def pinned(batch):
    return Batch(*(part.pin_memory() for part in vars(batch).values()))


def check_training_goes_on_after_a_capture_fails(setup):
    class Waiting(Model):
        def embed(self, batch):
            if rank() == 0:
                torch.cuda.current_stream().synchronize()
            return super().embed(batch)

    report = train_both(setup, Waiting)
    assert ("another rank" if rank() else "the capture failed") in report.why_no_graph
    assert torch.rand(4, device=setup.device).max() < 1
    assert train_both(setup).graph_replays == 4


def check_operators_that_upload_their_own_arguments(setup):
    def regrouping(regroup):
        class Regrouping(Model):
            def embed(self, batch):
                return torch.cat(regroup([self.bags(batch.ids)], [["c", "a"], ["b"]]), 1)

        return Regrouping

    def batches():
        for batch in make_batches(12):
            # Fills whatever pinned memory has been freed, which a graph must not be reading.
            held = [torch.zeros(2**n, dtype=torch.uint8).pin_memory() for n in [*range(12)] * 8]
            del held
            yield batch

    # The first two upload from C++, where a capture cannot replace that.
    for regroup in (permute_multi_embedding, regroup_kts, KeyedTensor.regroup):
        report = train_both(setup, regrouping(regroup), batches)
        assert report.graph_replays == 9, report


def check_a_slow_device_and_a_loader_that_reuses_its_memory(setup):
    class Slow(Model):
        def embed(self, batch):
            torch.cuda._sleep(5 * CYCLES_PER_MS)
            return super().embed(batch)

    def reusing():
        shared = pinned(make_batch(0))
        for batch in make_batches(12):
            for name in ("dense", "labels", "tag"):
                getattr(shared, name).copy_(getattr(batch, name))
            shared.ids = batch.ids
            yield shared

    expected = setup.pair(Slow)[2].train(make_batches(12))
    for cuda_graphs, inplace_copy in ((False, False), (False, True), (True, True)):
        model, optimizer = setup.build(Slow)
        options = {"cuda_graphs": cuda_graphs, "inplace_copy": inplace_copy}
        assert_same(
            TrainPipeline(model, optimizer, setup.device, **options).train(reusing()), expected
        )


def check_ids_changed_behind_their_version_on_a_busy_gpu(setup):
    class Changing(Model):
        steps = 0

        def embed(self, batch):
            torch.cuda._sleep(50 * CYCLES_PER_MS)
            if (step := self.steps) >= 2:
                batch.ids.values().data.remainder_(7)
            self.steps = step + 1
            return super().embed(batch)

    pipeline, _, plain = setup.pair(Changing, cuda_graphs=False)
    assert_same(list(pipeline.evaluate(make_batches(5))), plain.evaluate(make_batches(5)))
    assert pipeline.report().overlapped


def the_host_runs_ahead_of_the_compute_stream(setup):
    class Reading(Model):
        def embed(self, batch):
            count = batch.ids.lengths().sum() + (batch.ids.values() > 3).sum()
            return super().embed(batch) + 0 * count

    class OnDemand:
        def __next__(self):
            return batch

    assert dist.get_world_size() == 1, "ranks that share a GPU wait for each other's kernels"
    batch = make_batch(0)
    for kind, cuda_graphs, iterator in (
        (Model, False, itertools.repeat(batch)),
        (Model, True, itertools.repeat(batch)),
        (Reading, False, itertools.repeat(batch)),
        (Model, True, OnDemand()),
    ):
        pipeline = TrainPipeline(*setup.build(kind), setup.device, cuda_graphs=cuda_graphs)
        for _ in range(8):
            pipeline.progress(iterator)
        torch.cuda.synchronize()
        torch.cuda._sleep(500 * CYCLES_PER_MS)
        slept = torch.cuda.current_stream().record_event()
        pipeline.progress(iterator)
        assert not slept.query(), (kind, cuda_graphs, iterator)
        assert bool(pipeline.report().graph_replays) == cuda_graphs


def check_evaluation_in_inference_mode(setup):
    pipeline, _, plain = setup.pair()
    batches = make_batches(6)
    assert_same(pipeline.train(batches[:2]), plain.train(batches[:2]))
    with torch.inference_mode():
        outputs = list(pipeline.evaluate(batches))
    assert_same(outputs, plain.evaluate(batches))
    assert pipeline.report().overlapped
    assert pipeline.report().graph_replays == 3
    assert_same(pipeline.train(batches), plain.train(batches))
