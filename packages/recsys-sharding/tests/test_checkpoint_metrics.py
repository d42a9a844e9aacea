"""Metrics come back from a checkpoint with every rank's rows, each counted once."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchmetrics as tm
from torchrec.metrics.metric_module import RecMetricModule, generate_metric_module
from torchrec.metrics.metrics_config import (
    MetricsConfig,
    RecMetricDef,
    RecMetricEnum,
    RecTaskInfo,
    ThroughputDef,
)

from recsys_sharding import CheckpointManager, load_checkpoint, save_checkpoint

from . import kit

ROWS = 24  # Of a step, over all ranks.


class Unmergeable(tm.Metric):
    def __init__(self):
        super().__init__()
        self.add_state("last", torch.zeros(()), dist_reduce_fx=None)

    def update(self, scores, _):
        self.last = scores[0]

    def compute(self):
        return self.last


class Metrics(torch.nn.Module):
    def __init__(self, rank, ranks, device="cpu"):
        super().__init__()
        tasks = [RecTaskInfo("click", "label", "score", "weight")]
        kinds = RecMetricEnum.NE, RecMetricEnum.AUC
        config = MetricsConfig(
            rec_tasks=tasks,
            rec_metrics={kind: RecMetricDef(tasks, window_size=3 * ROWS) for kind in kinds},
            throughput_metric=ThroughputDef(),
            compute_on_all_ranks=True,
        )
        self.torchrec = generate_metric_module(
            RecMetricModule, config, ROWS // ranks, ranks, rank, {}, torch.device(device)
        )
        binary = {"task": "binary"}
        self.pairs = tm.MetricCollection(
            [tm.Precision(**binary), tm.Recall(**binary), tm.AUROC(**binary)]
        )
        self.pearson, self.smallest = tm.PearsonCorrCoef(), tm.MinMetric()
        self.epochs = tm.MetricTracker(tm.SumMetric())
        self._part = slice(rank, None, ranks)
        self.to(device)

    def update(self, steps):
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            drawn = torch.rand(2, ROWS, generator=generator).to(self.pearson.device)
            scores, chances = drawn[:, self._part]
            labels = (chances < scores).long()
            weights = torch.ones_like(scores)
            self.torchrec.update({"score": scores, "label": labels.float(), "weight": weights})
            self.pairs.update(scores, labels)
            self.pearson.update(scores, chances)
            self.smallest.update(scores)
            if step % 3 == 0:
                self.epochs.increment()
            self.epochs.update(scores)

    def compute(self):
        values = {**self.torchrec.compute(), **self.pairs.compute()}
        values = {name: value for name, value in values.items() if "attempt" not in name}
        values |= {"pearson": self.pearson.compute(), "smallest": self.smallest.compute()}
        values |= dict(enumerate(self.epochs.compute_all()))
        return {"batches": self.torchrec.trained_batches} | {k: float(v) for k, v in values.items()}


def unbroken(steps):
    """All rows, in one process."""
    metrics = Metrics(0, 1)
    metrics.update(range(steps))
    return pytest.approx(metrics.compute(), rel=1e-4)


def job(kind, path):
    model = kit.build_bags(kind, [8])
    inside, outside = (Metrics(dist.get_rank(), dist.get_world_size(), model.device) for _ in "ab")
    model.module.metrics = inside
    return model, inside, outside, CheckpointManager(model, path, objects={"metrics": outside})


def goes_on(kind, path):
    """Two more steps. Returns the values before and after them, inside and outside the model."""
    _, inside, outside, manager = job(kind, path)
    done = manager.restore() or 0
    before = [metrics.compute() for metrics in (inside, outside) if done]
    for metrics in (inside, outside):
        metrics.update([done, done + 1])
    inside.torchrec.sync()  # As TorchRec's users do before a save.
    manager.save(done + 2)
    inside.torchrec.unsync()
    return before, [inside.compute(), outside.compute()]


def assert_goes_on(ranks, path, done):
    before, after = ranks.run(goes_on, path)[0]
    assert before == ([unbroken(done)] * 2 if done else [])
    assert after == [unbroken(done + 2)] * 2


def test_on_the_same_fewer_and_more_ranks(gloo, three, tmp_path):
    for done, ranks in zip((0, 2, 4, 6), (gloo, gloo, three, gloo), strict=True):
        assert_goes_on(ranks, tmp_path, done)
    for options in ({}, {"strict": False}, {"weights_only": True}):
        plain = kit.Bags([8]).to_empty(device="cpu")
        plain.metrics = Metrics(0, 1)
        report = load_checkpoint(plain, tmp_path, **options)
        assert (report.new, report.dropped) == ([], [])
        plain.metrics.update([0] if options else [8])
        assert plain.metrics.compute() == unbroken(1 if options else 9)


@pytest.mark.gpu
def test_between_a_gpu_and_the_cpu(nccl, three, tmp_path):
    for done, ranks in zip((0, 2, 4), (three, nccl, nccl), strict=True):
        assert_goes_on(ranks, tmp_path, done)


def odd_ones(kind, path):
    model, rank = kit.build_bags(kind, [8]), dist.get_rank()
    model.module.total = total = tm.SumMetric()
    total.persistent(True)
    total.update(5)
    state = {"model": model.state_dict(), "fused_optimizer": model.fused_optimizer.state_dict()}
    dcp.save(state, checkpoint_id=path / "among the weights")
    load_checkpoint(model, path / "among the weights")
    assert total.compute() == 5

    wrapper = tm.wrappers.MinMaxMetric(tm.SumMetric())  # It has no state, but caches its value.
    manager = CheckpointManager(model, path / "wrapper", objects={"wrapper": wrapper})
    wrapper.update(1)
    manager.save(1)
    wrapper.update(1)
    assert wrapper.compute()["raw"] == 8
    manager.restore()
    assert wrapper.compute()["raw"] == 4

    model.module.last = Unmergeable()
    model.module.last.update([torch.tensor(1.0 + rank)], None)
    save_checkpoint(model, path / "unmergeable")
    model.module.total = tm.MeanMetric()
    kit.local_tensors(model)[0].data.fill_(7)
    with pytest.raises(ValueError, match="total in the model was saved as a SumMetric"):
        load_checkpoint(model, path / "unmergeable")
    assert (kit.local_tensors(model)[0] == 7).all()
    del model.module.total
    with kit.logged_messages() as messages:
        load_checkpoint(model, path / "unmergeable")
    assert ["['total']" in message for message in messages] == [True] * (rank == 0)


def test_old_checkpoints_changed_metrics_and_states_that_cannot_be_merged(gloo, tmp_path):
    gloo.run(odd_ones, tmp_path)
    plain = kit.Bags([8]).to_empty(device="cpu")
    plain.last = Unmergeable()
    with pytest.raises(ValueError, match="'last' of Unmergeable was saved by 4 rank"):
        load_checkpoint(plain, tmp_path / "unmergeable")
