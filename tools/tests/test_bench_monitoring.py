import json
import time

import pytest
from typer.testing import CliRunner

from recsys_tools import bench
from recsys_tools.bench.monitoring import overhead

SMALL = [
    "monitoring",
    "--device=cpu",
    "--tables=1",
    "--batch-size=4",
    "--interval=2",
    "--reports=3",
    "--repeats=2",
]


def test_the_timed_steps_report_and_wait_for_their_sink(monkeypatch):
    steps = []

    def slow(event):
        time.sleep(0.02)
        steps.append(event.step)

    monkeypatch.setattr(overhead, "_make_sink", lambda *_: slow)
    result = CliRunner().invoke(bench.app, [*SMALL, "--json"])
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert [row["batch_size"] for row in report["statistics"]] == [4]
    # Eleven steps of warm-up, then two runs of three reports, each of two times and three counts.
    assert [step for step in steps if 11 < step < 22] == sorted([*range(12, 22, 2)] * 5)
    assert steps[-1] == 22
    assert len(report["call_nanoseconds"]) == 5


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


def test_the_text_names_both_costs():
    result = CliRunner().invoke(bench.app, SMALL)
    assert "after its one emission" in result.stdout
    assert "Statistics every 2 steps" in result.stdout


@pytest.mark.parametrize("option", ["--bag=1000000000", "--cuda-graphs"])
def test_what_cannot_be_timed_is_refused(option):
    assert CliRunner().invoke(bench.app, [*SMALL, option]).exit_code == 2
