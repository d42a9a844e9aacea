"""A checkpoint restores recsys-metrics' complete state, including buffered updates."""

import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.metrics.metric_module import generate_metric_module
from torchrec.metrics.metrics_config import MetricsConfig, RecMetricDef, RecMetricEnum, RecTaskInfo

from recsys_metrics import BinnedAUC, GroupedAUC, PackedMetricModule
from recsys_sharding import load_checkpoint, save_checkpoint
from testkit.ranks import run_once

ROWS = 16  # Of a step, over all ranks.


class Model(torch.nn.Linear):
    def __init__(self, rank=0, ranks=1):
        super().__init__(1, 1)
        tasks = [RecTaskInfo("click", "label", "score", "weight")]
        metrics = {RecMetricEnum.NE: RecMetricDef(tasks, window_size=3 * ROWS)}
        config = MetricsConfig(tasks, metrics, compute_on_all_ranks=True)
        self.metrics = generate_metric_module(
            PackedMetricModule, config, ROWS // ranks, ranks, rank, {}, torch.device("cpu")
        )
        self.metrics.add_metric("auc", BinnedAUC(256))
        self.metrics.add_metric("by_user", GroupedAUC(), groups="user")
        self._part = slice(rank, None, ranks)

    def update(self, steps):
        for step in steps:
            drawn = torch.rand(2, ROWS, generator=torch.Generator().manual_seed(step))
            scores, chances = drawn[:, self._part]
            labels, weights = (chances < scores).float(), torch.ones_like(scores)
            users = (torch.arange(ROWS) % 5)[self._part]
            self.metrics.update(
                {"score": scores, "label": labels, "weight": weights, "user": users}
            )

    def compute(self):
        values = {name: float(value) for name, value in {**self.metrics.compute()}.items()}
        return values | {"batches": self.metrics.trained_batches}


def restarts(_kind, path):
    old, new = (DistributedModelParallel(Model(dist.get_rank(), 2)) for _ in range(2))
    old.module.update(range(4))
    save_checkpoint(old, path)
    new.module.update([9])
    load_checkpoint(new, path)
    new.module.update([4])
    return new.module.compute()


def test_on_the_same_ranks_and_in_one_process(tmp_path):
    (unbroken := Model()).update(range(5))
    expected = pytest.approx(unbroken.compute())
    assert run_once("cpu", 2, restarts, tmp_path) == [expected] * 2
    load_checkpoint(alone := Model(), tmp_path)
    alone.update([4])
    assert alone.compute() == expected
