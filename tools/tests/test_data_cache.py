"""`--cache` skips parsing, and never gives other rows than parsing would."""

import json
import os
import shutil
from unittest import mock

import pytest

from recsys_tools.data import cache
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError

from .click_files import HEADER, as_text, click_rows, read, write

ROWS = click_rows()


@pytest.fixture
def log(tmp_path):
    return write(tmp_path / "log.csv", as_text([HEADER, *ROWS, [""]]))


@pytest.fixture
def folder(log, tmp_path):
    read(log, cache=tmp_path / "cache")
    return tmp_path / "cache"


def without_parsing():
    return mock.patch.object(Schema, "encode", side_effect=AssertionError("it was parsed"))


def test_a_file_or_its_copy_is_parsed_once(log, folder, tmp_path, capsys):
    expected, copy = read(log), shutil.copy(log, tmp_path / "copy.csv")
    with without_parsing():
        assert read(log, cache=folder) == read(copy, cache=folder) == expected
    assert "copy.csv: blank lines skipped: 1, the first at line 302" in capsys.readouterr().err


def test_a_change_that_keeps_the_size_and_the_time_is_noticed(log, folder, tmp_path):
    before, status = read(log), os.stat(log)
    write(tmp_path / "log.csv", as_text([HEADER, *ROWS[::-1], [""]]))
    os.utime(log, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert read(log, cache=folder)[1] == before[1][::-1]


@pytest.mark.parametrize("options", [{"label": "click==0"}, {"ignore": ["city"]}, {"decimal": "."}])
def test_other_options_have_rows_of_their_own(options, log, folder):
    assert read(log, cache=folder, **options) == read(log, **options)
    assert len(list(folder.glob("*.rows"))) == 2


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def drop_the_segments(path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"segments": []}))


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.rows", flip_a_bit),
        ("*.rows", lambda path: os.truncate(path, 100)),
        ("*.rows", os.remove),
        ("*.json", drop_the_segments),
        ("*.json", lambda path: os.truncate(path, 100)),
        ("*.json", os.remove),  # as after a kill
        ("*.stamp", flip_a_bit),
    ],
)
def test_a_damaged_entry_is_made_again(pattern, damage, log, folder):
    expected = read(log)
    damage(*folder.glob(pattern))
    assert read(log, cache=folder) == expected
    with without_parsing():
        assert read(log, cache=folder) == expected
    assert len(list(folder.glob("*.rows"))) == 1


def test_another_format_is_left_alone(log, folder, monkeypatch):
    [index] = folder.glob("*.json")
    assert json.loads(index.read_text())["format_version"] == 3
    monkeypatch.setattr(cache, "FORMAT_VERSION", 4)
    read(log, cache=folder)
    assert len(list(folder.glob("*.rows"))) == 2


def test_a_fault_leaves_no_rows_behind(log, tmp_path):
    totals = as_text([[*row[1:], row[0]] for row in [HEADER, *ROWS]]) + "Sum,1,1,a,b,1\n"
    with pytest.raises(UserError, match="line 302: this row has totals"):
        read(write(tmp_path / "bad.csv", totals), cache=tmp_path, categorical=["price"])
    assert not list(tmp_path.glob("*.rows"))
    with pytest.raises(UserError, match=r"cannot keep the encoded rows .* --cache"):
        read(log, cache=tmp_path / "log.csv")
