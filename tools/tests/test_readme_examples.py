import functools
import re
import sys

import pytest
import torch
from torchrec.distributed import DistributedModelParallel

from testkit import ROOT, training
from testkit.ranks import run_once

from .markdown_examples import LIBRARIES, code_blocks, run_readme


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda library: library.name)
def test_the_readme_examples_run(library, tmp_path):
    run_readme(library, sys.executable, tmp_path)


def test_the_example_that_needs_two_libraries_finds_the_bad_feature(capsys):
    readme = ROOT / "packages/recsys-monitoring/README.md"
    [example] = code_blocks(readme, "py", "Finding the hot table and the bad feature")
    exec(example, {})
    assert capsys.readouterr().out == "hottest table: item\nfeature 1 of item sent 1 bad ids\n"


def adopt_as_the_front_page_does(_kind):
    setup, outputs = training.Setup(torch.device("cpu")), []
    plain = training.PlainLoop(*setup.build(), setup.device)
    torch.manual_seed(0)
    module = training.Model()
    options = {"plan": training.make_plan(module, 1, setup.device)}
    names = {
        "DistributedModelParallel": functools.partial(
            DistributedModelParallel, sharders=training.make_sharders(), **options
        ),
        "module": module,
        "device": setup.device,
        "make_optimizer": training.dense_optimizer,
        "loader": training.make_batches(4),
        "log": outputs.append,
    }
    [example] = code_blocks(ROOT / "README.md", "py")
    exec(example, names)
    torch.testing.assert_close(outputs, plain.train(names["loader"]))


def test_the_front_pages_example_trains_as_a_plain_loop_on_fbgemm():
    run_once("cpu", 1, adopt_as_the_front_page_does)


def test_a_broken_example_fails(tmp_path):
    readme = "```python\n# A comment\nx = 0\n```\n\n```py\nfragment\n```\n\n```python\n1 / x\n```\n"
    (tmp_path / "README.md").write_text(readme)
    assert len(code_blocks(tmp_path / "README.md", "python")) == 2
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        run_readme(tmp_path, sys.executable, tmp_path)


def test_no_document_installs_a_package_by_bare_name():
    patterns = ["*.md", ".github/*.md", "*/*/*.md", "packages/*/docs/*.md", "tools/*.md"]
    documents = {path for pattern in patterns for path in ROOT.glob(pattern)}
    assert ROOT / "tools/docs/install.md" in documents
    bare_name = re.compile(r"(?:pip install|uv add)[^`\n]* ['\"]?recsys-\w+\b(?!(\[.*\])? ?@)")
    for document in documents:
        assert not bare_name.search(document.read_text().replace("\\\n", " ")), document


def test_the_graphs_page_finds_its_examples_obstacles_without_a_gpu(capsys):
    page = ROOT / "packages/recsys-pipeline/docs/cuda-graphs.md"
    [example] = code_blocks(page, "python")
    exec(compile(example, "example.py", "exec"), {"__name__": "example"})
    assert capsys.readouterr().out.count("(example.py:9)") == 2
