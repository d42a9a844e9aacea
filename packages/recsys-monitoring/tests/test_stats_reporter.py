import copy
import dataclasses
import importlib
import json
import logging
import multiprocessing
import pickle
import queue
import subprocess
import sys
import threading
import time
import warnings

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

from recsys_monitoring import JsonLinesSink, LoggingSink, StatsReporterConfig, _delivery


@dataclasses.dataclass
class Collector:
    """A sink that is unhashable, and that a deep copy would duplicate."""

    events: list = dataclasses.field(default_factory=list)

    def __call__(self, event):
        self.events.append(event)


def report(reporter, steps):
    for step in steps:
        reporter.report_data_amount(step, "tbe.ids", step, "table", "module")


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "recsys_monitoring"]


def stock_module(config, names):
    specs = [(10, 4, EmbeddingLocation.HOST, ComputeDevice.CPU)] * 2
    return SplitTableBatchedEmbeddingBagsCodegen(
        specs, stats_reporter_config=config, table_names=names
    )


def train(module, steps):
    for _ in range(steps):
        module(torch.tensor([1, 2, 3]), torch.tensor([0, 2, 3])).sum().backward()


@pytest.mark.parametrize(
    ("names", "tables"),
    [
        (["user", "it'em\"\n, 商品"], ("it'em\"\n, 商品", "user")),
        (["shard", "shard"], ("shard",)),
        (["<2 tables>: [oops]"] * 2, ("<2 tables>: [oops]",)),
        (None, ()),
    ],
)
def test_stock_fbgemm_reports_through_it(names, tables, monkeypatch):
    monkeypatch.setenv("RANK", "5")
    sink = Collector()
    config = StatsReporterConfig(3, [sink])
    module = stock_module(config, names)
    train(module, 7)
    assert config.flush()
    outputs = [event for event in sink.events if event.name == "tbe.fwd_output_size"]
    assert [(event.step, event.value, event.unit) for event in outputs] == [
        (3, 32, "bytes"),
        (6, 32, "bytes"),
    ]
    inputs = {(event.value, event.unit) for event in sink.events if "input_count" in event.name}
    assert inputs == {(3, "count")}
    assert {(event.rank, event.module, event.tables) for event in sink.events} == {
        (5, "tbe", tables)
    }


def names_by_batch_size(events):
    """Each module below is given a batch of its own size."""
    return {(e.value, e.module) for e in events if e.name == "tbe.fwd_input_count"}


def call(module, ids):
    module(torch.zeros(ids, dtype=torch.int64), torch.tensor([0, 0, ids])).sum().backward()


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4), (4, 3, 2, 1, 0), (2, 4, 0, 3, 1)])
@pytest.mark.parametrize("steps", [2, 5])
def test_names_follow_the_order_of_construction_not_of_reports(order, steps):
    sink = Collector()
    config = StatsReporterConfig(2, [sink])
    tables = [["a", "b"], ["b", "c"], ["c", "d"], None, None]
    modules = [stock_module(config, names) for names in tables]
    for index in order * steps:
        call(modules[index], index + 1)
    assert config.flush()
    assert names_by_batch_size(sink.events) == set(
        enumerate(["tbe", "tbe#2", "tbe", "tbe", "tbe#2"], 1)
    )
    own = [e.step for e in sink.events if e.name == "tbe.fwd_input_count" and e.value == 5]
    assert own == list(range(2, steps + 1, 2))


@pytest.mark.timeout(20)
def test_a_module_that_never_runs_delays_another_by_one_step():
    events = queue.SimpleQueue()
    config = StatsReporterConfig(2, [events.put])
    _unused, module = stock_module(config, ["a", "b"]), stock_module(config, ["c", "d"])
    train(module, 3)
    event = events.get()
    assert (event.step, event.module) == (2, "tbe")


def test_modules_that_share_a_reporter_get_names_of_their_own():
    sink = Collector()
    config = StatsReporterConfig(1, [sink])
    first, second = stock_module(config, None), stock_module(config, None)
    second.stats_reporter = first.stats_reporter
    call(first, 1)
    call(second, 2)
    assert config.flush()
    assert names_by_batch_size(sink.events) == {(1, "tbe"), (2, "tbe#2")}


