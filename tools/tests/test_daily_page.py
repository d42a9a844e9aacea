"""The page on daily training runs as it is written."""

import json
import shlex
import sys

import pytest

from testkit import ROOT

from .markdown_examples import code_blocks, run
from .recsys_command import recsys

PAGE = ROOT / "tools/docs/daily.md"
TORCH_ALONE = """import sys
sys.modules.update(dict.fromkeys(["torchrec", "fbgemm_gpu", "recsys_tools", "recsys_sharding"]))
"""


def test_the_commands_lead_to_a_served_score(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_days, serve, _ = code_blocks(PAGE, "python")
    exec(make_days, {})
    aucs = []
    for line in "".join(code_blocks(PAGE, "sh")).splitlines():
        done = recsys(*shlex.split(line)[1:])
        assert done.exit_code == 0, done.stderr
        aucs += [float(done.stdout.split()[1])] if " evaluate " in line else []
    assert 0.6 < aucs[0] < aucs[1] - 0.01
    served = run([sys.executable, "-c", TORCH_ALONE + serve], tmp_path).splitlines()[-1]
    predicted = map(float, (tmp_path / "scores.txt").read_text().split()[:3])
    assert json.loads(served) == pytest.approx(list(predicted), abs=1e-6)


def test_the_librarys_way_leads_to_int8_tables(tmp_path):
    said = run([sys.executable, "-c", code_blocks(PAGE, "python")[-1]], tmp_path)
    assert "user.weight': (500, 800)} new: ['bags.embedding_bags.shop.weight']" in said
