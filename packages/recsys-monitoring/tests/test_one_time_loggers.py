import copy
import logging
import os
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import recsys_monitoring
from recsys_monitoring import LazyStr, format_size, one_time_logger, one_time_rank0_logger


@pytest.fixture
def name(request):
    return f"one_time.{request.node.name}"


@pytest.mark.parametrize("make", [one_time_logger, one_time_rank0_logger])
def test_each_call_site_emits_once(make, name, caplog):
    for attempt in range(5):
        make(name).warning("first %d", attempt)
        make(name).warning("second %d", attempt)
    assert caplog.messages == ["first 0", "second 0"]


def test_the_plain_logger_of_that_name_still_repeats(name, caplog):
    one_time_logger(name)
    for _ in range(3):
        logging.getLogger(name).warning("again")
    assert caplog.messages == ["again"] * 3


def test_records_name_the_caller(name, caplog):
    logger = one_time_logger(name)
    line = sys._getframe().f_lineno
    for _ in range(2):
        logger.error("method")
        logger.log(logging.ERROR, "log")
        logger.exception("exception")
        logging.LoggerAdapter(logger, {}).error("adapter")
        logger.getChild("child").error("child")
    assert [(record.pathname, record.lineno) for record in caplog.records] == [
        (__file__, line + offset) for offset in range(2, 7)
    ]


def test_stacklevel_moves_the_call_site(name, caplog):
    def helper():
        one_time_logger(name).warning("from a helper", stacklevel=2)

    line = sys._getframe().f_lineno
    for _ in range(2):
        helper()
        helper()
    assert [record.lineno for record in caplog.records] == [line + 2, line + 3]


@pytest.mark.parametrize("gate", ["logger", "parent", "handler"])
def test_a_disabled_level_does_not_count_as_the_one_emission(gate, name, caplog, monkeypatch):
    logger = one_time_logger(f"{name}.leaf")
    monkeypatch.setattr(logger, "propagate", False)
    logger.addHandler(caplog.handler)
    logging.getLogger(name).setLevel(logging.INFO)
    gates = {"logger": logger, "parent": logging.getLogger(name), "handler": caplog.handler}
    for attempt, level in enumerate([logging.ERROR, logging.ERROR, logging.INFO, logging.INFO]):
        gates[gate].setLevel(level)
        logger.info("attempt %d", attempt)
    assert caplog.messages == ["attempt 2"]


def test_racing_threads_emit_once(name, caplog):
    barrier = threading.Barrier(8)

    def race():
        for lap in range(50):
            barrier.wait()
            one_time_logger(f"{name}.{lap}").warning("%d", lap)

    threads = [threading.Thread(target=race) for _ in range(barrier.parties)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(map(int, caplog.messages)) == list(range(50))


@pytest.mark.parametrize(("rank", "expected"), [("0", 1), ("3", 0), ("", 1), (None, 1)])
def test_rank_comes_from_the_environment_without_a_group(rank, expected, name, caplog, monkeypatch):
    logger = one_time_rank0_logger(name)
    monkeypatch.delenv("RANK", raising=False)
    if rank is not None:
        monkeypatch.setenv("RANK", rank)
    logger.warning("hello")
    assert len(caplog.records) == expected


def test_they_are_loggers_without_handlers_that_survive_copying(name):
    for logger in (one_time_logger(name), one_time_rank0_logger(name)):
        assert isinstance(logger, logging.Logger)
        assert (logger.name, logger.handlers) == (name, [])
        assert pickle.loads(pickle.dumps(logger)) is logger
        assert copy.deepcopy(logger) is logger


def test_lazy_text_is_built_only_when_emitted(name, caplog):
    calls = []

    def describe(size, *, noun):
        calls.append(size)
        return f"{size} {noun}"

    logger = one_time_logger(name)
    for size in range(3):
        logger.debug("%s", LazyStr(describe, -1, noun="hidden"))
        logger.warning("%s", LazyStr(describe, size, noun="rows"))
    assert caplog.messages == ["0 rows"]
    assert set(calls) == {0}
    assert f"{LazyStr(lambda: 7):>3}" == "  7"
    with pytest.raises(TypeError, match="takes a function"):
        LazyStr("already text")


@pytest.mark.parametrize(
    ("nbytes", "text"),
    [
        (0, "0.00 MB"),
        (3 << 19, "1.50 MB"),
        (1023 << 20, "1023.00 MB"),
        ((1 << 30) - 1, "1.00 GB"),
        (-(5 << 29), "-2.50 GB"),
        (1 << 41, "2048.00 GB"),
    ],
)
def test_format_size(nbytes, text):
    assert format_size(nbytes) == text


def test_the_package_works_on_the_standard_library_alone(tmp_path):
    (tmp_path / "recsys_monitoring").symlink_to(Path(recsys_monitoring.__file__).parent)
    script = """
import atexit, logging, multiprocessing.util
exit_hooks = atexit._ncallbacks()
from recsys_monitoring import *
from recsys_monitoring import _delivery
assert atexit._ncallbacks() == exit_hooks
one_time_rank0_logger("app").warning("hello")
assert not logging.root.handlers
for make in (lambda: TensorBoardSink("runs"), PrometheusSink):
    try:
        make()
    except ImportError as error:
        print(error)
from recsys_monitoring import StatsReporterConfig
"""
    environment = {**os.environ, "PYTHONPATH": str(tmp_path), "RANK": "0"}
    command = [sys.executable, "-S", "-c", script]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.stderr.startswith("hello\n")
    assert "pip install tensorboard" in result.stdout
    assert "pip install prometheus-client" in result.stdout
    assert "StatsReporterConfig needs torch and FBGEMM" in result.stderr.splitlines()[-1]