@pytest.mark.parametrize("has_reported", [False, True])
@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_copies_keep_their_names(how, has_reported, tmp_path):
    config = StatsReporterConfig(1, [JsonLinesSink(tmp_path / "stats")])
    modules = [stock_module(config, None) for _ in range(2)]
    for module in modules * has_reported:
        train(module, 1)
    modules.reverse()
    copies = copy.deepcopy(modules)
    if how == "pickle":  # FBGEMM's own module does not pickle.
        reporters = pickle.loads(pickle.dumps([module.stats_reporter for module in modules]))
        for module, reporter in zip(copies, reporters, strict=True):
            module.stats_reporter = reporter
    for ids, module in zip((20, 10), copies, strict=True):
        call(module, ids)
    assert config.flush()
    lines = map(json.loads, (tmp_path / "stats").read_text().splitlines())
    names = {line["value"]: line["module"] for line in lines if "input_count" in line["name"]}
    assert (names[10], names[20]) == ("tbe", "tbe#2")


def test_it_subclasses_fbgemm_without_a_deprecation_warning(monkeypatch):
    monkeypatch.delitem(sys.modules, "fbgemm_gpu.runtime_monitor", raising=False)
    spec = importlib.util.find_spec("recsys_monitoring._fbgemm")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        spec.loader.exec_module(importlib.util.module_from_spec(spec))
    monkeypatch.undo()
    trainer = sys.modules[SplitTableBatchedEmbeddingBagsCodegen.__module__]
    assert isinstance(StatsReporterConfig(1), trainer.TBEStatsReporterConfig)
    assert isinstance(StatsReporterConfig(1).create_reporter(), trainer.TBEStatsReporter)


@pytest.mark.parametrize("interval", [1, 2, 7])
def test_the_next_reporting_step_is_the_first_that_says_so(interval):
    reporter = StatsReporterConfig(interval, [Collector()]).create_reporter()
    for step in range(1, 20):
        expected = next(filter(reporter.should_report, range(step, 100)))
        assert reporter.next_report_step(step) == expected


def test_deep_copies_report_to_the_original_sink():
    sink = Collector()
    config = StatsReporterConfig(1, [sink])
    assert {config: "grouped"}[copy.deepcopy(config)] == "grouped"
    train(copy.deepcopy(stock_module(config, ["a", "b"])), 1)
    assert config.flush()
    assert "tbe.fwd_output_size" in {event.name for event in sink.events}


def test_a_used_config_and_reporter_survive_pickling(tmp_path):
    config = StatsReporterConfig(2, [JsonLinesSink(tmp_path / "stats"), LoggingSink("quiet")])
    reporter = config.create_reporter()
    report(reporter, [2])
    assert pickle.loads(pickle.dumps(config)) == config
    report(pickle.loads(pickle.dumps(reporter)), [4])
    assert config.flush()
    lines = (tmp_path / "stats").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [2, 4]


@pytest.mark.parametrize("interval", [0, -1, 1.5, 100.0, float("nan"), "10", None, True])
def test_a_bad_interval_is_refused(interval):
    with pytest.raises((TypeError, ValueError), match="interval must be a positive integer"):
        StatsReporterConfig(interval, [print])


@pytest.mark.parametrize("sinks", [[], None, "stats.jsonl", [print, 3], [LoggingSink]])
def test_bad_sinks_are_refused(sinks):
    with pytest.raises((TypeError, ValueError), match="sink"):
        StatsReporterConfig(1, sinks)


@pytest.mark.parametrize("error", [OSError("no space"), SystemExit("no space")])
def test_a_failing_sink_warns_once_and_recovers(error, caplog):
    received, healthy = [], Collector()

    def flaky(event):
        if event.step < 5:
            raise error
        received.append(event.step)

    config = StatsReporterConfig(1, [flaky, healthy])
    report(config.create_reporter(), range(4))
    report(config.create_reporter(), range(4, 8))
    assert config.flush()
    assert received == [5, 6, 7]
    assert len(healthy.events) == 8
    [warning] = warnings_of(caplog)
    assert "flaky" in warning
    assert "no space" in warning


def test_a_stuck_sink_holds_a_bounded_queue_and_warns_once(caplog):
    released, received = threading.Event(), []

    def stuck(event):
        released.wait()
        received.append(event.step)

    config = StatsReporterConfig(1, [stuck], queue_size=10)
    report(config.create_reporter(), range(1000))
    assert not config.flush(timeout=0.01)
    released.set()
    assert config.flush()
    assert received == list(range(10))
    while not warnings_of(caplog):
        time.sleep(0.01)
    [warning] = warnings_of(caplog)
    assert "10 events behind" in warning


