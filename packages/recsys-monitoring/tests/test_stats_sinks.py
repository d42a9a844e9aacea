import errno
import http.client
import json
import os
import socket
import sys

import pytest
from prometheus_client import REGISTRY
from prometheus_client.parser import text_string_to_metric_families
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from recsys_monitoring import (
    JsonLinesSink,
    LoggingSink,
    PrometheusSink,
    StatsReporterConfig,
    TensorBoardSink,
)
from recsys_monitoring._sinks.tensorboard import _find_crc32c

NAMES = [
    "plain",
    'say "hi"} 1',
    "two\nlines\r\u2028",
    "back\\slash\\n",
    "商品/عميل",
    "%s {rank} \x1b[31m",
    "../up",
]


def send(sink, step=10, names=NAMES):
    config = StatsReporterConfig(1, [sink])
    reporter = config.create_reporter()
    for value, name in enumerate(names):
        reporter.report_data_amount(step, "tbe.ids", step + value, name, "m")
    reporter.report_data_amount(step, "tbe.feature_out_of_range_ids[a]\n[b]", 2, "plain", "m")
    reporter.report_duration(step, "tbe.forward_time", 1.5, "<2 tables>: ['a', 'b']", "m")
    assert config.flush()


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_scalars(folder):
    run = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(scalar.step, scalar.value) for scalar in run.Scalars(tag)]
        for tag in run.Tags()["scalars"]
    }


def scrape(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {family.name: family.samples for family in families}


@pytest.fixture(autouse=True)
def rank_two(monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")


def test_log_lines_show_by_default_and_hold_no_control_characters(caplog):
    send(LoggingSink())
    assert len(caplog.messages) == len(NAMES) + 2
    assert all(message.isprintable() for message in caplog.messages)
    assert caplog.messages[4] == "rank 2 step 10 module 'm' tables ['商品/عميل']: tbe.ids 14"
    assert caplog.messages[-1].endswith("tables ['a', 'b']: tbe.forward_time 1.500 ms")


def test_a_log_line_holds_one_table_at_one_step(caplog):
    config = StatsReporterConfig(1, [LoggingSink()])
    reporter = config.create_reporter()
    names = (("tbe.ids", "a"), ("tbe.table_bytes", "a"), ("tbe.table_bytes", "b"))
    reporter.report_data_amounts(1, names, [7, 3 << 20, 64], "m")
    reporter.report_data_amounts(2, names[2:], [65], "m")
    assert config.flush()
    assert caplog.messages == [
        "rank 2 step 1 module 'm' tables ['a']: tbe.ids 7, tbe.table_bytes 3.00 MB",
        "rank 2 step 1 module 'm' tables ['b']: tbe.table_bytes 64 bytes",
        "rank 2 step 2 module 'm' tables ['b']: tbe.table_bytes 65 bytes",
    ]


def test_json_lines_hold_every_field(tmp_path):
    send(JsonLinesSink(tmp_path / "new" / "stats-{rank}.jsonl"))
    *ids, feature, duration = read_lines(tmp_path / "new" / "stats-2.jsonl")
    assert [line["tables"] for line in ids] == [[name] for name in NAMES]
    assert (feature["name"], feature["feature"]) == ("tbe.feature_out_of_range_ids", "a]\n[b")
    assert duration.pop("time") > 1e9
    assert duration == {
        "version": 1,
        "name": "tbe.forward_time",
        "value": 1.5,
        "unit": "ms",
        "step": 10,
        "rank": 2,
        "module": "m",
        "tables": ["a", "b"],
        "feature": None,
    }


def test_json_lines_stay_valid_after_a_torn_line_and_for_odd_values(tmp_path):
    path = tmp_path / "stats.jsonl"
    path.write_text('{"version": 1, "na')
    config = StatsReporterConfig(1, [JsonLinesSink(path)])
    config.create_reporter().report_duration(1, "time", float("nan"), "caf\udce9")
    assert config.flush()
    line = json.loads(path.read_text().splitlines()[1])
    assert (line["value"], line["tables"]) == (None, ["caf\\udce9"])


@pytest.fixture(params=["google_crc32c", "tensorboard"])
def each_checksum(request, monkeypatch):
    if request.param == "google_crc32c":
        pytest.importorskip("google_crc32c")
    else:
        monkeypatch.setitem(sys.modules, "google_crc32c", None)
    _find_crc32c.cache_clear()
    yield
    _find_crc32c.cache_clear()


def test_tensorboard_reads_the_event_file(tmp_path, each_checksum):
    send(TensorBoardSink(tmp_path), step=10)
    send(TensorBoardSink(tmp_path), step=20)
    expected = {
        f"tbe.ids/m/{name}": [(10, 10 + value), (20, 20 + value)]
        for value, name in enumerate(NAMES)
    }
    expected["tbe.feature_out_of_range_ids/m/plain/a]\n[b"] = [(10, 2), (20, 2)]
    expected["tbe.forward_time/m/a, b"] = [(10, 1.5), (20, 1.5)]
    assert read_scalars(tmp_path / "rank2") == expected


@pytest.mark.parametrize("kind", [JsonLinesSink, TensorBoardSink])
def test_a_disk_that_fills_mid_write_leaves_a_readable_file(kind, tmp_path, monkeypatch, caplog):
    sink, write = kind(tmp_path / "stats"), os.write

    def write_to_full_disk(file, data):
        write_to_full_disk.calls += 1
        if write_to_full_disk.calls > 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, data[:20])

    write_to_full_disk.calls = 0
    send(sink, step=10)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write_to_full_disk)
        send(sink, step=20)
        send(sink, step=30)
    send(sink, step=40)
    if kind is JsonLinesSink:
        steps = {line["step"] for line in read_lines(tmp_path / "stats")}
    else:
        steps = {step for step, _ in read_scalars(tmp_path / "stats" / "rank2")["tbe.ids/m/plain"]}
    assert steps == {10, 40}
    assert sum("No space left" in message for message in caplog.messages) == 1


def test_prometheus_serves_the_latest_values_once_its_port_is_free(caplog):
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        port = occupant.getsockname()[1]
        send(PrometheusSink(port - 1), step=5)
    assert sum("Address already in use" in message for message in caplog.messages) == 1
    send(PrometheusSink(port - 1), step=10)
    send(PrometheusSink(port - 1), step=20)
    metrics = scrape(port)
    common = {"rank": "2", "module": "m"}
    assert [(sample.labels, sample.value) for sample in metrics["recsys_tbe_ids"]] == [
        ({**common, "table": name}, 20 + value) for value, name in enumerate(NAMES)
    ]
    [duration] = metrics["recsys_tbe_forward_time_seconds"]
    assert (duration.labels, duration.value) == ({**common, "tables": '["a", "b"]'}, 0.0015)
    assert metrics["recsys_tbe_feature_out_of_range_ids"][0].labels["feature"] == "a]\n[b"
    assert metrics["recsys_report_step"][0].value == 20


def test_prometheus_without_a_port_joins_the_default_registry():
    send(PrometheusSink())
    labels = {"rank": "2", "module": "m", "table": "plain"}
    assert REGISTRY.get_sample_value("recsys_tbe_ids", labels) == 10


@pytest.mark.parametrize(
    ("kind", "argument", "message"),
    [
        (PrometheusSink, 0, "port must be"),
        (PrometheusSink, "9400", "port must be"),
        (JsonLinesSink, "", "not a local path"),
        (TensorBoardSink, "s3://bucket/run", "not a local path"),
        (LoggingSink, 20, "logger must be"),
    ],
)
def test_bad_arguments_are_refused(kind, argument, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kind(argument)
