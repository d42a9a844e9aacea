"""Rows, their order and the lines in messages do not depend on the cores, or on any cuts."""

import gzip
import os
import signal
import subprocess

import pyarrow.csv
import pyarrow.parquet
import pytest

from recsys_tools.data import encoder, lines, sources, workers
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError
from recsys_tools.train.job import prepare_job
from recsys_tools.train.settings import Request

from .click_files import HEADER, as_text, click_rows, read, write

ROWS = click_rows(1500)
# Most cuts of this text fall inside quotes.
QUOTED = [[*row[:4], f'"{row[4]}\r\nnorth\r\nside"', row[5]] for row in ROWS]
TEXT = as_text([HEADER, *QUOTED[:900], [""], *QUOTED[900:]], end="\r\n")
SAVED_AS = {
    "plain": str.encode,
    "UTF-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: b"".join(
        gzip.compress(text[at : at + 999].encode()) for at in range(0, len(text), 999)
    ),
}


@pytest.fixture(params=[1, 3], ids="{} cores".format)
def cut_small(request, monkeypatch):
    def cut():
        monkeypatch.setattr(workers, "cores", lambda: request.param)
        monkeypatch.setattr(encoder, "_BYTES_PER_WORKER", 1)
        monkeypatch.setattr(lines, "BLOCK_BYTES", 9000)
        monkeypatch.setattr(sources, "_CHUNK_ROWS", 100)
        monkeypatch.setattr(sources, "_SAMPLE_ROWS", 200)

    return cut


def checksum(*files):
    with prepare_job(Request({"files": list(map(str, files))})) as job:
        return job.record.checksum


@pytest.mark.parametrize("way", SAVED_AS)
def test_text_gives_the_same_rows_and_notes(way, cut_small, tmp_path, capsys):
    path = write(tmp_path / "log", SAVED_AS[way](TEXT))
    expected, notes = read(path), capsys.readouterr().err
    assert len(expected[1]) == 1500
    assert "blank lines skipped: 1, the first at line 2702" in notes
    cut_small()
    assert (read(path), capsys.readouterr().err) == (expected, notes)


@pytest.mark.parametrize("way", ["plain", "gzip"])
def test_the_first_fault_is_named_with_its_line(way, cut_small, tmp_path):
    cut_small()
    good = as_text([HEADER, *ROWS])
    faulty = good + "1,2\n" + as_text(ROWS) + "2,1.5,3,4,oslo,\n"
    files = [write(tmp_path / n, SAVED_AS[way](t)) for n, t in [("a", faulty), ("b", '1,"\n')]]
    with pytest.raises(UserError, match="/a: line 1502: the row has 2 cell"):
        read(*files)
    with pytest.raises(UserError, match="line 1502: byte 0xff"):
        read(write(tmp_path / "c", good.encode() + b"\xff\n"))


def test_the_same_rows_in_other_files_have_the_same_checksum(cut_small, tmp_path):
    text = write(tmp_path / "log.csv", as_text([HEADER, *ROWS]))
    expected, table = checksum(text), pyarrow.csv.read_csv(text)
    cut_small()
    for group in (70, 1500):
        pyarrow.parquet.write_table(table, tmp_path / "log.parquet", row_group_size=group)
        assert checksum(tmp_path / "log.parquet") == expected
    parts = [ROWS[:800], *(ROWS[at : at + 100] for at in range(800, 1500, 100))]
    files = [write(tmp_path / f"{n}.csv", as_text([HEADER, *p])) for n, p in enumerate(parts)]
    assert checksum(*files) == expected
    assert checksum(*files[:-2], *files[:-3:-1]) != expected


def test_a_pipe_is_read_once(cut_small, tmp_path):
    expected = read(write(tmp_path / "log.csv", TEXT))
    cut_small()
    os.mkfifo(pipe := tmp_path / "pipe")
    # From another process, as a forked reader would keep this one's end open.
    writer = subprocess.Popen(["cp", tmp_path / "log.csv", pipe])
    assert read(pipe) == expected
    assert writer.wait(10) == 0


@pytest.mark.parametrize("cut_small", [3], indirect=True)
def test_a_worker_that_is_killed_ends_the_reading(cut_small, tmp_path, monkeypatch):
    cut_small()
    monkeypatch.setattr(Schema, "encode", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(UserError, match="a process that read the files died"):
        read(write(tmp_path / "log.csv", TEXT))
