"""The kernels' reports, through our reporter and through FBGEMM's own."""

import inspect
import logging
import sys
from unittest import mock

import pytest
import torch

from recsys_kernels import TableBatchedEmbeddingBags
from recsys_kernels._common.contracts import BatchedReporter, Reporter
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


def fbgemms_reporter(interval):
    module = sys.modules[TBEStatsReporterConfig.__module__]
    return module.StdLogStatsReporterConfig(interval).create_reporter()


def assert_takes_the_calls_of(protocol, reporter):
    methods = {name for name in dir(protocol) if not name.startswith("_")}
    assert len(methods) >= 4
    for name in methods:
        _, *asked = inspect.signature(getattr(protocol, name)).parameters
        offered = inspect.signature(getattr(reporter, name))
        assert list(offered.bind(*asked).arguments) == asked, name


def test_both_reporters_meet_their_contracts():
    ours, theirs = StatsReporterConfig(1, [print]).create_reporter(), fbgemms_reporter(1)
    assert_takes_the_calls_of(BatchedReporter, ours)
    assert_takes_the_calls_of(Reporter, theirs)
    assert isinstance(ours, BatchedReporter)
    assert not isinstance(theirs, BatchedReporter)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_our_reporter_is_asked_rarely_and_told_in_batches(device):
    events = []
    config = StatsReporterConfig(5, [events.append])
    reporter = config.create_reporter()
    for name in ("should_report", "report_data_amount", "report_data_amounts", "before_flush"):
        setattr(reporter, name, mock.Mock(wraps=getattr(reporter, name)))
    begin, _ = make([5, 5], device=device, reporter=reporter)
    batch = torch.tensor([1, 2], device=device), torch.tensor([0, 1, 2], device=device)
    assert [begin(*batch) for _ in range(4)] == [None] * 4
    begin(*batch).time_forward(nothing)
    assert config.flush()
    assert [event.value for event in events if event.name == "tbe.ids"] == [1, 1]
    assert reporter.should_report.call_args_list == [mock.call(1), mock.call(5)]
    # One call has all counts, and one all sizes.
    assert reporter.report_data_amounts.call_count == 2
    assert not reporter.report_data_amount.called
    assert reporter.before_flush.called == (device == "cuda")


def test_the_step_counter_counts_replays_and_not_captures():
    config = StatsReporterConfig(3, [lambda event: None])
    module = TableBatchedEmbeddingBags([(5, 4)], device="cpu", stats_reporter_config=config)
    counter, batch = module.step_counter(), (torch.tensor([1]), torch.tensor([0, 1]))
    module(*batch)
    with counter.uncounted():
        module(*batch)
    assert (counter.reports_within(1), counter.reports_within(2)) == (False, True)
    counter.count_replayed_step()
    assert counter.reports_within(1)
    assert TableBatchedEmbeddingBags([(5, 4)], device="cpu").step_counter() is None


def test_shards_are_one_table_and_a_fixed_feature_falls_to_zero():
    begin, reported = make([5, 5], names=["wide"] * 2, feature_names=["clicks"] * 2)
    begin([1, 9, 1, 9], [0, 2, 4]).time_forward(nothing)
    begin([1, 1, 1, 1], [0, 2, 4]).time_forward(nothing)
    values = reported()
    assert (values[1, "tbe.ids", "wide"], values[1, "tbe.table_bytes", "wide"]) == (2, 160)
    assert [values[step, "tbe.feature_out_of_range_ids", "clicks"] for step in (1, 2)] == [1, 0]


def test_fbgemms_own_reporter_gets_the_reports(caplog):
    begin, _ = make([5], reporter=fbgemms_reporter(2))
    with caplog.at_level(logging.INFO):
        assert begin([1, 1, 7], [0, 3]) is None
        begin([1, 1, 7], [0, 3]).time_forward(nothing)
    assert "[Batch #2][TBE:m][Table:t0] The event tbe.distinct_rows used 1 " in caplog.text
    assert "tbe.feature_out_of_range_ids[0] used 1 " in caplog.text
    assert "tbe.forward_time took" in caplog.text


def test_running_out_of_memory_loses_only_the_counts(monkeypatch, caplog):
    def no_memory(*args, **kwargs):
        raise torch.OutOfMemoryError("no memory to count")

    begin, reported = make([5])
    monkeypatch.setattr(Engine, "count_ids", no_memory)
    for _ in range(2):
        begin([1], [0, 1]).time_forward(nothing)
    assert set(reported()) == {(step, "tbe.forward_time", "t0") for step in (1, 2)}
    assert sum("no memory to count" in message for message in caplog.messages) == 1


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
