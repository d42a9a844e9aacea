"""Hosts split the parsing between them, and fail together. Threads simulate the hosts."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from recsys_tools.data.schema import Schema
from recsys_tools.train.job import prepare_job
from recsys_tools.train.reading import Hosts
from recsys_tools.train.settings import Request

from .click_files import HEADER, as_text, click_rows, write

ROWS = click_rows(500)


@pytest.fixture
def files(tmp_path):
    parts = ROWS[:200], ROWS[200:350], ROWS[350:]
    return [write(tmp_path / f"{n}.csv", as_text([HEADER, *part])) for n, part in enumerate(parts)]


def rows_of(request, *hosts):
    with prepare_job(request, *hosts) as job:
        rows = job.train.spool.read(np.array([0]))
        return rows.table.tolist(), rows.items.tolist()


def on_hosts(*requests):
    barrier, values = threading.Barrier(len(requests), timeout=20), [None] * len(requests)

    def host(index):
        def gather(value):
            values[index] = pickle.dumps(value)
            barrier.wait()
            everyone = list(map(pickle.loads, values))
            barrier.wait()
            return everyone

        return rows_of(requests[index], Hosts(index, len(requests), gather))

    with ThreadPoolExecutor(len(requests)) as pool:
        return [pool.submit(host, index) for index in range(len(requests))]


@pytest.mark.parametrize(("caches", "parses"), [([None] * 2, 3), ("aa", 3), ("ab", 6)])
def test_each_file_is_parsed_on_one_host(caches, parses, files, tmp_path, monkeypatch):
    expected, parsed, encode = rows_of(Request({"files": files})), [], Schema.encode
    monkeypatch.setattr(Schema, "encode", lambda *args: parsed.append(1) or encode(*args))
    hosts = on_hosts(*(Request({"files": files}, cache=c and tmp_path / c) for c in caches))
    assert [host.result() for host in hosts] == [expected] * 2
    assert len(parsed) == parses


def test_the_first_fault_ends_every_host(files, tmp_path):
    for number, count in ((1, 150), (2, 3)):
        write(tmp_path / f"{number}.csv", as_text([HEADER, *ROWS[:count], ["7", *ROWS[0][1:]]]))
    for host in on_hosts(*[Request({"files": files})] * 3):
        assert "1.csv: line 152" in str(host.exception())
    for host in on_hosts(Request({"files": files}), Request({"files": ["missing.csv"]})):
        assert str(host.exception()) == "missing.csv: no such file or folder (on host 2 of 2)"
