"""Records of every format open as today's, with fields that select their release's behaviour."""

import json
from dataclasses import replace

import pytest

from recsys_tools import stored
from recsys_tools.data.features import Features
from recsys_tools.data.labels import Label
from recsys_tools.data.schema import Schema
from recsys_tools.errors import UserError
from recsys_tools.train.record import RunRecord
from recsys_tools.train.run_folder import RunFolder
from recsys_tools.train.settings import Settings

SCHEMA = Schema(["y", "a", "b"], [Label("y", "", "")], [], [], ["a", "b"], ["|,;", "^"], {})
SETTINGS = Settings(labels=["y"], hash_ids=True, table_rows=64)
TODAY = RunRecord(SETTINGS, SCHEMA, Features([], [], [64, 64], [0.5]), rows=9, checksum=7)
FIRST_MODEL = {"has_shortcuts": False, "adagrad_eps": 1e-8}
FIRST_READER = {"checksum_kind": "crc32", "strict_quotes": True}
BY_NAME = {"selects_files_by_name": True}


def store(folder, version, **more):
    schema = {"columns": ["y", "a", "b"], "label": {"column": "y", "test": "", "value": ""}}
    schema |= {"dense": [], "categorical": [], "multi_hot": ["a", "b"], "separators": ["", "^"]}
    content = {
        "settings": {"label": "y", "table_rows": 64},
        "schema": schema | {"ignored": {}},
        "features": {"means": [], "deviations": [], "table_rows": [64, 64], "positive_rate": 0.5},
    }
    content |= {"rows": 9, "checksum": 7, **more}
    stored.write_json(folder / "settings.json", version, content, version > 1)
    return folder / "settings.json"


@pytest.mark.parametrize(
    ("version", "more", "differences"),
    [
        (1, {}, FIRST_MODEL | FIRST_READER | BY_NAME),
        (2, {}, BY_NAME),
        (2, {"model_version": 2, "parent": None}, BY_NAME),
        (2, {"model_version": 1}, FIRST_MODEL | BY_NAME),
        (3, {"model_version": 3}, {}),
        (3, {"model_version": 1}, FIRST_MODEL),
    ],
)
def test_a_record_is_migrated_in_memory_and_survives_a_rewrite(
    version, more, differences, tmp_path
):
    path, folder = store(tmp_path, version, **more), RunFolder(tmp_path)
    before, expected = path.read_bytes(), replace(TODAY, **differences)
    assert folder.read_record() == expected
    assert path.read_bytes() == before
    folder.write_record(expected)
    assert folder.read_record() == expected


def test_an_edited_record_cannot_pass_for_format_1_which_has_no_checksum(tmp_path):
    path = store(tmp_path, 3)
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 1}))
    with pytest.raises(UserError, match="has changed since it was written"):
        RunFolder(tmp_path).read_record()
