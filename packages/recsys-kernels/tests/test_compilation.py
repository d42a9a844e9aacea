"""The kernels, compiled for several cards with no GPU at hand."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from recsys_kernels import _triton
from testkit import ROOT


def compile_in_subprocess(folder, *job):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(folder)}
    command = [sys.executable, "-m", f"{__package__}.compiler", json.dumps(job)]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


def test_batch_sizes_share_a_few_variants_that_fit_in_registers_and_launch_directly(tmp_path):
    sizes = [(1, 1), (16, 1), (17, 3), (1000, 2), (20_000, 1), (33, 16), (64, 31)]
    options = {"optimizer": "exact_row_wise_adagrad", "weights_precision": "fp16"}
    cases = [
        ([(20, 64), (1000, 64)], options, [(*size, False) for size in sizes]),
        ([(1000, 64)], {**options, "pooling_mode": "none"}, [(1, 1, False), (5, 7, False)]),
    ]
    result = compile_in_subprocess(tmp_path, "launch_both_ways", "H100", cases)
    kernels, profiled, plain = result["kernels"], result["profiled"], result["plain"]

    variants = Counter(kernel["name"] for kernel in kernels)
    # The offsets' check has a form for few bags and one for many. The others have one per module.
    twice = "_finish_check", "_sort_lists", "walk_windows", "fix_up"
    assert [variants.pop(name) for name in twice] == [2] * 4
    assert list(variants.values()) == [1] * 12
    # The assembler sets a few values aside where that lets more programs share an SM.
    main_loops = [k for k in kernels if k["name"] in ("_pool", "walk_windows")]
    assert max(kernel["spilled_bytes"] for kernel in main_loops) <= 16

    assert set(result["found_on_disk"]) == {True}
    assert {launch["direct"] for launch in profiled} == {False}
    assert {launch["direct"] for launch in plain} == {True}
    assert [launch["call"] for launch in plain] == [launch["call"] for launch in profiled]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("cards", [["A100"], ["L4", "B200", "MI300X"]], ids="-".join)
def test_every_kernel_fits_other_cards(cards, tmp_path, capfd):
    """The compiler refuses an instruction that a card lacks, and loading refuses a kernel with too
    many threads or too much shared memory. Both grow with a table's width and its counted rows."""
    batches = [(1, 64, False), (1, 1, True), (20_000, 0, False)]
    cases = [
        ([(256, 4096), (300, 4096)], {"weights_precision": "bf16"}, batches),
        ([(300, 4096)], {"weights_precision": "bf16", "pooling_mode": "none"}, [(1, 1, False)]),
    ]
    source = "".join(path.read_text() for path in Path(_triton.__file__).parent.rglob("*.py"))
    launched = set(re.findall(r"(?<!def )\b[Ll]aunch\(\s*(?!kernel,)(?:\w+\.)?(\w+),", source))
    loaded = compile_in_subprocess(tmp_path, "load_on_each", cards, cases)
    assert loaded == dict.fromkeys(cards, sorted(launched))
    assert capfd.readouterr().err.count("Triton is compiling") == len(cards)
