import itertools
import json
import time
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from recsys_monitoring import StatsReporterConfig
from recsys_tools import bench
from recsys_tools.bench.monitoring import calls, overhead
from recsys_tools.bench.monitoring.overhead import full_dlrm
from recsys_tools.bench.monitoring.settings import Settings, Sink
from testkit.ranks import run_once

SMALL = [
    "monitoring",
    "--device=cpu",
    "--tables=1",
    "--batch-size=4",
    "--interval=2",
    "--seconds=0",
]


def test_the_timed_steps_report_and_wait_for_their_sink(monkeypatch):
    steps = []

    def slow(event):
        time.sleep(0.02)
        steps.append(event.step)

    monkeypatch.setattr(overhead, "make_sink", lambda *_: slow)
    result = CliRunner().invoke(bench.app, [*SMALL, "--json"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert [row["batch_size"] for row in report["statistics"]] == [4]
    # Eleven steps of warm-up, then two reports, each of two times and three counts.
    assert [step for step in steps if step > 11] == [12] * 5 + [14] * 5
    assert len(steps) == 7 * 5 + 2  # The two sizes come once.
    assert len(report["call_nanoseconds"]) == 5


def count_dlrm_events(_kind, steps):
    events = []
    config = StatsReporterConfig(2, [events.append])
    step = full_dlrm("cpu", 4, cuda_graphs=False)(config)
    for _ in range(steps):
        step()
    assert config.flush()
    return len(events)


def test_a_full_dlrm_reports_each_of_its_tables():
    assert run_once("cpu", 1, count_dlrm_events, 7) == [3 * (2 + 26 * 3) + 26 * 2]


def test_a_known_overhead_is_recovered_on_a_host_that_slows_down(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(overhead, "time", clock)

    def make(config):
        steps = itertools.count(1)

        def step():
            reports = config is not None and next(steps) % config.interval == 0
            clock.now += 0.001 * (1 + clock.now / 10) * (1.5 if reports else 1)

        return step

    settings = Settings("cpu", [1], (1, 1), False, Sink.jsonl, 25, 10)
    result = overhead.measure_overhead(make, 1, settings)
    assert result.overhead == pytest.approx(0.5 / 25, rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        ["--sink=logging"],
        ["--sink=tensorboard"],
        ["--dlrm"],
        pytest.param(["--dlrm", "--cuda-graphs", "--device=cuda"], marks=pytest.mark.gpu),
    ],
)
def test_each_step_and_sink_writes_its_events(options):
    result = CliRunner().invoke(bench.app, [*SMALL, *options, "--json"])
    assert result.exit_code == 0, result.output
    (row,) = json.loads(result.stdout)["statistics"]
    assert row["step"] == ("dlrm" if "--dlrm" in options else "lookup")
    assert row["written_bytes"] > 1000


def test_a_sinks_time_covers_every_event_of_a_report(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def one_microsecond(event):
        clock.now += 1e-6

    monkeypatch.setattr(calls, "time", clock)
    monkeypatch.setattr(calls, "make_sink", lambda *_: one_microsecond)
    assert calls.measure_sinks(4) == pytest.approx({kind.value: 4 * 3 + 2 for kind in Sink})


def test_the_text_names_each_cost():
    result = CliRunner().invoke(bench.app, SMALL)
    assert "after its one emission" in result.stdout
    assert "queued and flushed" in result.stdout
    assert "Statistics every 2 steps" in result.stdout


@pytest.mark.parametrize("option", ["--bag=1000000000", "--cuda-graphs"])
def test_what_cannot_be_timed_is_refused(option):
    assert CliRunner().invoke(bench.app, [*SMALL, option]).exit_code == 2
