"""`recsys bench checkpoint` reports times only for a save that loads again."""

import json
from unittest import mock

import pytest

from recsys_sharding import CheckpointManager
from recsys_tools.bench.checkpoint.measure import Settings, measure
from recsys_tools.errors import UserError
from testkit.ranks import run_once

from .recsys_command import recsys


def test_it_reports_each_time_and_leaves_no_file(tmp_path):
    options = "--max-rows", 50, "--repeats", 1, "--device", "cpu", "--folder", tmp_path, "--json"
    result = json.loads(recsys("bench", "checkpoint", *options).stdout)
    assert min(result[f"{name}_ms"] for name in ("dcp", "blocking", "background", "restore")) > 0
    assert not list(tmp_path.iterdir())


def without_loading(_kind, folder):
    with mock.patch.object(CheckpointManager, "restore"), pytest.raises(UserError, match="wrong"):
        measure(Settings(str(folder), 50, 4, 1, 0))


def test_weights_that_do_not_come_back_are_refused(tmp_path):
    run_once("cpu", 1, without_loading, tmp_path)
