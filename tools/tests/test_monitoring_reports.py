"""The kernels' reports, through our reporter and through FBGEMM's own."""

import logging
import sys

import pytest
import torch

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_kernels._engine import Engine
from recsys_kernels._stats import StepReporter
from recsys_monitoring import StatsReporterConfig
from recsys_monitoring._fbgemm import TBEStatsReporterConfig


def make(rows, *, device="cpu", reporter=None, names=None, feature_names=None):
    """Returns a function that begins a step, and one that gives the values reported so far."""
    events = []
    config = StatsReporterConfig(1, [events.append])
    engine = TableBatchedEmbeddingBags([(count, 4) for count in rows], device=device)._engine
    names = names or [f"t{table}" for table in range(len(rows))]
    steps = StepReporter(reporter or config.create_reporter(), engine, "m", names, feature_names)

    def begin(indices, offsets, sizes=None):
        indices, offsets = torch.as_tensor(indices), torch.as_tensor(offsets)
        return steps.begin(engine.shape_of(len(indices), len(offsets), sizes), indices, offsets)

    def reported():
        assert config.flush()
        values = {(e.step, e.name, e.feature or e.tables[0]): e.value for e in events}
        assert len(values) == len(events)
        return values

    return begin, reported


def nothing():
    pass


def test_shards_are_one_table_and_a_mended_feature_falls_to_zero():
    begin, reported = make([5, 5], names=["wide"] * 2, feature_names=["clicks"] * 2)
    begin([1, 9, 1, 9], [0, 2, 4]).time_forward(nothing)
    begin([1, 1, 1, 1], [0, 2, 4]).time_forward(nothing)
    values = reported()
    assert (values[1, "tbe.ids", "wide"], values[1, "tbe.table_bytes", "wide"]) == (2, 160)
    assert [values[step, "tbe.feature_out_of_range_ids", "clicks"] for step in (1, 2)] == [1, 0]


def test_fbgemms_own_reporter_gets_the_reports(caplog):
    config = sys.modules[TBEStatsReporterConfig.__module__].StdLogStatsReporterConfig(2)
    begin, _ = make([5], reporter=config.create_reporter())
    with caplog.at_level(logging.INFO):
        assert begin([1, 1, 7], [0, 3]) is None
        begin([1, 1, 7], [0, 3]).time_forward(nothing)
    assert "[Batch #2][TBE:m][Table:t0] The event tbe.distinct_rows used 2 " in caplog.text
    assert "tbe.feature_out_of_range_ids[0] used 1 " in caplog.text
    assert "tbe.forward_time took" in caplog.text


def test_running_out_of_memory_loses_only_the_counts(monkeypatch, caplog):
    def no_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("no room to count")

    begin, reported = make([5])
    monkeypatch.setattr(Engine, "count_ids", no_memory)
    for _ in range(2):
        begin([1], [0, 1]).time_forward(nothing)
    assert set(reported()) == {(step, "tbe.forward_time", "t0") for step in (1, 2)}
    assert sum("no room to count" in message for message in caplog.messages) == 1


def test_a_fatal_bad_id_is_still_traced_to_its_feature():
    events = []
    config = StatsReporterConfig(1, [events.append])
    module = TableBatchedEmbeddingBags(
        [(5, 4)] * 2, device="cpu", bounds_check_mode="fatal", stats_reporter_config=config
    )
    with pytest.raises(RuntimeError, match="FATAL"):
        module(torch.tensor([1, 9]), torch.tensor([0, 1, 2]))
    assert config.flush()
    assert [(event.feature, event.value) for event in events if event.feature] == [("1", 1)]


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [None, [1, 3]])
def test_steps_run_ahead_of_a_busy_device_and_time_it(sizes):
    begin, reported = make([50, 50], device="cuda")
    batches = {rows: torch.arange(40_000, device="cuda") % rows for rows in (60, 20, 30)}
    offsets = torch.arange(5, device="cuda") * 10_000

    def step(cycles, rows=60):
        probe = begin(batches[rows], offsets, sizes)
        probe.time_forward(torch.cuda._sleep, cycles)
        probe.time_backward(nothing)

    for _ in range(4):  # Loading a kernel and pinning memory may wait for the device.
        step(20_000_000)
    reported()
    step(2_000_000_000)
    busy = torch.cuda.Event()
    busy.record()
    step(0, 20)
    step(0, 30)
    assert not busy.query()
    values = reported()
    assert values[5, "tbe.forward_time", "t0"] > 500
    assert [values[step, "tbe.distinct_rows", "t1"] for step in (5, 6, 7)] == [50, 20, 30]
