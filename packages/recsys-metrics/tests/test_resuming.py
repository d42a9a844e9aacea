"""A restored `PackedMetricModule` goes on counting its batches."""

import io

import pytest
import torch
from torchrec.metrics.metrics_config import BatchSizeStage
from torchrec.metrics.throughput import ThroughputMetric

from recsys_metrics import PackedMetricModule

from .kit import ROWS, feed, make_module, make_pair


def test_the_count_travels_with_stocks_keys():
    ours, stock = pair = make_pair(["ne"], compute_interval_steps=5)
    feed(pair, range(3))
    ours.compute()
    torch.save(torch.nn.Sequential(ours).state_dict(), file := io.BytesIO())
    resumed = make_module(PackedMetricModule, ["ne"], compute_interval_steps=5)
    for module in (resumed, stock):
        torch.nn.Sequential(module).load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert (resumed.trained_batches, resumed.compute_count) == (3, 1)
    assert not resumed.should_compute()
    feed([resumed], range(2))
    assert resumed.should_compute()


@pytest.mark.parametrize("stages", [None, [BatchSizeStage(2, 1), BatchSizeStage(ROWS, None)]])
def test_the_throughput_gives_the_count_of_a_state_dict_without_one(stages):
    ours, stock = make_pair(["ne"])
    filled = make_module(PackedMetricModule, ["ne"])
    for module in (stock, ours, filled):
        module.throughput_metric = ThroughputMetric(
            batch_size=ROWS, world_size=1, window_seconds=100, batch_size_stages=stages
        )
    feed([stock], range(7))
    ours.load_state_dict(stock.state_dict())
    state = filled.state_dict()
    state.update(stock.state_dict())  # as torch.distributed.checkpoint fills it
    filled.load_state_dict(state)
    assert (ours.trained_batches, filled.trained_batches) == (7, 7)