def test_many_amounts_give_the_events_of_single_ones_up_to_the_queues_size(caplog):
    labels = (("tbe.ids", "a"), ("tbe.table_bytes", "b\n"), ("tbe.bad_ids[f]", "a"))
    many, single = Collector(), Collector()
    configs = StatsReporterConfig(1, [many], queue_size=3), StatsReporterConfig(1, [single])
    configs[0].create_reporter().report_data_amounts(7, labels * 2, [1, 2, 3] * 2, "module")
    for amount, (name, table) in enumerate(labels, 1):
        configs[1].create_reporter().report_data_amount(7, name, amount, table, "module")
    assert all(config.flush() for config in configs)
    assert [e._replace(time=0) for e in many.events] == [e._replace(time=0) for e in single.events]
    while not warnings_of(caplog):
        time.sleep(0.01)
    assert "3 events behind" in warnings_of(caplog)[0]


@pytest.mark.timeout(20)
@pytest.mark.parametrize("ending", ["flush", "filling queue", "time"])
def test_a_sinks_pause_ends(ending, monkeypatch):
    monkeypatch.setattr(_delivery, "_PAUSE_SECONDS", 0.1 if ending == "time" else 1000)
    received = queue.SimpleQueue()
    config = StatsReporterConfig(1, [received.put], queue_size=20)
    reporter = config.create_reporter()
    report(reporter, [0])
    assert received.get().step == 0
    time.sleep(0.05)
    report(reporter, [1])
    if ending != "time":
        with pytest.raises(queue.Empty):
            received.get(timeout=0.05)
    if ending == "flush":
        assert config.flush()
    if ending == "filling queue":
        report(reporter, range(2, 6))
    assert received.get().step == 1


@pytest.mark.timeout(20)
def test_a_stuck_log_handler_does_not_stop_the_caller():
    released, entered = threading.Event(), threading.Event()

    class Stuck(logging.Handler):
        def emit(self, record):
            entered.set()
            released.wait()

    handler, logger = Stuck(), logging.getLogger("recsys_monitoring")
    logger.addHandler(handler)
    config = StatsReporterConfig(1, [LoggingSink(level=logging.ERROR)], queue_size=2)
    try:
        report(config.create_reporter(), [0])
        entered.wait()
        report(config.create_reporter(), range(10))
        assert not config.flush(timeout=0)
    finally:
        released.set()
        logger.removeHandler(handler)
    assert config.flush()


def test_exit_flushes_a_slow_sink_and_abandons_a_stuck_one():
    # The queues need no FBGEMM, whose import would be most of this test's time.
    script = """
import threading, time
from recsys_monitoring import _delivery, _event
_delivery._EXIT_STALL_SECONDS = 1
def at(step):
    return _event.Report.of(_event.Event("tbe.ids", 1, "count", step, 0, "m", (), None, 0.0))
slow = _delivery.channel_for(lambda event: (time.sleep(0.01), print(event.step)))
stuck = _delivery.channel_for(lambda event: threading.Event().wait())
for step in range(20):
    slow.put(at(step), 100)
    stuck.put(at(step), 100)
_delivery.before_flush.add(lambda: slow.put(at(20), 100))
raise SystemExit(3)
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert (result.returncode, result.stdout.split()) == (3, [str(step) for step in range(21)])
    assert "did not take its last 20 events" in result.stderr


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_forked_worker_flushes_its_own_events_and_not_its_parents(tmp_path):
    file = JsonLinesSink(tmp_path / "stats")

    def slow(event):
        time.sleep(0.02)
        file(event)

    config = StatsReporterConfig(1, [slow])
    reporter = config.create_reporter()
    report(reporter, range(5))
    worker = multiprocessing.get_context("fork").Process(
        target=report, args=(reporter, range(5, 10))
    )
    worker.start()
    worker.join(30)
    assert config.flush()
    lines = (tmp_path / "stats").read_text().splitlines()
    assert sorted(json.loads(line)["step"] for line in lines) == list(range(10))


def test_modules_that_share_a_sink_share_its_thread():
    events = []
    assert _delivery.channel_for(events.append) is _delivery.channel_for(events.append)
    assert _delivery.channel_for(Collector()) is not _delivery.channel_for(Collector())
